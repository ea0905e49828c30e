"""`fuse-scales`: dequantize + matmul becomes one scaled matmul, and each scale gets its place."""

from dataclasses import dataclass

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.scaling import ScalePlacement
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import TensorRewrite, apply_pattern, tidy, widens_exactly
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.dims import Dim, Shape, product
from lowfp_compiler.shapes.spec import QuantizedSpec, Spec


@dataclass(frozen=True)
class FuseScales(CompilerPass):
    """Looks only through exact ops, so a scale never crosses a rounding or a nonlinearity."""

    name = "fuse-scales"
    illegal_before = (legality.KERNEL_CALLS, legality.GRADIENTS)
    illegal_after = (legality.PLAIN_MATMULS,)

    def transform(self, program: Program) -> None:
        graph = program.main
        apply_pattern(graph, FuseMatmul())
        tidy(graph)


class FuseMatmul(TensorRewrite[nn.MatmulOp]):
    """A matmul becomes a scaled matmul of its operands' narrowest forms."""

    root = nn.MatmulOp

    def rewrite(self, builder: Builder, op: nn.MatmulOp) -> Tensor:
        left, right = map(narrowest, builder.operands(op))
        scales = placement(left.spec, -1, op.accumulate), placement(right.spec, -2, op.accumulate)
        op.product = op.gradient_of = op.head = None
        return builder.emit(lowfp.ScaledMatmulOp, left, right, spec=op.spec, scales=scales, **op.settings)


def placement(spec: Spec, summed_axis: int, accumulator: str | None) -> ScalePlacement:
    if not isinstance(spec, QuantizedSpec) or spec.scale is None:
        return ScalePlacement.NONE
    if not spec.varies_along(summed_axis):
        return ScalePlacement.EPILOGUE
    # A narrow scale times a narrow element is exact in float32, but dot-product instructions take the bare elements.
    takes_bare_elements = accumulator in (Accumulator.I32, Accumulator.BF16_DOT)
    # A scale for each k has no partial sum to be applied to.
    is_on_operand = (isinstance(spec.scale, Format) and not takes_bare_elements) or spec.block[summed_axis] == 1
    return ScalePlacement.OPERAND if is_on_operand else ScalePlacement.PER_BLOCK


def narrowest(x: Tensor) -> Tensor:
    """The same values, in the narrowest form that the graph has them in."""
    op = x.op
    if isinstance(op, lowfp.DequantizeOp) or widens_exactly(op):
        return x.operands[0]
    if not isinstance(op, nn.TransposeOp | nn.ReshapeOp):
        return x
    source = narrowest(x.operands[0])
    if source.value is op.operands[0]:
        return x
    if not isinstance(source.spec, QuantizedSpec):
        return x.builder.like(op, source)
    if isinstance(op, nn.TransposeOp):
        parts = {name: part.transpose(*op.order) if part.rank else part for name, part in source.parts().items()}
        return source.with_parts(parts, block=tuple(source.quantized.block[axis] for axis in op.order))
    reshaped = _reshaped(source, x.shape)
    return x if reshaped is None else reshaped


def _reshaped(q: Tensor, shape: Shape) -> Tensor | None:
    """None if the reshape would cut across blocks."""
    spec = q.quantized
    block: list[int | None] = []
    grid: list[Dim] = []
    for old, new in _axis_groups(spec.shape, shape):
        if len(old) == len(new) == 1:
            block, grid = [*block, spec.block[old[0]]], [*grid, spec.grid[old[0]]]
        elif not any(map(spec.varies_along, old)):
            block, grid = block + [None] * len(new), grid + [1] * len(new)
        elif all(spec.grid[axis] == spec.shape[axis] for axis in old):
            block, grid = block + [1] * len(new), grid + [shape[axis] for axis in new]
        else:
            return None
    parts = {
        name: part if name == "global-scale" else part.reshape(*(shape if name == "codes" else grid))
        for name, part in q.parts().items()
    }
    return q.with_parts(parts, block=tuple(block))


def _axis_groups(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """The runs of axes that a reshape turns into each other."""
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        matches = [j for j in range(cuts[-1][1] + 1, len(new)) if product(old[:i]) == product(new[:j]) != 0]
        cuts += [(i, j) for j in matches[:1]]
    ends = [*cuts[1:], (len(old), len(new))]
    return [(range(i, i_end), range(j, j_end)) for (i, j), (i_end, j_end) in zip(cuts, ends, strict=True)]
