"""What the passes on tensor graphs share: a sweep, clean-up, and a few questions about values."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import dims, lowfp, nn
from lowfp_compiler.dialects.builder import Builder
from lowfp_compiler.dialects.tensor import Tensor
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F32, Wide

OpT = TypeVar("OpT", bound=nn.TensorOp)


def sweep(graph: nn.GraphOp, kind: type[OpT], rule: Callable[[Builder, OpT], Tensor | None]) -> None:
    """Offers each op of `kind` to `rule`, in order, and puts what that builds in its place."""
    builder = Builder(graph)
    for op in graph.all(kind):
        builder.anchor, builder.layer_name = op, op.at
        replacement = rule(builder, op)
        if replacement is not None and replacement.value is not op.result:
            replace(op, replacement.value)


def replace(op: nn.TensorOp, value: SSAValue) -> None:
    op.result.replace_all_uses_with(value)
    erase(op)


def erase(op: nn.TensorOp) -> None:
    op.detach()
    op.erase()


def signature(op: nn.TensorOp) -> str:
    """All that decides what an op does to its operands. Text tells 0.0 from -0.0."""
    settings = {name: value for name, value in op.settings.items() if name != "at"}
    return f"{op.name} {settings} {op.spec if op.results else ''}"


def merge_duplicates(graph: nn.GraphOp) -> None:
    seen: dict[object, nn.TensorOp] = {}
    for op in graph.ops:
        first = seen.setdefault((signature(op), *op.operands), op)
        if first is not op and op.results:
            replace(op, first.result)


def remove_dead(graph: nn.GraphOp) -> None:
    """A dead op's needs live on, since the shapes of later ops may have been derived from them."""
    needs: dict[nn.Need, str] = {}
    for op in reversed(graph.ops):
        if op.results and op.result.first_use is None and not isinstance(op, nn.InputOp):
            needs |= dict.fromkeys(op.open_needs(), op.at)
            erase(op)
    if needs:
        keep_needs(graph, dict(reversed(needs.items())))


def keep_needs(graph: nn.GraphOp, needs: Mapping[nn.Need, str]) -> None:
    """Requires, for its layer, each need that no op of the graph has."""
    builder, kept = Builder(graph), {need[:3] for op in graph.ops for need in op.open_needs()}
    for need, layer in needs.items():
        if need[:3] not in kept:
            kept.add(need[:3])
            with builder.layer(layer):
                builder.require(need)


def tidy(graph: nn.GraphOp) -> None:
    merge_duplicates(graph)
    remove_dead(graph)


def constant_values(graph: nn.GraphOp, given: Iterable[SSAValue] = ()) -> set[SSAValue]:
    """The values that are the same in every call, if the `given` ones are."""
    constant = set(given)
    for op in graph.ops:
        if op.results and not isinstance(op, nn.InputOp | nn.SizeOp) and constant.issuperset(op.operands):
            settings = [value for value in op.settings.values() if isinstance(value, dims.Expr)]
            if not dims.symbols(*op.spec.shape, *settings):
                constant.add(op.result)
    return constant


def cone(value: SSAValue, follow: Callable[[nn.TensorOp], bool] = lambda op: True) -> list[nn.TensorOp]:
    """The ops that `value` depends on, looking behind only those that `follow` accepts."""
    found: dict[nn.TensorOp, None] = {}
    pending = [nn.producer(value)]
    while pending:
        op = pending.pop()
        if op not in found:
            found[op] = None
            pending += map(nn.producer, op.operands if follow(op) else ())
    return list(found)


def widens_exactly(op: nn.TensorOp) -> bool:
    """Whether `op` only turns a narrow or half float into float32."""
    if not (isinstance(op, lowfp.DecodeOp) or nn.is_function(op, "cast")) or op.spec.element is not F32:
        return False
    source = op.source.element
    return isinstance(source, Format) or (isinstance(source, Wide) and source.is_half)
