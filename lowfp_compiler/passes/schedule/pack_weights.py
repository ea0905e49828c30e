"""`pack-weights`: lays each constant right operand out in the order that the kernel reads it."""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from operator import or_

from xdsl.ir import SSAValue

from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.packed import field_starts, rows_in_a_page
from lowfp_compiler.files.mapping import in_pieces
from lowfp_compiler.formats.catalog import E8M0
from lowfp_compiler.formats.codings import Coding
from lowfp_compiler.formats.finite import are_finite
from lowfp_compiler.formats.narrow import Format, IntFormat
from lowfp_compiler.formats.packing import planes
from lowfp_compiler.formats.scaling import ScalePlacement
from lowfp_compiler.formats.wide import F32, I32, U8, unsigned
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values, tidy, widens_exactly
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.kernels.loops import WIDTH
from lowfp_compiler.kernels.matmul.narrow_groups import narrow_groups
from lowfp_compiler.kernels.matmul.panels import PanelLayout, panel_width
from lowfp_compiler.kernels.matmul.tiling import best_dot_kernel
from lowfp_compiler.passes.schedule._pruned_weights import room_for_nonzeros, without_zeros
from lowfp_compiler.passes.schedule._tied_tables import share_with_tables, table_sources
from lowfp_compiler.runtime.abi import PAGE_BYTES
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import GRIDS, Part, Parts, QuantizedSpec, Spec


@dataclass(frozen=True)
class PackWeights(CompilerPass):
    """Panels are K-major, in the layout of the target's dot kernel. A code takes as many bits as its format has.

    With `page_bytes`, a panel that has scales is cut along K into pages, each with the scales that its values need.
    A matmul that is to `compress_zeros` keeps only a bitmap and its other codes, if that takes fewer bytes.
    An embedding table that is tied to a matmul's weights is read from their panels.
    All that belongs to one expert of a routed matmul goes into one record.
    """

    name = "pack-weights"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.CONVOLUTIONS))
    page_bytes: int | None = None
    target: str = "host"

    def transform(self, program: Program) -> None:
        graph = program.main
        builder, constant = Builder(graph), constant_values(graph)
        tables = table_sources(graph, constant)
        room = {} if self.page_bytes else room_for_nonzeros(program, constant)
        for matmul in graph.all(lowfp.ScaledMatmulOp):
            matmul.compress_zeros = False
            if matmul.operands[1] in constant and matmul.operand_specs[1].size != 0:
                builder.move_to(matmul)
                _join_last_scales(builder, matmul, constant)
                weights, placement = builder.operands(matmul)[1], matmul.scales[1]
                if narrow_groups(matmul):
                    matmul.operands[1] = _side_by_side(weights).value
                    continue
                if matmul.convolves and placement != ScalePlacement.OPERAND:
                    matmul.finite_weights = not _may_be_infinite(weights, program)
                is_paged = self.page_bytes and placement != ScalePlacement.NONE
                dot = best_dot_kernel(matmul, find_target(self.target))
                layout = dot.panel_layout
                if layout.coding is Coding.RANKED and _may_be_infinite(weights, program):
                    layout = PanelLayout()
                if is_paged:
                    packed = _in_pages(weights, self.page_bytes or 0, placement)
                else:
                    packed = _packed(weights, layout, dot.best_panel_width)
                is_shared = not is_paged and share_with_tables(weights, packed, tables)
                if matmul in room and not is_shared:
                    packed = without_zeros(packed, room[matmul])
                matmul.operands[1] = (_in_records(packed) if matmul.routed else packed).value
        tidy(graph)


def _join_last_scales(builder: Builder, matmul: lowfp.ScaledMatmulOp, constant: set[SSAValue]) -> None:
    """Multiplies the weights' scales by the activations' one constant scale, as the epilogue would for each row."""
    left, right = builder.operands(matmul)[:2]
    if matmul.scales != (ScalePlacement.EPILOGUE,) * 2 or not isinstance(left.op, lowfp.AssembleOp):
        return
    specs, parts = (left.quantized, right.quantized), left.parts()
    is_plain = all(spec.scale is F32 and not (spec.nested or spec.global_scale) for spec in specs)
    if is_plain and parts.scales.spec.size == 1 and left.op.parts.scales in constant:
        scales = parts.pop(Part.SCALES).reshape() * right.parts().scales
        matmul.operands[0] = (left.with_parts(parts, scale=None) if left.quantized.zero_point else parts.codes).value
        matmul.operands[1] = right.with_parts(right.parts() | {Part.SCALES: scales}).value
        matmul.scales = ScalePlacement.NONE, ScalePlacement.EPILOGUE


def _may_be_infinite(weights: Tensor, program: Program) -> bool:
    """False if the codes are integers, or come from a saturating cast or from a stored weight that has no infinity."""
    codes = weights.parts().codes
    op = nn.producer(codes.value, behind=lambda op: op.has_trait(nn.LinearView) or widens_exactly(op))
    element = op.spec.element
    if isinstance(element, IntFormat):
        return False
    if isinstance(op, nn.WeightOp) and op.named in program.weights:
        return not are_finite(in_pieces(program.weights[op.named]), element)
    return not (isinstance(op, lowfp.EncodeOp) and op.saturate)


