"""Replaces each quantization of a weight by its result, for the ways out."""

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.builder import Builder
from lowfp_compiler.dialects.program import Program
from lowfp_compiler.dialects.tensor import Tensor
from lowfp_compiler.passes.pipeline import Options
from lowfp_compiler.passes.rewriting import cone, constant_values, remove_dead, replace
from lowfp_compiler.runtime.compilation import Compilation


def freeze(program: Program, threads: int) -> Program:
    """Changes `program`, whose codes and scales then come from the same kernels that a model's do."""
    constant = constant_values(program.main)
    quantizes = [op for op in program.main.all(lowfp.QuantizeOp) if op.result in constant]
    needed = {source for op in quantizes for source in cone(op.result)}

    # The weights enter as inputs, so that one set of kernels serves every layer of a shape.
    maker, copies = Builder(), dict[object, Tensor]()
    for op in filter(needed.__contains__, program.main.ops):
        if isinstance(op, nn.WeightOp):
            copies[op.result] = maker.input(op.named, op.spec.shape, op.spec.element)
        else:
            copies[op.result] = maker.like(op, *(copies[operand] for operand in op.operands))
    for number, op in enumerate(quantizes):
        for name, part in copies[op.result].parts().items():
            maker.output(f"{number} {name}", part)
    executable = Compilation(maker.program(), Options(), threads).executable
    made = executable.run(
        executable.signature.accept({name: program.weights[name] for name in executable.signature.fed}), threads
    )

    builder = Builder(program.main)
    builder.weights = dict(program.weights)
    for number, op in enumerate(quantizes):
        builder.anchor, builder.layer_name = op, op.at
        stem = next((source.named for source in cone(op.result) if isinstance(source, nn.WeightOp)), op.at)
        specs = lowfp.quantized(op, op.spec).parts.items()
        parts = [builder.weight(f"{stem}.{name}", made[f"{number} {name}"], spec.element) for name, spec in specs]
        replace(op, builder.emit(lowfp.AssembleOp, *parts, spec=op.spec).value)
    remove_dead(program.main)
    return Program(program.module, builder.weights)
