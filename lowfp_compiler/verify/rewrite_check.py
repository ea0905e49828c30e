"""Statement 2: each rewritten op agrees, on the same inputs, with the ops that it replaced, done in float64."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.collectives import CollectiveOp
from lowfp_compiler.dialects.functions import MATH
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.interpreter.collectives import collective
from lowfp_compiler.interpreter.control_flow import Walk
from lowfp_compiler.interpreter.quantized import Quantized, numbers_of
from lowfp_compiler.interpreter.routed import ideal_matmul
from lowfp_compiler.interpreter.run import Interpreter, Value
from lowfp_compiler.ir.program import Program
from lowfp_compiler.passes.graph.expand_math import MAX_ULP
from lowfp_compiler.passes.pipeline import has_reached
from lowfp_compiler.ranks.group import RankGroup
from lowfp_compiler.recipes.wire import Wire
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Role
from lowfp_compiler.verify.compare import compare_bits, sampled_matmul
from lowfp_compiler.verify.matmul_bound import matmul_bound
from lowfp_compiler.verify.names import ByName, description, name_of
from lowfp_compiler.verify.report import Check, Mismatch


class Ideal(Interpreter):
    """The reference interpreter: matmuls are in float64, in any order, and collectives do not quantize."""

    def evaluate(self, op: nn.TensorOp, operands: list[Any]) -> Value:
        if isinstance(op, CollectiveOp):
            with np.errstate(all="ignore"):
                return collective(op, Wire(), operands, self.sizes, self.group)
        if not isinstance(op, lowfp.ScaledMatmulOp):
            return super().evaluate(op, operands)
        with np.errstate(all="ignore"):
            left, right, *rest = map(numbers_of, operands, (spec.element for spec in op.operand_specs))
            left = left.astype(np.float64) if op.spec.element.name == "i32" else left
            total = ideal_matmul(left, right, *rest) if op.routed else sum(rest, ideal_matmul(left, right))
            return total.astype(op.spec.element.storage)


class LastIteration(Walk):
    """Goes through each loop's region once more, on the values that its last iteration left."""

    def loop(self, loop: nn.LoopOp) -> Iterator[nn.TensorOp]:
        has_run = any(result in self.values for op in loop.inner_ops for result in op.results)
        if has_run:
            # A pass may have added carried values of its own.
            for op in loop.body.block.ops:
                if isinstance(op, nn.LoopValueOp) and op.result not in self.values:
                    self.values[op.result] = self.values[op.operands[0]] if op.operands else np.zeros((), np.int64)
            yield from self.iteration(loop)
        for number, op in loop.carried.items():
            self.values.setdefault(loop.results[number], self.values[op.initial])
        self.take_sizes(loop, dict(enumerate(loop.results)))


