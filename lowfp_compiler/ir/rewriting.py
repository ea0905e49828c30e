"""Shared by the passes on tensor graphs: rewrite patterns, CSE, dead-code removal and dataflow queries."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Generic, TypeVar, cast

from xdsl.ir import Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern
from xdsl.rewriter import InsertPoint, Rewriter

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F32, I64, Wide
from lowfp_compiler.ir.attention import softmax_as_primitives
from lowfp_compiler.ir.builder import Builder, place_outside_branches
from lowfp_compiler.ir.convolutions import patches_as_views
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import ShapeConstraint

OpT = TypeVar("OpT", bound=nn.TensorOp)


class TensorRewrite(RewritePattern, Generic[OpT]):
    """A local rewrite: each op of the type `root` is replaced by the tensor that `rewrite` builds for it."""

    root: type[OpT]
    _builder: Builder | None = None

    @abstractmethod
    def rewrite(self, builder: Builder, op: OpT) -> Tensor | None:
        """Returns the replacement for `op`, or None to leave it. `builder` inserts before `op`."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, self.root) or op.regions:
            return
        # One builder serves a whole graph, so that the rewrites share their constants.
        if self._builder is None or self._builder.graph is not nn.graph_of(op):
            self._builder = Builder(nn.graph_of(op))
        self._builder.move_to(op)
        replacement = self.rewrite(self._builder, op)
        if replacement is not None and replacement.value is not op.result:
            rewriter.replace(op, [], [replacement.value])


def apply_pattern(graph: nn.GraphOp, pattern: RewritePattern) -> None:
    """Applies the pattern to each op once, in order. The ops that it creates are not visited."""
    try:
        PatternRewriteWalker(pattern, apply_recursively=False).rewrite_region(graph.body)
    except LowfpError as error:
        # xDSL adds the whole module's text as a note. Drop it: the message already names the layer.
        error.__notes__ = []
        raise


def sweep(graph: nn.GraphOp, kind: type[OpT], rule: Callable[[Builder, OpT], Tensor | None]) -> None:
    """`apply_pattern` for a rewrite that is a plain function."""

    class Rule(TensorRewrite[Any]):
        root = kind

        def rewrite(self, builder: Builder, op: OpT) -> Tensor | None:
            return rule(builder, op)

    apply_pattern(graph, Rule())


def replace(op: nn.TensorOp, value: SSAValue) -> None:
    op.result.replace_all_uses_with(value)
    erase(op)


def erase(op: nn.TensorOp) -> None:
    op.detach()
    op.erase()


def signature(op: nn.TensorOp) -> Hashable:
    """A key for CSE: the op's kind, settings and result type, without its layer.

    Settings are compared as text, so that 0.0 and -0.0 differ.
    """
    settings = sorted((name, repr(cast(Any, value).data)) for name, value in op.attributes.items() if name != "at")
    held_by = signature(op.inside(nn.CompositeOp)) if isinstance(op, nn.OwnStepOp) else None
    return type(op), op.spec if op.results else None, held_by, *settings


def scope_of(op: nn.TensorOp) -> Block | None:
    """The graph's own block, or that of the branch or loop which `op` runs in."""
    return holder.parent if isinstance(holder := op.parent_op(), nn.CompositeOp) else op.parent


def value_key(value: SSAValue) -> Hashable:
    """Equal for the same value, and for the patches of two convolutions that slide alike over one input."""
    op = nn.producer(value)
    return (signature(op), *map(value_key, op.operands)) if isinstance(op.parent_op(), nn.ConvOp) else value


def computation_key(value: SSAValue, depth: int = 6) -> Hashable:
    """Equal for two values that the same few ops compute from the same values."""
    op = nn.producer(value)
    if depth == 0 or not isinstance(op, nn.FunctionOp | nn.ViewOp | nn.ConstantOp):
        return value
    return signature(op), *(computation_key(operand, depth - 1) for operand in op.operands)


def merge_duplicates(graph: nn.GraphOp) -> None:
    seen: dict[object, nn.TensorOp] = {}
    for op in graph.ops:
        first = seen.setdefault((signature(op), op.parent, *op.operands), op)
        if first is not op and op.results and not op.regions:
            replace(op, first.result)


def remove_dead(graph: nn.GraphOp) -> None:
    """Erases unused ops, but keeps their shape constraints: the shapes of later ops may rely on them."""
    constraints: dict[Block | None, dict[ShapeConstraint, str]] = defaultdict(dict)
    finders, needed = graph.finders, set[str]()
    for op in reversed(graph.ops):
        # The ops in a region lose their parent when the op that holds them is erased.
        if op.parent is None:
            continue
        if _is_dead(op) and needed.isdisjoint(op.found_sizes):
            lost = {need: each.at for each in reversed(_with_steps(op)) for need in each.open_constraints()}
            constraints[scope_of(op)] |= lost
            needed |= dims.symbols(*(size for constraint in lost for size in constraint[::2]))
            erase(op)
        elif finders:
            needed |= op.symbols
    for block in reversed(constraints):
        if block and constraints[block]:
            keep_constraints(graph, dict(reversed(constraints[block].items())), block)


def _with_steps(op: nn.TensorOp) -> list[nn.TensorOp]:
    return [*op.steps, op] if isinstance(op, nn.CompositeOp) else [op]


