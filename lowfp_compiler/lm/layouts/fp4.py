"""E2M1 codes, two to a byte with the first in the low half: NVFP4 and MXFP4, as each library names their parts."""

import math

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import E2M1, E8M0
from lowfp_compiler.formats.wide import F32, U8
from lowfp_compiler.ir.composites import bit_fields
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.layouts.scales import grid, take_scales
from lowfp_compiler.lm.layouts.stored import Matrix, StoredLayer

NVFP4_BLOCK = (1, 16)
MXFP4_BLOCK = (1, 32)


def nvfp4(layer: StoredLayer, part: str, global_scale: str, use: str) -> Matrix:
    codes = _codes(layer, part, layer.rows, (layer.columns + 1) // 2)
    scales = take_scales(layer, "weight_scale", *grid(layer, NVFP4_BLOCK))
    if layer.take("weight_scale").element is U8:
        raise layer.unsupported("weight_scale")
    if math.prod(layer.shape(global_scale)) != 1:
        raise LowfpError(f"{layer.label(global_scale)!r} must hold one number for each matrix")
    whole = layer.take(global_scale).reshape(*layer.lead).cast(F32)
    return Matrix(codes, scales, NVFP4_BLOCK, global_scale=whole, global_use=use)


def mxfp4(layer: StoredLayer, part: str) -> Matrix:
    codes = _codes(layer, part, layer.rows, (layer.columns + 1) // 2)
    return Matrix(codes, _exponents(layer, "weight_scale"), MXFP4_BLOCK)


def modelopt_nvfp4(layer: StoredLayer) -> Matrix:
    return nvfp4(layer, "weight", "weight_scale_2", "multiply")


def modelopt_mxfp4(layer: StoredLayer) -> Matrix:
    if "weight_scale" not in layer:
        raise layer.unsupported("weight")
    return mxfp4(layer, "weight")


def gpt_oss(layer: StoredLayer) -> Matrix:
    codes = _codes(layer, "weight_blocks", *grid(layer, MXFP4_BLOCK), MXFP4_BLOCK[1] // 2)
    return Matrix(codes, _exponents(layer, "weight_scales"), MXFP4_BLOCK)


def _codes(layer: StoredLayer, part: str, *shape: int) -> Tensor:
    pairs = layer.take(part)
    if pairs.element is not U8 or layer.shape(part) != shape:
        raise layer.unsupported(part)
    return bit_fields(pairs.reshape(*layer.lead, layer.rows, -1), -1, 4, layer.columns).bitcast(E2M1)


def _exponents(layer: StoredLayer, part: str) -> Tensor:
    if take_scales(layer, part).element != E8M0:
        raise LowfpError(
            f"{layer.label(part)!r} is {layer.take(part).element}, but packed FP4 with no global scale is MXFP4, "
            f"whose scales are E8M0{layer.settings.summary}"
        )
    return take_scales(layer, part, *grid(layer, MXFP4_BLOCK))
