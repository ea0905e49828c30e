"""`hoist-constants`: moves work on weights into a graph of its own, which runs once, at compile time."""

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import PREPARE, Program
from lowfp_compiler.ir.rewriting import backward_slice, constant_values, dissolve, remove_dead, widens_exactly
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import QuantizedSpec

# A constant up to this size is always stored, even if it could be recomputed from smaller ones.
SMALL_BYTES = 2**16


class HoistConstants(CompilerPass):
    """Hoists only up to a value's smallest form: a quantized weight is stored as codes, never dequantized."""

    name = "hoist-constants"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.CONVOLUTIONS))

    def transform(self, program: Program) -> None:
        graph = program.main
        constant = constant_values(graph)
        dissolve(op for op in graph.all(nn.AttentionOp) if op.result in constant)
        hoisted = _worth_storing(graph, constant)
        if not hoisted:
            return
        needed = {source for value in hoisted for source in backward_slice(value)}
        taken = {weight.named for weight in graph.all(nn.WeightOp)}
        prepare, main = Builder(nn.GraphOp.empty(PREPARE)), Builder(graph)
        copies: dict[SSAValue, Tensor] = {}
        replacements: dict[SSAValue, SSAValue] = {}
        for source in filter(needed.__contains__, graph.ops):
            if isinstance(source, nn.WeightOp):
                copies[source.result] = prepare.input(source.named, source.spec.shape, source.spec.element)
                continue
            copies[source.result] = prepare.copy(source, *(copies[operand] for operand in source.operands))
            if isinstance(copy := copies[source.result].op, nn.ConstantOp):
                copy.data = False
            if source.result in hoisted:
                name = f"prepared {len(replacements)}"
                while name in taken:
                    name += "'"
                prepare.output(name, copies[source.result])
                main.anchor = source
                replacements[source.result] = main.emit(nn.WeightOp, spec=source.spec, named=name).value
        for value, weight in replacements.items():
            value.replace_all_uses_with(weight)
        remove_dead(graph)
        program.module.body.block.add_op(prepare.graph)


def _worth_storing(graph: nn.GraphOp, constant: set[SSAValue]) -> set[SSAValue]:
    """The constant values that `prepare` should compute and store. `main` recomputes the rest from those."""
    least_bytes: dict[SSAValue, int] = {}
    literals: set[SSAValue] = set()
    from_panels: set[SSAValue] = set()
    for op in graph.ops:
        if op.results and op.result in constant:
            if isinstance(op, lowfp.UnpackOp) or (
                isinstance(op, nn.ElementwiseOp | nn.ViewOp) and not from_panels.isdisjoint(op.operands)
            ):
                from_panels.add(op.result)
            own = dims.evaluate(op.spec.nbytes, {})
            recomputable = isinstance(op, nn.ElementwiseOp | nn.ViewOp | nn.IotaOp)
            least_bytes[op.result] = min(own, sum(map(least_bytes.__getitem__, op.operands))) if recomputable else own
            inline = not op.data if isinstance(op, nn.ConstantOp) else recomputable
            if inline and op.spec.size == 1 and literals.issuperset(op.operands):
                literals.add(op.result)

    stored: set[SSAValue] = set()
    in_main: set[SSAValue] = set()
    for op in reversed(graph.ops):
        if op.results and op.result in constant:
            if op.result not in in_main or isinstance(op, nn.WeightOp) or op.result in literals:
                continue
            own = dims.evaluate(op.spec.nbytes, {})
            users = [use.operation for use in op.result.uses]
            needs_buffer = any(user.has_trait(nn.PackedView) or isinstance(user, nn.LookupOp) for user in users)
            expands = own > SMALL_BYTES and own > 1.5 * least_bytes[op.result]
            if not (expands or _is_free(op) or op.result in from_panels) or (
                needs_buffer and not op.has_trait(nn.PackedView)
            ):
                stored.add(op.result)
                continue
        in_main.update(op.operands)
    return stored


def _is_free(op: nn.TensorOp) -> bool:
    """Whether a kernel that uses this value can fuse the op at no cost, so that storing it gains nothing."""
    is_view = isinstance(op, nn.ReshapeOp | nn.BroadcastOp | nn.RepeatOp | nn.IotaOp) or op.has_trait(nn.PackedView)
    return is_view or isinstance(op.spec, QuantizedSpec) or widens_exactly(op) or nn.is_function(op, "bitcast")
