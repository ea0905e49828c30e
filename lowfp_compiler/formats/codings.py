"""Other numberings of a format's values, which packed weights use where those decode faster than its own codes."""

from enum import StrEnum
from functools import cache

from lowfp_compiler.formats.narrow import Format, IntFormat


class Coding(StrEnum):
    OWN = "own"
    # How many of the format's smallest steps a value lies above its lowest: an unsigned integer.
    OFFSET = "offset"
    # The sign bit, and under it a finite magnitude's place in ascending order.
    RANKED = "ranked"


@cache
def in_steps(format: Format) -> tuple[int, ...] | None:
    """Each code's value in the format's smallest steps, if those are integers that a byte can tell apart."""
    if format.nan_code is not None or not (isinstance(format, IntFormat) or format.bits < 8):
        return None
    if format.infinity_code is not None:
        return None
    steps = tuple(int(value / format.step) for value in format.values)
    return steps if max(steps) - min(steps) < 256 else None


@cache
def codes_by_number(format: Format, coding: Coding) -> tuple[int, ...] | None:
    """The code that each stored number stands for; None if the format has no such coding."""
    if coding is Coding.OFFSET:
        steps = in_steps(format)
        # Numbers in the gaps between a float's values are never stored.
        return tuple(steps.index(n) if n in steps else 0 for n in range(min(steps), max(steps) + 1)) if steps else None
    if coding is Coding.RANKED:
        if not format.tiers or format.lowest >= 0 or format.nan_code is None:
            return None
        # The numbers that are left over stand for NaN.
        positive = [*format.ladder, *[format.nan_code] * (format.sign_bit - len(format.ladder))]
        return (*positive, *(code | format.sign_bit for code in positive))
    return tuple(range(2**format.bits))
