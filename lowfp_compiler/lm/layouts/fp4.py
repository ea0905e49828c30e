"""E2M1 codes, two to a byte with the first in the low half: NVFP4 and MXFP4, as each library names their parts."""

import math

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import E2M1, E8M0
from lowfp_compiler.formats.wide import F32, U8
from lowfp_compiler.ir.composites import bit_fields
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.layouts.description import Layout, Packed
from lowfp_compiler.lm.layouts.scales import grid, take_scales
from lowfp_compiler.lm.layouts.stored import Matrix, StoredLayer

NVFP4_BLOCK = (1, 16)
MXFP4_BLOCK = (1, 32)
MODELOPT = Layout(Packed("weight", "K", word_bits=8), "weight_scale", global_scale="weight_scale_2")


def nvfp4(layer: StoredLayer, layout: Layout = MODELOPT) -> Matrix:
    codes = _codes(layer, layout.packed)
    scales = take_scales(layer, layout.scales, *grid(layer, NVFP4_BLOCK))
    if layer.take(layout.scales).element is U8:
        raise layer.unsupported(layout.scales)
    if math.prod(layer.shape(layout.global_scale)) != 1:
        raise LowfpError(f"{layer.label(layout.global_scale)!r} must hold one number for each matrix")
    whole = layer.take(layout.global_scale).reshape(*layer.lead).cast(F32)
    return Matrix(codes, scales, NVFP4_BLOCK, global_scale=whole, global_use=layout.global_use)


def mxfp4(layer: StoredLayer, layout: Layout = MODELOPT) -> Matrix:
    if layout.scales not in layer:
        raise layer.unsupported(layout.packed.name)
    return Matrix(_codes(layer, layout.packed), _exponents(layer, layout.scales), MXFP4_BLOCK)


def gpt_oss(layer: StoredLayer) -> Matrix:
    """Its codes have an axis for the blocks."""
    pairs = layer.take("weight_blocks")
    if pairs.element is not U8 or layer.shape("weight_blocks") != (*grid(layer, MXFP4_BLOCK), MXFP4_BLOCK[1] // 2):
        raise layer.unsupported("weight_blocks")
    codes = bit_fields(pairs.reshape(*layer.lead, layer.rows, -1), -1, E2M1.bits, layer.columns).bitcast(E2M1)
    return Matrix(codes, _exponents(layer, "weight_scales"), MXFP4_BLOCK)


def _codes(layer: StoredLayer, packed: Packed) -> Tensor:
    if layer.shape(packed.name) != packed.shape(E2M1.bits, layer.rows, layer.columns):
        raise layer.unsupported(packed.name)
    return packed.read(layer, E2M1, layer.rows, layer.columns)


def _exponents(layer: StoredLayer, part: str) -> Tensor:
    if take_scales(layer, part).element != E8M0:
        raise LowfpError(
            f"{layer.label(part)!r} is {layer.take(part).element}, but packed FP4 with no global scale is MXFP4, "
            f"whose scales are E8M0{layer.settings.summary}"
        )
    return take_scales(layer, part, *grid(layer, MXFP4_BLOCK))
