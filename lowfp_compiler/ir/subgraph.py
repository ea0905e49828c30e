"""Cuts out the ops that compute some values, as a graph of their own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from xdsl.ir import OpResult, SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.rewriting import as_primitives
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.spec import Role

# An op, and the position of one of its operands.
Use: TypeAlias = tuple[nn.TensorOp, int]
# Where a graph can be cut: at a value, for all its uses, or at one use.
Place: TypeAlias = SSAValue | Use


class Subgraph(NamedTuple):
    """A graph with no outputs yet. `inputs` says what each input stands for, and `ops` were copied, in this order."""

    builder: Builder
    results: list[Tensor]
    inputs: dict[str, Place]
    ops: list[nn.TensorOp]


def value_at(place: Place) -> SSAValue:
    return place[0].operands[place[1]] if isinstance(place, tuple) else place


def cut_out(values: Sequence[SSAValue], is_cut: Callable[[Place], bool] = lambda place: False) -> Subgraph:
    """Copies all that `values` depend on, back to the graph's inputs and to the places that `is_cut` accepts.

    Inputs are numbered, so equal layers give equal graphs. A value in a branch is computed whatever its condition, and
    an `nn.if` becomes a choice between the results of both branches. Composite ops are dissolved, since a cut may pass
    through them. What was noted for a recipe is left out.
    """
    builder, copies = Builder(), dict[Place, Tensor]()
    inputs: dict[str, Place] = {}
    ops: dict[nn.TensorOp, None] = {}
    pending: list[Place] = [*reversed(values)]
    while pending:
        place, op = pending[-1], nn.producer(value_at(pending[-1]))
        if place in copies:
            pending.pop()
        elif isinstance(place, tuple) or isinstance(op, nn.InputOp) or is_cut(place):
            name, spec = f"input {len(inputs)}", spec_of(value_at(place))
            role = Role.STATE if isinstance(op, nn.InputOp) and op.role == Role.STATE else Role.DATA
            inputs[name], copies[place] = place, builder.input(name, spec.shape, spec.element, role)
        elif missing := [each for each in _sources(place, is_cut) if each not in copies]:
            pending += reversed(missing)
        else:
            operands, ops[op] = [copies[each] for each in _sources(place, is_cut)], None
            copies[place] = _copy(builder, op, operands)
            for finding in nn.FINDINGS:
                copies[place].op.attributes.pop(finding, None)
    return Subgraph(builder, [copies[value] for value in values], inputs, list(ops))


def _copy(builder: Builder, op: nn.TensorOp, sources: list[Tensor]) -> Tensor:
    if isinstance(op, nn.RegionOp):
        return builder.apply("select", *sources) if isinstance(op, nn.IfOp) else sources[0]
    return as_primitives(op, *sources) if isinstance(op, nn.OwnStepOp) else builder.copy(op, *sources)


def _sources(value: SSAValue, is_cut: Callable[[Place], bool]) -> list[Place]:
    op = nn.producer(value)
    if isinstance(op, nn.RegionOp) and isinstance(value, OpResult):
        return [*op.operands, *(end.operands[value.index] for end in op.yields)]
    return [(op, index) if is_cut((op, index)) else operand for index, operand in enumerate(op.operands)]
