"""The public API for several ranks: the wire's settings, and collectives on plain arrays."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lowfp_compiler import __version__
from lowfp_compiler.dialects import collectives, nn
from lowfp_compiler.driver.snippets import symbolic
from lowfp_compiler.errors import LowfpError, choose, whole_number
from lowfp_compiler.formats.arrays import as_array, as_elements
from lowfp_compiler.formats.catalog import Element, dtype_of, element_of
from lowfp_compiler.formats.wide import F32, Array, Wide
from lowfp_compiler.interpreter.run import Interpreter
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.passes.distributed.expand_collectives import ExpandCollectives
from lowfp_compiler.passes.pipeline import PassOptions
from lowfp_compiler.ranks.compilation import compilation_for
from lowfp_compiler.ranks.group import RankGroup
from lowfp_compiler.ranks.threads import run_ranks
from lowfp_compiler.recipes.wire import FULL, Wire, WireLike, find_wire
from lowfp_compiler.runtime.executable import Executable
from lowfp_compiler.runtime.limits import thread_count
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Role

T = TypeVar("T")
MOST_INTERPRETED_RANKS = 256


class _Collective(NamedTuple):
    """All that decides the code of one call. `counts` names the op's settings that have a size for each rank."""

    kind: type[collectives.CollectiveOp]
    rank: int
    ranks: int
    wire: Wire
    axes: int
    element: Element
    by: str
    counts: tuple[str, ...]

    def program(self) -> Program:
        builder, ranks = Builder(), range(self.ranks)
        x = builder.input("x", symbolic(self.axes), self.element)
        settings: dict[str, Any] = {n: tuple(builder.size_input(f"{n}{r}") for r in ranks) for n in self.counts}
        settings |= self.wire.terms | ({"by": self.by} if self.by else {})
        builder.output("y", builder.emit(self.kind, x, rank=self.rank, ranks=self.ranks, **settings))
        return builder.program()


