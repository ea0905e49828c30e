"""What the shared matmul loops ask of a dot kernel.

The loops see K in steps. A step is `group` consecutive k, and a word holds one row's or one column's elements for it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, NamedTuple

from lowfp_compiler.codegen.code import Code, Pointer, Val, Variable, interleaved, join
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.codings import Coding
from lowfp_compiler.formats.wide import F32, I8, Wide, signed
from lowfp_compiler.kernels.codecs.piecewise import decodes_faster_ranked
from lowfp_compiler.kernels.loops import Strip
from lowfp_compiler.kernels.matmul.operand import MatmulOperand
from lowfp_compiler.kernels.matmul.panels import PANEL_WIDTHS, PanelLayout, panel_width
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape, minimum

# With this many, the loops for few rows are not the ones to lay weights out for.
MANY_ROWS = 16
# Gives, for each partial sum, its operands at one step: a row's word, and a vector of the columns' words.
Operands = Callable[[Dim], Sequence[tuple[Val, Val]]]
# 32-bit values, by name, that a kernel works out for each row or column before it sums a run of K.
Terms = Mapping[str, Val]


class PanelRun(NamedTuple):
    """One panel of the right operand, from `start` to `stop` along K. `at` gives its lanes' index at any k."""

    emitter: ValueEmitter
    at: Callable[[Dim], Shape]
    strip: Strip
    start: Dim
    stop: Dim


class Strided(NamedTuple):
    """A matrix in memory, whose rows are `stride` words apart."""

    start: Pointer
    stride: int

    def row(self, number: Dim) -> Pointer:
        return self.start.at(number * self.stride)


