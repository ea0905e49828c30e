"""compressed-tensors' layouts, by the names that it gives them."""

import math

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.narrow import IntFormat
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.layouts import fp4
from lowfp_compiler.lm.layouts.act_order import with_groups
from lowfp_compiler.lm.layouts.description import Layout, Packed
from lowfp_compiler.lm.layouts.scales import blocked_scales, grid
from lowfp_compiler.lm.layouts.stored import Matrix, StoredLayer
from lowfp_compiler.shapes.spec import BlockShape

_CODES, _ZERO_POINTS = Packed("weight_packed", "K"), Packed("weight_zero_point", "N")
_PAIRS, _BYTES = _CODES._replace(word_bits=8), Layout("weight", "weight_scale")
INTEGERS = Layout(_CODES, "weight_scale", _ZERO_POINTS, shape="weight_shape")
NVFP4 = Layout(_PAIRS, "weight_scale", global_scale="weight_global_scale", global_use="divide")
MXFP4 = Layout(_PAIRS, "weight_scale")
_PACKED_FORMATS = {"pack-quantized": INTEGERS, "nvfp4-pack-quantized": NVFP4, "mxfp4-pack-quantized": MXFP4}
_OTHER_FORMATS = ("dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized", "mxfp8-quantized")
FORMATS = dict.fromkeys(_OTHER_FORMATS, _BYTES) | _PACKED_FORMATS


def read(layer: StoredLayer) -> Matrix:
    _check_shape(layer)
    is_fp4 = layer.array(_CODES.name).dtype == np.uint8
    if is_fp4 and NVFP4.global_scale in layer:
        return fp4.nvfp4(layer, NVFP4)
    for name in layer.settings.formats:
        if name not in FORMATS and layer.settings.method == "compressed-tensors":
            raise LowfpError(
                f"compressed-tensors' format {name!r} is not supported; these packed ones are: "
                + ", ".join(_PACKED_FORMATS)
            )
    if is_fp4:
        return fp4.mxfp4(layer, MXFP4)
    bits = _CODES.integer_bits(layer)
    codes = _CODES.read(layer, IntFormat(bits, True), layer.rows, layer.columns)
    scales, block = blocked_scales(layer, INTEGERS.scales)
    return with_groups(layer, "weight_g_idx", Matrix(codes, scales, block, zero_points(layer, bits, block)))


def zero_points(layer: StoredLayer, bits: int, block: BlockShape) -> Tensor | None:
    """They are packed, or else are plain int8. None if they are absent or all zero."""
    part, element, (rows, groups) = _ZERO_POINTS.name, IntFormat(bits, True), grid(layer, block)
    if part not in layer:
        if layer.settings.needs_zero_points(bits):
            raise layer.store.missing(layer.names(part)[0], " (quantization_config says that it is asymmetric)")
        return None
    if layer.array(part).dtype == np.int32:
        return _ZERO_POINTS.read(layer, element, rows, groups)
    values = layer.read(part)
    if not values.any():
        return None
    fits = layer.shape(part) == (rows, groups) or (groups == 1 and math.prod(layer.shape(part)) == rows)
    if not (fits and values.dtype == np.int8 and element.lowest <= values.min() and values.max() <= element.largest):
        raise LowfpError(f"{layer.label(part)!r} must hold an {element} for each scale, in int8 or packed in int32")
    return layer.take(part).reshape(*layer.lead, rows, groups).bitcast(element)


def _check_shape(layer: StoredLayer) -> None:
    if INTEGERS.shape in layer:
        expected = [*(() if layer.is_stacked else layer.lead), layer.rows, layer.columns]
        for shape in np.atleast_2d(layer.read(INTEGERS.shape)).tolist():
            if shape != expected:
                raise LowfpError(f"{layer.label(INTEGERS.shape)!r} is {shape[:4]}, but config.json implies {expected}")
