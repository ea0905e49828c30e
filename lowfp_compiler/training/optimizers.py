"""Optimizers, as ops in the step's graph. Both follow PyTorch's definitions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from lowfp_compiler.errors import LowfpError, positive_number
from lowfp_compiler.formats.wide import F32, F64
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.spec import Role


class OptimizerState:
    """Adds an optimizer's state, such as momentum, to the graph. It starts as zeros; a skipped step keeps it."""

    def __init__(self, is_taken: Tensor) -> None:
        self.builder, self.is_taken = is_taken.builder, is_taken

    def recall(self, name: str, like: Tensor) -> Tensor:
        return self.builder.input(name, like.shape, like.element, role=Role.STATE)

    def keep(self, old: Tensor, new: Tensor) -> Tensor:
        kept = self.is_taken.select(new.cast(old.element), old)
        self.builder.output(old.op.settings["named"], kept, role=Role.STATE)
        return kept


def _check(optimizer: object, shares: tuple[str, ...], amounts: tuple[str, ...]) -> None:
    for name in (*shares, *amounts):
        value = getattr(optimizer, name)
        object.__setattr__(optimizer, name, 0.0 if value == 0 else positive_number(name, value))
        if name in shares and value >= 1:
            raise LowfpError(f"{name} must be under 1, not {value}")


@dataclass(frozen=True)
class SGD:
    """Gradient descent with momentum, for `Trainer`. It follows `torch.optim.SGD`."""

    learning_rate: float = 0.01
    momentum: float = 0.9
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        _check(self, ("momentum",), ("learning_rate", "weight_decay"))

    def directions(
        self, state: OptimizerState, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The amount to subtract from each weight, before it is multiplied by the learning rate."""
        directions = {}
        for name, gradient in gradients.items():
            directions[name] = gradient + self.weight_decay * weights[name] if self.weight_decay else gradient
            if self.momentum:
                velocity = state.recall(f"velocity of {name}", gradient)
                directions[name] = state.keep(velocity, self.momentum * velocity + directions[name])
        return directions


@dataclass(frozen=True)
class AdamW:
    """Adam with decoupled weight decay, for `Trainer`. It follows `torch.optim.AdamW`."""

    learning_rate: float = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        _check(self, ("beta1", "beta2"), ("learning_rate", "weight_decay"))
        object.__setattr__(self, "epsilon", positive_number("epsilon", self.epsilon))

    def directions(
        self, state: OptimizerState, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The amount to subtract from each weight, before it is multiplied by the learning rate."""

        def average(name: str, beta: float, value: Tensor) -> Tensor:
            old = state.recall(name, value)
            return state.keep(old, beta * old + (1 - beta) * value)

        # Adam's bias correction, 1 - beta^t, equals the moving average of a constant 1 that starts at zero.
        one = state.builder.constant(1, F64)
        first, second = (average(f"bias {n}", beta, one) for n, beta in enumerate((self.beta1, self.beta2), 1))
        mean_factor, root_factor = (1 / first).cast(F32), (1 / second.sqrt()).cast(F32)
        directions = {}
        for name, gradient in gradients.items():
            mean = average(f"mean of {name}", self.beta1, gradient)
            root = average(f"mean square of {name}", self.beta2, gradient * gradient).sqrt()
            step = mean * mean_factor / (root * root_factor + self.epsilon)
            directions[name] = step + self.weight_decay * weights[name]
        return directions


Optimizer: TypeAlias = SGD | AdamW
OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": SGD, "adamw": AdamW}
