"""One rank's share of a tensor and of a program. A share is a start and an end, as fractions of an axis."""

from collections import defaultdict
from dataclasses import replace
from fractions import Fraction

from xdsl.ir import Block

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.ir import rewriting
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program, set_module_attribute
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.passes.distributed._splits import Split
from lowfp_compiler.shapes.constraints import ShapeConstraint
from lowfp_compiler.shapes.spec import Part, QuantizedSpec, Spec

Share = tuple[Fraction, Fraction]
# Each with its layer, by the branch or loop in which it is checked.
Constraints = dict[Block | None, dict[ShapeConstraint, str]]


def narrowed(spec: Spec, split: Split, share: Share) -> Spec:
    if isinstance(spec, QuantizedSpec) and not split.of_part(spec, Part.SCALES):
        spec = replace(spec, block=tuple(None if n == split.axis else size for n, size in enumerate(spec.block)))
    return spec.resized(split.axis, split.span(share)[1])


def cut(whole: Tensor, split: Split | None, share: Share) -> Tensor:
    if split is None or not isinstance(whole.spec, QuantizedSpec):
        return whole.slice(split.axis, *split.span(share)) if split else whole
    parts = [cut(part, split.of_part(whole.spec, name), share) for name, part in whole.parts().items()]
    return whole.builder.emit(lowfp.AssembleOp, *parts, spec=narrowed(whole.spec, split, share))


def constraints_of(graph: nn.GraphOp) -> Constraints:
    found: Constraints = defaultdict(dict)
    for op in graph.ops:
        found[rewriting.scope_of(op)].update(dict.fromkeys(op.open_constraints(), op.at))
    return found


def finish_share(program: Program, constraints: Constraints, rank: int, ranks: int) -> None:
    """`constraints` are those of the whole graph. They are kept, so that every rank refuses the same inputs."""
    for block, own in constraints.items():
        rewriting.keep_constraints(program.main, own, block)
    rewriting.tidy(program.main)
    set_module_attribute(program.module, "share", f"{rank} of {ranks}")
    _bind_shares(program)


def _bind_shares(program: Program) -> None:
    """Replaces each slice of a weight with a weight that views just that slice, so the rest is never read."""
    builder = Builder(program.main)
    builder.weights = program.weights = dict(program.weights)
    for op in program.main.all(nn.SliceOp):
        source, size = op.operands[0].owner, op.new_size
        if not (isinstance(source, nn.WeightOp) and source.named in program.weights):
            continue
        if op.step == 1 and isinstance(op.start, int) and isinstance(size, int):
            where = (*[slice(None)] * op.axis, slice(op.start, op.start + size))
            builder.anchor, name = op, f"{source.named}[{':, ' * op.axis}{op.start}:{op.start + size}]"
            rewriting.replace(op, builder.weight(name, program.weights[source.named][where], op.spec.element).value)
    rewriting.remove_dead(program.main)