class RewriteCheck:
    """Keeps every named value of one reference run, and checks the ops that each later stage changes against them."""

    def __init__(
        self, program: Program, inputs: dict[str, Array], sizes: dict[str, int], full: bool, group: RankGroup
    ) -> None:
        self.ideal = Ideal(nn.graphs(program.module), program.weights, sizes, group)
        self.inputs, self.sizes, self.full = inputs, self.ideal.sizes, full
        self.values: dict[str, Any] = {}
        self.ops: dict[str, nn.TensorOp] = {}
        self.checks: list[Check] = []
        # For each value, the stages that have changed its op since it was last checked.
        self.unchecked: dict[str, list[str]] = {}
        self.restart(program)

    def _evaluate(self, op: nn.TensorOp) -> Value:
        if isinstance(op, nn.InputOp):
            # A KV cache has another shape before `shard` splits it. It starts empty, so use zeros.
            given, shape = self.inputs[op.named], dims.concrete(op.spec.shape, self.sizes)
            return given if given.shape == shape else np.zeros(shape, given.dtype)
        return self.ideal.evaluate(op, [self.values[name_of(operand)] for operand in op.operands])

    def restart(self, program: Program) -> None:
        """Recomputes every reference value. Used after the passes that are meant to change them."""
        self.values, self.ideal.weights = {}, self.ideal.weights | program.weights
        self.results = {op.named: name_of(op.operands[0]) for op in program.main.all(nn.OutputOp)}
        for name, op in self._definitions(program, Walk):
            self.values[name] = self._evaluate(op)

    def _definitions(self, program: Program, walk: type[Walk]) -> Iterator[tuple[str, nn.TensorOp]]:
        """Each op that runs and gives a value, with that value's name."""
        self.ops = {}
        for op in walk(program.main, ByName(self.values), self.sizes).ops(program.main.block):
            if op.results:
                self.ops[name_of(op.result)] = op
                yield name_of(op.result), op

    def outputs(self) -> dict[str, Array]:
        return {output: self.values[name] for output, name in self.results.items()}

    def advance(self, program: Program) -> None:
        stage, checked, old_weights = program.user_pass or program.stage, len(self.checks), self.ideal.weights
        self.ideal.weights = old_weights | program.weights
        before = self.ops
        for name, op in self._definitions(program, LastIteration):
            is_new_array = isinstance(op, nn.WeightOp) and old_weights.get(op.named) is not program.weights[op.named]
            if name not in before:
                self.values[name] = self._evaluate(op)
            elif description(op) == description(before[name]) and not (is_new_array and program.user_pass):
                continue
            elif not _is_open_sum(op, program):
                stages = " or ".join([*self.unchecked.pop(name, []), stage])
                self.checks += self._compare(op, before[name], f"{op.name}, after {stages}")
            elif program.user_pass and _is_open_sum(before[name], program):
                found, expected = (np.asarray(self._evaluate(each)) for each in (op, before[name]))
                self.checks.append(compare_bits(op.at, f"{op.name}, after {stage}", found, expected, op.spec.element))
            else:
                self.unchecked.setdefault(name, []).append(stage)
        for op in program.main.all(nn.OutputOp):
            old, new = self.results.get(op.named), name_of(op.operands[0])
            if old not in (None, new) and op.role == Role.DATA:
                what = f"the output {op.named!r}, after {stage}"
                found, expected = self.values[new], self.values[old or ""]
                self.checks.append(compare_bits(op.at, what, found, expected, op.source.element))
            self.results[op.named] = new
        names = {name_of(result) for op in program.main.ops for result in op.results}
        self.values = {name: value for name, value in self.values.items() if name in names}
        if program.user_pass and any(check.mismatch for check in self.checks[checked:]):
            # Later passes must not be blamed for keeping this one's change.
            self.restart(program)

    @np.errstate(all="ignore")
    def _compare(self, op: nn.TensorOp, replaced: nn.TensorOp, what: str) -> list[Check]:
        layer, expected, element = op.at or replaced.at, self.values[name_of(op.result)], op.spec.element
        if isinstance(op, lowfp.ScaledMatmulOp) and op.accumulate:
            operands = [self.values[name_of(operand)] for operand in op.operands]
            sample, mask = sampled_matmul(op, operands, self.sizes, self.full)
            return [_within(layer, what, sample, expected, matmul_bound(op, operands, self.sizes), mask)]
        found = self._evaluate(op)
        if isinstance(found, Quantized):
            parts = found.spec.plain_parts.items()
            return [
                compare_bits(layer, f"{part} of {what}", found.parts[part], expected.parts[part], spec.element)
                for part, spec in parts
            ]
        if isinstance(replaced, lowfp.ScaledMatmulOp) and isinstance(op, CollectiveOp):
            bound = matmul_bound(replaced, [self.values[name_of(x)] for x in replaced.operands], self.sizes, op.ranks)
            return [_within(layer, what, found, expected, bound)]
        if nn.is_function(replaced, *MATH):
            bound = MAX_ULP * np.nan_to_num(np.spacing(np.abs(expected)), nan=0)
            return [_within(layer, what, found, expected, bound)]
        return [compare_bits(layer, what, found, expected, element)]


def _is_open_sum(op: nn.TensorOp, program: Program) -> bool:
    """A matmul has no bound until `select-accumulator` has settled its sum, even if the recipe names an accumulator."""
    if not isinstance(op, lowfp.ScaledMatmulOp):
        return False
    return op.accumulate is None or not (op.because or has_reached(program, "select-accumulator"))


def _within(layer: str, what: str, found: Array, expected: Array, bound: Array, mask: Array | bool = True) -> Check:
    mask = np.broadcast_to(mask & np.isfinite(bound), found.shape)
    agrees = (found == expected) | (np.isnan(found) & np.isnan(expected))
    if found.dtype.kind == "f":
        top = np.finfo(found.dtype).max
        agrees |= np.abs(np.clip(found, -top, top).astype(np.float64) - np.clip(expected, -top, top)) <= bound
    return Check(layer, what, int(mask.sum()), found.size, Mismatch.among(np.asarray(mask & ~agrees), found, expected))
