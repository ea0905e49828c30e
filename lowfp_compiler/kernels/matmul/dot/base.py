"""What the shared matmul loops ask of a dot kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

from lowfp_compiler.codegen.code import Code, Pointer, Val, Variable
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.wide import F32, Wide
from lowfp_compiler.shapes.dims import Dim

# Gives, for each partial sum, its two operands at one k: a scalar from a row, and a vector of columns.
Operands = Callable[[Dim], Sequence[tuple[Val, Val]]]


class DotKernel(ABC):
    """One way to sum the products of one matmul on one target."""

    name: ClassVar[str]
    # Whether a step is a long sequence of instructions, whose temporaries leave no room for a large tile.
    has_long_steps = False
    # Whether one row may be multiplied by weights that are decoded to float16, in any order of columns.
    takes_float16_weights = False

    def __init__(self, op: lowfp.ScaledMatmulOp, target: Target) -> None:
        self.op, self.target = op, target

    @abstractmethod
    def is_usable(self) -> bool:
        """Whether it gives exactly the bits that the matmul defines, with instructions that the target has."""

    def step(self, left: Val, right: Val, partial: Val) -> Val:
        """The partial sum after one more product."""
        return left * right + partial

    @property
    def lane(self) -> Wide:
        """The type of operands and partial sums in registers."""
        return self.op.accumulator.element

    @property
    def variant(self) -> str:
        """Part of the name of its tiles. Matmuls that have the same variant share those functions."""
        return f"{self.name}_{self.op.accumulator}".replace("-", "_")

    @property
    def columns_per_vector(self) -> int:
        return self.target.lanes * F32.bits // self.lane.bits

    def registers(self, rows: int, vectors: int) -> int:
        """For a tile: its sums, one step of its columns, an element of a row, and one to spare."""
        return rows * vectors + vectors + 2

    def add(self, code: Code, partials: Sequence[Variable], start: Dim, stop: Dim, operands: Operands) -> None:
        """Adds the products from `start` to `stop`, taking operands one k at a time."""
        with code.loop(start, stop) as k:
            self.add_step(partials, operands(k))

    def add_step(self, partials: Sequence[Variable], operands: Sequence[tuple[Val, Val]]) -> None:
        for partial, (left, right) in zip(partials, operands, strict=True):
            partial.set(self.step(left, right, partial.get()))

    # A kernel with a layout of its own overrides these three. They start from one `lane` for each k.

    def pack_row(self, row: Pointer, depth: Dim) -> None:  # noqa: B027
        """Rearranges a row's copy in place."""

    def pack_columns(self, columns: Pointer, width: int, depth: Dim) -> None:  # noqa: B027
        """Rearranges the [depth, width] copy of a tile's columns in place."""

    def add_packed(self, code: Code, partials: Sequence[Variable], depth: Dim, operands: Operands) -> None:
        """As `add`, for operands that have been packed."""
        self.add(code, partials, 0, depth, operands)
