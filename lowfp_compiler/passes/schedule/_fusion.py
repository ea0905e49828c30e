"""Decides which ops share a kernel.

A kernel computes one tensor, its root. The ops are visited from the outputs backwards. An op joins the kernel that
reads it if that kernel would compute each of its elements about once. Otherwise it is the root of a new kernel.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.collectives import FUSED_COLUMNS, ToWireOp, TransferOp
from lowfp_compiler.formats.wide import BOOL, I64, U8
from lowfp_compiler.ir.program import PREPARE
from lowfp_compiler.ir.rewriting import constant_values, widens_exactly
from lowfp_compiler.kernels.indices import gathered_reads
from lowfp_compiler.kernels.matmul.narrow_groups import narrow_groups
from lowfp_compiler.kernels.stencil import stencil_of
from lowfp_compiler.kernels.transposing import better_lane_axes
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Role

# Bounds on how much code one kernel can grow to.
MAX_DEPTH = 120
MAX_ROUTES = 16


@dataclass(eq=False)
class Kernel:
    root: nn.TensorOp
    members: set[nn.TensorOp] = field(default_factory=set)
    matmul: lowfp.ScaledMatmulOp | None = None
    reduces_rows: bool = False
    has_stencil: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether no op decides its loops yet."""
        return not (self.matmul or self.reduces_rows or self.has_stencil)


@dataclass(frozen=True)
class Route:
    """One chain of uses from a kernel's root back to a value.

    `path` lists the (op, operand) steps that change the index. If it is empty, the value is read at the root's own row.
    `repeats` says that some element of the value is read more than once, as behind a broadcast.
    `is_spread` says that it has one element for a whole row, which each strip of that row reads.
    """

    kernel: Kernel
    path: tuple[tuple[nn.TensorOp, int], ...] = ()
    repeats: bool = False
    is_spread: bool = False

    def through(self, op: nn.TensorOp, index: int) -> "Route":
        operand, result = op.operand_specs[index], op.spec
        if isinstance(op, nn.ElementwiseOp):
            same_rows = operand.rank == result.rank and operand.shape[:-1] == result.shape[:-1]
            if operand.shape == result.shape:
                return self
            if same_rows and not self.path:
                return replace(self, is_spread=True)
            repeats = operand.size != result.size
        elif isinstance(op, nn.ReduceOp) and op.is_along_rows:
            return replace(self, is_spread=False)
        elif isinstance(op, nn.LookupOp) and index == 1:
            return self
        elif isinstance(op, nn.GatherOp):
            repeats = index == 0 and dims.at_least(result.size, 2 * operand.size)
        else:
            repeats = op.has_trait(nn.Repeats)
        return Route(self.kernel, (*self.path, (op, index)), self.repeats or repeats or self.is_spread)


def _is_free(op: nn.TensorOp) -> bool:
    """Cheaper to do again in each kernel that reads it than to store."""
    if isinstance(op, nn.ViewOp):
        return not isinstance(op, nn.GatherOp)
    is_scalar = isinstance(op, nn.FunctionOp) and op.spec.size == 1
    return is_scalar or widens_exactly(op) or nn.is_function(op, "bitcast")


def _can_join(op: nn.TensorOp, routes: list[Route], depth: int, is_unstored: bool) -> bool:
    if isinstance(op, nn.SourceOp | lowfp.AssembleOp) or op.has_trait(nn.PackedView):
        return True
    roots = {route.kernel.root for route in routes}
    crowded = len(routes) > MAX_ROUTES * len(roots)
    if depth > MAX_DEPTH or crowded or op.has_trait(nn.KernelRoot):
        return False
    if isinstance(op, nn.ConcatOp) and op.is_wide:
        return False
    # A check must run even if the branch that reads its result does not.
    if op.can_fail and any(root.parent is not op.parent for root in roots):
        return False
    if (
        isinstance(op, nn.ViewOp)
        and any(map(_reads_again_in_rows, routes))
        and (_needs_gathers(op) or _joins_groups(op))
    ):
        return False
    # An epilogue's lanes run along the matmul's columns, whereas a kernel of its own can transpose in registers.
    if any(map(_is_in_epilogue, routes)) and _needs_gathers(op):
        return False
    if _joins_groups(op) and any(_moves_last_axis(step) for route in routes for step, _ in route.path):
        return False
    if is_unstored or _is_free(op):
        return True
    # A kernel in a loop would compute it again in each iteration.
    if any(root.parent is not op.parent and nn.loops_around(root) != nn.loops_around(op) for root in roots):
        return False
    # Codes are cheaper to read than floats, so each reader dequantizes them, unless it would do so many times over.
    if _dequantizes(op) and all(route.kernel.has_stencil or not route.repeats for route in routes):
        return True
    # A tensor less its means takes as long to load as to compute again.
    if _centers(op) and not any(route.repeats or _splits_rows(op, route) for route in routes):
        return True
    route, kernel = routes[0], routes[0].kernel
    if len(routes) > 1 or route.repeats:
        return False
    steps = [step for step, _ in route.path]
    if _spreads_row_totals(op) and _splits_rows(op, route):
        # Each lane would need a division to find its row. On its own, the op shares a kernel with its reductions.
        return False
    if isinstance(op, lowfp.EncodeOp) and (matmul := _matmul_before(op)):
        # Unless the matmul joins too, it is better to store its codes than its floats.
        return _can_join(matmul, routes, depth, is_unstored=False)
    if isinstance(op, lowfp.ScaledMatmulOp):
        if steps and _moves_whole_rows(steps[-1]) and not isinstance(kernel.root, ToWireOp):
            steps.pop()
        only_reshaped = all(isinstance(step, nn.ReshapeOp | ToWireOp) for step in steps)
        return only_reshaped and _is_epilogue(kernel.root, op) and kernel.is_plain
    if stencil_of(op):
        only_reshaped = all(isinstance(step, nn.ReshapeOp) for step in steps)
        return only_reshaped and op.spec.size == kernel.root.spec.size and kernel.is_plain
    if isinstance(op, nn.ReduceOp) and op.is_along_rows:
        if op.spec.size == kernel.root.spec.size and _reduces_in_lanes(op):
            return False
        return not route.path and kernel.matmul is None and not kernel.has_stencil
    return not (isinstance(op, nn.ReduceOp) and route.is_spread)


