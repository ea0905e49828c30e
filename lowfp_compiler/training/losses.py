"""Loss functions. One that needs labels or targets adds an input for them to the graph."""

from collections.abc import Callable

from lowfp_compiler.formats.wide import I64
from lowfp_compiler.ir.tensor import Tensor

LABELS, TARGETS = "labels", "targets"


def cross_entropy(logits: Tensor) -> Tensor:
    """The classes lie along the last axis."""
    labels = logits.builder.input(LABELS, logits.shape[:-1], I64)
    shifted = logits - logits.max(-1)
    chosen = shifted.gather(labels.unsqueeze(-1), -1, pointwise=True)
    return (shifted.exp().sum(-1).log() - chosen).mean(keepdims=False)


def squared_error(output: Tensor) -> Tensor:
    difference = output - output.builder.input(TARGETS, output.shape, output.element)
    return (difference * difference).mean(keepdims=False)


LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "cross-entropy": cross_entropy,
    "mse": squared_error,
    "output": lambda output: output.mean(keepdims=False),
}
