"""Runtimes that fuse an integer layer round its bias to int32, in steps of the product of the two scales.

A channel whose weights are almost zero has such a small step that its bias would saturate. So its scale is raised
until the bias fits, and its codes are rounded again. That moves its result by a tiny share of the bias.
"""

import numpy as np
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.driver.probe import Runner
from lowfp_compiler.formats.catalog import INT8, UINT8
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Part, QuantizedSpec, Spec

# Half of int32's range is left for the sum of the products.
MOST_STEPS = 2.0**30


def make_room_for_biases(program: Program, threads: int) -> None:
    builder, constant, runner = Builder(program.main), constant_values(program.main), Runner(threads)
    builder.weights = program.weights
    for op in program.main.all(lowfp.ScaledMatmulOp):
        builder.move_to(op)
        weights = builder.operands(op)[1]
        if not (
            _are_int8_by_column(weights.spec) and (step := _input_scale(op.operands[0])) and (bias := _bias_of(op))
        ):
            continue
        scales, columns = weights.parts().scales, weights.spec.resized(weights.rank - 2, 1)
        if not constant.issuperset([bias, step, weights.value]) or spec_of(bias).size != columns.size:
            continue
        known_bias, known_step, old = runner.constants([bias, step, scales.value], program.weights)
        least = np.abs(known_bias).reshape(dims.concrete(columns.shape, {})) / (known_step.item() * MOST_STEPS)
        if np.isfinite(least).all() and (least > np.abs(old)).any():
            new = builder.weight(f"{op.at}.scales", np.where(least > np.abs(old), least, old).astype(np.float32))
            codes = (weights.parts().codes.widened() * (scales / new)).cast(INT8)
            stored = builder.weight(f"{op.at}.codes", runner.constants([codes.value], program.weights)[0], INT8)
            op.operands[1] = builder.assemble(stored, new, (*(1,) * (weights.rank - 2), None, 1)).value


def _are_int8_by_column(spec: Spec) -> bool:
    if not isinstance(spec, QuantizedSpec) or spec.varies_along(-2):
        return False
    is_plain = spec.element == INT8 and spec.scale is F32 and [*spec.formula] == [Part.SCALES]
    return is_plain and all(size in (1, None) for size in spec.block)


def _input_scale(x: SSAValue) -> SSAValue | None:
    """The scale of the bytes that `x` is a view of, if they have only one."""
    op = nn.producer(x, behind=lambda op: isinstance(op, nn.ViewOp | lowfp.DequantizeOp | lowfp.PartOp))
    if not isinstance(op, lowfp.QuantizeOp | lowfp.AssembleOp):
        return None
    spec = lowfp.quantized(op, op.spec)
    if not (spec.element in (INT8, UINT8) and spec.scale is F32 and dims.product(spec.grid) == 1):
        return None
    scale = (op.given_parts if isinstance(op, lowfp.QuantizeOp) else op.parts).scales
    is_passed_on = isinstance(nn.producer(scale, behind=lambda op: isinstance(op, nn.ViewOp)), lowfp.PartOp)
    return _input_scale(scale) if is_passed_on else scale


def _bias_of(op: lowfp.ScaledMatmulOp) -> SSAValue | None:
    """The vector that is added to the layer's result."""
    conv = op.parent_op()
    result = conv.result if isinstance(conv, nn.ConvOp) and not conv.transposed else op.result
    if not ((user := result.get_user_of_unique_use()) and nn.is_function(user, "add")):
        return None
    bias = user.operands[user.operands[0] is result]
    return bias if spec_of(bias).shape[-1:] == (spec_of(bias).size,) == spec_of(result).shape[-1:] else None