def _matmul_before(op: nn.TensorOp) -> lowfp.ScaledMatmulOp | None:
    """The matmul whose result leads only to `op`, through elementwise ops and reshapes."""
    while isinstance(op, nn.ElementwiseOp | nn.ReshapeOp):
        if not op.operands[0].has_one_use() or op.source.size != op.spec.size:
            return None
        op = nn.producer(op.operands[0])
    return op if isinstance(op, lowfp.ScaledMatmulOp) else None


def _moves_whole_rows(op: nn.TensorOp) -> bool:
    return isinstance(op, nn.TransposeOp) and op.order[-1] == op.spec.rank - 1


def _moves_last_axis(op: nn.TensorOp) -> bool:
    return isinstance(op, nn.TransposeOp) and not _moves_whole_rows(op)


def _spreads_row_totals(op: nn.TensorOp) -> bool:
    """Whether it is elementwise, and has an operand with one value for each row."""
    by_row = any(spec.shape[-1:] == (1,) and spec.size != 1 for spec in op.operand_specs)
    return isinstance(op, nn.ElementwiseOp) and by_row and op.spec.shape[-1] != 1


def _centers(op: nn.TensorOp) -> bool:
    """Whether it subtracts a few values, such as means, from a tensor that is stored anyway."""
    if not nn.is_function(op, "sub") or op.source.shape != op.spec.shape:
        return False
    return op.operand_specs[1].size not in (1, op.spec.size) and op.operands[0].has_more_than_one_use()


def _reduces_in_lanes(op: nn.ReduceOp) -> bool:
    """Whether its rows lie side by side in memory, as the channels of a feature map do."""
    return (
        better_lane_axes(op, [op], lambda each: each is op or isinstance(each, nn.ViewOp) or _is_cheap(each))
        is not None
    )


def _is_cheap(op: nn.TensorOp) -> bool:
    return _centers(op) or (nn.is_function(op, "mul") and op.operands[0] is op.operands[1])


def _splits_rows(op: nn.TensorOp, route: Route) -> bool:
    """Whether the kernel's lanes run along an axis that a reshape made out of a row of `op`, or of several."""
    steps = [step for step, _ in route.path]
    if not (steps and isinstance(steps[-1], nn.ReshapeOp) and any(map(_moves_last_axis, steps))):
        return False
    return steps[-1].spec.shape[: op.spec.rank - 1] != op.spec.shape[:-1]


def _dequantizes(op: nn.TensorOp) -> bool:
    """Whether it subtracts one zero point from decoded codes, or multiplies them by one scale."""
    for function in ("mul", "sub"):
        if nn.is_function(op, function) and op.operand_specs[1].size == 1:
            op = nn.producer(op.operands[0])
    return isinstance(op, lowfp.DecodeOp)


def _reads_again_in_rows(route: Route) -> bool:
    """Whether the value is the input of a convolution or of several passes, whose lanes must run along its rows."""
    for step, index in reversed(route.path):
        is_pointwise = isinstance(step, lowfp.ScaledMatmulOp) and step.operand_specs[1].rank == 2 < step.source.rank
        if isinstance(step, nn.WindowOp) or (is_pointwise and index == 0):
            return True
        if _moves_last_axis(step):
            return False
    return route.kernel.reduces_rows and not (route.kernel.matmul or isinstance(route.kernel.root, nn.ReduceOp))


