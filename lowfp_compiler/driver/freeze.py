"""Folds each quantization of a weight into stored codes and scales, for saving and exporting."""

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.driver.probe import Runner
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values, remove_dead, replace
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.sites import weight_names


def freeze(program: Program, threads: int) -> Program:
    """Changes `program` in place. Compiled kernels compute the codes and scales, so they match a model's bits."""
    constant = constant_values(program.main)
    quantizes = [op for op in program.main.all(lowfp.QuantizeOp) if op.result in constant]
    builder, parts = Builder(program.main), dict[tuple[lowfp.QuantizeOp, str], Tensor]()
    builder.weights = dict(program.weights)
    for op in quantizes:
        parts |= {(op, name): part for name, part in builder.tensor(op.result).plain_parts().items()}
    made = dict(zip(parts, Runner(threads).constants([x.value for x in parts.values()], program.weights), strict=True))
    for op in quantizes:
        builder.move_to(op)
        stem = next(iter(weight_names(op, constant)), op.at)
        specs = op.spec.plain_parts.items()
        stored = {name: builder.weight(f"{stem}.{name}", made[op, name], spec.element) for name, spec in specs}
        replace(op, builder.from_plain_parts(op.spec, stored).value)
    remove_dead(program.main)
    return Program(program.module, builder.weights)


def fold_zero_points(program: Program, threads: int) -> None:
    """Stores each code that is encoded from one number, as other tools expect of a zero point."""
    constant, builder = constant_values(program.main), Builder(program.main)
    builder.weights = program.weights
    encodes = [op for op in program.main.all(lowfp.EncodeOp) if op.result in constant and op.spec.size == 1]
    codes = Runner(threads).constants([op.result for op in encodes], program.weights) if encodes else []
    for op, code in zip(encodes, codes, strict=True):
        builder.anchor = op
        replace(op, builder.weight(f"{op.at}.zero-point", code, op.spec.element).value)
