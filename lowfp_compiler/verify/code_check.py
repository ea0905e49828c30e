"""Statement 1: every kernel gives the bits that the interpreter gives on the kernel's real inputs."""

import ctypes
from collections import deque
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from xdsl.ir import SSAValue, Use

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.interpreter import views
from lowfp_compiler.interpreter.quantized import Quantized
from lowfp_compiler.interpreter.run import Interpreter, Value
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ranks.group import RankGroup
from lowfp_compiler.runtime.executable import Executable
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Part, Parts, QuantizedSpec
from lowfp_compiler.verify.compare import compare_bits, sampled_matmul
from lowfp_compiler.verify.names import name_of, part_name
from lowfp_compiler.verify.report import Check

# By value name: the arrays that a kernel wrote, one for each time that it ran, and its call.
Observed = dict[str, tuple[deque[Array], nn.CallOp]]


def observe(
    executable: Executable, final: Program, inputs: dict[str, Array], threads: int
) -> tuple[dict[str, Array], Observed]:
    """Runs the model's own code, and keeps a copy of each kernel's result."""
    calls, sizes = final.main.all(nn.CallOp), list[Mapping[str, int]]()
    results = [deque[Array]() for _ in calls]

    def keep(step: int, buffers: Sequence[int]) -> None:
        call = calls[step]
        result = np.empty(dims.concrete(call.spec.shape, sizes[0]), call.spec.element.storage)
        ctypes.memmove(result.ctypes.data, buffers[len(call.operands)], result.nbytes)
        results[step].append(result)

    copies = {name: array.copy() for name, array in inputs.items()}
    outputs = executable.run(copies, threads, hook=keep, on_start=sizes.append)
    return outputs, {name_of(call.result): (found, call) for call, found in zip(calls, results, strict=True) if found}


class CodeCheck(Interpreter):
    """Interprets the graph as it was after `expand-math`, so the check covers every later pass too.

    Wherever a kernel stored a value, the interpreter compares it with its own, and continues from the kernel's. A fault
    is therefore reported once, at the kernel that has it.
    """

    def __init__(
        self, program: Program, sizes: dict[str, int], observed: Observed, full: bool, group: RankGroup
    ) -> None:
        super().__init__(nn.graphs(program.module), program.weights, sizes, group)
        self.main, self.observed, self.full = program.main, observed, full
        self.masks: dict[SSAValue, Array] = {}
        self.checks: dict[nn.TensorOp, Check] = {}

    def check(self, inputs: dict[str, Array], outputs: dict[str, Array]) -> list[Check]:
        expected = self.run(self.main, inputs)
        # The runtime keeps the counts of overflows. Their kernels are checked like any others.
        for op in [op for op in self.main.all(nn.OutputOp) if op.named in outputs]:
            mask = self.masks.get(op.operands[0])
            check = compare_bits(op.named, "output", outputs[op.named], expected[op.named], op.source.element, mask)
            if check.mismatch or name_of(op.operands[0]) not in self.observed:
                self.checks[op] = check
        return list(self.checks.values())

    def evaluate(self, op: nn.TensorOp, operands: list[Any]) -> Value:
        if nn.graph_of(op) is not self.main:
            return super().evaluate(op, operands)
        mask: Array | None
        value: Value
        if isinstance(op, lowfp.ScaledMatmulOp):
            value, mask = self._matmul(op, operands)
        else:
            value = super().evaluate(op, operands)
            mask = self._moved_mask(op, operands)

        name = name_of(op.result)
        stored_as = part_name(name, Part.CODES) if isinstance(value, Quantized) else name
        if mask is not None and mask.size and stored_as not in self.observed:
            self.masks[op.result] = mask
        if isinstance(value, Quantized):
            parts = {
                part: self._check_stored(op, part_name(name, part), array, mask if part == Part.CODES else None)
                for part, array in value.parts.items()
            }
            return Quantized(value.spec, Parts(parts))
        return self._check_stored(op, name, value, mask)

    def yielded(self, end: nn.YieldOp) -> None:
        for result, source in zip(end.holder.results, end.operands, strict=True):
            if source in self.masks and isinstance(end.holder, nn.CompositeOp):
                self.masks[result] = self.masks[source]

    def _check_stored(self, op: nn.TensorOp, name: str, expected: Array, mask: Array | None) -> Array:
        if name not in self.observed:
            return expected
        written, call = self.observed[name]
        found = written.popleft() if len(written) > 1 else written[0]
        check = compare_bits(call.at or op.at, f"kernel {call.kernel}", found, expected, call.spec.element, mask)
        self.checks[call] = self.checks[call].merged(check) if call in self.checks else check
        return found

    def _matmul(self, op: lowfp.ScaledMatmulOp, operands: list[Any]) -> tuple[Array, Array | None]:
        known = self.masks.get(op.operands[0])
        rows = None if known is None else np.flatnonzero(known.all((*range(known.ndim - 2), -1)))
        uses = self._uses_before_a_store(op)
        # Sampling must leave out nothing that a user reads, and a reduction or a matmul reads whole rows.
        full = self.full or not all(map(_can_follow_a_sample, uses))
        whole_rows = any(isinstance(use.operation, nn.ReduceOp | nn.MatmulBaseOp) for use in uses)
        result, mask = sampled_matmul(op, operands, dict(self.sizes), full, rows, whole_rows)
        return result, None if mask.all() else mask

    def _uses_before_a_store(self, op: nn.TensorOp) -> set[Use]:
        """The uses of `op`, and of whatever depends on it, up to the values that a kernel stored."""
        pending, uses = [op], set[Use]()
        while pending:
            current = pending.pop()
            if isinstance(current, nn.YieldOp) and isinstance(current.holder, nn.CompositeOp):
                current = current.holder
            if current.results and not current.has_trait(nn.HasBuffer) and name_of(current.result) not in self.observed:
                found = set(current.result.uses) - uses
                pending += [use.operation for use in found if isinstance(use.operation, nn.TensorOp)]
                uses |= found
        return uses

    def _moved_mask(self, op: nn.TensorOp, operands: list[Any]) -> Array | None:
        """Propagates the sample's mask through `op`: true where an element depends only on sampled elements."""
        if not any(operand in self.masks for operand in op.operands):
            return None
        masks = [
            self.masks.get(value, np.ones(array.shape, bool))
            for value, array in zip(op.operands, operands, strict=True)
        ]
        if isinstance(op, nn.ReduceOp):
            return np.asarray(masks[0].all(op.axis, keepdims=True))
        if isinstance(op, nn.ViewOp):
            return views.view(op, masks, self.sizes)
        if isinstance(op, lowfp.PartOp) and op.named != Part.CODES:
            return None
        if isinstance(op.spec, QuantizedSpec):
            # The other operands have one element for each block.
            masks = [mask if mask.shape == masks[0].shape else np.asarray(mask.all()) for mask in masks]
        return np.asarray(reduce(np.logical_and, masks))


def _can_follow_a_sample(use: Use) -> bool:
    """Whether `CodeCheck` knows which of the user's results depend only on sampled elements of this operand."""
    match use.operation:
        case nn.MatmulBaseOp():
            return use.index == 0
        case nn.YieldOp() as end:
            return isinstance(end.holder, nn.CompositeOp)
        case nn.GatherOp():
            return False
        case lowfp.QuantizeOp() | lowfp.DequantizeOp() | lowfp.AssembleOp() | lowfp.PartOp():
            return True
    return isinstance(use.operation, nn.ElementwiseOp | nn.ReduceOp | nn.ViewOp | nn.OutputOp)
