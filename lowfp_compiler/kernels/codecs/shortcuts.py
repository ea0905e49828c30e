"""Ways to decode a panel's row that save instructions by leaving its lanes out of order, or a factor out.

A matmul of one row can use them, since it undoes both just once for each span.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lowfp_compiler.codegen.code import Val
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.formats.codings import Coding
from lowfp_compiler.formats.narrow import FloatFormat, Format
from lowfp_compiler.kernels.codecs.decode import (
    decodes_as_float16,
    evens_then_odds,
    evens_then_odds_order,
    widened_halves,
    widened_halves_order,
)
from lowfp_compiler.kernels.codecs.ranked import decodes_faster_ranked, ranked_halves
from lowfp_compiler.kernels.codecs.stepped import decodes_faster_stepped, stepped_values


class Shortcut(NamedTuple):
    """Lane i of `decode(stored bytes)`, times `factor`, is the value of column `order[i]`."""

    decode: Callable[[Val], Val]
    order: list[int]
    factor: float = 1


def find_shortcut(target: Target, format: Format, coding: Coding, width: int) -> Shortcut | None:
    if coding is Coding.RANKED and decodes_faster_ranked(target, format, width):
        decode = partial(widened_halves, halves=partial(ranked_halves, format))
        return Shortcut(decode, widened_halves_order(target, width))
    if coding is Coding.OWN and decodes_faster_stepped(target, format, width):
        return Shortcut(partial(stepped_values, format), widened_halves_order(target, width))
    if coding is Coding.OWN and isinstance(format, FloatFormat) and decodes_as_float16(target, format, width):
        order = evens_then_odds_order(target, width)
        return Shortcut(partial(evens_then_odds, format=format), order, 2.0 ** (15 - format.bias))
    return None
