"""Cuts out the ops that compute some values, as a graph of their own."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple, TypeAlias

from xdsl.ir import OpResult, SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.control_flow import every_value
from lowfp_compiler.ir.program import MAIN
from lowfp_compiler.ir.rewriting import as_primitives, dissolve
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.spec import Role

# An op, and the position of one of its operands.
Use: TypeAlias = tuple[nn.TensorOp, int]
# Where a graph can be cut: at a value, for all its uses, or at one use.
Place: TypeAlias = SSAValue | Use


class Summary(NamedTuple):
    """What is wanted of a value. Those of several iterations are stacked, or else reduced `by` add or max."""

    function: Callable[[Tensor], Tensor] = lambda x: x
    by: str | None = None

    def of(self, x: Tensor) -> Tensor:
        if x.op.parent is x.builder.graph.block:
            return self.function(x)
        # A builder reuses its constants, and those that it has may lie after this region.
        builder = Builder(x.builder.graph)
        with builder.after(x.op):
            once = self.function(builder.tensor(x.value))
        every = every_value(once)
        return every.reduce(self.by, range(every.rank - once.rank), keepdims=False) if self.by else every


ITSELF = Summary()


class Subgraph(NamedTuple):
    """A graph with no outputs yet. `inputs` says what each input stands for, and `ops` were copied, in this order."""

    builder: Builder
    results: list[Tensor]
    inputs: dict[str, Place]
    ops: list[nn.TensorOp]


def value_at(place: Place) -> SSAValue:
    return place[0].operands[place[1]] if isinstance(place, tuple) else place


def runs_whole(op: nn.TensorOp) -> bool:
    """Whether it cannot be taken apart: a loop, an op that finds sizes, or a branch that holds either."""
    return any(isinstance(each, nn.LoopOp) or each.found_sizes for each in _parts(op))


def cut_out(
    values: Sequence[SSAValue], is_cut: Callable[[Place], bool] = lambda place: False, summary: Summary = ITSELF
) -> Subgraph:
    """Copies all that `values` depend on, back to the graph's inputs and to the places that `is_cut` accepts.

    Inputs are numbered, so equal layers give equal graphs. An op that `runs_whole` is copied whole, and a value inside
    it stands for `every_value` that it takes. Any other `nn.if` becomes a choice between the results of both branches.
    Composite ops are dissolved, since a cut may pass through them. What was noted for a recipe is left out.
    """
    cutter = _Cutter(nn.graph_of(nn.producer(values[0])) if values else nn.GraphOp.empty(MAIN), is_cut)
    cutter.copy(values)
    results = [summary.of(cutter.copies[value]) for value in values]
    graph = cutter.builder.graph
    dissolve(graph.all(nn.CompositeOp))
    for op, finding in product(graph.all(nn.LayerOp), nn.FINDINGS):
        op.attributes.pop(finding, None)
    return Subgraph(cutter.builder, results, cutter.inputs, list(cutter.ops))


class _Cutter:
    def __init__(self, graph: nn.GraphOp, is_cut: Callable[[Place], bool]) -> None:
        self.builder, self.is_cut, self.finders = Builder(), is_cut, graph.finders
        self.copies: dict[Place, Tensor] = {}
        self.inputs: dict[str, Place] = {}
        self.ops: dict[nn.TensorOp, None] = {}
        wholes = [op for op in graph.all(nn.ControlOp) if op.parent is graph.block and runs_whole(op)]
        self.whole_of = {part: op for op in wholes for part in (op, *op.inner_ops)}

    def copy(self, values: Sequence[SSAValue]) -> None:
        pending: list[Place | nn.TensorOp] = [*reversed(values)]
        while pending:
            if self._is_copied(item := pending[-1]):
                pending.pop()
            elif not isinstance(item, nn.TensorOp) and self._is_input(item):
                self._add_input(item)
            elif missing := [each for each in self._needs(item) if not self._is_copied(each)]:
                pending += reversed(missing)
            elif isinstance(item, nn.TensorOp):
                self._clone(item)
            else:
                op = nn.producer(value := value_at(item))
                operands, self.ops[op] = [self.copies[each] for each in self._sources(value)], None
                self.copies[item] = _copy(self.builder, op, operands)

    def _is_copied(self, item: Place | nn.TensorOp) -> bool:
        return item in (self.ops if isinstance(item, nn.TensorOp) else self.copies)

    def _is_input(self, place: Place) -> bool:
        return isinstance(place, tuple) or isinstance(place.owner, nn.InputOp) or self.is_cut(place)

    def _add_input(self, place: Place) -> None:
        name, op, spec = f"input {len(self.inputs)}", nn.producer(value_at(place)), spec_of(value_at(place))
        role = op.role if isinstance(op, nn.InputOp) and op.role in (Role.STATE, Role.SEED) else Role.DATA
        self.inputs[name], self.copies[place] = place, self.builder.input(name, spec.shape, spec.element, role)

    def _needs(self, item: Place | nn.TensorOp) -> list[Place | nn.TensorOp]:
        if isinstance(item, nn.TensorOp):
            parts, sources = _parts(item), list(self._outer_places(item).values())
        elif (op := nn.producer(value := value_at(item))) in self.whole_of:
            return [self.whole_of[op]]
        else:
            parts, sources = [op], self._sources(value)
        used = {name for part in parts for name in part.symbols} if self.finders else set()
        finders = (self.finders[name] for name in sorted(used & self.finders.keys()))
        return [*sources, *(op for op in finders if op not in parts)]

    def _sources(self, value: SSAValue) -> list[Place]:
        op = nn.producer(value)
        if isinstance(op, nn.RegionOp) and isinstance(value, OpResult):
            return [*op.operands, *(end.operands[value.index] for end in op.yields)]
        return [(op, index) if self.is_cut((op, index)) else operand for index, operand in enumerate(op.operands)]

    def _outer_places(self, whole: nn.TensorOp) -> dict[Use, Place]:
        """What stands for each operand that it takes from outside."""
        outer, places = set(nn.outer_values(whole)), dict[Use, Place]()
        for use in ((op, index) for op in _parts(whole) for index in range(len(op.operands))):
            if value_at(use) in outer:
                places[use] = use if self.is_cut(use) else value_at(use)
            elif self.is_cut(use):
                raise LowfpError(f"{use[0].at!r} is inside {whole.name}, so it cannot be given other inputs")
        return places

    def _clone(self, whole: nn.TensorOp) -> None:
        twins = dict(zip(_parts(whole), _parts(self.builder.place(whole.clone())), strict=True))
        for (op, index), place in self._outer_places(whole).items():
            twins[op].operands[index] = self.copies[place].value
        for op, twin in twins.items():
            self.copies |= {old: self.builder.tensor(new) for old, new in zip(op.results, twin.results, strict=True)}
        self.ops[whole] = None


def _parts(op: nn.TensorOp) -> list[nn.TensorOp]:
    return [op, *op.inner_ops] if isinstance(op, nn.RegionOp) else [op]


def _copy(builder: Builder, op: nn.TensorOp, sources: list[Tensor]) -> Tensor:
    if isinstance(op, nn.RegionOp):
        return builder.apply("select", *sources) if isinstance(op, nn.IfOp) else sources[0]
    return as_primitives(op, *sources) if isinstance(op, nn.OwnStepOp) else builder.copy(op, *sources)
