"""If, Loop and Scan."""

from collections.abc import Iterator, Sequence

from onnx import GraphProto
from onnx.numpy_helper import to_array

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import BOOL, I64
from lowfp_compiler.frontends.onnx.node import Node, Value, decomposes
from lowfp_compiler.frontends.onnx.sequence import TensorSequence
from lowfp_compiler.ir import control_flow
from lowfp_compiler.ir.calls import graph_symbols
from lowfp_compiler.ir.control_flow import Ragged, check_all, stacked
from lowfp_compiler.ir.source import NeedsFeeds
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import equal
from lowfp_compiler.shapes.dims import Dim


def _tensors(node: Node, values: Sequence[Value]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise node.unsupported("a sequence as a result of its graph")
    return [value for value in values if isinstance(value, Tensor)]


def _truth(node: Node, condition: Tensor) -> bool | None:
    """None if it is not known at compile time."""
    known = node.static.needed(condition)
    return None if known is None or known.dtype == object else bool(known.item())


@decomposes("If")
def if_(node: Node) -> list[Value]:
    # While a branch is built, `failed` says which.
    graphs, condition, failed = (node.attr("else_branch"), node.attr("then_branch")), node[0], list[bool]()
    if (taken := _truth(node, condition)) is not None:
        return list(graphs[taken]())

    def branch(is_true: bool) -> list[Tensor]:
        failed[:] = [is_true]
        with node.static.scope():
            results = _tensors(node, graphs[is_true]())
        failed.clear()
        return results

    try:
        return list(node.builder.cond(condition, lambda: branch(True), lambda: branch(False)))
    except LowfpError as error:
        if not node.static.is_data(condition) and graph_symbols(node.builder.graph):
            # The branches give other ranks, or one does not fit. The inputs' shapes will say which is wanted.
            raise node.static.cannot_know("its condition", is_data=False) from error
        if not failed or isinstance(error, NeedsFeeds):
            raise
        # A branch that does not fit these shapes is an error only of the calls that take it.
        check_all(condition.ne(failed[0]), str(error))
        return list(graphs[not failed[0]]())


def _trip_count(node: Node) -> Dim | None:
    """How often the loop runs if its body never ends it."""
    if node.optional(0) is None:
        return None
    builder, starts = node.builder, node.optional(1)
    if node.is_computed(0) or (starts is not None and not _truth(node, starts)):
        most = node[0].reshape().maximum(0)
        return builder.find_size(most if starts is None else starts.reshape().select(most, 0))
    count = node.static.facts.maximum(node.sizes(0)[0], 0)
    return None if dims.at_least(count, dims.SIZE_LIMIT) else count


class _LoopBody:
    """Carries the tensors. What it appends to sequences, and its other results, are stacked."""

    def __init__(self, node: Node) -> None:
        self.node, self.graph = node, node.attr("body")
        self.initial = [value for value in node.inputs[2:] if value is not None]
        self.tensors = [value for value in self.initial if isinstance(value, Tensor)]
        # For each sequence, how many elements an iteration appends.
        self.appended: list[Dim] = []

    def __call__(self, iteration: Tensor, *carried: Tensor) -> list[Tensor]:
        """Its first result is whether to go on."""
        node, given = self.node, iter(carried)
        inputs = [next(given) if isinstance(x, Tensor) else TensorSequence(continues=True) for x in self.initial]
        with node.static.scope():
            goes_on, *results = self.graph(iteration, node.builder.constant(1, BOOL), *inputs)
        pairs = list(zip(inputs, results, strict=False))
        lists = [new for old, new in pairs if isinstance(old, TensorSequence)]
        if not all(isinstance(each, TensorSequence) and each.continues for each in lists):
            raise node.unsupported("a sequence that its body does more than append to")
        self.appended = [sum(each.lengths) for each in lists]
        rows = [node.builder.concat(each.stacks, 0) for each in lists if each.runs]
        rows = [row.reshape(*row.shape[1:]) if row.shape[0] == 1 else row for row in rows]
        tensors = [new for old, new in pairs if isinstance(old, Tensor)]
        return _tensors(node, [goes_on.reshape(), *tensors, *rows, *results[len(inputs) :]])

    def results(self, found: Sequence[Tensor | Ragged]) -> list[Value]:
        last, stacks = iter(found[: len(self.tensors)]), iter(found[len(self.tensors) :])
        counts, results = iter(self.appended), list[Value]()
        for value in self.initial:
            if isinstance(value, Tensor):
                results.append(stacked(next(last)))
            elif (count := next(counts)) == 0:
                results.append(value)
            else:
                run = next(stacks)
                if count != 1:
                    run = (rows := stacked(run)).reshape(rows.shape[0] * rows.shape[1], *rows.shape[2:])
                results.append(TensorSequence((*value.runs, run), value.continues))
        return [*results, *map(stacked, stacks)]


def _keeps_going(node: Node, body: GraphProto) -> bool:
    """Whether the body's condition is a constant true, or the one that it was given, as in an exported `for`."""
    makers, name = {output: each for each in body.node for output in each.output}, body.output[0].name
    while name in makers and makers[name].op_type in ("Identity", "Cast"):
        name = makers.pop(name).input[0]
    if name in makers:
        values = [each.t for each in makers[name].attribute if each.name == "value"]
        return makers[name].op_type == "Constant" and any(to_array(value).all() for value in values)
    outer = None if name in [value.name for value in body.input] else node.attr("body").outer_value(name)
    return name == body.input[1].name or (isinstance(outer, Tensor) and bool(_truth(node, outer)))


@decomposes("Loop")
def loop(node: Node) -> list[Value]:
    builder, body = node.builder, _LoopBody(node)
    limit, starts = node.optional(0), node.optional(1)

    def below_limit(goes_on: Tensor, iteration: Tensor) -> Tensor:
        return goes_on if limit is None else goes_on & (iteration < limit.reshape())

    def conditional(iteration: Tensor, _: Tensor, *carried: Tensor) -> list[Tensor]:
        goes_on, *results = body(iteration, *carried)
        return [below_limit(goes_on, iteration + 1), *results]

    if _keeps_going(node, body.graph.proto) and (count := _trip_count(node)) is not None:
        return body.results(control_flow.loop(builder, count, body.tensors, lambda *given: body(*given)[1:]))
    first = below_limit(builder.constant(1, BOOL) if starts is None else starts.reshape(), builder.constant(0, I64))
    return body.results(control_flow.loop(builder, None, [first, *body.tensors], conditional)[1:])


@decomposes("Scan")
def scan(node: Node) -> list[Tensor]:
    graph, kept = node.attr("body"), len(node.inputs) - node.attr("num_scan_inputs")
    states, inputs = node.tensors[:kept], node.tensors[kept:]

    def with_axes_and_directions(side: str, tensors: list[Tensor]) -> Iterator[tuple[Tensor, int, int]]:
        axes, directions = (node.attr(f"scan_{side}_{name}", [0] * len(tensors)) for name in ("axes", "directions"))
        return zip(tensors, axes, directions, strict=True)

    def directed(x: Tensor, is_reversed: int) -> Tensor:
        return x.slice(0, x.shape[0] - 1, x.shape[0], -1) if is_reversed else x

    ways = with_axes_and_directions("input", inputs)
    inputs = [directed(x.move_axis(axis, 0), is_reversed) for x, axis, is_reversed in ways]
    node.require(*(equal(x.shape[0], inputs[0].shape[0], "the inputs of a scan need one length") for x in inputs))

    def body(iteration: Tensor, *carried: Tensor) -> list[Tensor]:
        with node.static.scope():
            return _tensors(node, graph(*carried, *(x.gather(iteration) for x in inputs)))

    results = node.builder.loop(inputs[0].shape[0], states, body)
    ways = with_axes_and_directions("output", results[kept:])
    return [*results[:kept], *(directed(x, is_reversed).move_axis(0, axis) for x, axis, is_reversed in ways)]
