"""One element to each weight: floats, or FP8 and int8 codes with a scale for the tensor, each channel or each block."""

import math

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import E8M0, INT8
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F32, F64, I8, U8
from lowfp_compiler.lm.layouts.stored import Matrix, StoredLayer
from lowfp_compiler.shapes.spec import BlockShape

# Under these methods, float weights stay floats. Under others, such as bitsandbytes, they are quantized on loading.
_STORED_METHODS = ("fp8", "compressed-tensors", "modelopt", "fbgemm_fp8")


def read(layer: StoredLayer) -> Matrix:
    stored = layer.take("weight", layer.rows, layer.columns)
    if stored.is_float:
        if layer.settings.method not in (None, *_STORED_METHODS) and not layer.settings.has_codes:
            raise LowfpError(f"quantization_config's quant_method {layer.settings.method!r} is not supported")
        return Matrix(stored.cast(F32))
    codes = stored.bitcast(INT8) if stored.element is I8 else stored
    # DeepSeek's `weight_scale_inv` multiplies the codes, despite its name.
    part = next((part for part in ("weight_scale_inv", "weight_scale") if part in layer), None)
    if part is None or not isinstance(codes.element, Format):
        raise LowfpError(f"{layer.label('weight')} is {stored.element}, in no quantized layout that is supported")
    scales = layer.take(part)
    scales = scales.bitcast(E8M0) if scales.element is U8 else scales.cast(F32) if scales.element is F64 else scales
    block = _block(layer, part)
    return Matrix(codes, scales.reshape(*layer.lead, *_grid(layer, block)), block)


def _grid(layer: StoredLayer, block: BlockShape) -> tuple[int, ...]:
    return tuple(-(-size // (b or size)) for size, b in zip((layer.rows, layer.columns), block, strict=True))


def _block(layer: StoredLayer, part: str) -> BlockShape:
    """A weight's last block may be partial, so the shapes alone do not tell; the config's block sizes come first."""
    shape = layer.shape(part)
    for block in layer.settings.blocks:
        if _grid(layer, block) == shape:
            return block
    if math.prod(shape) == 1:
        return None, None
    if shape in ((layer.rows,), (layer.rows, 1)):
        return 1, None
    raise LowfpError(
        f"{layer.label(part)!r} has shape {list(shape)}, which fits no block size in config.json's quantization_config"
    )
