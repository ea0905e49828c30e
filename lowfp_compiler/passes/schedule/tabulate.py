"""`tabulate`: a costly function from one byte to another, such as a quantized activation, becomes a table."""

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import SSAValue

from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.wide import BOOL, U8
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values, replace, tidy
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.kernels.tables import holds_byte_tables
from lowfp_compiler.shapes.spec import Spec

# A lookup costs about as much as this many ops: with its table in registers, and with a load for each lane.
OPS_IN_REGISTERS, OPS_FROM_MEMORY = 4, 12
# A long chain of functions would otherwise be computed again for the table of each of its links.
MOST_OPS = 200


class TableIndex(NamedTuple):
    """A tensor of 8-bit codes, seen through some views."""

    codes: SSAValue
    views: tuple[nn.TensorOp, ...] = ()


@dataclass(frozen=True)
class Tabulate(CompilerPass):
    """The function's own ops compute its table from all 256 bytes, so the bits stay the same."""

    name = "tabulate"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.CONVOLUTIONS))

    target: str = "host"

    def transform(self, program: Program) -> None:
        graph = program.main
        arguments = _arguments(graph) if graph.all(lowfp.EncodeOp) else {}
        least = OPS_IN_REGISTERS if holds_byte_tables(find_target(self.target)) else OPS_FROM_MEMORY
        position, builder, lookups = {op: number for number, op in enumerate(graph.ops)}, Builder(graph), {}
        for op in [op for op in graph.all(lowfp.EncodeOp) if op.result in arguments]:
            steps = sorted(_steps_to(op, arguments), key=position.__getitem__)
            if sum(isinstance(step, nn.ElementwiseOp) for step in steps) >= least:
                builder.move_to(op)
                lookups[op] = _looked_up(builder, arguments[op.result], steps)
        for op, result in lookups.items():
            replace(op, result.value)
        if lookups:
            tidy(graph)


def _arguments(graph: nn.GraphOp) -> dict[SSAValue, TableIndex]:
    """The argument of each value that is an elementwise function of only one, and of constant scalars."""
    constant, found, depths = constant_values(graph), dict[SSAValue, TableIndex](), dict[SSAValue, int]()
    for op in graph.ops:
        if op.parent is not graph.block or not op.operands or not constant.isdisjoint(op.results):
            continue
        if isinstance(op, nn.ReshapeOp | nn.TransposeOp | nn.SliceOp | nn.GatherOp) and op.operands[0] in found:
            codes, views = found[op.operands[0]]
            found[op.result], depths[op.result] = TableIndex(codes, (*views, op)), depths[op.operands[0]]
        elif isinstance(op, nn.ElementwiseOp) and not op.can_fail and not getattr(op, "key", None):
            varying = [x for x in op.operands if not (x in constant and spec_of(x).size == 1)]
            arguments = {found.get(x, TableIndex(x)) for x in varying}
            is_unary = len(arguments) == 1 and all(spec_of(x).shape == op.spec.shape for x in varying)
            depth = 1 + max((depths.get(x, 0) for x in varying), default=0)
            if is_unary and depth <= MOST_OPS and _is_byte(spec_of((argument := arguments.pop()).codes).element):
                found[op.result], depths[op.result] = argument, depth
    return found


def _is_byte(element: Element) -> bool:
    return element.bits == 8 and element is not BOOL


def _steps_to(op: nn.TensorOp, arguments: dict[SSAValue, TableIndex]) -> set[nn.TensorOp]:
    steps, pending = {op}, [op]
    while pending:
        step = pending.pop()
        operands = step.operands if isinstance(step, nn.ElementwiseOp) else step.operands[:1]
        new = {nn.producer(x) for x in operands if x in arguments and arguments[x].codes is arguments[op.result].codes}
        pending += new - steps
        steps |= new
    return steps


def _looked_up(builder: Builder, argument: TableIndex, steps: list[nn.TensorOp]) -> Tensor:
    codes = builder.tensor(argument.codes)
    entries = {codes.value: builder.iota(256).cast(U8).bitcast(codes.element)}
    for op in steps:
        if isinstance(op, nn.ElementwiseOp):
            operands = [entries[x] if x in entries else builder.tensor(x).reshape() for x in op.operands]
            entries[op.result] = builder.like(op, *operands, spec=Spec((256,), op.spec.element))
        else:
            entries[op.result] = entries[op.operands[0]]
    indices, table = codes.bitcast(U8), entries[steps[-1].result]
    for view in argument.views:
        indices = builder.like(view, indices, *builder.operands(view)[1:], spec=Spec(view.spec.shape, U8))
    return builder.emit(nn.LookupOp, table.bitcast(U8), indices).bitcast(table.element)
