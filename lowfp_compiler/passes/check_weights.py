"""Refuses the constants that would turn a layer's every result into NaN, or take for ever to compute."""

import numpy as np

from lowfp_compiler.dialects import dims, lowfp, nn
from lowfp_compiler.dialects.collectives import AllReduceOp
from lowfp_compiler.dialects.program import Program
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import Array, unsigned
from lowfp_compiler.passes.rewriting import cone, constant_values

FREE_WORK = 2**31
WORK_PER_WEIGHT = 2**10


def check_weights(program: Program) -> None:
    """A matmul's weights hold no NaN. Nor do weights to be quantized, which also hold no infinity."""
    constant = constant_values(program.main)
    most_work = FREE_WORK + WORK_PER_WEIGHT * sum(array.size for array in program.weights.values())
    for op in program.main.ops:
        if op.results and op.result in constant and (work := dims.evaluate(op.work, {})) > most_work:
            raise LowfpError(
                f"{op.at!r}: this constant takes {work:,} steps to compute; the limit here is {most_work:,}"
            )
        quantizes = isinstance(op, lowfp.QuantizeOp) and op.result in constant and _derives_scales(op)
        if quantizes or isinstance(op, lowfp.ScaledMatmulOp):
            for operand in filter(constant.__contains__, op.operands):
                for source in cone(operand, _passes_nan_on):
                    if isinstance(source, nn.WeightOp):
                        what = f"{op.at!r}: the weight {source.named!r}"
                        check_values(what, program.weights[source.named], source.spec.element, finite=quantizes)


def _derives_scales(op: lowfp.QuantizeOp) -> bool:
    """By a rule, or from an amax that the ranks pool."""
    is_pooled = any(isinstance(source, AllReduceOp) for part in op.given_parts.values() for source in cone(part))
    return not op.nan_to_zero and (is_pooled or not op.given)


def _passes_nan_on(op: nn.TensorOp) -> bool:
    converts = isinstance(op, lowfp.AssembleOp | lowfp.DecodeOp | lowfp.DequantizeOp) or nn.is_function(op, "cast")
    return converts or isinstance(op, nn.ViewOp)


def check_values(what: str, array: Array, element: Element, finite: bool = False) -> None:
    if isinstance(element, Format):
        bad = [code for code, value in enumerate(element.values) if np.isnan(value)]
        found = any((array == code).any() for code in bad)
    elif element.is_float:
        # Compares bits, so that a large tensor is read in place rather than converted.
        infinity = int(np.array(np.inf, element.storage).view(unsigned(element.bits).storage))
        positive, negative = (array.view(f"{kind}{array.itemsize}").max(initial=0) for kind in "iu")
        found = max(int(positive), int(negative) - 2 ** (element.bits - 1)) > infinity - finite
    else:
        found = False
    if found:
        raise LowfpError(f"{what} holds NaN{' or infinity' * finite}; repair the model, or export it again")
