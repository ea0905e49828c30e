"""Emits the code for one value of a kernel at a given index, by emitting its operands first.

A view emits nothing, and only rewrites the index. An index is a polynomial in the loop counters and the lane number,
so at a buffer its form shows whether the load is one scalar, a contiguous vector or a gather.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from functools import reduce
from itertools import starmap
from operator import or_
from typing import TypeAlias

from xdsl.ir import SSAValue

from lowfp_compiler.codegen.code import Code, Pointer, Val, Variable, join
from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.packed import GROUP
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.codings import Coding
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.packing import Plane
from lowfp_compiler.formats.wide import BOOL, F32, I32, I64, U8, U32, U64
from lowfp_compiler.ir.rewriting import widens_exactly
from lowfp_compiler.kernels import arithmetic
from lowfp_compiler.kernels.arithmetic import carrier
from lowfp_compiler.kernels.codecs.decode import decode, decode_pairs, shuffled_for_halves
from lowfp_compiler.kernels.codecs.encode import (
    clamped_and_shifted,
    encode,
    low_bits,
    rounds_by_addition,
    shifter,
    uniform,
)
from lowfp_compiler.kernels.codecs.piecewise import piecewise_decoder
from lowfp_compiler.kernels.codecs.requantize import shared_quotient, shifted_quotient
from lowfp_compiler.kernels.codecs.rows import bits_set, expanded, from_plane, from_sextets
from lowfp_compiler.kernels.gathers import gather, reshaped
from lowfp_compiler.kernels.indices import broadcast_index, put, source_index
from lowfp_compiler.kernels.lane_reductions import reduce_across_rows, reduce_along_rows
from lowfp_compiler.kernels.loops import SCALAR, Strip, is_running, lanes_below
from lowfp_compiler.kernels.memory import load, memory
from lowfp_compiler.kernels.tables import look_up_bytes
from lowfp_compiler.runtime.abi import FOUND_NAN, Frame
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape

# Gives a value that the loops have computed already, such as a matmul's sum; None if they have not, at that index.
Supplier: TypeAlias = Callable[[Shape, Strip], Val | None]


class ValueEmitter:
    def __init__(self, code: Code, frame: Pointer, kernel: nn.GraphOp, pointers: dict[SSAValue, Val]) -> None:
        self.code, self.frame, self.pointers = code, frame, pointers
        self.checks = [op for op in kernel.ops if op.can_fail]
        self.suppliers: dict[SSAValue, Supplier] = {}
        # The reductions whose loops are written out.
        self.unrolled: set[nn.ReduceOp] = set()
        # 1 in every other iteration of a loop. Weights that were read last are then read first, from the cache.
        self.runs_backward: Dim = 0

    def fork(self) -> "ValueEmitter":
        """An emitter into the same code, whose pointers and suppliers can change without changing this one's."""
        other = copy(self)
        other.pointers, other.suppliers = dict(self.pointers), dict(self.suppliers)
        return other

    def unless_stopped(self) -> AbstractContextManager[None]:
        """Goes around a piece of a long loop, so that Ctrl-C ends a task early."""
        return self.code.when(is_running(self.frame))

    def report_index(self, op: nn.TensorOp, index: Val, size: Val) -> None:
        """Fails the call, because `index` is outside an axis of `size`."""
        self.frame.at(Frame.FAILED_CHECK).store(self.checks.index(op) + 1)
        self.frame.at(Frame.BAD_INDEX).store(index)
        self.frame.at(Frame.AXIS_SIZE).store(size)

    def checked_index(self, op: nn.TensorOp, given: Val, length: Dim, strip: Strip) -> tuple[Val, Val]:
        """An index counted from the start of its axis, and whether it is in range. If it is not, the call fails."""
        size = self.code.dim(length)
        position = given if isinstance(op, nn.GatherOp) and not op.wraps else (given < 0).select(given + size, given)
        in_range = position.bitcast(U64) < size.bitcast(U64)
        failed = strip.only(~in_range)
        with self.code.when(failed.any()):
            self.report_index(op, failed.select(given, I64.lowest).fold(Val.maximum), size)
        return position, in_range

    def _rounded_operand(self, op: lowfp.EncodeOp, index: Shape, strip: Strip) -> Val:
        """What `op` rounds. If it refuses NaN and a lane has one, the call fails."""
        given = self.read(op.operands[0], index, strip)
        if op.refuses_nan:
            is_nan = self.read_number(op.operands[0], index, strip).is_nan()
            with self.code.when(strip.only(is_nan).any()):
                self.frame.at(Frame.FAILED_CHECK).store(self.checks.index(op) + 1)
                self.frame.at(Frame.AXIS_SIZE).store(FOUND_NAN)
        return given

    def _shifted(self, op: lowfp.EncodeOp, format: Format, index: Shape, strip: Strip) -> Val:
        """A float32 with the integer code in its low bits."""
        quotient = shared_quotient(op) if self.code.target.has_fma and strip.width > 1 and not op.refuses_nan else None
        if quotient is None:
            return clamped_and_shifted(self._rounded_operand(op, index, strip), format)
        numbers = [self.read(each, (0,) * spec_of(each).rank) for each in quotient.numbers]
        return shifted_quotient(format, self.read(quotient.dividend, index, strip), *numbers)

    @contextmanager
    def lanes_where(self, condition: Val, strip: Strip) -> Iterator[Strip]:
        """Gives the lanes in which `condition` holds. The code inside is skipped if there are none."""
        lanes = strip.where(condition) if condition.width > 1 else strip
        with self.code.when(lanes.mask.any() if lanes.mask is not None and condition.width > 1 else condition):
            yield lanes

    def supply(self, value: SSAValue, known: Val) -> None:
        """From now on, reading `value` gives `known`. The caller must read it only at the index that `known` is for."""
        self.suppliers[value] = lambda index, strip: known

    def place(self, value: SSAValue, index: Shape) -> tuple[Pointer, Dim] | None:
        """The buffer and the offset of an element, if `value` is only a view of a buffer."""
        op = nn.producer(value)
        if isinstance(op, nn.InputOp) and value in self.pointers:
            return memory(self.pointers[value], op.spec.element), dims.flat_index(index, op.spec.shape)
        if isinstance(op, nn.ViewOp) and op.has_trait(nn.LinearView):
            return self.place(op.operands[0], source_index(op, index))
        return self.place(op.operands[0], index) if widens_exactly(op) or nn.is_function(op, "bitcast") else None

    def read(self, value: SSAValue, index: Shape, strip: Strip = SCALAR) -> Val:
        """A scalar if every lane has the same value. Half floats and narrow formats come as their bits."""
        if (supplier := self.suppliers.get(value)) and (supplied := supplier(index, strip)) is not None:
            return supplied
        lanes = strip if self.code.varies(*index) else SCALAR
        return self.code.once((value, index, lanes), lambda: self._compute(nn.producer(value), index, lanes))

    def read_number(self, value: SSAValue, index: Shape, strip: Strip = SCALAR) -> Val:
        """As `read`, but half floats and narrow formats come as float32."""
        op, element = value.owner, spec_of(value).element
        if not isinstance(element, Format):
            return arithmetic.widen(self.read(value, index, strip), element)
        if value in self.suppliers:
            return decode(self.read(value, index, strip), element)
        if isinstance(op, lowfp.EncodeOp) and op.source.element is F32 and rounds_by_addition(element, op.round):
            # Encoding and decoding again never leaves float32.
            return self._shifted(op, element, index, strip) - shifter(F32)
        if isinstance(op, lowfp.UnpackOp) and op.interleave == 1 and self._is_whole_panel(op, index, strip):
            if op.bits == 4 and op.coding is Coding.OWN:
                return decode_pairs(self.stored_row(op, index), element)
            if decoder := piecewise_decoder(self.code.target, element, op.coding, op.width):
                return decoder(shuffled_for_halves(self.stored_row(op, index)))
        # Packed weights were checked for NaN once, when they were packed.
        return decode(self.read(value, index, strip), element, may_be_nan=not isinstance(op, lowfp.UnpackOp))

    def stored_row(self, op: lowfp.UnpackOp, index: Shape, start: int = 0, size: int | None = None) -> Val:
        """The row of a panel that holds the element at `index`, or a part of that row, just as it is stored."""
        size = size or dims.evaluate(op.source.shape[-1], {})
        row = (*index[:-2], index[-1] // op.width, index[-2] // op.interleave)
        return self.read(op.operands[0], (*row, start + self.code.lane(size)), Strip(size))

    def stored_numbers(self, op: lowfp.UnpackOp, index: Shape) -> Val:
        """As `stored_row`, with a byte for each number."""
        stored = {plane: self.stored_row(op, index, plane.start, plane.size) for plane in op.planes}
        return from_sextets(*stored.values()) if op.bits == 6 else reduce(or_, starmap(from_plane, stored.items()))

    def first_stored(self, op: lowfp.ExpandOp, group: Dim, strip: Strip = SCALAR) -> Val:
        """Where a group's stored bytes begin. It is kept in bounds, whatever the offsets say."""
        offset = self.read(op.operands[2], (group,), strip).cast(I64)
        return offset.minimum(dims.evaluate(op.source.size, {}) - GROUP)

    def _expand(self, op: lowfp.ExpandOp, index: Shape, strip: Strip) -> Val:
        code, flat = self.code, dims.flat_index(index, op.spec.shape)
        values, bitmap = Pointer(self.pointers[op.operands[0]], U8), Pointer(self.pointers[op.operands[1]], U64)
        first = flat - code.lane(strip.width)
        if strip.mask is None and not (strip.width % GROUP or code.varies(first) or dims.multiple(first) % GROUP):
            groups = [first // GROUP + number for number in range(strip.width // GROUP)]
            found = join([expanded(values.at(self.first_stored(op, each)), bitmap.at(each)) for each in groups])
        else:
            word, bit = load(bitmap, flat // GROUP, strip), code.as_val(1, U64) << code.dim(flat % GROUP).bitcast(U64)
            place = self.first_stored(op, flat // GROUP, strip) + bits_set(word & (bit - 1))
            found = (word & bit).ne(0).select(values.at(place).load(), 0)
        return found ^ op.fill if op.fill else found

    def _is_whole_panel(self, op: lowfp.UnpackOp, index: Shape, strip: Strip) -> bool:
        return strip.width == op.width and index[-1] % op.width == self.code.lane(op.width)

    def _compute(self, op: nn.TensorOp, index: Shape, strip: Strip) -> Val:
        code, element = self.code, op.spec.element
        match op:
            case nn.InputOp() | lowfp.FieldOp() if op.result in self.pointers:
                stored = load(memory(self.pointers[op.result], element), dims.flat_index(index, op.spec.shape), strip)
                return stored.cast(carrier(element))
            case nn.ConstantOp():
                return code.constant(op.value, carrier(element))
            case nn.SizeOp():
                return code.dim(op.value)
            case nn.IotaOp():
                return code.dim(index[0])
            case lowfp.DecodeOp():
                return self.read_number(op.operands[0], index, strip)
            case nn.FunctionOp():
                operands = [self.read(x, broadcast_index(index, spec_of(x).shape), strip) for x in op.operands]
                return arithmetic.apply(op.function, operands, op.operand_specs[-1].element, element)
            case nn.MaskOp():
                scores, keys, own = (self.read(x, broadcast_index(index, spec_of(x).shape), strip) for x in op.operands)
                # Positions fit 32 bits, in which a key after the query is very far behind it.
                behind = (own.cast(I32) - keys.cast(I32)).bitcast(U32)
                return (behind < min(op.window or 2**31, 2**31)).select(scores, -math.inf)
            case lowfp.EncodeOp():
                assert isinstance(element, Format)
                if op.source.element is F32 and rounds_by_addition(element, op.round):
                    return low_bits(self._shifted(op, element, index, strip), element)
                given, key = self._rounded_operand(op, index, strip), op.key
                draw = uniform(self.read(key, ()), code.dim(dims.flat_index(index, op.spec.shape))) if key else None
                return encode(given, op.source.element, element, op.round, draw)
            case nn.ReduceOp():
                return (reduce_along_rows if op.is_along_rows else reduce_across_rows)(self, op, index, strip)
            case nn.LookupOp() if op.operands[0] in self.pointers:
                table = Pointer(self.pointers[op.operands[0]], U8)
                return look_up_bytes(table, self.read(op.operands[1], index, strip))
            case nn.PadOp():
                return self._piecewise(op, [(op.operands[0], op.before)], self.read(op.operands[1], ()), index, strip)
            case nn.ConcatOp():
                pieces = list(zip(op.operands, op.starts, strict=True))
                return self._piecewise(op, pieces, code.constant(0, carrier(element)), index, strip)
            case nn.GatherOp():
                return gather(self, op, index, strip)
            case nn.ReshapeOp():
                return reshaped(self, op, index, strip)
            case lowfp.UnpackOp():
                return self._unpack(op, index, strip)
            case lowfp.ExpandOp() if all(operand in self.pointers for operand in op.operands):
                return self._expand(op, index, strip)
            case lowfp.UnpageOp() if op.operands[0] in self.pointers:
                return load(self.row_in_pages(op, index[:-1]).of(carrier(element)), index[-1], strip)
            case nn.ViewOp() if not op.has_trait(nn.PackedView):
                return self.read(op.operands[0], source_index(op, index), strip)
        raise LowfpError(f"{op.name} cannot be computed at its place in this kernel")

    def row_in_pages(self, op: lowfp.UnpageOp, index: Shape) -> Pointer:
        if self.code.varies(*index):
            raise LowfpError(f"{op.name} is read one row at a time, as the weights of a matmul are")
        *panel, row = index
        last = op.source.shape[-2] - 1
        page = dims.minimum(((row + 1) * op.block - 1) // op.tile, last) if op.late else row * op.block // op.tile
        within = op.start + (row - page * op.tile // op.block) * op.row_bytes
        return Pointer(self.pointers[op.operands[0]], U8).at(dims.flat_index((*panel, page, within), op.source.shape))

    def _piecewise(
        self, op: nn.PadOp | nn.ConcatOp, pieces: Sequence[tuple[SSAValue, Dim]], fill: Val, index: Shape, strip: Strip
    ) -> Val:
        result = Variable(fill.splat(strip.width))
        for piece, start in pieces:
            position, size = index[op.axis] - start, spec_of(piece).shape[op.axis]
            tests = [] if dims.at_least(0, start) else [self._is_not_negative(position, strip)]
            if not dims.at_least(start + size, op.new_size):
                tests.append(~self._is_not_negative(position - size, strip))
            if size != 0:
                inside = reduce(Val.__and__, tests, self.code.constant(1, BOOL))
                if isinstance(op, nn.PadOp) and inside.width == 1:
                    inside = self.code.expect(inside, True)
                self.read_where(inside, result, piece, put(index, op.axis, position), strip)
        return result.get()

    def _is_not_negative(self, position: Dim, strip: Strip) -> Val:
        """`position >= 0`, as one scalar if the lanes of a vector never straddle zero."""
        code, position = self.code, dims.without_small_terms(position, strip.width)
        if code.varying_part(position) != code.lane(strip.width):
            return code.dim(position) >= 0
        # Lanes of 32 bits take half as many comparisons as an index's 64.
        return ~lanes_below(code, dims.maximum(code.lane(strip.width) - position, 0), strip.width)

    def read_where(self, condition: Val, result: Variable, value: SSAValue, index: Shape, strip: Strip) -> None:
        with self.lanes_where(condition, strip) as lanes:
            result.set(condition.select(self.read(value, index, lanes), result.get()))

    def _unpack(self, op: lowfp.UnpackOp, index: Shape, strip: Strip) -> Val:
        code, (*batch, k, column) = self.code, index
        row, place = (*batch, column // op.width, k // op.interleave), column % op.width * op.interleave
        place = place + k % op.interleave

        def bits_in(plane: Plane) -> Val:
            byte = self.read(op.operands[0], (*row, plane.start + place % plane.size), strip)
            field = (byte >> code.dim(place // plane.size * plane.width).cast(U8)) & plane.mask
            return field << plane.low if plane.low else field

        if op.bits not in (4, 8) and op.interleave == 1 and self._is_whole_panel(op, index, strip):
            stored = self.stored_numbers(op, index)
        elif op.bits < 8:
            stored = reduce(or_, map(bits_in, op.planes))
        else:
            # A panel is padded to its full width, so it needs no mask.
            lanes = Strip(op.width) if self._is_whole_panel(op, index, strip) else strip
            stored = self.read(op.operands[0], (*row, place), lanes)
        if op.coding is Coding.OWN:
            return stored
        return code.table(bytes(op.codes).ljust(256, b"\0"), U8).at(stored.cast(I64)).load()
