"""Reads a layer's scales, and works out which weights share each."""

import math

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import E8M0
from lowfp_compiler.formats.narrow import FloatFormat
from lowfp_compiler.formats.wide import F32, F64, U8
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.layouts.stored import StoredLayer
from lowfp_compiler.shapes.spec import BlockShape


def take_scales(layer: StoredLayer, part: str, *shape: int) -> Tensor:
    """Bytes are E8M0 exponents."""
    scales = layer.take(part, *shape)
    if scales.element in (U8, E8M0):
        return scales.bitcast(E8M0)
    if not (scales.is_float or isinstance(scales.element, FloatFormat)):
        raise LowfpError(f"{layer.label(part)!r} is {scales.element}, but scales must be floats or E8M0 bytes")
    return scales.cast(F32) if scales.element is F64 else scales


def grid(layer: StoredLayer, block: BlockShape) -> tuple[int, ...]:
    return tuple(-(-size // (each or size)) for size, each in zip((layer.rows, layer.columns), block, strict=True))


def fitting_block(layer: StoredLayer, part: str, shape: tuple[int, ...]) -> BlockShape:
    """The block for which the scales `part` have `shape`, seen as (N, K).

    A weight's last block may be partial, so the shapes alone do not tell; the declared block sizes are tried first.
    """
    fitting = [block for block in layer.settings.blocks if grid(layer, block) == shape]
    # Along an axis with one block, the block's size makes no difference.
    if len({tuple(size for size, count in zip(block, shape, strict=True) if count > 1) for block in fitting}) > 1:
        sizes = " and ".join(str(list(block)) for block in dict.fromkeys(fitting))
        raise LowfpError(f"{layer.label(part)!r} fits more than one of quantization_config's block sizes: {sizes}")
    if fitting:
        return fitting[0]
    if math.prod(shape) == 1:
        return None, None
    if shape in ((layer.rows,), (layer.rows, 1)):
        return 1, None
    raise LowfpError(
        f"{layer.label(part)!r} has shape {list(layer.array(part).shape)}, which fits no block size in config.json's "
        "quantization_config"
    )


def blocked_scales(layer: StoredLayer, part: str) -> tuple[Tensor, BlockShape]:
    """Scales for the tensor, each channel or each block, in the shape of their grid."""
    shape = layer.shape(part)
    # ModelOpt keeps the axes that it reduced each block over.
    block = fitting_block(layer, part, shape[::2] if len(shape) == 4 and shape[1::2] == (1, 1) else shape)
    return take_scales(layer, part).reshape(*layer.lead, *grid(layer, block)), block
