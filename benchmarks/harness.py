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
# A call that takes this long gains nothing from a warm-up.
LONG_CALL_SECONDS = 0.5


class WrongResult(Exception):
    """A contender's error is more than its format explains, so its time would mean nothing."""


@dataclass
class Contender:
    """`tolerance` is the relative error that its format explains. `values` turns its result into numbers."""

    name: str
    call: Callable[[], np.ndarray] | None
    tolerance: float = 1e-4
    values: Callable[[np.ndarray], np.ndarray] = np.asarray
    error: float = 0.0
    times: list[float] = field(default_factory=list)

    @property
    def seconds(self):
        return statistics.median(self.times)

    def __str__(self):
        low, _, high = statistics.quantiles(self.times, n=4)
        scale, unit = (1, "s") if self.seconds >= 1 else (1e3, "ms") if self.seconds > 1e-4 else (1e6, "us")
        return f"{self.seconds * scale:.3g} {unit} ±{(high - low) / 2 / self.seconds:.0%}"


def race(contenders, reference, threads):
    """Each round gives every contender a short burst, so that a noisy machine slows them alike.

    Afterwards the contenders hold only their figures, so that the rows of a long run keep no model in memory.
    """
    durations = [_check(each, reference) for each in contenders]
    for _ in range(ROUNDS):
        for each, duration in zip(contenders, durations, strict=True):
            time.sleep(PAUSE_SECONDS * (threads > 1))
            if min([duration, *each.times]) < LONG_CALL_SECONDS:
                each.call()
            deadline = time.perf_counter() + BURST_SECONDS
            while (started := time.perf_counter()) < deadline:
                each.call()
                each.times.append(time.perf_counter() - started)
    for each in contenders:
        each.call = None


def _check(contender, reference):
    """Records the contender's relative error, which must be within its tolerance. Returns the call's seconds."""
    started = time.perf_counter()
    result = contender.call()
    seconds = time.perf_counter() - started
    found = contender.values(result).astype(np.float64).reshape(reference.shape)
    contender.error = float(np.linalg.norm(found - reference) / np.linalg.norm(reference))
    if not contender.error <= contender.tolerance:
        raise WrongResult(f"{contender.name} is wrong: its relative error is {contender.error:.2g}")
    return seconds
