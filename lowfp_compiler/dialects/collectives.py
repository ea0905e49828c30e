"""The ops of the `lowfp` dialect that communicate between ranks. Each rank runs its own graph."""

from collections.abc import Iterator

from xdsl.irdl import AtLeast, RangeOf, irdl_op_definition, operand_def, traits_def, var_operand_def
from xdsl.traits import MemoryWriteEffect

from lowfp_compiler.dialects.functions import NUMBERS
from lowfp_compiler.dialects.nn.base import ValueOp
from lowfp_compiler.dialects.nn.compute import Reduction
from lowfp_compiler.dialects.nn.graph import DIM
from lowfp_compiler.dialects.syntax import setting
from lowfp_compiler.dialects.types import PLAIN, computable, tensor_of
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import F32, I64, U8
from lowfp_compiler.recipes.wire import FULL, Wire
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import ShapeConstraint, at_least, equal
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Spec

# Every target's default cache block is a multiple of this many columns. So if a wire's block size divides it, a
# matmul's task holds whole blocks, and can quantize them itself.
FUSED_COLUMNS = 256


class RankedOp(ValueOp):
    """Part of the graph of one `rank` among `ranks`."""

    # The other ranks wait for this one's message, even if its own result is unused.
    traits = traits_def(MemoryWriteEffect())
    rank = setting[int](int)
    ranks = setting[int](int)

    def check_counts(self, counts: tuple[Dim, ...], expected: int) -> None:
        if not 0 <= self.rank < self.ranks:
            self.fail(f"has no rank {self.rank} among {self.ranks}")
        if len(counts) != expected:
            self.fail(f"needs {expected} counts, not {len(counts)}")


class WireOp(ValueOp):
    """An op whose settings describe a `Wire`: the format in which values are sent between ranks."""

    input = operand_def(PLAIN)
    format = setting[str](str)
    block = setting[int | None](int, None)
    scale_type = setting[str | None](str, None)
    saturate = setting[bool | None](bool, None)
    scales = setting[str | None](str, None)

    @property
    def wire(self) -> Wire:
        try:
            return Wire(**{name: value for name, value in self.settings.items() if name in vars(Wire())})
        except LowfpError as error:
            self.fail(f"has a wrong contract: {error}")

    def check_wire(self) -> None:
        if self.wire.format != FULL and (self.source.element is not F32 or not self.source.rank):
            self.fail(f"narrows rows of float32, not {self.source}")


class CollectiveOp(WireOp, RankedOp):
    """Each rank gets one part from every rank, its own included, all rounded for the wire.

    The parts are folded in rank order, or else joined along the first axis. docs/ranks.md defines the rounding.
    """

    @property
    def cuts(self) -> tuple[Dim, ...]:
        """How many of the operand's rows go to each rank; empty if each gets all."""
        return ()

    @property
    def arrivals(self) -> tuple[Dim, ...]:
        """How many rows come from each rank; empty if all parts have one shape."""
        return ()

    def infer(self) -> Spec:
        self.check_wire()
        if isinstance(self, AllReduceOp):
            self.check_counts((), 0)
            return self.source
        self.check_axis(0, self.source.rank)
        for counts in filter(lambda value: isinstance(value, tuple), self.settings.values()):
            self.check_counts(counts, self.ranks)
        return self.source.resized(0, sum(self.arrivals) if self.arrivals else self.cuts[self.rank])

    def constraints(self) -> Iterator[ShapeConstraint]:
        yield from (at_least(count, 0, "a count cannot be negative") for count in (*self.cuts, *self.arrivals))
        if self.cuts:
            yield equal(sum(self.cuts), self.source.shape[0], "the counts must add up to the rows")
        if self.arrivals:
            kept = self.cuts[self.rank] if self.cuts else self.source.shape[0]
            yield equal(self.arrivals[self.rank], kept, "a rank must expect what it sends to itself")


class ReductionOp(CollectiveOp):
    input = operand_def(computable(NUMBERS))
    by = setting[Reduction](Reduction)

    def infer(self) -> Spec:
        if self.by not in (Reduction.ADD, Reduction.MAX):
            self.fail(f"folds by add or max, not by {self.by}")
        return super().infer()


