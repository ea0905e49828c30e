"""The meaning of regions and of found sizes."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
from xdsl.ir import Block, SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import Checks, check, checked_size

Values = MutableMapping[SSAValue, Any]


class Walk:
    """Follows a graph's control flow, and keeps `sizes` up to date.

    The caller gives each op that it gets a value in `values`. A yield comes once its values have been passed on.
    """

    def __init__(self, graph: nn.GraphOp, values: Values, sizes: dict[str, int]) -> None:
        self.values, self.sizes, self.found = values, sizes, graph.finders
        # The other constraints have been checked before the call.
        is_late = bool(self.found or graph.all(nn.IfOp))
        late_ops = [op for op in graph.ops if not op.found_sizes] if is_late else []
        self.checks: dict[object, Checks] = {op: [(need, op.at) for need in op.open_constraints()] for op in late_ops}

    def ops(self, block: Block) -> Iterator[nn.TensorOp]:
        for op in nn.ops_of(block):
            check(self.checks.get(op, ()), self.sizes, self.found)
            match op:
                case nn.FindSizeOp():
                    self.sizes[op.named] = checked_size(int(self.values[op.size]), op.at)
                case nn.LoopOp():
                    yield from self.loop(op)
                case nn.IfOp():
                    yield from self.ops(op.branch(bool(self.values[op.condition])))
                    self.take_sizes(op, dict(enumerate(op.results)))
                case nn.CompositeOp():
                    yield from self.ops(op.body.block)
                case nn.YieldOp() if not isinstance(op.holder, nn.LoopOp):
                    self.values.update(zip(op.holder.results, [self.values[x] for x in op.operands], strict=True))
                    yield op
                case _ if not isinstance(op, nn.YieldOp | nn.LoopValueOp):
                    yield op

    def take_sizes(self, op: nn.ControlOp, values: dict[int, SSAValue]) -> None:
        for number, value in values.items():
            self.sizes |= op.lengths(number, self.values[value].shape)

    def iteration(self, loop: nn.LoopOp) -> Iterator[nn.TensorOp]:
        self.take_sizes(loop, {number: op.result for number, op in loop.carried.items()})
        yield from self.ops(loop.body.block)

    def loop(self, loop: nn.LoopOp) -> Iterator[nn.TensorOp]:
        values, carried, done = self.values, loop.carried, 0
        held: dict[int, Any] = {number: values[op.initial] for number, op in carried.items()}
        rows: dict[int, list[Array]] = {number: [] for number in range(len(loop.results)) if number not in carried}
        counters = [op.result for op in loop.body.block.ops if isinstance(op, nn.IterationOp)]
        for result in (result for op in loop.inner_ops for result in op.results):
            values.pop(result, None)
        while held[0] if loop.conditional else done < dims.evaluate(loop.count or 0, self.sizes):
            values.update({carried[number].result: array for number, array in held.items()})
            values.update(dict.fromkeys(counters, np.array(done, np.int64)))
            yield from self.iteration(loop)
            yielded, done = [values[x] for x in loop.yields[0].operands], done + 1
            held = {number: yielded[number] for number in carried}
            for number, stack in rows.items():
                stack.append(yielded[number])
        for number, stack in rows.items():
            spec = loop.result_specs[number]
            held[number] = np.array(stack, spec.element.storage).reshape(
                done, *dims.concrete(spec.shape[1:], self.sizes)
            )
        values.update({loop.results[number]: array for number, array in held.items()})
        self.take_sizes(loop, dict(enumerate(loop.results)))
