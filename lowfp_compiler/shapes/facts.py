"""Proves inequalities between dims that their bounds alone do not show, and so keeps a model's sizes simple."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

# A proof splits into cases at each `min` and `max`, so it is given up after this many steps.
MOST_STEPS = 64
MOST_SPREAD_CALLS = 4
_OPPOSITE = {"min": "max", "max": "min"}


class SizeFacts:
    """The dims that a graph is known to keep from being negative, because each call checks that it does."""

    def __init__(self) -> None:
        self._noted: set[Dim] = set()
        self._least: dict[Dim, int] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is assumed inside is forgotten after."""
        noted, least = set(self._noted), dict(self._least)
        try:
            yield
        finally:
            self._noted, self._least = noted, least

    def assume_natural(self, natural: Dim) -> None:
        if isinstance(natural, int) or natural in self._noted:
            return
        self._noted.add(natural)
        part, least = _as_bound(natural)
        self._least[part] = max(least, self._least.get(part, least))
        for call, factor, rest in dims.linear_calls(part):
            if (call.function, factor, rest) == ("div", 1, 0):
                self.assume_natural(call.arguments[0] - least * call.arguments[1])

    def at_least(self, dim: Dim, other: Dim) -> bool:
        return self._is_natural(dim - other, iter(range(MOST_STEPS)))

    def _is_natural(self, dim: Dim, steps: Iterator[int]) -> bool:
        """Replaces one call at a time by what bounds it, until the bounds or a fact decide."""
        low, high = dims.bounds(dim)
        if low >= 0 or high < 0 or next(steps, None) is None:
            return low >= 0
        part, least = _as_bound(dim)
        if self._least.get(part, -math.inf) >= least:
            return True
        for call, factor, rest in dims.linear_calls(dim)[:1]:
            left, right = call.arguments
            if call.function == "div":
                # The remainder is at most `right - 1`, and so is the slack that a multiple of `right` has.
                return self._is_natural(right * rest + factor * left + (1 - max(factor, 0)) * (right - 1), steps)
            cases = (self._is_natural(rest + factor * argument, steps) for argument in (left, right))
            return any(cases) if (call.function == "max") == (factor > 0) else all(cases)
        return False

    def minimum(self, *sizes: Dim) -> Dim:
        return self._extreme("min", sizes, dims.minimum, lambda a, b: self.at_least(b, a))

    def maximum(self, *sizes: Dim) -> Dim:
        return self._extreme("max", sizes, dims.maximum, self.at_least)

    def _extreme(
        self, function: str, sizes: Sequence[Dim], pick: Callable[[Dim, Dim], Dim], beats: Callable[[Dim, Dim], bool]
    ) -> Dim:
        def best_of(candidates: Sequence[Dim]) -> Dim:
            kept: list[Dim] = []
            for size in candidates:
                if not any(beats(other, size) for other in kept):
                    kept = [*(other for other in kept if not beats(size, other)), size]
            return reduce(pick, kept)

        spread = [part for size in sizes for part in _spread(size, function)]
        return min(map(best_of, dict.fromkeys([tuple(sizes), tuple(spread)])), key=lambda size: len(str(size)))


def _as_bound(natural: Dim) -> tuple[Dim, int]:
    """Turns `natural >= 0` into `part >= least`, where the part has no constant and no common factor."""
    factors = dict(dims.terms(natural))
    constant = factors.pop((), 0)
    common = math.gcd(*factors.values())
    return dims.Expr({monomial: factor // common for monomial, factor in factors.items()}), -(constant // common)


def _spread(dim: Dim, function: str) -> list[Dim]:
    """Dims whose `min` or `max` is `dim`. A crop of a crop, `max(n - 2, 0) - 2`, is the larger of `n - 4` and -2."""
    if str(dim).count("min(") + str(dim).count("max(") > MOST_SPREAD_CALLS:
        return [dim]
    for call, factor, rest in dims.linear_calls(dim):
        inside, (left, right) = function if factor > 0 else _OPPOSITE[function], call.arguments
        if call.function == "div":
            options = [dims.collapsed(part // right) for part in _spread(left, inside)]
        else:
            options = [left, right] if call.function == inside else []
        if len(options) > 1:
            return [part for option in options for part in _spread(rest + factor * option, function)]
    return [dim]
