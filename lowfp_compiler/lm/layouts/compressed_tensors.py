"""compressed-tensors' packed layouts. Integers are stored plus half their range, in int32 words along K."""

import math

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.narrow import IntFormat
from lowfp_compiler.ir.composites import bit_fields
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.layouts import fp4
from lowfp_compiler.lm.layouts.act_order import with_groups
from lowfp_compiler.lm.layouts.packing import centred, code_bits, word_bytes, word_count, words
from lowfp_compiler.lm.layouts.scales import blocked_scales, grid
from lowfp_compiler.lm.layouts.stored import Matrix, StoredLayer
from lowfp_compiler.shapes.spec import BlockShape

_FORMATS = ("dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized", "mxfp8-quantized")
_PACKED_FORMATS = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")


def read(layer: StoredLayer) -> Matrix:
    _check_shape(layer)
    if layer.array("weight_packed").dtype == np.uint8:
        if "weight_global_scale" in layer:
            return fp4.nvfp4(layer, "weight_packed", "weight_global_scale", "divide")
        _check_formats(layer)
        return fp4.mxfp4(layer, "weight_packed")
    _check_formats(layer)
    bits = code_bits(layer, "weight_packed", -1)
    packed = word_bytes(layer, "weight_packed", layer.rows, word_count(layer.columns, bits))
    codes = centred(bit_fields(packed, -1, bits, layer.columns), bits)
    scales, block = blocked_scales(layer, "weight_scale")
    return with_groups(layer, "weight_g_idx", Matrix(codes, scales, block, zero_points(layer, bits, block)))


def zero_points(layer: StoredLayer, bits: int, block: BlockShape) -> Tensor | None:
    """They are packed as the codes are but along N, or else are plain int8. None if they are absent or all zero."""
    part, (rows, groups) = "weight_zero_point", grid(layer, block)
    if part not in layer:
        if layer.settings.needs_zero_points(bits):
            raise layer.store.missing(layer.names(part)[0], " (quantization_config says that it is asymmetric)")
        return None
    if layer.array(part).dtype == np.int32:
        return centred(bit_fields(words(layer, part, word_count(rows, bits), groups), -2, bits, rows), bits)
    values, element = layer.read(part), IntFormat(bits, True)
    if not values.any():
        return None
    fits = layer.shape(part) == (rows, groups) or (groups == 1 and math.prod(layer.shape(part)) == rows)
    if not (fits and values.dtype == np.int8 and element.lowest <= values.min() and values.max() <= element.largest):
        raise LowfpError(f"{layer.label(part)!r} must hold an {element} for each scale, in int8 or packed in int32")
    return layer.take(part).reshape(*layer.lead, rows, groups).bitcast(element)


def _check_formats(layer: StoredLayer) -> None:
    if layer.settings.method == "compressed-tensors":
        for name in layer.settings.formats:
            if name not in _FORMATS + _PACKED_FORMATS:
                raise LowfpError(
                    f"compressed-tensors' format {name!r} is not supported; these packed ones are: "
                    + ", ".join(_PACKED_FORMATS)
                )


def _check_shape(layer: StoredLayer) -> None:
    """`weight_shape` tells how much of each row's last word is padding."""
    if "weight_shape" in layer:
        expected = [*(() if layer.is_stacked else layer.lead), layer.rows, layer.columns]
        for shape in np.atleast_2d(layer.read("weight_shape")).tolist():
            if shape != expected:
                raise LowfpError(f"{layer.label('weight_shape')!r} is {shape[:4]}, but config.json implies {expected}")
