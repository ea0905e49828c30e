"""Picks the next token from its logits."""

import numpy as np

from lowfp_compiler.errors import LowfpError, positive_number, whole_number
from lowfp_compiler.formats.wide import Array


class Sampler:
    def __init__(self, temperature: float, top_k: int | None, top_p: float, seed: int, min_p: float = 0) -> None:
        self.temperature = 0.0 if temperature == 0 else positive_number("temperature", temperature)
        self.top_k = None if top_k is None else whole_number("top_k", top_k, 0) or None
        self.top_p = positive_number("top_p", top_p)
        if self.top_p > 1:
            raise LowfpError(f"top_p is a share of the probability, so at most 1; not {top_p}")
        self.min_p = 0.0 if min_p == 0 else positive_number("min_p", min_p)
        if self.min_p > 1:
            raise LowfpError(f"min_p is a share of the likeliest token's probability, so at most 1; not {min_p}")
        self.rng = np.random.default_rng(whole_number("seed", seed, 0, 2**64 - 1))

    def pick(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise LowfpError("the logits are not finite: the recipe overflows, or the weights are damaged")
        if not self.temperature:
            return best
        is_cut = self.top_k is not None or self.top_p < 1
        tokens = np.argsort(-logits, kind="stable")[: self.top_k] if is_cut else np.arange(len(logits))
        with np.errstate(over="ignore"):
            odds = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self.temperature)
        mass = odds.cumsum()
        odds[np.searchsorted(mass, self.top_p * mass[-1]) + 1 :] = 0
        mass = np.where(odds < self.min_p, 0, odds).cumsum()
        return int(tokens[np.searchsorted(mass, self.rng.random() * mass[-1], side="right")])
