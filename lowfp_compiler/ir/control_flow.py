"""Builds branches and loops, and passes values out of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

from xdsl.rewriter import Rewriter

from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.wide import BOOL, I64
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import equal
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import QuantizedSpec, Role, Spec

if TYPE_CHECKING:
    from lowfp_compiler.ir.builder import Builder

Branch = Callable[[], Sequence[Tensor]]
# From the iteration's number and the carried values to their next ones, and then any values to stack.
Body = Callable[..., Sequence[Tensor]]


def check_all(holds: Tensor, why: str) -> None:
    """Fails the call unless every element is true."""
    failures = (~holds).cast(I64).sum(keepdims=False)
    holds.builder.require(equal(holds.builder.find_size(failures), 0, why))


def _check_alike(first: Sequence[Tensor], second: Sequence[Tensor], what: str) -> None:
    kinds = [[(x.element, x.rank) for x in side] for side in (first, second)]
    if kinds[0] != kinds[1] or any(isinstance(x.spec, QuantizedSpec) for x in (*first, *second)):
        listed = " and ".join(f"[{', '.join(str(x.spec) for x in side)}]" for side in (first, second))
        raise [*first, *second][0].builder.error(f"{what} plain tensors of the same types and ranks, not {listed}")


def _new_size(op: nn.ControlOp, like: Tensor) -> Dim:
    op.finds = (*op.finds, str(size := like.builder.new_symbol()))
    return size


@contextmanager
def _placed(builder: "Builder", op: nn.ControlOp) -> Iterator[None]:
    """If its regions cannot be built, the graph is left without it."""
    builder.place(op.configure({"at": builder.layer_name}))
    try:
        yield
    except Exception:
        Rewriter.erase_op(op)
        raise


def cond(condition: Tensor, then: Branch, otherwise: Branch) -> list[Tensor]:
    builder, choices = condition.builder, []
    if condition.element is not BOOL:
        raise builder.error(f"a condition is a boolean, not {condition.element}")
    op = nn.IfOp.empty(condition.reshape().value)
    with _placed(builder, op):
        for branch, end in zip((then, otherwise), op.yields, strict=True):
            with builder.before(end):
                choices.append(branch())
        _check_alike(choices[0], choices[1], "both branches must give")
    return [_chosen(op, *pair) for pair in zip(*choices, strict=True)]


def _chosen(op: nn.IfOp, first: Tensor, second: Tensor) -> Tensor:
    shape = tuple(a if a == b else _new_size(op, first) for a, b in zip(first.shape, second.shape, strict=True))
    return first.builder.tensor(op.add_result([first.value, second.value], Spec(shape, first.element)))


class Ragged(NamedTuple):
    """Tensors whose shapes may differ: all their elements end to end, and a row of `shapes` for each.

    `steady` has the sizes that are known to be the same for all, and None for the others.
    """

    elements: Tensor
    shapes: Tensor
    steady: tuple[Dim | None, ...]

    def _common_size(self, axis: int) -> Dim:
        if (size := self.steady[axis]) is not None:
            return size
        lengths = self.shapes.slice(1, axis, 1)
        check_all(lengths.eq(longest := lengths.max().maximum(0)), "the results of all iterations need one shape")
        return longest.builder.find_size(longest)

    def stacked(self) -> Tensor:
        return self.elements.reshape(self.shapes.shape[0], *map(self._common_size, range(len(self.steady))))

    def joined(self) -> Tensor:
        """Along their first axis."""
        rows = self.shapes.builder.find_size(self.shapes.slice(1, 0, 1).sum())
        return self.elements.reshape(rows, *map(self._common_size, range(1, len(self.steady))))


def stacked(result: Tensor | Ragged) -> Tensor:
    return result.stacked() if isinstance(result, Ragged) else result


def loop(builder: "Builder", count: Dim | None, initial: Sequence[Tensor], body: Body) -> list[Tensor | Ragged]:
    """With no `count`, it runs while the first carried value is true.

    The body is built again whenever it turns out to change another axis of a carried value.
    """
    varying = set[tuple[int, int]]()
    if count is None and not (initial and initial[0].spec == Spec((), BOOL)):
        raise builder.error("a loop with no count needs a boolean scalar as its first carried value")
    while True:
        op = nn.LoopOp.empty().configure({"count": count, "conditional": count is None})
        with _placed(builder, op), builder.before(op.yields[0]):
            carried = []
            for number, x in enumerate(initial):
                shape = [_new_size(op, x) if (number, axis) in varying else size for axis, size in enumerate(x.shape)]
                carried.append(builder.emit(nn.CarriedOp, x, spec=Spec(tuple(shape), x.element), number=number))
            results = body(builder.emit(nn.IterationOp, spec=Spec((), I64)), *carried)
            _check_alike(carried, results[: len(carried)], "a loop must carry")
        pairs = enumerate(zip(carried, results, strict=False))
        changed = {(n, axis) for n, (a, b) in pairs for axis in range(a.rank) if a.shape[axis] != b.shape[axis]}
        if changed <= varying:
            break
        varying |= changed
        Rewriter.erase_op(op)
    last = [builder.tensor(op.add_result([new.value], old.spec)) for old, new in zip(carried, results, strict=False)]
    return [*last, *(_collected(op, x) for x in results[len(carried) :])]


def _carry(op: nn.LoopOp, initial: Tensor, spec: Spec, step: Callable[[Tensor], Tensor]) -> Tensor:
    """Gives a finished loop one more carried value."""
    builder = initial.builder
    with builder.before(op.yields[0]):
        new = step(builder.emit(nn.CarriedOp, initial, spec=spec, number=len(op.results)))
    return builder.tensor(op.add_result([new.value], spec))


def _collected(op: nn.LoopOp, x: Tensor) -> Tensor | Ragged:
    """The value that `x` has in each iteration."""
    builder = x.builder
    if op.count is None:
        op.count = _new_size(op, x)
    if spec := op.stack_of(x.spec):
        return builder.tensor(op.add_result([x.value], spec))
    with builder.before(op):
        nothing = builder.zeros([0], x.element)
    grown = Spec((_new_size(op, x),), x.element)
    elements = _carry(op, nothing, grown, lambda earlier: builder.concat([earlier, x.reshape(x.spec.size)], 0))
    with builder.before(op.yields[0]):
        shape = builder.shape_of(x.shape)
    steady = tuple(size if dims.symbols(size).isdisjoint(op.inner_sizes) else None for size in x.shape)
    return Ragged(elements, cast(Tensor, _collected(op, shape)), steady)


def _if_it_ran(op: nn.IfOp, x: Tensor, otherwise: Callable[[], Tensor]) -> Tensor:
    own = [end.parent for end in op.yields].index(x.op.parent)
    with x.builder.before(op.yields[1 - own]):
        other = otherwise()
    return _chosen(op, *((other, x) if own else (x, other)))


def every_value(x: Tensor) -> Tensor:
    """All the values that `x` takes in a call, along new first axes, or joined along its own if its shape varies.

    The result lies outside all regions. It is empty if the region of `x` does not run.
    """
    builder = x.builder
    while isinstance(holder := x.op.parent_op(), nn.RegionOp):
        if isinstance(holder, nn.LoopOp):
            found = _collected(holder, x)
            with builder.after(holder):
                x = _as_rows(found) if isinstance(found, Ragged) else found
        elif isinstance(holder, nn.IfOp):
            with builder.after(x.op):
                x = x.unsqueeze(0)
            inner = {name for op in holder.inner_ops for name in op.found_sizes}
            shape = [0, *(0 if dims.symbols(size) & inner else size for size in x.shape[1:])]
            x = _if_it_ran(holder, x, partial(builder.zeros, shape, x.element))
        else:
            x = builder.tensor(holder.add_result([x.value]))
    return x


def _as_rows(values: Ragged) -> Tensor:
    last = values.steady[-1]
    return values.elements.reshape(-1, 1 if last is None else last)


def passed_out(x: Tensor, role: str, state: Tensor | None) -> Tensor:
    """An output from inside regions. Where those do not run, a `state` stays, and data is zeros.

    Over a loop's iterations, counts of overflows add up, and a state, which records magnitudes, takes the largest.
    """
    builder = x.builder
    while isinstance(holder := x.op.parent_op(), nn.RegionOp):
        with builder.before(holder):
            unchanged = builder.zeros(x.shape, x.element) if state is None else state
        if isinstance(holder, nn.LoopOp):
            x = _carry(holder, unchanged, x.spec, partial(_accumulated, x, role))
        elif isinstance(holder, nn.IfOp):
            x = _if_it_ran(holder, x, partial(builder.tensor, unchanged.value))
        else:
            x = builder.tensor(holder.add_result([x.value]))
    return x


def _accumulated(x: Tensor, role: str, earlier: Tensor) -> Tensor:
    if role == Role.DATA:
        raise x.builder.error("a tensor from inside a loop can only be returned from it")
    if role == Role.OVERFLOWS:
        return earlier + x
    return x.builder.emit(nn.IterationOp, spec=Spec((), I64)).eq(0).select(x, earlier.maximum(x))
