"""Quantizes rows into the messages that ranks send each other.

for (row, piece of the row) in the task's share:
    for block in piece:
        for strip in block: amax = max(amax, abs(x))
        store the scale for amax
        for strip in block: store encode(x / scale)
"""

import math
from collections.abc import Callable

from lowfp_compiler.codegen.code import Code, Pointer, Val, Variable
from lowfp_compiler.dialects import collectives
from lowfp_compiler.formats.catalog import E8M0
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.scaling import RuleName
from lowfp_compiler.formats.wide import F32, F64, U8
from lowfp_compiler.kernels.arithmetic import cast, widen
from lowfp_compiler.kernels.codecs.decode import decode
from lowfp_compiler.kernels.codecs.encode import encode
from lowfp_compiler.kernels.loops import WIDTH, Scratch, Strip, UnitLoops, strips
from lowfp_compiler.kernels.memory import memory, store
from lowfp_compiler.kernels.rows import PIECE
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

# The estimated operations to quantize one element, used to choose the number of tasks.
WORK = 8


def write_blocks(
    code: Code,
    op: collectives.ToWireOp,
    output: Val,
    row: Dim,
    span: tuple[Dim, Dim],
    read: Callable[[Dim, Strip], Val],
) -> None:
    """Quantizes the columns `span` of one row, which must be whole blocks, into the message.

    Each block is read twice: for its amax, and then from L1 to encode it.
    """
    how, size = op.wire.quantizer, op.wire.block
    message = Pointer(output, U8).at(row * op.spec.shape[-1])
    scales = memory(message.at(op.source.shape[-1]).address, how.scale_element)
    with code.chunks(*span, size) as (start, stop):
        largest = Variable(code.constant(0, F32, WIDTH))
        for column, strip in strips(code, start, stop):
            magnitude = abs(read(column, strip))
            largest.set(largest.get().maximum(strip.select(magnitude, 0)))
        stored, scale = _scale(largest.get().fold(Val.maximum), how)
        scales.at(start // size).store(stored)
        for column, strip in strips(code, start, stop):
            codes = encode(read(column, strip).splat(WIDTH) / scale, F32, how.element, how.round)
            store(message, column + code.lane(WIDTH), codes, strip)


def _scale(amax: Val, how: Quantizer) -> tuple[Val, Val]:
    """Returns a block's scale in its storage type, and the float32 value of that."""
    rule, element = how.rule, how.scale_element
    if rule.name == RuleName.MX:
        code = encode(amax.cast(F64) / 2.0**rule.target_exponent, F64, E8M0, Rounding(RoundingMode.TOWARD_ZERO))
        scale = decode(code, E8M0)
    else:
        scale = amax.eq(0).select(1.0, amax / rule.target)
    scale = (amax < math.inf).select(scale.clamp(element.smallest, element.largest), math.nan)
    if isinstance(element, Format):
        stored = encode(scale, F32, element, Rounding(RoundingMode.NEAREST_EVEN))
        return stored, decode(stored, element)
    return cast(scale, element), widen(cast(scale, element), element)


class WireLoops(UnitLoops):
    """The loops of a `to_wire` kernel with no matmul. One with a matmul calls `write_blocks` from its own loops."""

    def __init__(self, root: collectives.ToWireOp) -> None:
        self.root, self.scratch, self.summary = root, Scratch(), f"blocks of {root.wire.block}"
        *self.outer, self.columns = root.source.shape
        self.piece = math.ceil(PIECE / root.wire.block) * root.wire.block
        self.pieces = dims.ceil_div(self.columns, self.piece)
        self.divide(dims.product(self.outer) * self.pieces, root.source.size * WORK)

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code, root = emitter.code, self.root
        with code.loop(*self.units_of(code, task)) as unit:
            row = code.materialize(unit // self.pieces)
            start, index = code.materialize(unit - row * self.pieces) * self.piece, dims.split_index(row, self.outer)

            def read(column: Dim, strip: Strip) -> Val:
                return emitter.read(root.operands[0], (*index, column + code.lane(WIDTH)), strip)

            write_blocks(code, root, output, row, (start, dims.minimum(start + self.piece, self.columns)), read)