class DotKernel(ABC):
    """One way to sum the products of one matmul on one target."""

    name: ClassVar[str]
    # Those that it can sum in, on any target. A kernel with other conditions overrides `is_usable`.
    accumulators: ClassVar[Sequence[Accumulator]] = ()
    group: ClassVar[int] = 1
    # Whether all the partial sums of one `add` must belong to the same columns.
    pairs_rows: ClassVar[bool] = False
    # Whether few rows may be multiplied by float32 weights that come from a decoding `Shortcut`.
    takes_shortcuts: ClassVar[bool] = False

    def __init__(self, op: lowfp.ScaledMatmulOp, target: Target) -> None:
        self.op, self.target = op, target
        self.left, self.right = (MatmulOperand(op, side, self.lane) for side in (0, 1))

    def is_usable(self) -> bool:
        """Whether it gives exactly the bits that the matmul defines, with instructions that the target has."""
        return self.op.accumulator in self.accumulators

    @property
    def is_slow_here(self) -> bool:
        """Whether the target runs it slower than a later row of the table, which gives the same bits."""
        return False

    @property
    def variant(self) -> str:
        """Part of the name of its tiles. Matmuls with the same variant share those functions."""
        return f"{self.name}_{self.op.accumulator}".replace("-", "_")

    # Registers

    @property
    def lane(self) -> Wide:
        """The type of a partial sum."""
        return self.op.accumulator.element

    @property
    def columns_per_vector(self) -> int:
        return self.target.lanes * F32.bits // self.lane.bits

    @property
    def has_long_steps(self) -> bool:
        """Whether a step is a long sequence of instructions, whose temporaries leave no room for a large tile."""
        return False

    def registers(self, rows: int, vectors: int) -> int:
        """For a tile: its sums, one step of its columns, a row's word, and one to spare."""
        return rows * vectors + vectors + 2

    # Operands

    @property
    def element(self) -> Wide:
        """The type that `pack` gives."""
        return self.lane

    @property
    def word(self) -> Wide:
        return self.element if self.group == 1 else signed(self.group * self.element.bits)

    @property
    def packed_column_bytes(self) -> int:
        """How much of each column is packed at a time. A panel of 64 then takes 32 KiB of L1."""
        return 512

    @property
    def panel_layout(self) -> PanelLayout:
        """How `pack-weights` should lay a constant right operand out. Any other layout works too, but slower."""
        is_ranked = decodes_faster_ranked(self.target, self.right.spec.element, panel_width(self.op.spec.shape[-1]))
        return PanelLayout(coding=Coding.RANKED if is_ranked else Coding.OWN)

    @property
    def best_panel_width(self) -> int:
        """For `pack-weights`. Narrow tiles read weights in place only from narrow panels; one row needs wide ones."""
        is_plain = len(self.right.parts) == 1 and self.takes_as_stored(self.right)
        has_many_rows = not self.op.routed and dims.multiple(dims.product(self.op.spec.shape[:-1])) >= MANY_ROWS
        is_narrow = is_plain and has_many_rows and self.group == 1 and 2 * self.columns_per_vector <= PANEL_WIDTHS[0]
        return PANEL_WIDTHS[0] if is_narrow else panel_width(self.op.spec.shape[-1])

    @property
    def panel_width(self) -> int:
        """How many columns the loops take together."""
        panels = self.right.panels
        is_narrow = panels is not None and panels.width == PANEL_WIDTHS[0] and len(self.right.parts) == 1
        return PANEL_WIDTHS[0] if is_narrow else panel_width(self.op.spec.shape[-1])

    @property
    def reads_panels_in_place(self) -> bool:
        """Whether the packed weights are words already, so that tiles need no copy of them."""
        right = self.right
        return self.takes_as_stored(right) and right.is_stored_plainly and right.layout == PanelLayout()

    def takes_as_stored(self, operand: MatmulOperand) -> bool:
        """Whether `pack` leaves an operand's elements as they are."""
        return operand.spec.element is self.element and not operand.flushed_below

    def pack(self, operand: MatmulOperand, emitter: ValueEmitter, index: Shape, strip: Strip) -> Val:
        """An operand's elements as the instruction takes them."""
        return operand.elements(emitter, index, strip)

    def padding(self, emitter: ValueEmitter, index: Shape) -> Val:
        """The packed element that fills a row's last word. Its products must be zero."""
        return emitter.code.constant(0, self.element)

    def column_words(self, run: PanelRun) -> Callable[[Dim], Val]:
        """Gives the words of a panel's columns for the step that begins at k."""
        emitter, right = run.emitter, self.right
        if self.group == 1:
            held = right.adjustments(emitter, run.at(run.start), run.strip) if right.periods else None
            return lambda k: right.elements(emitter, run.at(k), run.strip, held)

        *batch, _, columns = run.at(run.start)
        lanes = run.strip.width * self.group
        column, within = dims.split_index(emitter.code.lane(lanes), (run.strip.width, self.group))
        column += columns - emitter.code.lane(run.strip.width)

        def stored_words(k: Dim) -> Val:
            """The operand lies in memory as words, as a KV cache does."""
            code, index, mask = emitter.code, (*batch, k + within, column), run.strip.mask
            strip = Strip(lanes, None if mask is None else mask.shuffle([at // self.group for at in range(lanes)]))
            if dims.multiple(run.stop) % self.group == 0:
                return self.pack(right, emitter, index, strip).bitcast(self.word)
            found = Variable(code.constant(0, self.element, lanes))
            with code.when(code.expect(code.dim(k + self.group) <= run.stop, True)):
                found.set(self.pack(right, emitter, index, strip))
            with code.otherwise():
                is_inside = code.dim(within).cast(I8) < code.dim(run.stop - k).cast(I8)
                found.set(is_inside.select(self.pack(right, emitter, index, strip.where(is_inside)), 0))
            return found.get().bitcast(self.word)

        if not (right.adjusts or right.merges) and right.is_contiguous(
            emitter, (*batch, run.start + within, column), lanes
        ):
            return stored_words

        def elements(k: Dim) -> Val:
            found = self.pack(right, emitter, run.at(minimum(k, run.stop - 1)), run.strip)
            return (emitter.code.dim(k) < run.stop).select(found, 0)

        return lambda k: interleaved([elements(k + place) for place in range(self.group)]).bitcast(self.word)

    # Terms

    @property
    def row_term_names(self) -> tuple[str, ...]:
        return ()

    @property
    def column_term_names(self) -> tuple[str, ...]:
        return ()

    def row_terms(self, emitter: ValueEmitter, index: Shape, packed: Pointer, steps: Dim) -> Terms:
        """For the run of a row that begins at `index`, and has been `packed`."""
        return {}

    def column_terms(self, run: PanelRun, words: Callable[[Dim], Val], steps: Dim) -> Terms:
        """`words` gives each step of the run, counted from 0."""
        return {}

    # Summing

    @property
    def steps_together(self) -> int:
        """`add` gives the same bits for a span in pieces, if each but the last has a multiple of this many steps."""
        return max(1, self.op.accumulator.group // self.group)

    def enabled(self, code: Code) -> AbstractContextManager[None]:
        """Surrounds the calls of its tiles, for instructions that a thread must set up first."""
        return nullcontext()

    def begin(self, partial: Val, row: Terms, columns: Terms) -> Val:
        """What to add a run's products to, given the partial sum so far."""
        return partial

    def add(self, code: Code, partials: Sequence[Variable], start: Dim, stop: Dim, operands: Operands) -> None:
        """Adds the products of the steps from `start` to `stop`."""
        with code.loop(start, stop) as step:
            self.add_step(partials, operands(step))

    def add_step(self, partials: Sequence[Variable], operands: Sequence[tuple[Val, Val]]) -> None:
        for partial, (left, right) in zip(partials, operands, strict=True):
            partial.set(self.step(left, right, partial.get()))

    def step(self, left: Val, right: Val, partial: Val) -> Val:
        """The partial sums after one more step: `right` has a word for each sum, and `left` that or one for all."""
        return left * right + partial

    @property
    def unit(self) -> float:
        """What a partial sum of 1 is worth."""
        return self.left.unit * self.right.unit

    def finish(self, partial: Val, to: Wide = F32) -> Val:
        """The value of a span's sum, as a float."""
        return partial.cast(to) if self.unit == 1 else partial.cast(to) * self.unit


class VectorDot(DotKernel):
    """A kernel whose step is one instruction for each register of sums."""

    @abstractmethod
    def instruction(self, left: Val, right: Val, partial: Val) -> Val:
        """As `step`, for one register each of the row's word, the columns' words and the sums."""

    def step(self, left: Val, right: Val, partial: Val) -> Val:
        lanes = self.columns_per_vector
        words = left.split(lanes) if left.width > 1 else [left.splat(lanes)] * (right.width // lanes)
        return join(list(map(self.instruction, words, right.split(lanes), partial.split(lanes))))


class MatrixDot(DotKernel):
    """A kernel whose tiles of `tile_rows` rows keep their sums in matrix registers. Other tiles use `add`."""

    tile_rows: ClassVar[int]
    # Such a tile is not worth calling for fewer rows than this.
    least_rows: ClassVar[int]
    # How many steps one `multiply` takes.
    matrix_steps: ClassVar[int]

    def registers(self, rows: int, vectors: int) -> int:
        """Its sums pass through vector registers one row at a time."""
        return super().registers(1 if rows == self.tile_rows else rows, vectors)

    @abstractmethod
    def clear(self, code: Code, columns: int) -> None: ...

    @abstractmethod
    def load(self, columns: int, sums: Strided) -> None: ...

    @abstractmethod
    def multiply(self, code: Code, columns: int, left: Strided, right: Strided) -> None:
        """Adds to the sums. `left` has a row of words for each row of the tile, and `right` one for each step."""

    @abstractmethod
    def store(self, columns: int, into: Strided) -> None: ...
