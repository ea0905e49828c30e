"""What one step reports."""

import math
from dataclasses import dataclass
from typing import NamedTuple

HIGH_SHARE = 0.05


class Health(NamedTuple):
    """The fractions of a layer's incoming gradient that overflow its format, flush to zero, or become denormal."""

    overflow: float
    underflow: float
    denormal: float
    size: int


@dataclass(frozen=True)
class Step:
    """`gradient_norm` is before clipping, and `loss_scale` is the one that this step used."""

    number: int
    loss: float
    gradient_norm: float
    loss_scale: float
    layers: dict[str, Health]

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.gradient_norm)

    @property
    def total(self) -> Health:
        """The health of all the layers together, weighted by their sizes."""
        size = sum(layer.size for layer in self.layers.values())
        overflow, underflow, denormal = (
            sum(layer[field] * layer.size for layer in self.layers.values()) / max(size, 1) for field in range(3)
        )
        return Health(overflow, underflow, denormal, size)

    @property
    def warnings(self) -> list[str]:
        if not math.isfinite(self.loss):
            return [f"the loss is {self.loss}: check the inputs, lower the learning rate, or clip the gradients"]
        if self.skipped:
            return ["a gradient overflowed, so the step was skipped: if that goes on, lower the loss scale or clip"]
        remedies = {
            "overflow": "overflow: lower the loss scale, or give the gradients' scale a larger margin",
            "underflow": "flush to zero: raise the loss scale, or give the gradients a scale of their own",
            "denormal": "are denormal: raise the loss scale, rescale the gradients, or lower the learning rate",
        }
        return [
            f"{name!r}: {getattr(layer, kind):.1%} of the gradients {remedy}"
            for name, layer in self.layers.items()
            for kind, remedy in remedies.items()
            if getattr(layer, kind) > HIGH_SHARE
        ]
