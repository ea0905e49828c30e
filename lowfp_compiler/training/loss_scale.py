"""The policies that move the loss scale between steps."""

from dataclasses import dataclass
from typing import Self

from lowfp_compiler.errors import choose, positive_number, whole_number
from lowfp_compiler.recipes.recipe import Training

INITIAL = {"constant": 1.0, "dynamic": 2.0**16, "adaptive": 2.0**32, "overflow-rate": 1.0}
WINDOWS = {"constant": 0, "dynamic": 2000, "adaptive": 20, "overflow-rate": 1000}
ADAPTIVE_WINDOWS = (1, 20, 50, 100, 200, 500, 1000)
# These limits keep both the scale and its reciprocal normal in float32.
LEAST, MOST = 2.0**-24, 2.0**100


@dataclass
class LossScale:
    """The loss scale, and the state of its policy.

    `steps` and `overflow` accumulate over the current window. The adaptive policy resizes the window after three
    `increases` or `decreases` of the scale.
    """

    policy: str
    value: float
    window: int
    steps: int = 0
    overflow: float = 0.0
    increases: int = 0
    decreases: int = 0

    def __post_init__(self) -> None:
        """A checkpoint's values come through here."""
        self.policy = choose("loss scale policy", self.policy, INITIAL)
        self.value = positive_number("the loss scale", self.value)
        self.overflow = 0.0 if self.overflow == 0 else positive_number("the loss scale's overflow", self.overflow)
        for name in ("window", "steps", "increases", "decreases"):
            whole_number(f"the loss scale's {name}", getattr(self, name), 0, 2**62)

    @classmethod
    def start(cls, training: Training) -> Self:
        policy = training.loss_scale
        return cls(policy, training.initial_loss_scale or INITIAL[policy], training.window or WINDOWS[policy])

    def update(self, was_skipped: bool, overflow_share: float) -> None:
        if self.policy == "overflow-rate":
            self._follow_rate(overflow_share)
        elif self.policy != "constant":
            self._follow_skips(was_skipped)

    def _follow_rate(self, share: float) -> None:
        self.steps, self.overflow = self.steps + 1, self.overflow + share
        if self.steps >= self.window:
            rate = self.overflow / self.steps
            self.value = max(LEAST, min(4.0, self.value * (1.2 if rate < 0.01 else 0.8 if rate > 0.05 else 1)))
            self.steps, self.overflow = 0, 0.0

    def _follow_skips(self, was_skipped: bool) -> None:
        self.steps += 1
        if was_skipped:
            self.value, self.steps, self.decreases = max(LEAST, self.value / 2), 0, self.decreases + 1
        elif self.steps >= self.window:
            self.value, self.steps, self.increases, self.decreases = min(MOST, self.value * 2), 0, self.increases + 1, 0
        if self.policy == "adaptive" and 3 in (self.increases, self.decreases):
            longer = min((window for window in ADAPTIVE_WINDOWS if window > self.window), default=self.window)
            shorter = max((window for window in ADAPTIVE_WINDOWS if window < self.window), default=self.window)
            self.window, self.increases, self.decreases = longer if self.increases == 3 else shorter, 0, 0
