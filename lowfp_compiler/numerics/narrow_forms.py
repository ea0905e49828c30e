"""Finds the narrow tensor behind a wide one, and repeats on it the views that lie between the two."""

from functools import partial

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.ir.rewriting import as_primitives, widens_exactly
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.dims import Dim, Shape, product
from lowfp_compiler.shapes.spec import Part, QuantizedSpec, Spec, axis_groups

_ALONG_ONE_AXIS = nn.PadOp | nn.WindowOp | nn.SliceOp | nn.GatherOp


def narrowest(x: Tensor) -> Tensor:
    """`x` as it was before it was dequantized or widened, with any transposes and reshapes since then applied."""
    op = x.op
    if isinstance(op, lowfp.DequantizeOp) or widens_exactly(op):
        return x.operands[0]
    if not op.has_trait(nn.Rearranges):
        return x
    return _rearranged(x, narrowest(x.operands[0]))


def _rearranged(x: Tensor, source: Tensor) -> Tensor:
    """The transpose or reshape `x`, done on `source`, a narrower form of its operand. Gives `x` if that cannot be."""
    op = x.op
    if source.value is op.operands[0]:
        return x
    if not isinstance(source.spec, QuantizedSpec):
        return x.builder.like(op, source)
    moved = source.transpose(*op.order) if isinstance(op, nn.TransposeOp) else _reshaped(source.flattened(), x.shape)
    return x if moved is None else moved


def codes_behind_views(x: Tensor) -> Tensor:
    """As `narrowest`, but also looks through a convolution's patches, and through pads, slices and gathers."""
    op = x.op
    if op.has_trait(nn.Rearranges):
        source = codes_behind_views(x.operands[0])
        return _rearranged(
            x, _with_column_scales(source, x.shape[-1]) if isinstance(op, nn.ReshapeOp) and x.rank else source
        )
    if not (isinstance(op, _ALONG_ONE_AXIS | nn.PatchesOp) or nn.is_function(op, "copy")):
        return narrowest(x)
    source = codes_behind_views(x.operands[0])
    if isinstance(op, nn.PatchesOp) and isinstance(source.spec, QuantizedSpec) and product(source.spec.grid) != 1:
        return codes_behind_views(as_primitives(op, *x.operands))
    viewed = _viewed(x, source.flattened()) if isinstance(source.spec, QuantizedSpec) else None
    return x if viewed is None else viewed


def _with_column_scales(q: Tensor, columns: Dim) -> Tensor:
    """Repeats the last axis's scales along the axes that a reshape merges it with, such as a kernel's phases."""
    spec = q.spec
    if not isinstance(spec, QuantizedSpec) or spec.nested_parts or not any(size == 1 for size in spec.block[-1:]):
        return q
    merged = [axis for axis in range(q.rank) if product(spec.shape[axis:]) == columns]
    if not merged or all(spec.grid[axis] == spec.shape[axis] for axis in range(merged[0], q.rank)):
        return q
    first = merged[0]
    if any(size not in (1, None) for size in spec.block[first:]):
        return q
    grid = *spec.grid[:first], *spec.shape[first:]
    parts = q.parts().mapped(lambda codes: codes, lambda part: part.broadcast_to(grid))
    return q.with_parts(parts, block=(*spec.block[:first], *(1,) * (q.rank - first)))


def _viewed(x: Tensor, q: Tensor) -> Tensor | None:
    """The view or copy `x`, done on the parts of `q`. None if it would cut across blocks."""
    op, spec, parts, others = x.op, q.quantized, q.parts(), x.operands[1:]

    def view_of(shape: Shape, part: Tensor) -> Tensor:
        return x.builder.like(op, part, *others, spec=Spec(shape, part.element))

    if isinstance(op, nn.PadOp | nn.PatchesOp):
        fill = _code_of_zero(q)
        if fill is None or not (isinstance(constant := others[0].op, nn.ConstantOp) and constant.value == 0):
            return None
        others = [fill]
    if isinstance(op, nn.PatchesOp):
        parts = parts.mapped(partial(view_of, x.shape), lambda part: part.reshape(*(1,) * x.rank))
        return q.with_parts(parts, block=(None,) * x.rank)
    if not isinstance(op, _ALONG_ONE_AXIS):
        return q.with_parts(parts | {Part.CODES: view_of(x.shape, parts.codes)})

    # The view replaces one axis by `count` axes.
    axis, count, varies = op.axis, x.rank - q.rank + 1, spec.varies_along(op.axis)
    is_pointwise = isinstance(op, nn.GatherOp) and op.pointwise
    if is_pointwise or (varies and (spec.block[axis] != 1 or isinstance(op, nn.PadOp))):
        return None
    grid = (*spec.grid[:axis], *(x.shape[axis : axis + count] if varies else (1,) * count), *spec.grid[axis + 1 :])
    parts = parts.mapped(partial(view_of, x.shape), lambda part: view_of(grid, part) if varies else part.reshape(*grid))
    return q.with_parts(parts, block=(*spec.block[:axis], *(1 if varies else None,) * count, *spec.block[axis + 1 :]))


def _code_of_zero(q: Tensor) -> Tensor | None:
    """The scalar code that dequantizes to 0 everywhere in `q`, if there is one."""
    spec = q.quantized
    if spec.offset:
        return None
    if not spec.zero_point:
        return q.builder.constant(0, spec.element) if 0 in spec.element.values else None
    return q.parts().zero_points.reshape() if product(spec.grid) == 1 else None


def _reshaped(q: Tensor, shape: Shape) -> Tensor | None:
    """Reshapes the parts of a quantized tensor. None if that would cut across blocks."""
    spec = q.quantized
    block: list[int | None] = []
    grid: list[Dim] = []
    for old, new in axis_groups(spec.shape, shape):
        if len(old) == len(new) == 1:
            block, grid = [*block, spec.block[old[0]]], [*grid, spec.grid[old[0]]]
        elif not any(map(spec.varies_along, old)):
            block, grid = block + [None] * len(new), grid + [1] * len(new)
        elif all(spec.grid[axis] == spec.shape[axis] for axis in old):
            block, grid = block + [1] * len(new), grid + [shape[axis] for axis in new]
        else:
            return None
    parts = q.parts().mapped(lambda codes: codes.reshape(*shape), lambda part: part.reshape(*grid))
    return q.with_parts(parts, block=tuple(block))