def _is_dead(op: nn.TensorOp) -> bool:
    is_unused = all(result.first_use is None for result in op.results)
    return is_unused and bool(op.results or op.regions) and not isinstance(op, nn.InputOp | nn.CarriedOp)


def keep_constraints(graph: nn.GraphOp, constraints: Mapping[ShapeConstraint, str], block: Block | None = None) -> None:
    """Adds an `nn.require` for each constraint that no op of the block has. Each maps to its layer's name."""
    builder, block = Builder(graph), block or graph.block
    builder.anchor = None if block is graph.block else cast(nn.YieldOp, block.last_op)
    kept = {constraint[:3] for op in graph.ops if scope_of(op) is block for constraint in op.open_constraints()}
    for constraint, layer in constraints.items():
        if constraint[:3] not in kept:
            kept.add(constraint[:3])
            with builder.layer(layer):
                builder.require(constraint)


def tidy(graph: nn.GraphOp) -> None:
    """Moves constants out of regions and invariants out of loops, merges duplicates, and removes dead code."""
    if holders := graph.all(nn.ControlOp):
        constant = constant_values(graph)
        for op in graph.ops:
            if isinstance(op.parent_op(), nn.ControlOp) and not constant.isdisjoint(op.results):
                place_outside_branches(op, op)
        for holder in holders:
            if isinstance(holder, nn.LoopOp):
                hoist_invariants(holder)
    merge_duplicates(graph)
    remove_dead(graph)


def hoist_invariants(loop: nn.LoopOp) -> None:
    """An op that can fail stays, since the loop may not run at all."""
    changing = loop.inner_sizes
    for op in nn.ops_of(loop.body.block):
        if op.results and not isinstance(op, nn.ControlOp | nn.LoopValueOp):
            is_steady = not any(each.can_fail or each.symbols & changing for each in _with_steps(op))
            if is_steady and not any(loop.is_ancestor(value.owner) for value in nn.outer_values(op)):
                op.detach()
                Rewriter.insert_op(op, InsertPoint.before(loop))


def constant_values(graph: nn.GraphOp, given: Iterable[SSAValue] = ()) -> set[SSAValue]:
    """The values that depend on no input and no symbolic size. The `given` values count as constant too."""
    constant = set(given)
    for op in graph.ops:
        varies = isinstance(op, nn.InputOp | nn.SizeOp | nn.ControlOp | nn.LoopValueOp)
        if op.results and not varies and constant.issuperset(op.reads) and not op.symbols:
            constant.update(op.results)
    return constant


def backward_slice(value: SSAValue, follow: Callable[[nn.TensorOp], bool] = lambda op: True) -> list[nn.TensorOp]:
    """The op that defines `value`, and all that it depends on. The walk stops at ops that `follow` rejects."""
    found: dict[nn.TensorOp, None] = {}
    pending = [nn.producer(value)]
    while pending:
        op = pending.pop()
        if op not in found:
            found[op] = None
            pending += map(nn.producer, op.reads if follow(op) else ())
    return list(found)


def inline_region(op: nn.RegionOp, number: int = 0) -> None:
    """Replaces `op` by the ops of one of its regions."""
    end = op.yields[number]
    if isinstance(op, nn.IfOp) and op.finds:
        _find_sizes_inside(op, end)
    for result, value in zip(op.results, end.operands, strict=True):
        result.replace_all_uses_with(value)
    erase(end)
    Rewriter.inline_block(op.regions[number].block, InsertPoint.before(op))
    erase(op)


def _find_sizes_inside(op: nn.IfOp, end: nn.YieldOp) -> None:
    builder = Builder.at(op)
    builder.anchor = end
    for number, x in enumerate(builder.operands(end)):
        for name, length in op.lengths(number, x.shape).items():
            builder.insert(nn.FindSizeOp, builder.constant(length, I64), named=name)
        end.operands[number] = x.reshape(*op.result_specs[number].shape).value


def as_primitives(op: nn.OwnStepOp, *operands: Tensor) -> Tensor:
    with operands[0].builder.layer(op.at):
        if isinstance(op, nn.PatchesOp):
            return patches_as_views(op, *operands)
        return softmax_as_primitives(cast(nn.SoftmaxOp, op), *operands)


def expand_own_steps(builder: Builder, op: nn.CompositeOp) -> None:
    """Spells out the steps that exist only inside a composite op, such as its softmax. `op` itself stays."""
    for step in [step for step in op.steps if isinstance(step, nn.OwnStepOp)]:
        builder.anchor = step
        replace(step, as_primitives(step, *builder.operands(step)).value)


def dissolve(ops: Iterable[nn.CompositeOp]) -> None:
    """Replaces each by the primitives that it stands for."""
    for op in ops:
        expand_own_steps(Builder.at(op), op)
        inline_region(op)


def widens_exactly(op: nn.TensorOp) -> bool:
    """Whether `op` only turns a narrow or half float into float32."""
    if not (isinstance(op, lowfp.DecodeOp) or nn.is_function(op, "cast")) or op.spec.element is not F32:
        return False
    source = op.source.element
    return isinstance(source, Format) or (isinstance(source, Wide) and source.is_half)
