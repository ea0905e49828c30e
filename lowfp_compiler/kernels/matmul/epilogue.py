"""What becomes of a matmul's finished sums: their last scales, and the ops that were fused after it."""

from lowfp_compiler.codegen.code import Val, Variable
from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.collectives import ToWireOp
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.formats.wide import F32, F64, Wide
from lowfp_compiler.ir.rewriting import backward_slice
from lowfp_compiler.kernels.indices import reshape_index
from lowfp_compiler.kernels.loops import Strip
from lowfp_compiler.kernels.matmul.dot.base import DotKernel
from lowfp_compiler.kernels.matmul.operand import times
from lowfp_compiler.kernels.memory import memory, store
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Shape


def _times(total: Val, scale: Val | None) -> Val:
    return (total if scale is None else total * scale.cast(total.element)).cast(F32)


def scaled_sum(dot: DotKernel, emitter: ValueEmitter, total: Val, left: Shape, right: Shape, strip: Strip) -> Val:
    """The matmul's result. `left` and `right` index the first elements of the row and the columns that were summed."""
    if (element := dot.op.spec.element) is not F32:
        assert isinstance(element, Wide)
        return total.cast(element)
    scale = times(dot.left.last_scale(emitter, left, strip), dot.right.last_scale(emitter, right, strip))
    total = _times(total, scale) if dot.op.is_promoted else _scaled_partial(dot, total, scale)
    for side in (dot.left, dot.right):
        if (divisor := side.global_scale(emitter, "divide")) is not None:
            total = total / divisor
    return total


def _scaled_partial(dot: DotKernel, partial: Val, scale: Val | None) -> Val:
    """A sum that was never promoted is scaled in float64. One that float32 holds gives the same without."""
    if partial.element is F64:
        return _times(dot.finish(partial, F64), scale)
    result = Variable(_times(dot.finish(partial, F32), scale))
    if partial.element.is_integer and dot.op.largest_integer_sum > F32.largest_whole:
        with partial.code.when((abs(dot.finish(partial, F32)) >= F32.largest_whole * dot.unit).any()):
            result.set(_times(dot.finish(partial, F64), scale))
    return result.get()


class Epilogue:
    """The root has one element for each sum. A transpose on the way may move whole rows, as those of groups."""

    def __init__(self, op: lowfp.ScaledMatmulOp, root: nn.TensorOp) -> None:
        self.op, self.root, shape = op, root, op.spec.shape
        self.value = root.operands[0] if isinstance(root, ToWireOp) else root.result
        users = (each for each in nn.graph_of(op).all(nn.TransposeOp) if op in backward_slice(each.result))
        self.order = next((each.order for each in users if each.source.shape == shape), tuple(range(len(shape))))
        self.stored_shape = self._stored(shape)

    @property
    def is_elementwise(self) -> bool:
        """Whether it reads each of its other operands at the result's own place, or broadcasts it."""
        ops = backward_slice(self.root.result, lambda op: op is not self.op)
        plain = nn.ElementwiseOp | nn.ReshapeOp | nn.InputOp | nn.ConstantOp
        return all(op is self.op or isinstance(op, plain) for op in ops)

    def _stored(self, index: Shape) -> Shape:
        return tuple(index[axis] for axis in self.order)

    def read(self, emitter: ValueEmitter, index: Shape, result: Val, strip: Strip) -> Val:
        """What follows from the matmul's `result` at `index`."""
        emitter.supply(self.op.result, result)
        at = reshape_index(self._stored(index), self.stored_shape, spec_of(self.value).shape)
        return emitter.read(self.value, at, strip)

    def store(self, emitter: ValueEmitter, output: Val, index: Shape, result: Val, strip: Strip) -> None:
        place = dims.flat_index(self._stored(index), self.stored_shape)
        store(memory(output, self.root.spec.element), place, self.read(emitter, index, result, strip), strip)