def _packed(weights: Tensor, layout: PanelLayout | None = None, width: int | None = None) -> Tensor:
    def grid(part: Tensor) -> Tensor:
        return _packed(part) if part.shape[-1] == weights.shape[-1] else part

    return weights.with_parts(weights.parts().mapped(lambda codes: _in_panels(codes, width, layout), grid))


def _side_by_side(weights: Tensor) -> Tensor:
    """The matrices of narrow groups share one wide panel, as their columns share vectors."""
    (groups, depth, columns), parts = weights.shape, weights.parts()
    width = dims.evaluate(dims.round_up(groups * columns + WIDTH, WIDTH), {})
    panels = _in_panels(parts.codes.move_axis(0, 1).reshape(depth, groups * columns), width)
    return weights.with_parts(parts | {Part.CODES: panels.reshape(depth, groups, columns).move_axis(1, 0)})


def _in_panels(matrix: Tensor, width: int | None = None, layout: PanelLayout | None = None) -> Tensor:
    builder, element, (*batch, depth, columns) = matrix.builder, matrix.element, matrix.shape
    width, (interleave, coding) = width or panel_width(columns), layout or PanelLayout()
    count, rows = dims.ceil_div(columns, width), dims.ceil_div(depth, interleave)
    # E8M0's code 0 is a subnormal float32, and a multiplication by one takes a hundred times as long on some CPUs.
    code = E8M0.values.index(1) if element == E8M0 else 0
    fill = builder.constant(code, U8).bitcast(element) if isinstance(element, Format) else 0
    padded = matrix.pad(-1, 0, count * width - columns, fill).pad(-2, 0, rows * interleave - depth, fill)
    if interleave == 1:
        panels = padded.reshape(*batch, rows, count, width).move_axis(-2, -3)
    else:
        split = padded.reshape(*batch, rows, interleave, count, width).move_axis(-2, -4)
        panels = split.move_axis(-2, -1).reshape(*batch, count, rows, width * interleave)
    stored = panels if coding is Coding.OWN else _recoded(panels, coding)
    bits = element.bits if isinstance(element, Format) and width > 1 else 8
    stored = stored if bits == 8 else _in_planes(stored.bitcast(U8), bits)
    return builder.emit(lowfp.UnpackOp, stored, spec=matrix.spec, bits=bits, interleave=interleave, coding=coding)


def _in_planes(numbers: Tensor, bits: int) -> Tensor:
    pieces = []
    for plane in planes(bits, dims.evaluate(numbers.shape[-1], {})):
        fields = numbers >> plane.low if plane.low else numbers
        fields = fields if plane.low + plane.width == bits else fields & plane.mask
        runs = [fields.slice(-1, number * plane.size, plane.size) for number in range(len(plane.shifts))]
        pieces.append(reduce(or_, map(Tensor.__lshift__, runs[1:], plane.shifts[1:]), runs[0]))
    return numbers.builder.concat(pieces, -1)


def _recoded(codes: Tensor, coding: Coding) -> Tensor:
    """The number that stands for each code."""
    format = codes.element
    assert isinstance(format, Format)
    if isinstance(format, IntFormat):
        return codes.bitcast(U8) ^ format.sign_bit * format.is_signed
    if coding is Coding.OFFSET:
        return ((codes.widened() - format.lowest) * (1 / format.step)).cast(U8)
    # Within a tier of equal precision, the rank grows in step with the bits of a float32.
    magnitude, ascending = abs(codes.widened()), [format.values[code] for code in format.ladder]
    rank = codes.builder.constant(0, I32)
    for exponent, precision in format.tiers:
        above = (magnitude.bitcast(I32) - ((exponent + 127) << 23)) >> (23 - precision)
        rank = (magnitude >= 2.0**exponent).select(above + ascending.index(2.0**exponent), rank)
    return magnitude.is_nan().select(format.sign_bit - 1, rank).cast(U8) | (codes.bitcast(U8) & format.sign_bit)


