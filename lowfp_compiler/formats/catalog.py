"""The named formats, and the other spellings of their names."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from lowfp_compiler.errors import LowfpError, unknown
from lowfp_compiler.formats import custom
from lowfp_compiler.formats.narrow import FloatFormat, Format, HiFloat8, IntFormat, PowerOfTwo, UnsignedFloat
from lowfp_compiler.formats.wide import I8, U8, WIDE, Wide

Element: TypeAlias = Wide | Format

E4M3 = FloatFormat(4, 3, "fn")
E5M2 = FloatFormat(5, 2, "ieee")
E4M3FNUZ = FloatFormat(4, 3, "fnuz")
E5M2FNUZ = FloatFormat(5, 2, "fnuz")
E2M3 = FloatFormat(2, 3, "finite")
E3M2 = FloatFormat(3, 2, "finite")
E2M1 = FloatFormat(2, 1, "finite")
HIF8 = HiFloat8()
E8M0 = PowerOfTwo("e8m0", 8, 0, bias=127)
# HiFloat4's codes, its scales, its micro-exponents of 1 or 2, and a code times two of those.
S1P2 = FloatFormat(1, 2, "finite", bias=1)
E6M2 = UnsignedFloat("e6m2", 6, 2, bias=48)
E1M0 = UnsignedFloat("e1m0", 1, 0, bias=0, specials=())
E2M2 = FloatFormat(2, 2, "finite")
INT8, UINT8, INT4, UINT4, INT2, UINT2 = (IntFormat(bits, sign) for bits in (8, 4, 2) for sign in (True, False))

_NAMED = (E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, HIF8, E2M3, E3M2, E2M1, E8M0, INT8, UINT8, INT4, UINT4, INT2, UINT2)
FORMATS: dict[str, Format] = {format.name: format for format in _NAMED}

_DTYPE_NAMES: dict[str, Format] = {
    "float8_e4m3fn": E4M3,
    "float8_e5m2": E5M2,
    "float8_e4m3fnuz": E4M3FNUZ,
    "float8_e5m2fnuz": E5M2FNUZ,
    "float6_e2m3fn": E2M3,
    "float6_e3m2fn": E3M2,
    "float4_e2m1fn": E2M1,
    "float8_e8m0fnu": E8M0,
    "float8_e4m3": FloatFormat(4, 3, "ieee"),
    "float8_e3m4": FloatFormat(3, 4, "ieee"),
    "float8_e4m3b11fnuz": FloatFormat(4, 3, "fnuz", bias=11),
    **{format.name: format for format in (INT4, UINT4, INT2, UINT2)},
}
_SPELLINGS: dict[str, Format] = {
    **_DTYPE_NAMES,
    **{format.name: format for format in (S1P2, E6M2, E1M0)},
    "e4m3fn": E4M3,
    "hifloat8": HIF8,
    "float8e4m3fn": E4M3,
    "float8e5m2": E5M2,
    "float8e4m3fnuz": E4M3FNUZ,
    "float8e5m2fnuz": E5M2FNUZ,
    "float6e2m3": E2M3,
    "float6e3m2": E3M2,
    "float4e2m1": E2M1,
    "float8e8m0": E8M0,
}
_SPELLED_OUT = re.compile(r"e(\d)m(\d)_(ieee|fnuz|fn|p3109|finite)(?:_b(\d+))?(_nosub)?")
_P3109 = re.compile(r"binary([3-8])p([1-8])([su])([ef])")
_WIDE_SPELLINGS = WIDE | {wide.storage.name: wide for wide in WIDE.values() if wide.storage.name not in FORMATS}


def _spelling(name: object) -> str:
    if isinstance(name, type | np.dtype):
        with suppress(TypeError):
            return np.dtype(name).name
    return str(name).strip().lower()


def find_format(name: object) -> Format:
    """The format that a name, an ml_dtypes dtype, a table from a recipe file or a `Format` stands for."""
    if isinstance(name, Format):
        return name
    if isinstance(name, Mapping):
        return custom.from_definition(name)
    spelling = _spelling(name)
    if known := FORMATS.get(spelling) or _SPELLINGS.get(spelling) or _spelled_out(spelling):
        return known
    raise unknown("format", name, FORMATS)


@lru_cache(256)
def _spelled_out(name: str) -> Format | None:
    """Cached, since a format works its values out once."""
    if match := _SPELLED_OUT.fullmatch(name):
        bias = int(match[4]) if match[4] else None
        return FloatFormat(int(match[1]), int(match[2]), match[3], bias, subnormals=not match[5])
    if match := re.fullmatch(r"(u?)int([3567])", name):
        return IntFormat(int(match[2]), is_signed=not match[1])
    if match := _P3109.fullmatch(name):
        return _p3109(name, int(match[1]), int(match[2]), is_signed=match[3] == "s", is_extended=match[4] == "e")
    return custom.from_name(name)


def _p3109(name: str, bits: int, precision: int, is_signed: bool, is_extended: bool) -> Format:
    """IEEE P3109's `precision` counts the hidden bit. An extended format has infinity."""
    if (exponent_bits := bits - precision + (not is_signed)) < 1:
        raise LowfpError(f"{name} is no format: its precision leaves no bit for the exponent")
    if is_signed:
        return FloatFormat(exponent_bits, precision - 1, "p3109" if is_extended else "fnuz")
    specials = ("inf", "nan") if is_extended else ("nan",)
    return UnsignedFloat(name, exponent_bits, precision - 1, 2 ** (exponent_bits - 1), specials, subnormals=True)


def find_element(name: object) -> Element:
    return _WIDE_SPELLINGS.get(_spelling(name)) or find_format(name)


def tensor_element(name: object) -> Element:
    """As `find_element`, but NumPy's int8 and uint8 are plain integers rather than quantized formats."""
    if isinstance(name, Wide | Format):
        return name
    return {"int8": I8, "uint8": U8}.get(_spelling(name)) or find_element(name)


def element_of(dtype: np.dtype[Any]) -> Element:
    """The element type of arrays of `dtype`."""
    for wide in WIDE.values():
        if dtype.name == wide.storage.name:
            return wide
    if dtype.name in _DTYPE_NAMES or dtype.name == "hifloat8":
        return find_format(dtype)
    raise LowfpError(f"arrays of {dtype} are not supported; use a real number type")


def dtype_of(element: Element) -> np.dtype[Any]:
    """The dtype that users see: ml_dtypes' where it has one, else the bare codes."""
    for name, format in _DTYPE_NAMES.items():
        if format == element:
            dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
            return dtype
    return I8.storage if element == INT8 else element.storage
