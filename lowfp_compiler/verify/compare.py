"""Bit-for-bit comparison, and the sampling of matmuls that are too large to interpret in full."""

from typing import Any

import numpy as np

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.interpreter import matmul, routed
from lowfp_compiler.interpreter.quantized import widen
from lowfp_compiler.shapes import dims
from lowfp_compiler.verify.report import Check, Mismatch

# Multiply-adds that one matmul's sample may cost.
BUDGET = 2**22
LEAST_SAMPLE = 6


def compare_bits(
    layer: str, what: str, found: Array, expected: Array, element: Element, mask: Array | None = None
) -> Check:
    """Compares the bits of the elements in `mask`. Any two NaNs are equal, whatever their sign and payload."""
    if found.shape != expected.shape:
        return Check(layer, what, 0, found.size, Mismatch(1, (), f"shape {found.shape}", f"shape {expected.shape}"))
    bits = f"u{found.itemsize}"
    wrong = np.asarray(found.view(bits) != expected.view(bits))
    shown = found, expected
    if (isinstance(element, Format) or element.is_float) and wrong.any():
        shown = widen(found, element), widen(expected, element)
        wrong = wrong & ~(np.isnan(shown[0]) & np.isnan(shown[1]))
    checked = found.size if mask is None else int(mask.sum())
    return Check(layer, what, checked, found.size, Mismatch.among(wrong if mask is None else wrong & mask, *shown))


def _sample(size: int, count: int, rng: np.random.Generator) -> Array:
    """Picks `count` sorted indices below `size`: the first, the last, and random ones between."""
    if count >= size:
        return np.arange(size)
    return np.sort(np.r_[0, size - 1, 1 + rng.choice(size - 2, count - 2, replace=False)])


@np.errstate(all="ignore")
def sampled_matmul(
    op: lowfp.ScaledMatmulOp,
    operands: list[Any],
    sizes: dict[str, int],
    full: bool,
    rows: Array | None = None,
    whole_rows: bool = False,
) -> tuple[Array, Array]:
    """Interprets a sample of the rows and columns. Returns the result, zero elsewhere, and the sample's mask."""
    shape = dims.concrete(op.spec.shape, sizes)
    affordable = BUDGET // max(1, dims.evaluate(op.depth, sizes) * int(np.prod(shape[:-2])))
    rng = np.random.default_rng(list(op.at.encode(errors="replace")))
    if op.routed:
        rows = np.arange(shape[-2])
    if rows is None:
        rows = _sample(shape[-2], shape[-2] if full else max(LEAST_SAMPLE, affordable // max(1, shape[-1])), rng)
    columns = _sample(
        shape[-1], shape[-1] if full or whole_rows else max(LEAST_SAMPLE, affordable // max(1, len(rows))), rng
    )

    where = (..., rows[:, None], columns)
    result, mask = np.zeros(shape, op.spec.element.storage), np.zeros(shape, bool)
    if op.routed:
        result[where] = routed.scaled_matmul(op, operands[0], operands[1], operands[2], columns)
    else:
        left = matmul.stepped_operand(op, 0, operands[0]).keep(rows, -2)
        right = matmul.stepped_operand(op, 1, operands[1]).keep(columns, -1)
        result[where] = matmul.scaled_matmul(op, left, right, operands[2][where] if op.has_start else None)
    mask[where] = True
    return result, mask