@irdl_op_definition
class AllReduceOp(ReductionOp):
    name = "lowfp.all_reduce"


@irdl_op_definition
class ReduceScatterOp(ReductionOp):
    name = "lowfp.reduce_scatter"
    counts = setting[tuple[Dim, ...]](tuple, each=DIM)

    @property
    def cuts(self) -> tuple[Dim, ...]:
        return self.counts


@irdl_op_definition
class AllGatherOp(CollectiveOp):
    name = "lowfp.all_gather"
    counts = setting[tuple[Dim, ...]](tuple, each=DIM)

    @property
    def arrivals(self) -> tuple[Dim, ...]:
        return self.counts


@irdl_op_definition
class AllToAllOp(CollectiveOp):
    name = "lowfp.all_to_all"
    sends = setting[tuple[Dim, ...]](tuple, each=DIM)
    receives = setting[tuple[Dim, ...]](tuple, each=DIM)

    @property
    def cuts(self) -> tuple[Dim, ...]:
        return self.sends

    @property
    def arrivals(self) -> tuple[Dim, ...]:
        return self.receives


class RowRouteOp(RankedOp):
    """Sends each row from the rank that `sources` names to those that `destinations` name."""

    input = operand_def(PLAIN)
    sources = operand_def(tensor_of(I64))
    destinations = operand_def(tensor_of(I64))

    def infer(self) -> Spec:
        return self.source

    def constraints(self) -> Iterator[ShapeConstraint]:
        if [spec.rank for spec in self.operand_specs] != [2, 1, 2]:
            self.fail("takes rows [R, W], a source for each [R], and its destinations [R, D]")
        self.check_counts((), 0)
        for spec in self.operand_specs[1:]:
            yield equal(spec.shape[0], self.source.shape[0], "each row needs its source and destinations")


@irdl_op_definition
class AllToAllRowsOp(RowRouteOp, CollectiveOp):
    """An all-to-all whose counts are data. Every rank has the same `sources` and `destinations`, which are ranks.

    A row goes from its source to each of its destinations, and keeps its place. The other rows of the result are zeros.
    """

    name = "lowfp.all_to_all_rows"

    def infer(self) -> Spec:
        self.check_wire()
        return self.source


def message_width(columns: Dim, wire: Wire) -> Dim:
    return columns + dims.ceil_div(columns, wire.block) * wire.scale_bytes


@irdl_op_definition
class ToWireOp(WireOp):
    """Quantizes each row to bytes: its codes, and then its blocks' scales, each with its lowest byte first."""

    name = "lowfp.to_wire"

    def infer(self) -> Spec:
        self.check_wire()
        if not self.wire.is_scaled or self.wire.scales != "own":
            self.fail("writes blocks that carry their own scales")
        return Spec((*self.source.shape[:-1], message_width(self.source.shape[-1], self.wire)), U8)


class TransferOp(RankedOp):
    """Moves bytes between ranks, and computes nothing."""


@irdl_op_definition
class ExchangeRowsOp(RowRouteOp, TransferOp):
    """`lowfp.all_to_all_rows` with no rounding."""

    name = "lowfp.exchange_rows"


@irdl_op_definition
class ExchangeOp(TransferOp):
    """Sends one operand to each other rank, and gives the `counts` elements that each of those sent, end to end."""

    name = "lowfp.exchange"
    inputs = var_operand_def(RangeOf(PLAIN).of_length(AtLeast(1)))
    counts = setting[tuple[Dim, ...]](tuple, each=DIM)

    def infer(self) -> Spec:
        self.check_counts(self.counts, self.ranks - 1)
        if [spec.element for spec in self.operand_specs] != [self.source.element] * (self.ranks - 1):
            self.fail("takes an operand for each other rank, all of one type")
        return Spec((sum(self.counts),), self.source.element)

    def constraints(self) -> Iterator[ShapeConstraint]:
        yield from (at_least(count, 0, "a count cannot be negative") for count in self.counts)