def _in_pages(weights: Tensor, page_bytes: int, placement: ScalePlacement) -> Tensor:
    # Nested parts stay as they are if each matrix and column has its own.
    is_nested = all(size == 1 for level in weights.quantized.levels for size in (*level.block[:-2], level.block[-1]))
    weights = (
        weights if is_nested and weights.quantized.offset in (None, weights.quantized.nested) else weights.flattened()
    )
    builder, spec, parts = weights.builder, weights.quantized, weights.plain_parts()
    depth, columns = dims.concrete(spec.shape[-2:], {})
    width, across = panel_width(columns), spec.block[-1] or columns
    # A panel has one scale for all its columns, or else one for each.
    shared = width if not spec.nested and (across >= columns or across % width == 0) else 1
    views, blocks = Parts({Part.CODES: _in_panels(parts.codes)}), _steps_served(spec, depth)
    for name in [name for name in blocks if name != Part.CODES]:
        grid = parts[name].repeat(-1, dims.evaluate(dims.ceil_div(across, shared), {}), dims.ceil_div(columns, shared))
        # Matrices of a stack may share their scales, but the pages of each hold a copy.
        for axis, matrices in enumerate(spec.block[:-2]):
            grid = grid.repeat(axis, matrices or 1, spec.shape[axis])
        views[name] = _in_panels(grid.broadcast_to((*spec.shape[:-2], *grid.shape[-2:])), width // shared)
    panels = {name: view.operands[0] for name, view in views.items()}

    def rows_held(name: str, tile: int) -> int:
        return rows_in_a_page(tile, blocks[name], dims.evaluate(panels[name].shape[-2], {}))

    def spans(tile: int) -> list[range]:
        """The bytes of each part within a page. It starts at a whole element, wherever the codes before it end."""
        found = [range(0)]
        for name, panel in panels.items():
            size = panel.element.storage.itemsize
            start = found[-1].stop + -found[-1].stop % size
            found.append(range(start, start + rows_held(name, tile) * dims.evaluate(panel.shape[-1], {}) * size))
        return found[1:]

    tiles = range(1, min(depth, page_bytes) + 1)
    tile = max((tile for tile in tiles if spans(tile)[-1].stop <= page_bytes), default=0)
    if not tile:
        raise builder.error(f"a page of {page_bytes} bytes cannot hold one row of a panel with its scales")
    firsts = (builder.iota(dims.ceil_div(depth, tile)) * tile).unsqueeze(1)
    held, starts = [], [span.start for span in spans(tile)]
    for (name, panel), (start, stop) in zip(panels.items(), pairwise([*starts, page_bytes]), strict=True):
        rows = (firsts / blocks[name] + builder.iota(rows_held(name, tile))).minimum(panel.shape[-2] - 1)
        part = _bytes_of(panel.gather(rows, -2)).reshape(*panel.shape[:-2], firsts.shape[0], -1)
        held.append(part.pad(-1, 0, stop - start - part.shape[-1]))
    pages = builder.concat(held, -1)
    for (name, panel), start in zip(panels.items(), starts, strict=True):
        # A scale that is not on the operand is needed only once its block has been summed.
        late = name not in (Part.CODES, Part.ZERO_POINTS) and placement != ScalePlacement.OPERAND
        settings = {"tile": tile, "block": blocks[name], "start": start, "late": late}
        parts[name] = builder.like(views[name].op, builder.emit(lowfp.UnpageOp, pages, spec=panel.spec, **settings))
    return builder.from_plain_parts(replace(spec, block=(*(1,) * (spec.rank - 2), spec.block[-2], shared)), parts)


def _steps_served(spec: QuantizedSpec, depth: int, steps: int = 1) -> dict[str, int]:
    """For each plain part but a global scale, how many steps of K one of its rows serves."""
    found: dict[str, int] = {Part.CODES: steps}
    steps = steps * spec.block[-2] if spec.block[-2] else depth
    for name, part in spec.parts.items():
        if isinstance(part, QuantizedSpec):
            found |= {f"{name}.{inner}": each for inner, each in _steps_served(part, depth, steps).items()}
        elif name in GRIDS:
            found[name] = steps
    return found


def _in_records(stack: Tensor) -> Tensor:
    """The same packed stack, read from one record for each expert. A record of a page or more is whole pages."""
    builder, experts = stack.builder, stack.shape[0]

    def stored(part: Tensor) -> list[Tensor]:
        if isinstance(part.spec, QuantizedSpec):
            return [x for each in part.parts().values() for x in stored(each)]
        return stored(part.operands[0]) if part.op.has_trait(nn.PackedView) else [part]

    def viewed(part: Tensor) -> Tensor:
        if isinstance(part.spec, QuantizedSpec):
            return part.with_parts(part.parts().mapped(viewed))
        if part.op.has_trait(nn.PackedView):
            return builder.like(part.op, viewed(part.operands[0]))
        return fields.get(part.value, part)

    own = {x.value: x for x in stored(stack) if x.shape[:1] == (experts,)}
    *starts, size = field_starts([x.spec for x in own.values()])
    spec = Spec((experts, dims.round_up(size, PAGE_BYTES) if size > PAGE_BYTES else size), U8)
    records = builder.emit(lowfp.RecordsOp, *own.values(), spec=spec)
    fields = {
        value: builder.emit(lowfp.FieldOp, records, spec=x.spec, start=start)
        for (value, x), start in zip(own.items(), starts, strict=True)
    }
    return viewed(stack)


def _bytes_of(x: Tensor) -> Tensor:
    """Each element as its bytes, the lowest first, along a new last axis."""
    bits = unsigned(8 * x.element.storage.itemsize)
    return (x.bitcast(bits).unsqueeze(-1) >> (x.builder.iota(bits.bits // 8) * 8).cast(bits)).cast(U8)
