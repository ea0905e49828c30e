"""What `lowfp formats` says of a format of blocks, such as hif4, and of numbers in one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lowfp_compiler.api.arrays import quantize
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.custom import Codebook
from lowfp_compiler.formats.scaling import BLOCK_FORMATS
from lowfp_compiler.numerics.quantization import quantized_spec
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Part


def block_rows(
    names: Sequence[str], words: Sequence[str], rounding: str | None, seed: int | None
) -> list[dict[str, Any]]:
    if others := [name for name in names if name not in BLOCK_FORMATS]:
        raise LowfpError(f"{others[0]} is no format of blocks, so ask about it apart from those")
    if not words:
        return list(map(_limits, names))
    return [row for name in names for row in _numbers(name, words, rounding, seed)]


def _limits(name: str) -> dict[str, Any]:
    format = BLOCK_FORMATS[name]
    count = format.block * format.super_block
    spec = quantized_spec((count,), Quantizer(name), (format.block,))
    parts = [part for key, part in spec.plain_parts.items() if key != Part.GLOBAL_SCALE]
    listed = [f"{part.size} x {'codebook' if isinstance(part.element, Codebook) else part.element}" for part in parts]
    bits = sum(dims.evaluate(part.size, {}) * part.element.bits for part in parts)
    return {
        "format": name,
        "bits a value": bits / count,
        "values in a block": count,
        "a block holds": ", ".join(listed),
    }


def _numbers(name: str, words: Sequence[str], rounding: str | None, seed: int | None) -> list[dict[str, Any]]:
    """The numbers are quantized together."""
    try:
        numbers = np.array(words, np.float32)
    except ValueError as error:
        raise LowfpError(f"{name} is a format of blocks, so give it the numbers of one, such as 0.3 -1.2 5") from error
    q = quantize(numbers, name, rounding=rounding, seed=seed)
    scales, element = q.scales.repeat(q.spec.block[0] or 1), q.spec.element
    return [
        {
            "format": name,
            "number": float(word),
            "value": float(value),
            "bits": f"{code:0{element.bits}b}",
            "element": element.values[code],
            "scale": float(scale) * (q.global_scale or 1),
        }
        for word, value, code, scale in zip(words, q.dequantize(), q.codes, scales, strict=False)
    ]
