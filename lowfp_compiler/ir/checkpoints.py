"""Decides when each shape constraint is checked: before the call if it can be, and otherwise at a checkpoint.

A checkpoint lies before an op. There is one wherever sizes have just been found, since buffers must then grow, and one
at the start of each branch that has constraints of its own.
"""

from collections.abc import Iterator, Mapping

from xdsl.ir import Block

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.ir.calls import graph_symbols
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import Checks, ShapeConstraint, at_least
from lowfp_compiler.shapes.spec import Role

Kernels = Mapping[str, nn.GraphOp]


def _members(op: nn.TensorOp, kernels: Kernels) -> list[nn.TensorOp]:
    return kernels[op.kernel].ops if isinstance(op, nn.CallOp) else [op]


def _constraints(ops: list[nn.TensorOp], kernels: Kernels) -> Iterator[tuple[ShapeConstraint, str]]:
    shapes: dict[dims.Shape, str] = {}
    distinct: dict[object, nn.TensorOp] = {}
    for op in ops:
        distinct.setdefault(op.kernel if isinstance(op, nn.CallOp) else op, op)
    for op in distinct.values():
        for member in _members(op, kernels):
            shapes.setdefault(member.spec.shape if member.results and not member.found_sizes else (), op.at)
            yield from ((constraint, op.at) for constraint in member.open_constraints())
    for shape, layer in shapes.items():
        # Indices must not overflow 64 bits, even those of a fused tensor that is never stored.
        if dims.symbols(size := dims.product(shape)):
            yield at_least(dims.SIZE_LIMIT, size, "a tensor has at most 2^40 elements"), layer


def checkpoints(graph: nn.GraphOp, kernels: Kernels) -> dict[nn.TensorOp | None, Checks]:
    """The constraints, each with its layer, by the op before which they are checked. None stands for the call."""
    found, runs = graph.finders.keys(), dict[nn.TensorOp | None, list[nn.TensorOp]]({None: []})
    resizing, in_branch = set[nn.TensorOp | None]({None}), set[nn.TensorOp | None]()

    def walk(block: Block, start: nn.TensorOp | None, is_optional: bool, has_new_sizes: bool) -> None:
        for op in nn.ops_of(block):
            if has_new_sizes:
                resizing.add(start := op)
            if is_optional:
                in_branch.add(start)
            runs.setdefault(start, []).append(op)
            for inner in (region.block for region in op.regions):
                if isinstance(op, nn.IfOp):
                    walk(inner, nn.ops_of(inner)[0], is_optional=True, has_new_sizes=False)
                else:
                    walk(inner, start, is_optional, bool(op.found_sizes))
            has_new_sizes = bool(op.found_sizes)

    walk(graph.block, None, is_optional=False, has_new_sizes=False)
    checks: dict[nn.TensorOp | None, dict[object, tuple[ShapeConstraint, str]]] = {start: {} for start in runs}
    for start, ops in runs.items():
        for constraint, layer in _constraints(ops, kernels):
            is_late = start in in_branch or not found.isdisjoint(dims.symbols(*constraint[::2]))
            checks[start if is_late else None].setdefault(constraint[:3], (constraint, layer))
    own = {
        start: tuple(check for key, check in listed.items() if start is None or key not in checks[None])
        for start, listed in checks.items()
    }
    return {start: listed for start, listed in own.items() if listed or start in resizing}


def check_scopes(graph: nn.GraphOp, kernels: Kernels, name: str) -> None:
    """Refuses a size that is used where it has no value, or that gets one twice. `name` says whose graph it is."""
    ports = graph.all(nn.InputOp)
    given = {str(size) for port in ports for size in port.spec.shape} | {p.named for p in ports if p.role == Role.SIZE}
    names = [*graph_symbols(graph), *(size for op in graph.ops for size in op.found_sizes)]
    if twice := [size for size in graph.finders if names.count(size) > 1]:
        raise LowfpError(f"{name}: the size {twice[0]} gets a value twice")

    def walk(block: Block, known: set[str]) -> None:
        for op in nn.ops_of(block):
            for region in op.regions:
                walk(region.block, known.union(op.found_sizes if isinstance(op, nn.LoopOp) else ()))
            known.update(op.found_sizes)
            if unbound := {size for member in _members(op, kernels) for size in member.symbols} - known:
                raise LowfpError(f"{name}: no input gives the size {min(unbound)} a value")

    walk(graph.block, given)
