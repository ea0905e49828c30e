"""Times contenders side by side, having checked what each computes."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

ROUNDS = 5
BURST_SECONDS = 0.15
# Long enough for the last contender's worker threads to stop spinning.
PAUSE_SECONDS = 0.15


@dataclass
class Contender:
    """`tolerance` is the relative error that its format explains. `values` turns its result into numbers."""

    name: str
    call: Callable[[], np.ndarray]
    tolerance: float = 1e-4
    values: Callable[[np.ndarray], np.ndarray] = np.asarray
    error: float = 0.0
    times: list[float] = field(default_factory=list)

    @property
    def seconds(self):
        return statistics.median(self.times)

    def __str__(self):
        low, _, high = statistics.quantiles(self.times, n=4)
        scale, unit = (1e3, "ms") if self.seconds > 1e-4 else (1e6, "us")
        return f"{self.seconds * scale:.3g} {unit} ±{(high - low) / 2 / self.seconds:.0%}"


def race(contenders, reference, threads):
    """Each round gives every contender a short burst, so that a noisy machine slows them alike."""
    for each in contenders:
        found = each.values(each.call()).astype(np.float64).reshape(reference.shape)
        each.error = float(np.linalg.norm(found - reference) / np.linalg.norm(reference))
        if not each.error <= each.tolerance:
            raise SystemExit(f"{each.name} is wrong: its relative error is {each.error:.2g}")
    for _ in range(ROUNDS):
        for each in contenders:
            time.sleep(PAUSE_SECONDS * (threads > 1))
            each.call()
            deadline = time.perf_counter() + BURST_SECONDS
            while (started := time.perf_counter()) < deadline:
                each.call()
                each.times.append(time.perf_counter() - started)


@dataclass
class Row:
    """Ours against the fastest of `peers`. `others` are shown beside them, and race for nothing."""

    work: str
    threads: int
    ours: Contender
    peers: list[Contender]
    target: float | None
    limit: str = ""
    others: list[Contender] = field(default_factory=list)

    @property
    def best(self):
        return min(self.peers, key=lambda peer: peer.seconds)

    @property
    def ratio(self):
        return self.best.seconds / self.ours.seconds

    def cells(self):
        verdict = "" if self.target is None else f"{self.target:g}x {'met' if self.ratio >= self.target else 'MISSED'}"
        peer = f"{self.best.name}, {self.best}"
        return [self.work, self.threads, self.ours, peer, f"{self.ratio:.2f}x", verdict, self.limit]
