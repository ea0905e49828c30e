"""What every kind of kernel is made of: tasks, scratch memory, and loops over strips of lanes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lowfp_compiler.codegen.code import Code, Pointer, Val
from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.wide import BOOL, I32, Wide
from lowfp_compiler.runtime.abi import ALIGNMENT, Frame
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

if TYPE_CHECKING:
    from lowfp_compiler.kernels.values import ValueEmitter

CACHE_LINE = 64
THREADS = dims.symbol("_threads")
# One logical width on every target; LLVM splits it into the registers that there are.
WIDTH = nn.REDUCTION_LANES
# Element-operations below which a task is not worth another thread.
LEAST_WORK = 2**16


@dataclass(frozen=True)
class Strip:
    """The lanes of one step of a vector loop. `mask` turns some off, but never all: such a step is branched around."""

    width: int = 1
    mask: Val | None = None

    def where(self, condition: Val) -> "Strip":
        return Strip(self.width, condition if self.mask is None else self.mask & condition)

    def only(self, condition: Val) -> Val:
        """The condition, but false in the lanes that are off. A scalar one stays a scalar."""
        return condition if self.mask is None or condition.width == 1 else condition & self.mask

    def select(self, values: Val, elsewhere: Val | int) -> Val:
        return values if self.mask is None else self.mask.select(values, elsewhere)


SCALAR = Strip()


def lanes_below(code: Code, count: Dim, width: int) -> Val:
    if isinstance(count, int):
        return code.constant([lane < count for lane in range(width)], BOOL)
    return code.constant(range(width), I32) < code.dim(dims.minimum(count, width)).cast(I32)


def first_lanes(code: Code, count: Dim, width: int) -> Strip:
    return Strip(width, lanes_below(code, count, width))


def strips(
    code: Code, start: Dim, stop: Dim, width: int = WIDTH, part_of: Dim | None = None
) -> Iterator[tuple[Dim, Strip]]:
    """Walks a range in vectors. The body is built for whole vectors, and again for a ragged last one.

    If the range is `part_of` a length that is cut between vectors, the ragged one is known to be that length's last.
    """
    length = stop - start
    whole = length // width
    if whole != 0:
        with code.loop(0, whole) as index:
            yield start + index * width, Strip(width)
    if dims.multiple(length if part_of is None else part_of) % width:
        with code.when(code.dim(length % width) > 0):
            yield start + whole * width, first_lanes(code, (length if part_of is None else part_of) % width, width)


def is_running(frame: Pointer) -> Val:
    """False once a check has failed, or the call has been stopped."""
    return frame.at(Frame.FAILED_CHECK).load(volatile=True).eq(0)


def share(part: Dim, parts: Dim, total: Dim) -> tuple[Dim, Dim]:
    """The range of `total` that falls to one of `parts`."""
    return part * total // parts, (part + 1) * total // parts


def mirrored(number: Dim, start: Dim, stop: Dim, backward: Dim) -> Dim:
    """The same place in a range, but counted from its end if `backward` is 1."""
    return number + backward * (start + stop - 1 - 2 * number)


def tasks_for(work: Dim, least_work: int, per_thread: int) -> Dim:
    """How many tasks are worth the cost of handing out: 1 on one thread, else a few for each."""
    return dims.maximum(1, dims.minimum(work // least_work, dims.minimum(THREADS - 1, 1) * THREADS * per_thread))


@dataclass(frozen=True)
class Area:
    offset: Dim
    element: Wide

    def within(self, scratch: Pointer) -> Pointer:
        return scratch.at(self.offset).of(self.element)


# Shares so many tasks among the threads, and waits for them. The flag says whether they are the kernel's last.
Dispatch = Callable[[Dim, Val | int], None]


class Scratch:
    """Lays out the memory that each worker has to itself."""

    def __init__(self) -> None:
        self.size: Dim = 0

    def reserve(self, element: Wide, count: Dim) -> Area:
        area = Area(self.size, element)
        self.size = self.size + dims.round_up(count * element.storage.itemsize, ALIGNMENT)
        return area


class LoopNest(ABC):
    """A kernel as independent tasks. How it is cut into tasks never changes a result."""

    tasks: Dim
    scratch: Scratch
    summary: str

    @abstractmethod
    def emit(self, emitter: "ValueEmitter", task: Dim, scratch: Pointer, output: Val) -> None: ...

    def launch(self, emitter: "ValueEmitter", step: Val, dispatch: Dispatch) -> None:
        """Runs on the calling thread."""
        dispatch(self.tasks, 1)


class UnitLoops(LoopNest):
    """A kernel of equal units of work, such as rows. Each task takes a run of them."""

    def divide(self, units: Dim, work: Dim) -> None:
        self.units, self.tasks = units, dims.minimum(units, tasks_for(work, LEAST_WORK, per_thread=2))

    def units_of(self, code: Code, task: Dim) -> tuple[Dim, Dim]:
        return share(task, code.materialize(self.tasks), self.units)