def _is_in_epilogue(route: Route) -> bool:
    matmul = route.kernel.matmul
    return bool(matmul and not route.kernel.reduces_rows and all(step is not matmul for step, _ in route.path))


def _joins_groups(op: nn.TensorOp) -> bool:
    """Whether it puts the channels of a convolution's groups side by side."""
    if not (isinstance(op, nn.ReshapeOp) and _moves_whole_rows(groups := nn.producer(op.operands[0]))):
        return False
    return groups.spec.rank == 3 and isinstance(groups.operands[0].owner, lowfp.ScaledMatmulOp)


def _needs_gathers(op: nn.TensorOp) -> bool:
    """Whether it changes a feature map's layout."""
    if not _moves_last_axis(op) or op.spec.shape[-1] == 1:
        return False
    return gathered_reads(op.result, range(op.spec.rank)[-1:], lambda each: isinstance(each, nn.ViewOp)) > 0


def _is_epilogue(root: nn.TensorOp, matmul: lowfp.ScaledMatmulOp) -> bool:
    """Whether the root can be computed block by block, each from one block of the matmul's sums."""
    if not isinstance(root, ToWireOp):
        return matmul.spec.size == root.spec.size
    has_same_rows = (matmul.spec.size, matmul.spec.shape[-1]) == (root.source.size, root.source.shape[-1])
    return has_same_rows and not matmul.routed and FUSED_COLUMNS % root.wire.block == 0


def _positional_values(graph: nn.GraphOp) -> set[SSAValue]:
    """Masks and indices that follow from positions alone. A causal mask is never stored.

    A state that is a vector of integers counts as positions: a decoder has one, with a number for each sequence.
    """
    found: set[SSAValue] = set()
    for op in graph.ops:
        is_cheap = isinstance(op, nn.ViewOp) or nn.is_function(op, "add", "sub", "mul", "lt", "le", "eq", "and", "or")
        is_source = isinstance(op, nn.IotaOp | nn.SizeOp | nn.ConstantOp)
        is_source |= isinstance(op, nn.InputOp) and op.role == Role.STATE and op.spec.rank == 1
        if (is_source or (is_cheap and found.issuperset(op.operands))) and op.spec.element in (I64, BOOL):
            found.add(op.result)
    return found


def _stays_narrow(op: nn.TensorOp, routes: list[Route], is_constant: bool) -> bool:
    """Whether it is a step in unpacking weights, which would take several times their memory if it were stored."""
    if not isinstance(op, nn.ElementwiseOp):
        return False
    if nn.graph_of(op).named == PREPARE:
        return op.spec.element is U8 and nn.is_function(op, "shl", "shr", "and", "or", "xor") and op.spec.size != 1
    return is_constant and all(
        any(isinstance(step, nn.GatherOp) and not index for step, index in route.path) for route in routes
    )


def fuse(graph: nn.GraphOp, stored: set[SSAValue], inside_attention: set[nn.TensorOp]) -> list[Kernel]:
    """The kernels, in the order that they run. Each value of `stored` is a root.

    The ops `inside_attention` join the kernel of its second matmul, which holds their rows.
    """
    routes: dict[SSAValue, dict[Route, None]] = defaultdict(dict)
    depths: dict[SSAValue, int] = defaultdict(int)
    kernels, positional, constant = [], _positional_values(graph), constant_values(graph)
    stored = stored | {op.result for op in graph.all(ToWireOp)}
    copies = [op for op in graph.ops if isinstance(op, TransferOp | lowfp.RecordsOp)]
    stored |= {value for op in copies for value in (*op.operands, op.result)}
    stored |= {op.operands[0] for op in graph.all(nn.LookupOp)}
    for op in reversed(graph.ops):
        if not op.results or op.has_trait(nn.HasBuffer) or not (op.result in routes or op.result in stored):
            continue
        reached_by, depth = list(routes[op.result]), depths[op.result]
        is_unstored = op.result in positional or _stays_narrow(op, reached_by, op.result in constant)
        if op.result in stored or not (op in inside_attention or _can_join(op, reached_by, depth, is_unstored)):
            kernels.append(Kernel(op))
            reached_by, depth = [Route(kernels[-1])], 0
        has_stencil = bool(narrow_groups(op) if isinstance(op, lowfp.ScaledMatmulOp) else stencil_of(op))
        for route in reached_by:
            route.kernel.members.add(op)
            if isinstance(op, lowfp.ScaledMatmulOp) and op not in inside_attention:
                route.kernel.matmul = op
            route.kernel.reduces_rows |= isinstance(op, nn.ReduceOp) and op.is_along_rows
            route.kernel.has_stencil |= has_stencil
            for index, operand in enumerate(op.operands):
                is_held = operand.owner in inside_attention
                routes[operand][Route(route.kernel) if is_held else route.through(op, index)] = None
                depths[operand] = max(depths[operand], 0 if is_held and op not in inside_attention else depth + 1)
    return kernels[::-1]
