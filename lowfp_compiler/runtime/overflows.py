"""Adds up the counts that `count-overflows` makes a graph give."""

from collections import Counter
from collections.abc import Iterable

from lowfp_compiler.errors import warn
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.locks import StateLock

_TALLYING = StateLock()


def tally_overflows(counters: Iterable[str], outputs: dict[str, Array], totals: Counter[str]) -> None:
    """Moves the counts from a call's outputs to the totals. The first overflow gets a warning."""
    found = sum((Counter({name.partition(" ")[2]: int(outputs.pop(name))}) for name in counters), Counter[str]())
    with _TALLYING.held:
        is_first = not totals
        totals.update(found)
    if found and is_first:
        layer, count = next(iter(found.items()))
        warn(f"{layer!r}: {count} sums overflowed the accumulator; a model counts them all in `overflows`")
