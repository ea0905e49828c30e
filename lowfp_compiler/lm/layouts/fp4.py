"""E2M1 codes, two to a byte with the first in the low half: NVFP4 and MXFP4."""

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import E2M1, E8M0
from lowfp_compiler.formats.wide import F32, U8
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.layouts.stored import Matrix, StoredLayer

NVFP4_BLOCK = 16
MXFP4_BLOCK = 32


def compressed_tensors(layer: StoredLayer) -> Matrix:
    return _nvfp4(layer, "weight_packed", "weight_global_scale", "divide")


def modelopt(layer: StoredLayer) -> Matrix:
    return _nvfp4(layer, "weight", "weight_scale_2", "multiply")


def gpt_oss(layer: StoredLayer) -> Matrix:
    blocks = -(-layer.columns // MXFP4_BLOCK)
    pairs = layer.take("weight_blocks", layer.rows, blocks, MXFP4_BLOCK // 2).reshape(*layer.lead, layer.rows, -1)
    scales = layer.take("weight_scales", layer.rows, blocks).bitcast(E8M0)
    return Matrix(_codes(pairs, layer.columns), scales, (1, MXFP4_BLOCK))


def _codes(pairs: Tensor, columns: int) -> Tensor:
    return (pairs.repeat(-1, 2, columns) >> ((pairs.builder.iota(columns) & 1) * 4).cast(U8)).bitcast(E2M1)


def _nvfp4(layer: StoredLayer, part: str, global_scale: str, use: str) -> Matrix:
    if layer.take(part).element is not U8 or global_scale not in layer:
        raise LowfpError(f"{layer.label(part)} is packed, but not as NVFP4, the only packed layout that is supported")
    codes = _codes(layer.take(part, layer.rows, (layer.columns + 1) // 2), layer.columns)
    scales = layer.take("weight_scale", layer.rows, -(-layer.columns // NVFP4_BLOCK))
    whole = layer.take(global_scale).reshape(*layer.lead).cast(F32)
    return Matrix(codes, scales, (1, NVFP4_BLOCK), global_scale=whole, global_use=use)
