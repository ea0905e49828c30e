"""Codes and their values, on plain arrays. Each function is a tiny graph, compiled once for all shapes."""

import secrets
from typing import Any

import numpy as np

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.driver.snippets import compiled, symbolic
from lowfp_compiler.errors import LowfpError, whole_number
from lowfp_compiler.formats.arrays import as_array, as_elements
from lowfp_compiler.formats.catalog import Element, dtype_of, element_of, find_format
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.rounding import Rounding, RoundingMode, random_key, rounding_mode
from lowfp_compiler.formats.wide import F32, U8, U64, Array, Wide
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor, rounding_settings
from lowfp_compiler.runtime.limits import thread_count


def as_numbers(what: str, x: Any) -> tuple[Array, Element]:
    """Converts `x` to an array of numbers. Floats keep their width, so that they are rounded only once."""
    array = as_array(what, x)
    if array.dtype.kind in "biu":
        array = array.astype(np.float64)
    element = element_of(array.dtype)
    return np.require(array.view(element.storage), requirements=["C", "A"]), element


def key_input(builder: Builder, rounding: Rounding) -> Tensor | None:
    return builder.input("key", (), U64) if rounding.mode == RoundingMode.STOCHASTIC else None


def key_for(seed: int | None) -> Array:
    checked = secrets.randbits(64) if seed is None else whole_number("seed", seed, 0, 2**64 - 1)
    return np.array(random_key(checked), np.uint64)


def _encoding(builder: Builder, source: Element, format: Format, rounding: Rounding) -> dict[str, Tensor]:
    x = builder.input("x", symbolic(1), source)
    x = x if isinstance(source, Wide) else x.widened()
    return with_nan_check({"codes": x.encode(format, rounding, key_input(builder, rounding))}, x, format, rounding)


def with_nan_check(outputs: dict[str, Tensor], x: Tensor, format: Format, rounding: Rounding) -> dict[str, Tensor]:
    can_hold_nan = format.nan_code is not None or rounding.nan_to_zero
    return outputs if can_hold_nan else outputs | {"has NaN": x.widened().is_nan().max()}


def refuse_nan(outputs: dict[str, Array], format: Format) -> None:
    if outputs.pop("has NaN", np.False_).all():
        raise LowfpError(f"x holds NaN, which {format} has no code for; pass nan_to_zero=True to store it as zero")


def encode(
    x: Any,
    format: Any,
    rounding: str | None = None,
    saturate: bool = True,
    seed: int | None = None,
    *,
    nan_to_zero: bool = False,
    threads: int | None = None,
) -> Array:
    """Rounds each element to `format`, once and with no scale, and gives its code as a uint8.

        lowfp.encode([0.3, 1000], "e4m3")  # [42, 126]

    `rounding` is nearest-even, nearest-away, toward-zero, away-from-zero, stochastic (with `seed`) or hybrid. Unless it
    is told not to `saturate`, a value past the largest becomes the largest.
    """
    to = find_format(format)
    values, source = as_numbers("x", x)
    how = Rounding(rounding_mode(rounding, to), bool(saturate), bool(nan_to_zero))
    how.check(to, source if isinstance(source, Wide) else F32)
    inputs = {"x": values.reshape(-1), "key": key_for(seed)}
    outputs = compiled(_encoding, source, to, how).run(inputs, thread_count(threads))
    refuse_nan(outputs, to)
    return outputs["codes"].reshape(values.shape)


def as_codes(what: str, codes: Any, format: Format) -> Array:
    array = as_array(what, codes)
    if array.dtype != dtype_of(format) and (array.dtype.kind in "iu" or array.size == 0):
        array = as_elements(what, array.astype(np.uint8) if array.size == 0 else array, U8)
    elif array.dtype.name == "hifloat8" and find_format(array.dtype) == format:
        array = array.view(np.uint8)
    return as_elements(what, array, format)


def _casting(builder: Builder, source: Element, to: Element) -> dict[str, Tensor]:
    return {"y": builder.input("x", symbolic(1), source).cast(to)}


def converted(stored: Array, source: Element, to: Element = F32, threads: int | None = None) -> Array:
    flat = np.require(stored, requirements=["C", "A"]).reshape(-1)
    return compiled(_casting, source, to).run({"x": flat}, thread_count(threads))["y"].reshape(stored.shape)


def as_float64(what: str, x: Any) -> Array:
    values, element = as_numbers(what, x)
    return (values if isinstance(element, Wide) else converted(values, element)).astype(np.float64)


def decode(codes: Any, format: Any, *, threads: int | None = None) -> Array:
    """The float32 value of each code of `format`, exactly. It undoes `encode`."""
    source = find_format(format)
    return converted(as_codes("codes", codes, source), source, F32, threads)


def _calculation(builder: Builder, function: str, format: Format, rounding: Rounding) -> dict[str, Tensor]:
    operands = [builder.input(name, symbolic(1), format) for name in "ab"]
    operands += [] if (key := key_input(builder, rounding)) is None else [key]
    return {"codes": builder.emit(lowfp.ARITHMETIC_OPS[function], *operands, **rounding_settings(rounding))}


def calculate(function: str, a: Any, b: Any, format: Format, rounding: Rounding, seed: int | None = None) -> Array:
    """add, sub, mul or div of codes, inside their format."""
    left, right = np.broadcast_arrays(as_codes("a", a, format), as_codes("b", b, format))
    inputs = {"a": left.flatten(), "b": right.flatten(), "key": key_for(seed)}
    return compiled(_calculation, function, format, rounding).run(inputs, threads=1)["codes"].reshape(left.shape)
