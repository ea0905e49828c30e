"""Formats that a user defines by their values. Each name spells the whole format out, so there is no registry."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np

from lowfp_compiler.errors import LowfpError, whole_number
from lowfp_compiler.formats.narrow import Format, Tier
from lowfp_compiler.locks import cached_property

# Keeps the product of two values within float32's range.
MOST_EXPONENT = 60
_TAPER = re.compile(r"taper(\d)((?:_n?\d{1,3}m\d)+)(_inf)?(_nonan)?")
_CODEBOOK = re.compile(r"codebook_((?:[0-9a-f]{8})+)")


@dataclass(frozen=True, init=False, repr=False)
class TaperedFormat(Format):
    """A sign and a magnitude whose precision changes from one run of binades to the next.

    `runs` maps the exponent at which each run begins to its mantissa bits. The last run goes on until the codes end.
    Magnitudes are numbered in ascending order, from zero. With `infinity`, the last is infinite. With `nan`, negative
    zero's code is NaN. These are HiFloat8's values:

        TaperedFormat({-22: 0, -15: 1, -7: 2, -3: 3, 4: 2, 8: 1}, infinity=True)
    """

    runs: tuple[Tier, ...]
    width: int
    infinity: bool
    nan: bool

    def __init__(
        self,
        runs: Mapping[int, int] | Iterable[tuple[int, int]],
        bits: int = 8,
        *,
        infinity: bool = False,
        nan: bool = True,
    ) -> None:
        try:
            pairs = [(first, width) for first, width in (runs.items() if isinstance(runs, Mapping) else runs)]
        except (TypeError, ValueError) as error:
            raise LowfpError(f"runs maps exponents to mantissa bits, such as {{-4: 1, 0: 3}}; not {runs!r}") from error
        tiers = []
        for first, width in pairs:
            exponent = whole_number("an exponent", first, -MOST_EXPONENT, MOST_EXPONENT)
            tiers.append(Tier(exponent, whole_number("mantissa bits", width, 0, 7)))
        tiers.sort()
        if not tiers or any(low.first_exponent == high.first_exponent for low, high in pairwise(tiers)):
            raise LowfpError("a tapered format needs at least one run, and each must begin at an exponent of its own")
        merged = [tiers[0], *(high for low, high in pairwise(tiers) if low.mantissa_bits != high.mantissa_bits)]
        vars(self).update(
            runs=tuple(merged), width=whole_number("bits", bits, 3, 8), infinity=bool(infinity), nan=bool(nan)
        )
        if self.largest < 2.0 ** tiers[-1].first_exponent:
            raise LowfpError(
                f"the codes of {bits} bits end at {self.largest:g}, before the run from 2^{tiers[-1].first_exponent}; "
                "give the earlier runs fewer binades or mantissa bits"
            )
        if self.max_exponent > MOST_EXPONENT:
            raise LowfpError(f"this format's values reach 2^{self.max_exponent}, and the limit is 2^{MOST_EXPONENT}")

    @cached_property
    def name(self) -> str:
        """Its whole definition, as IR text and recipes spell it."""
        runs = "".join(f"_{first}m{bits}".replace("-", "n") for first, bits in self.runs)
        return f"taper{self.width}{runs}" + ("_inf" if self.infinity else "") + ("" if self.nan else "_nonan")

    @property
    def definition(self) -> dict[str, Any]:
        runs = [list(run) for run in self.runs]
        return {"runs": runs, "bits": self.width, "infinity": self.infinity, "nan": self.nan}

    @property
    def bits(self) -> int:
        return self.width

    @property
    def tiers(self) -> tuple[Tier, ...]:
        return self.runs

    @cached_property
    def _magnitudes(self) -> list[float]:
        ends = [*(run.first_exponent for run in self.runs[1:]), self.runs[-1].first_exponent + self.sign_bit]
        ascending = (
            math.ldexp(1 + mantissa / 2**bits, exponent)
            for (first, bits), end in zip(self.runs, ends, strict=True)
            for exponent in range(first, end)
            for mantissa in range(2**bits)
        )
        return [0.0, *islice(ascending, self.sign_bit - 1 - self.infinity), math.inf]

    def value(self, code: int) -> float:
        negative, rank = divmod(code, self.sign_bit)
        return math.nan if self.nan and code == self.sign_bit else (-1.0 if negative else 1.0) * self._magnitudes[rank]

    def fields(self, code: int) -> dict[str, int]:
        return {"sign": 1, "rank": self.width - 1}

    def __repr__(self) -> str:
        return f"TaperedFormat({dict(self.runs)}, {self.width}, infinity={self.infinity}, nan={self.nan})"


@dataclass(frozen=True, init=False, repr=False)
class Codebook(Format):
    """A table of 2 to 256 float32 values, such as NF4's. A code is an index into it, and spare codes repeat the last.

    A block's largest magnitude is scaled to the table's. Encoding always saturates, and treats NaN as 0.
    """

    entries: tuple[float, ...]

    def __init__(self, values: Any) -> None:
        try:
            with np.errstate(over="ignore"):
                table = np.asarray(values, np.float32) + np.float32(0)
        except (TypeError, ValueError, OverflowError) as error:
            raise LowfpError(f"a codebook is a list of numbers: {error}") from error
        if table.ndim != 1 or not 2 <= len(table) <= 256 or len(np.unique(table)) != len(table) or not table.max() > 0:
            raise LowfpError(
                "a codebook is a flat list of 2 to 256 distinct float32 numbers, at least one of them positive"
            )
        if not ((abs(table) <= 2.0**MOST_EXPONENT) & ((abs(table) >= 2.0**-MOST_EXPONENT) | (table == 0))).all():
            raise LowfpError(f"a codebook's magnitudes are 0, or from 2^-{MOST_EXPONENT} to 2^{MOST_EXPONENT}")
        vars(self).update(entries=tuple(table.tolist()))

    @cached_property
    def name(self) -> str:
        """Its values as hexadecimal float32, as IR text and recipes spell it."""
        return f"codebook_{np.array(self.entries, '>f4').tobytes().hex()}"

    @property
    def definition(self) -> dict[str, Any]:
        return {"values": list(self.entries)}

    @property
    def bits(self) -> int:
        return max(2, (len(self.entries) - 1).bit_length())

    @property
    def scale_target(self) -> float:
        return max(self.largest, -self.lowest)

    @cached_property
    def ascending(self) -> tuple[int, ...]:
        """Its own codes, in ascending order of value."""
        return tuple(sorted(range(len(self.entries)), key=self.value))

    def value(self, code: int) -> float:
        return self.entries[min(code, len(self.entries) - 1)]

    def fields(self, code: int) -> dict[str, int]:
        return {"index": self.bits}

    def __repr__(self) -> str:
        return f"Codebook({list(self.entries)})"


def from_name(name: str) -> Format | None:
    if match := _TAPER.fullmatch(name):
        runs = [run.replace("n", "-").split("m") for run in match[2].split("_")[1:]]
        pairs = [(int(first), int(bits)) for first, bits in runs]
        return TaperedFormat(pairs, int(match[1]), infinity=bool(match[3]), nan=not match[4])
    match = _CODEBOOK.fullmatch(name)
    return Codebook(np.frombuffer(bytes.fromhex(match[1]), ">f4")) if match else None


def from_definition(table: Mapping[str, Any]) -> Format:
    flags = {key: table[key] for key in ("infinity", "nan") if key in table}
    if table.keys() == {"values"}:
        return Codebook(table["values"])
    if {"runs"} <= table.keys() <= {"runs", "bits", *flags} and all(isinstance(flag, bool) for flag in flags.values()):
        return TaperedFormat(table["runs"], table.get("bits", 8), **flags)
    raise LowfpError(
        "a format's table has `values`, or else `runs` and perhaps `bits`, and the flags `infinity` and `nan`"
    )