class Ranks:
    """The ranks that `mpiexec` started, and the contract of the wire between them. Every rank makes the same calls.

    Floats are reduced, and narrowed, as float32. Integers travel as they are.
    """

    def __init__(self, wire: WireLike = None, threads: int | None = None) -> None:
        from lowfp_compiler.ranks.mpi import world

        self._join(world(), wire, threads)

    def _join(self, group: RankGroup, wire: WireLike, threads: int | None) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size
        with group.together():
            self.wire, self.threads = find_wire(wire), thread_count(threads, group.neighbours)
            terms = {f"the wire's {name}": value for name, value in self.wire.terms.items()}
            group.agree({"the version of lowfp": __version__, **terms})

    @property
    def bytes_sent(self) -> int:
        """The tensor bytes that this process has sent so far, on any wire. Agreement checks are not counted."""
        return self.group.bytes_sent

    def all_reduce(self, x: Any, by: str = "add") -> Array:
        """The sum, or the `max`, of every rank's x. Blocks run along the flattened array."""
        with self.group.together():
            array, by = self._accept(x, reduces=True), choose("reduction", by, ("add", "max"))
            self.group.agree({"the call": f"all_reduce by {by}", "x": f"{array.dtype}{list(array.shape)}"})
            return self._call(collectives.AllReduceOp, array.reshape(-1), by).reshape(array.shape)

    def reduce_scatter(self, x: Any, counts: Sequence[int] | None = None, by: str = "add") -> Array:
        """This rank's rows of the sum. Rank r gets `counts[r]` of them; by default the shares are nearly even."""
        with self.group.together():
            array, by = self._accept(x, reduces=True), choose("reduction", by, ("add", "max"))
            counts = self._counts(counts, array)
            self._agree_on_rows(f"reduce_scatter by {by} of {counts} rows", array)
            return self._call(collectives.ReduceScatterOp, array, by, counts=counts)

    def all_gather(self, x: Any) -> Array:
        """Every rank's rows, in rank order. Their numbers may differ."""
        with self.group.together():
            array = self._accept(x)
            self._agree_on_rows("all_gather", array)
            return self._call(collectives.AllGatherOp, array, counts=self.group.gather(len(array)))

    def all_to_all(self, x: Any, counts: Sequence[int] | None = None) -> tuple[Array, list[int]]:
        """Sends the next `counts[r]` rows to rank r. Gives the rows that came, and how many came from each rank."""
        with self.group.together():
            array = self._accept(x)
            sends = self._counts(counts, array)
            self._agree_on_rows("all_to_all", array)
            receives = [theirs[self.rank] for theirs in self.group.gather(sends)]
            return self._call(collectives.AllToAllOp, array, sends=sends, receives=receives), receives

    def _accept(self, x: Any, reduces: bool = False) -> Array:
        array = as_array("x", x)
        element = element_of(array.dtype)
        if isinstance(element, Wide) and element.is_float and (reduces or self.wire.format != FULL):
            return as_elements("x", array, F32)
        return np.require(array, requirements=["C", "A"])

    def _counts(self, counts: Sequence[int] | None, array: Array) -> list[int]:
        rows = len(array) if array.ndim else 0
        if counts is None:
            return [rows // self.size + (rank < rows % self.size) for rank in range(self.size)]
        listed = [whole_number("a count", count, 0, dims.SIZE_LIMIT) for count in as_array("counts", counts).flat]
        if len(listed) != self.size or sum(listed) != rows:
            raise LowfpError(f"counts must be {self.size} numbers that add up to the {rows} rows of x, not {listed}")
        return listed

    def _agree_on_rows(self, call: str, array: Array) -> None:
        if not array.ndim:
            raise LowfpError("x needs a first axis to be cut or joined along")
        self.group.agree({"the call": call, "a row of x": f"{array.dtype}{list(array.shape[1:])}"})

    def _call(self, kind: type[collectives.CollectiveOp], array: Array, by: str = "", **counts: list[int]) -> Array:
        element = element_of(array.dtype)
        rows = array.reshape(len(array), math.prod(array.shape[1:])) if array.ndim > 1 else array
        sizes = {f"{name}{r}": np.array(n, np.int64) for name, listed in counts.items() for r, n in enumerate(listed)}
        wire = self.wire if element is F32 else Wire()
        collective = _Collective(kind, self.rank, self.size, wire, rows.ndim, element, by, tuple(counts))
        result = self._run(collective, {"x": rows.view(element.storage), **sizes})
        return result.view(dtype_of(element)).reshape(len(result), *array.shape[1:])

    def _run(self, collective: _Collective, inputs: dict[str, Array]) -> Array:
        return _compiled(collective, self.group).run(inputs, self.threads)["y"]


class _InterpretedRanks(Ranks):
    def __init__(self, wire: WireLike, group: RankGroup) -> None:
        self._join(group, wire, threads=None)

    def _run(self, collective: _Collective, inputs: dict[str, Array]) -> Array:
        program, shape = collective.program(), inputs["x"].shape
        sizes = dict(zip(map(str, symbolic(len(shape))), shape, strict=True))
        sizes |= {op.named: int(inputs[op.named]) for op in program.main.all(nn.InputOp) if op.role == Role.SIZE}
        interpreter = Interpreter({}, {}, sizes, self.group)
        result = interpreter.run(program.main, inputs)["y"]
        count_interpreted_bytes(interpreter)
        return np.array(result, order="C")


def count_interpreted_bytes(interpreter: Interpreter) -> None:
    """The interpreter's ranks share whole values. This adds what compiled code would have sent to `bytes_sent`."""
    if interpreter.group.peers:
        sent_by = cache(_bytes_sent_by)
        known = sum(dims.evaluate(sent_by(op), sizes) for op, sizes in interpreter.transfers)
        interpreter.group.bytes_sent += known + interpreter.routed_bytes


def _bytes_sent_by(op: nn.TensorOp) -> dims.Dim:
    builder = Builder()
    operands = [builder.input(str(number), spec.shape, spec.element) for number, spec in enumerate(op.operand_specs)]
    builder.output("y", builder.copy(op, *operands))
    ExpandCollectives().transform(builder.program())
    return sum(spec.nbytes for exchange in builder.graph.all(collectives.ExchangeOp) for spec in exchange.operand_specs)


def interpret_ranks(count: int, work: Callable[[Ranks], T], wire: WireLike = None) -> list[T]:
    """Runs `work` as each of `count` ranks, in this process. Its collectives are the interpreter's."""
    size = whole_number("the number of ranks", count, 1, MOST_INTERPRETED_RANKS)
    return run_ranks(size, lambda group: work(_InterpretedRanks(wire, group)))


@cache
def _compiled(collective: _Collective, group: RankGroup) -> Executable:
    """Compiles one collective. The cache is unbounded: compiling is itself collective, so all ranks must miss alike."""
    return compilation_for(group, collective.program(), PassOptions(), threads=1).executable
