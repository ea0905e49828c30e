"""One element to each weight: floats, or FP8 and int8 codes with a scale for the tensor, each channel or each block."""

from lowfp_compiler.formats.catalog import INT8
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F32, I8
from lowfp_compiler.lm.layouts import compressed_tensors
from lowfp_compiler.lm.layouts.act_order import with_groups
from lowfp_compiler.lm.layouts.description import Layout
from lowfp_compiler.lm.layouts.scales import blocked_scales
from lowfp_compiler.lm.layouts.stored import Matrix, StoredLayer

# Under these methods, float weights stay floats. Under others, such as bitsandbytes, they are quantized on loading.
_STORED_METHODS = ("fp8", "compressed-tensors", "modelopt", "fbgemm_fp8")
# DeepSeek's `weight_scale_inv` multiplies the codes, despite its name. transformers gives the last two that name.
BLOCK_FP8 = Layout("weight", "weight_scale_inv")
_SCALES = (BLOCK_FP8.scales, "weight_scale", "scale", "qscale_weight")


def read(layer: StoredLayer) -> Matrix:
    stored = layer.take("weight")
    if stored.is_float:
        if layer.settings.method not in (None, *_STORED_METHODS) and not layer.settings.has_codes:
            raise layer.settings.refuse("quant_method", "these weights are floats, which it would quantize on loading")
        return Matrix(layer.take("weight", layer.rows, layer.columns).cast(F32))
    part = next((part for part in _SCALES if part in layer), None)
    if part is None or not (stored.element is I8 or isinstance(stored.element, Format)):
        raise layer.unsupported("weight")
    codes = layer.take("weight", layer.rows, layer.columns)
    scales, block = blocked_scales(layer, part)
    if codes.element is not I8:
        return with_groups(layer, "weight_g_idx", Matrix(codes, scales, block))
    zero_points = compressed_tensors.zero_points(layer, 8, block)
    return with_groups(layer, "weight_g_idx", Matrix(codes.bitcast(INT8), scales, block, zero_points))
