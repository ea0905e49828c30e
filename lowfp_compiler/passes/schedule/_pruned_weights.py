"""Stores the 8-bit codes of a pruned layer as a bitmap and the codes that are not zero.

The result keeps its bits. A negative zero becomes zero, but a sum that starts from zero cannot tell them apart.
"""

from collections import defaultdict

import numpy as np
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.packed import GROUP
from lowfp_compiler.files.mapping import in_pieces
from lowfp_compiler.formats.codings import Coding
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import I32, U8, U32, Wide
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.kernels.matmul.panels import panel_width
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Part, QuantizedSpec

# A group has a bit for each byte, and an offset of four bytes.
OVERHEAD = (GROUP // 8 + 4) / GROUP
LEAST_GAIN = 0.05
# A buffer's size is part of its kernel. So that layers still share kernels, sizes are rounded up to a multiple of this
# share of the dense size, and the layers of one shape get at most this many sizes.
SIZE_STEP, MOST_SIZES = 1 / 128, 4


def room_for_nonzeros(program: Program, constant: set[SSAValue]) -> dict[lowfp.ScaledMatmulOp, int]:
    """For each matmul that asks for compression and would gain, how many codes to leave room for."""
    by_shape: dict[object, dict[lowfp.ScaledMatmulOp, int]] = defaultdict(dict)
    for op in program.main.all(lowfp.ScaledMatmulOp):
        if op.compress_zeros and op.operands[1] in constant and _can_be_compressed(op):
            size, weights = dims.evaluate(op.operand_specs[1].size, {}), nn.producer(op.operands[1])
            codes = weights.operands[0] if isinstance(weights, lowfp.AssembleOp) else weights.result
            count, step = _count_nonzeros(codes, program), max(1, int(size * SIZE_STEP))
            padded = size * dims.round_up(op.spec.shape[-1], GROUP) // op.spec.shape[-1]
            if count is not None and count + step + GROUP < dims.evaluate(padded, {}) * (1 - OVERHEAD - LEAST_GAIN):
                by_shape[op.operand_specs[1]][op] = count + -count % step
    room: dict[lowfp.ScaledMatmulOp, int] = {}
    for counts in by_shape.values():
        ascending = sorted(set(counts.values()))
        sizes = ascending[:: -dims.evaluate(dims.ceil_div(len(ascending), MOST_SIZES), {})]
        room |= {op: min(size for size in sizes if size >= count) for op, count in counts.items()}
    return room


def _can_be_compressed(op: lowfp.ScaledMatmulOp) -> bool:
    spec = op.operand_specs[1]
    has_zero_byte = isinstance(spec.element, Format) and spec.element.bits == 8 and spec.element.values[0] == 0
    is_shifted = isinstance(spec, QuantizedSpec) and (spec.zero_point or spec.offset)
    is_plain = (
        len(op.operands) == 2 and panel_width(spec.shape[-1]) == GROUP and 0 < dims.evaluate(spec.size, {}) < 2**31
    )
    return has_zero_byte and is_plain and not is_shifted


def _count_nonzeros(codes: SSAValue, program: Program) -> int | None:
    """At least as many as there are. It follows the codes back to stored weights, through ops that keep a zero zero."""
    op, views, is_reread = nn.producer(codes), [], False
    while not isinstance(op, nn.WeightOp):
        if isinstance(op, nn.TransposeOp | nn.ReshapeOp | nn.SliceOp):
            views.append(op)
        elif nn.is_function(op, "bitcast") and op.source.element.bits == 8:
            is_reread = True
        elif not (isinstance(op, lowfp.EncodeOp) or nn.is_function(op, "cast", "div", "mul") or _selects_zero(op)):
            return None
        op = nn.producer(op.operands[-1 if nn.is_function(op, "select") else 0])
    if op.named not in program.weights:
        return None
    array, element = np.asarray(program.weights[op.named]), op.spec.element
    for view in reversed(views):
        if array.shape != view.source.shape:
            return None
        if isinstance(view, nn.SliceOp):
            start, size = dims.concrete((view.start, view.new_size), {})
            array = array.take(start + view.step * np.arange(size), view.axis)
        elif isinstance(view, nn.TransposeOp):
            array = array.transpose(view.order)
        else:
            array = array.reshape(dims.concrete(view.spec.shape, {}))
    if array.shape != nn.producer(codes).spec.shape:
        return None
    has_two_zeros = element.is_float if isinstance(element, Wide) else element.has_negative_zero
    # In another type, the bits of a negative zero may be a number.
    has_two_zeros &= not is_reread
    mask = (1 << element.bits - has_two_zeros) - 1
    flat = array.ravel("K")
    return sum(int(np.count_nonzero(piece.view(f"u{piece.itemsize}") & mask)) for piece in in_pieces(flat))


def _selects_zero(op: nn.TensorOp) -> bool:
    """Whether it gives zero or else its last operand, as `nan_to_zero` does."""
    return nn.is_function(op, "select") and isinstance(first := op.operands[1].owner, nn.ConstantOp) and not first.value


def without_zeros(packed: Tensor, room: int) -> Tensor:
    """The same packed weights, with the panels of their codes read from a bitmap, offsets and values."""
    parts = packed.parts()
    builder, unpack, format = packed.builder, parts.codes.op, packed.element
    assert isinstance(unpack, lowfp.UnpackOp) and isinstance(format, Format)
    panels, fill = parts.codes.operands[0], unpack.codes.index(0) if unpack.coding is Coding.OFFSET else 0
    numbers = panels.bitcast(U8).reshape(-1, GROUP) ^ fill
    has_two_zeros = format.has_negative_zero and unpack.coding is not Coding.OFFSET
    is_stored = (numbers & format.sign_bit - 1 if has_two_zeros else numbers).ne(0).cast(U8)

    bitmap = (is_stored.reshape(-1, 8, GROUP // 8) << builder.iota(8).cast(U8)).sum(2, keepdims=False)
    offsets = is_stored.sum(1, keepdims=False).cast(I32).scan("add", 0, exclusive=True)
    places = offsets.unsqueeze(1) + is_stored.scan("add", 1, exclusive=True).cast(I32)
    # The zeros all land on the last byte of the padding.
    places = is_stored.ne(0).select(places, room + GROUP - 1).reshape(-1)
    values = builder.constant(0, U8).broadcast_to([room + GROUP]).scatter(places, (numbers * is_stored).reshape(-1))
    whole = builder.emit(lowfp.ExpandOp, values, bitmap, offsets.cast(U32), spec=panels.spec, fill=fill)
    return packed.with_parts(parts | {Part.CODES: builder.like(unpack, whole)})
