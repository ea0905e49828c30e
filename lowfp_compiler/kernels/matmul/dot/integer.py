"""What all integer dot products share: operands as bytes, and the terms that take offsets and zero points out again.

An instruction takes bytes of one signedness, so an element a of a row is packed as a' = a + offset, and its zero point
becomes za' likewise. The same goes for w in a column. Over a run of n products,

    sum (a - za)(w - zw)  =  sum a'w'  -  zw' * sum a'  -  za' * (sum w' - n * zw')

The last two terms start the sum. They may wrap around, since the true sum fits.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from lowfp_compiler.codegen.code import Pointer, Val, Variable
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.catalog import INT8, S1P2, UINT8
from lowfp_compiler.formats.codings import Coding, in_steps
from lowfp_compiler.formats.narrow import Format, IntFormat
from lowfp_compiler.formats.scaling import ScalePlacement
from lowfp_compiler.formats.wide import F32, I8, I16, I32, U8, Wide
from lowfp_compiler.kernels.loops import SCALAR, Strip, strips
from lowfp_compiler.kernels.matmul.dot.base import PanelRun, Terms, VectorDot
from lowfp_compiler.kernels.matmul.operand import MatmulOperand
from lowfp_compiler.kernels.matmul.panels import PanelLayout
from lowfp_compiler.kernels.tables import lookup
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes.dims import Dim, Shape
from lowfp_compiler.shapes.spec import Part

# Bytes are summed in this many 16-bit lanes, which hold any run that the loops make.
SUM_LANES = 32
# No loop cuts a span that is at most this long, so such a span begins exactly once.
UNCUT_SPAN = 32


class IntegerDot(VectorDot):
    group = 4
    element: Wide = I8
    # Whether the instruction multiplies unsigned by signed bytes, rather than signed by signed.
    mixes_signs: ClassVar[bool] = True
    # The type that sums wrap in. A 32-bit lane may hold two of them.
    wraps_in: ClassVar[Wide] = I32

    @abstractmethod
    def is_on_target(self) -> bool: ...

    def is_usable(self) -> bool:
        def suits(operand: MatmulOperand) -> bool:
            format = operand.spec.element
            # A zero point has to hold for a whole span.
            is_steady = not operand.block_depth or operand.placement is ScalePlacement.PER_BLOCK
            return isinstance(format, Format) and in_steps(format) is not None and is_steady

        return self.op.accumulator is Accumulator.I32 and suits(self.left) and suits(self.right) and self.is_on_target()

    @property
    def variant(self) -> str:
        terms = [*self.row_term_names, "by", *self.column_term_names]
        terms += [str(self.offset(operand)) for operand in (self.left, self.right)]
        shift = f"{-math.log2(self.unit):.0f}{'f' if self._float_start else ''}"
        return "_".join([self.name, *terms, shift]).replace("-", "_")

    # Operands

    def steps_of(self, operand: MatmulOperand) -> tuple[int, ...]:
        """The integer that each code stands for."""
        format = operand.spec.element
        assert isinstance(format, Format)
        return in_steps(format) or ()

    @property
    def unsigned_operand(self) -> MatmulOperand | None:
        """The operand whose bytes the instruction takes as unsigned."""
        return self.right if self.mixes_signs else None

    def offset(self, operand: MatmulOperand) -> int:
        """What is added to an operand's integers, so that they fit the instruction's bytes."""
        steps = self.steps_of(operand)
        return -min(steps) if operand is self.unsigned_operand else -128 * (max(steps) > 127)

    @property
    def panel_layout(self) -> PanelLayout:
        if any(period % self.group for period in (*self.op.periods, self.right.micro_depth)):
            return PanelLayout()
        steps = self.steps_of(self.right)
        format = self.right.spec.element
        keeps_its_size = isinstance(format, Format) and max(steps) - min(steps) < 2**format.bits
        is_offset = keeps_its_size and self.offset(self.right) == -min(steps)
        return PanelLayout(self.group, Coding.OFFSET if is_offset else Coding.OWN)

    @property
    def _has_its_layout(self) -> bool:
        return self.right.layout == self.panel_layout != PanelLayout()

    @property
    def reads_panels_in_place(self) -> bool:
        steps = self.steps_of(self.right)
        is_ready = self.right.layout.coding is Coding.OFFSET or (min(steps), self.offset(self.right)) == (-128, 0)
        is_plain_bytes = self.element is I8 and self.right.is_stored_as_bytes
        return self._has_its_layout and is_plain_bytes and is_ready

    def takes_as_stored(self, operand: MatmulOperand) -> bool:
        return self.element is I8 and operand.spec.element in (INT8, UINT8) and self.offset(operand) == 0

    def _from_codes(self, operand: MatmulOperand, codes: Val) -> Val:
        format, offset = operand.spec.element, self.offset(operand)
        if isinstance(format, IntFormat):
            sign = format.sign_bit * format.is_signed
            packed = (codes ^ sign) + (offset - sign) % 256
        else:
            packed = lookup([(step + offset) % 256 for step in self.steps_of(operand)], codes, U8)
        return packed.bitcast(U8 if max(self.steps_of(operand)) + offset > 127 else I8).cast(self.element)

    def pack(self, operand: MatmulOperand, emitter: ValueEmitter, index: Shape, strip: Strip) -> Val:
        return self._from_codes(operand, operand.codes(emitter, index, strip))

    def padding(self, emitter: ValueEmitter, index: Shape) -> Val:
        return self._zero(self.left, emitter, index, SCALAR).cast(self.element)

    def column_words(self, run: PanelRun) -> Callable[[Dim], Val]:
        if not self._has_its_layout:
            return super().column_words(run)

        def words(k: Dim) -> Val:
            stored = self.right.stored(run.emitter, run.at(k))
            if self.right.merges:
                return self._doubled(stored, self.right.micro_exponents(run.emitter, run.at(k), run.strip))
            if self.right.layout.coding is Coding.OFFSET:
                return stored.bitcast(I8).cast(self.element).bitcast(self.word)
            return self._from_codes(self.right, stored).bitcast(self.word)

        return words

    def _doubled(self, codes: Val, micro_exponents: list[Val]) -> Val:
        """A word's codes share their micro-exponents. With an offset that doubles too, none carries into the next."""
        steps = in_steps(S1P2) or ()
        offset, ones = max(steps), codes.code.constant(1, self.element, self.group).bitcast(self.word)
        words = lookup([step + offset for step in steps], codes, U8).bitcast(I8).cast(self.element).bitcast(self.word)
        for doubles in micro_exponents:
            words, offset = words + doubles.select(words, ones * offset), 2 * offset
        return (words.bitcast(self.element) + (self.offset(self.right) - offset)).bitcast(self.word)

    # Terms. A zero that is the same everywhere is multiplied into the other side's sum, and needs no term of its own.

    def _zero(self, operand: MatmulOperand, emitter: ValueEmitter, index: Shape, strip: Strip) -> Val:
        """The packed element that stands for zero."""
        points, offset = operand.zero_points(emitter, index, strip), emitter.code.constant(self.offset(operand), I32)
        return offset if points is None else points.cast(I32) + offset

    def _term_names(self, own: MatmulOperand, other: MatmulOperand) -> tuple[str, ...]:
        needs_sum = Part.ZERO_POINTS in other.parts or self.offset(other) != 0
        return tuple(name for name, is_needed in (("sum", needs_sum), ("zero", own.has_many_zeros)) if is_needed)

    @property
    def row_term_names(self) -> tuple[str, ...]:
        return self._term_names(self.left, self.right)

    @property
    def column_term_names(self) -> tuple[str, ...]:
        return self._term_names(self.right, self.left)

    def _in_each_sum(self, number: Val) -> Val:
        """A number, repeated for each of the sums that a lane holds."""
        return number if self.wraps_in is I32 else (number & 0xFFFF) * 0x10001

    def _wrapping(self, function: str, left: Val, right: Val) -> Val:
        width = max(left.width, right.width)
        return left.apply(function, *(x.splat(width).bitcast(self.wraps_in) for x in (left, right))).bitcast(I32)

    def _terms(
        self, emitter: ValueEmitter, own: MatmulOperand, other: MatmulOperand, total: Val | None, zero: Val
    ) -> dict[str, Val]:
        terms = {"zero": self._in_each_sum(-zero)} if own.has_many_zeros else {}
        if total is not None and not other.has_many_zeros:
            factor = self._in_each_sum(-self._zero(other, emitter, (0,) * other.spec.rank, SCALAR))
            total = self._wrapping("mul", total, factor)
        return terms if total is None else terms | {"sum": total}

    def row_terms(self, emitter: ValueEmitter, index: Shape, packed: Pointer, steps: Dim) -> Terms:
        total = self._row_sum(packed, steps * self.group) if "sum" in self.row_term_names else None
        terms = self._terms(emitter, self.left, self.right, total, self._zero(self.left, emitter, index, SCALAR))
        if self._float_start:
            terms["sum"] = terms["sum"] + int(np.float32(self._float_start).view(np.int32))
        return terms

    def _row_sum(self, packed: Pointer, count: Dim) -> Val:
        code, stored = packed.address.code, packed.of(U8) if self.unsigned_operand is self.left else packed
        lanes = Variable(code.constant(0, I16, SUM_LANES))
        for k, strip in strips(code, 0, count, SUM_LANES):
            lanes.set(lanes.get() + stored.at(k).load(SUM_LANES, strip.mask).cast(I16))
        if self.wraps_in is I32:
            return lanes.get().cast(I32).fold(Val.__add__)
        # One sum has the first two k of each step, and the other has the last two.
        by_place = lanes.get().fold(Val.__add__, down_to=self.group)
        return (by_place.shuffle([0, 2]) + by_place.shuffle([1, 3])).bitcast(I32)

    def column_terms(self, run: PanelRun, words: Callable[[Dim], Val], steps: Dim) -> Terms:
        code, total = run.emitter.code, None
        zero = self._zero(self.right, run.emitter, run.at(run.start), run.strip)
        if "sum" in self.column_term_names:
            count = code.dim(steps * (self.group * self.wraps_in.bits // I32.bits)).cast(I32)
            sums = Variable(self._in_each_sum(-zero * count).splat(run.strip.width))
            ones = code.constant(1, self.element, self.group).bitcast(self.word)
            self.add(code, [sums], 0, steps, lambda step: [(ones, words(step))])
            total = sums.get()
        return self._terms(run.emitter, self.right, self.left, total, zero)

    # Summing

    @property
    def _float_start(self) -> float:
        """A float32 whose last bit is worth one unit, or 0 if there is no use for one.

        An integer sum that starts from its bits is that float plus the sum's value. This saves a multiplication.
        """
        unit, periods = self.unit, self.op.periods
        has_plain_term = self.offset(self.right) != 0 and Part.ZERO_POINTS not in self.right.parts
        is_uncut = bool(periods) and (periods[0] <= UNCUT_SPAN or self.op.cache_block[2] % periods[0] == 0)
        is_short = is_uncut and self.op.largest_integer_sum < 2**22
        return 1.5 * 2**23 * unit if unit != 1 and has_plain_term and is_short and self.wraps_in is I32 else 0

    def begin(self, partial: Val, row: Terms, columns: Terms) -> Val:
        for sums, zeros in ((row, columns), (columns, row)):
            if "sum" in sums:
                term = self._wrapping("mul", sums["sum"], zeros["zero"]) if "zero" in zeros else sums["sum"]
                partial = self._wrapping("add", partial, term)
        return partial

    def finish(self, partial: Val, to: Wide = F32) -> Val:
        return partial.bitcast(F32) - self._float_start if self._float_start else super().finish(partial, to)
