"""The ops of the `lowfp` dialect that lay weights out: panels, pruned tensors, pages and experts' records."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

from xdsl.irdl import AtLeast, RangeOf, irdl_op_definition, operand_def, result_def, traits_def, var_operand_def

from lowfp_compiler.dialects.nn import ViewOp
from lowfp_compiler.dialects.nn.base import ValueOp
from lowfp_compiler.dialects.nn.traits import KernelRoot, PackedView
from lowfp_compiler.dialects.syntax import setting
from lowfp_compiler.dialects.types import PLAIN, tensor_of
from lowfp_compiler.formats.codings import Coding, codes_by_number
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.packing import Plane, planes
from lowfp_compiler.formats.wide import U8, U32
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import ShapeConstraint, at_least, equal
from lowfp_compiler.shapes.spec import Spec

FIELD_ALIGNMENT = 64
GROUP = 64


@irdl_op_definition
class UnpackOp(ViewOp):
    """Sees panels [..., P, K, W] as the matrix [..., K, N] whose column n is column n % W of panel n // W.

    With an `interleave` of I, a row of a panel holds I consecutive k of each of its columns in turn.
    A number takes from 1 to 8 `bits`, which lie in a row's `planes`.
    With a `coding`, the panels hold bytes that number the format's values in another way.
    """

    name = "lowfp.unpack"
    input = operand_def(PLAIN)
    traits = traits_def(PackedView())
    bits = setting[int](int, 8)
    interleave = setting[int](int, 1)
    coding = setting[Coding](Coding, Coding.OWN)

    @property
    def width(self) -> int:
        stored = self.source.shape[-1]
        assert isinstance(stored, int)
        return stored * 8 // self.bits // self.interleave

    @property
    def planes(self) -> list[Plane]:
        return planes(self.bits, self.width * self.interleave)

    @property
    def codes(self) -> tuple[int, ...]:
        """The code that each stored number stands for."""
        element = self.spec.element
        codes = codes_by_number(element, self.coding) if isinstance(element, Format) else None
        if codes is None or self.source.element is not U8 or len(codes) > 2**self.bits:
            self.fail(f"finds no {self.coding} coding of {element} in {self.source}")
        return codes

    def infer(self) -> Spec:
        source, element = self.source, self.spec.element
        if source.rank < 3 or self.spec.rank < 2 or not isinstance(source.shape[-1], int):
            self.fail(f"cannot see {source} as panels")
        if not 1 <= self.bits <= 8:
            self.fail(f"finds numbers of 1 to 8 bits, not {self.bits}")
        if self.interleave < 1 or source.shape[-1] % self.interleave or not self.width:
            self.fail(f"cannot find whole columns of {self.interleave} elements in {source}")
        if self.bits < 8 and not (source.element is U8 and isinstance(element, Format) and element.bits <= self.bits):
            self.fail(f"finds numbers of {self.bits} bits only in bytes, and for formats of up to {self.bits} bits")
        if self.bits not in (4, 8) and source.shape[-1] % (2 * self.bits * self.interleave):
            self.fail(f"cannot find numbers of {self.bits} bits for a multiple of 16 columns in {source}")
        is_recoded = self.coding is not Coding.OWN and bool(self.codes)
        shape = (*source.shape[:-3], *self.spec.shape[-2:])
        return Spec(shape, element if self.bits < 8 or is_recoded else source.element)

    def constraints(self) -> Iterator[ShapeConstraint]:
        (*_, panels, rows, _), (*_, depth, columns) = self.source.shape, self.spec.shape
        yield equal(panels, dims.ceil_div(columns, self.width), "panels must cover the columns")
        yield equal(rows, dims.ceil_div(depth, self.interleave), "panels must cover the rows")


@irdl_op_definition
class ExpandOp(ViewOp):
    """Sees a pruned tensor whole. Its bytes come in groups of `GROUP`, and those that equal `fill` are left out.

    Each group has a row of the `bitmap`, with a bit that is set for each stored byte, the lowest first. It also has an
    offset: where in `values` its bytes begin. Each is stored xor `fill`. A group's worth of padding ends `values`.
    """

    name = "lowfp.expand"
    values = operand_def(tensor_of(U8))
    bitmap = operand_def(tensor_of(U8))
    offsets = operand_def(tensor_of(U32))
    traits = traits_def(PackedView())
    fill = setting[int](int, 0)

    def infer(self) -> Spec:
        (values, bitmap, offsets), spec = self.operand_specs, self.spec
        if dims.symbols(*spec.shape, *values.shape) or not spec.rank or spec.shape[-1] % GROUP != 0:
            self.fail(f"gives a fixed shape whose rows are whole groups of {GROUP}")
        has_tables = (bitmap.shape, offsets.shape) == ((spec.size // GROUP, GROUP // 8), (spec.size // GROUP,))
        is_bytes = spec.element.storage.itemsize == 1 and 0 <= self.fill < 256
        if not (has_tables and is_bytes and values.rank == 1 and dims.at_least(values.size, GROUP)):
            self.fail(f"cannot see {values}, {bitmap} and {offsets} as {spec}")
        return spec


@irdl_op_definition
class UnpageOp(ViewOp):
    """Sees one part of pages [..., P, T, bytes] as panels [..., P, R, W]. Each page serves `tile` steps of K.

    A row of the part serves `block` steps. From byte `start`, a page holds every row that its steps need, so a row
    can lie in several pages. It is read from the first of those, or if `late` from the last.
    """

    name = "lowfp.unpage"
    input = operand_def(tensor_of(U8))
    traits = traits_def(PackedView())
    tile = setting[int](int)
    block = setting[int](int, 1)
    start = setting[int](int, 0)
    late = setting[bool](bool, False)

    @property
    def row_bytes(self) -> int:
        return dims.evaluate(self.spec.shape[-1], {}) * self.spec.element.storage.itemsize

    @property
    def stop(self) -> int:
        rows = dims.evaluate(self.spec.shape[-2], {})
        return self.start + rows_in_a_page(self.tile, self.block, rows) * self.row_bytes

    def infer(self) -> Spec:
        source, spec = self.source, self.spec
        is_fixed = not dims.symbols(*source.shape, *spec.shape)
        if min(source.rank, spec.rank) < 3 or not is_fixed:
            self.fail(f"cannot see {source} as the pages of {spec}")
        size = spec.element.storage.itemsize
        if min(self.tile, self.block) < 1 or self.start < 0 or self.start % size or source.shape[-1] % size != 0:
            self.fail("needs a positive tile and block, and whole elements")
        return Spec((*source.shape[:-2], *spec.shape[-2:]), spec.element)

    def constraints(self) -> Iterator[ShapeConstraint]:
        *_, pages, size = self.source.shape
        yield at_least(size, self.stop, "a part must fit its page")
        yield at_least(pages * self.tile - 1, (self.spec.shape[-2] - 1) * self.block, "pages must cover the rows")


def _bytes_each(stack: Spec) -> int:
    return dims.evaluate(stack.resized(0).nbytes, {})


@irdl_op_definition
class RecordsOp(ValueOp):
    """Joins stacks [E, ...] into one record of bytes for each expert, so that one read fetches codes and scales.

    Each stack's field begins at a multiple of `FIELD_ALIGNMENT`. The bytes between and after the fields are zeros.
    """

    name = "lowfp.records"
    stacks = var_operand_def(RangeOf(PLAIN).of_length(AtLeast(1)))
    output = result_def(tensor_of(U8))
    traits = traits_def(KernelRoot())

    def infer(self) -> Spec:
        specs = [*self.operand_specs, self.spec]
        if any(not spec.rank or dims.symbols(*spec.shape) or spec.shape[0] != self.source.shape[0] for spec in specs):
            self.fail("takes stacks of fixed sizes, with as many experts in each")
        if dims.evaluate(self.spec.shape[-1], {}) < field_starts(self.operand_specs)[-1]:
            self.fail("must hold all its fields")
        return Spec((self.source.shape[0], self.spec.shape[-1]), U8)


def field_starts(stacks: Sequence[Spec]) -> list[int]:
    """Where in a record the field of each stack begins, and then where the last ends."""
    return list(accumulate((size + -size % FIELD_ALIGNMENT for size in map(_bytes_each, stacks)), initial=0))


@irdl_op_definition
class FieldOp(ViewOp):
    """Sees the bytes from `start` in each of the records [E, bytes] as a stack [E, ...]."""

    name = "lowfp.field"
    input = operand_def(tensor_of(U8))
    traits = traits_def(PackedView())
    start = setting[int](int)

    @property
    def stop(self) -> int:
        return self.start + _bytes_each(self.spec)

    def infer(self) -> Spec:
        source, spec = self.source, self.spec
        if source.rank != 2 or not spec.rank or dims.symbols(*source.shape, *spec.shape):
            self.fail(f"cannot see {source} as the records of {spec}")
        if self.start < 0 or self.start % FIELD_ALIGNMENT or self.stop > dims.evaluate(source.shape[1], {}):
            self.fail(f"must begin at a multiple of {FIELD_ALIGNMENT}, and fit its record")
        return Spec((source.shape[0], *spec.shape[1:]), spec.element)


def rows_in_a_page(tile: int, block: int, rows: int) -> int:
    """The most blocks that a tile touches."""
    return min(rows, (tile - 1 + block - math.gcd(tile, block)) // block + 1)
