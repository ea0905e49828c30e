"""Kernels whose result is one reduction of each row, such as the amax of each block of an activation.

for each 16 rows of the task:
    for each of them: combine its strips into 16 running values
    fold those 16 vectors into one vector of totals, and store it
"""

from lowfp_compiler.codegen.code import Pointer, Val
from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.wide import Wide
from lowfp_compiler.kernels.loops import WIDTH, Scratch, UnitLoops, first_lanes, strips
from lowfp_compiler.kernels.memory import memory
from lowfp_compiler.kernels.reductions import RunningLanes, totals_of
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim


def has_only_row_totals(kernel: nn.GraphOp, root: nn.TensorOp) -> bool:
    reductions = [op for op in kernel.all(nn.ReduceOp) if op.is_along_rows]
    return reductions == [root] and not dims.at_least(1, root.spec.size)


class RowTotalLoops(UnitLoops):
    def __init__(self, kernel: nn.GraphOp, root: nn.ReduceOp) -> None:
        assert isinstance(root.spec.element, Wide)
        self.root, self.scratch = root, Scratch()
        self.running = self.scratch.reserve(root.spec.element, WIDTH * WIDTH)
        self.summary = f"totals of rows of {root.source.shape[-1]}"
        self.divide(root.spec.size, root.source.size * len(kernel.ops))

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code, root, running = emitter.code, self.root, self.running.within(scratch)
        start, end = map(code.materialize, self.units_of(code, task))
        with code.chunks(start, end, WIDTH) as (first, stop), emitter.unless_stopped():
            with code.loop(first, stop) as row:
                lanes, index = RunningLanes(code, root), dims.split_index(row, root.source.shape[:-1])
                for column, strip in strips(code, 0, root.source.shape[-1]):
                    lanes.add(emitter.read(root.operands[0], (*index, column + code.lane(WIDTH)), strip), strip)
                running.at((row - first) * WIDTH).store(lanes.get())
            totals = totals_of(root, [running.at(row * WIDTH).load(WIDTH) for row in range(WIDTH)])
            memory(output, root.spec.element).at(first).store(totals, first_lanes(code, stop - first, WIDTH).mask)
