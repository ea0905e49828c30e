"""RNN, GRU and LSTM. The inputs of all steps are projected by one matmul, and a loop takes the steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.ir import composites
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.constraints import same_shape_constraints
from lowfp_compiler.shapes.dims import Dim

Activation = Callable[[Tensor], Tensor]

# Each takes x and then its alpha and beta, if it has those. The numbers are their defaults.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (composites.relu, ()),
    "tanh": (Tensor.tanh, ()),
    "sigmoid": (composites.sigmoid, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (composites.softplus, ()),
    "leakyrelu": (lambda x, alpha: (x < 0).select(alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: (x > alpha).select(x, 0), (1.0,)),
    "elu": (lambda x, alpha: (x < 0).select(alpha * x.apply("expm1", x), x), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * (beta * x).tanh(), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), (0.2, 0.5)),
}


def _activations(node: Node, defaults: list[str]) -> Iterator[Activation]:
    lists = iter(node.attr("activation_alpha", [])), iter(node.attr("activation_beta", []))
    for name in [name.decode().lower() for name in node.attr("activations", [])] or defaults:
        if name not in _ACTIVATIONS:
            raise node.unsupported(f"the activation {name!r}")
        function, numbers = _ACTIVATIONS[name]
        yield partial(function, **dict(zip(("alpha", "beta"), map(next, lists, numbers), strict=False)))


@dataclass
class Cell:
    """One direction of a layer. `recurrent` is [hidden, gates * hidden]. `bias` goes with it."""

    node: Node
    recurrent: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: list[Activation]

    def gates(self, x: Tensor, first: int, count: int = 1) -> Tensor:
        return x.slice(-1, first * self.recurrent.shape[0], count * self.recurrent.shape[0])

    def activated(self, number: int, x: Tensor) -> Tensor:
        limit = self.node.attr("clip", None)
        return self.activations[number](x if limit is None else x.clamp(-limit, limit))

    def rnn(self, projected: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self.activated(0, hidden @ self.recurrent + self.bias + projected)]

    def gru(self, projected: Tensor, hidden: Tensor) -> list[Tensor]:
        resets_product = self.node.attr("linear_before_reset", 0)
        count = 3 if resets_product else 2
        product = hidden @ self.gates(self.recurrent, 0, count) + self.gates(self.bias, 0, count)
        update, reset = (self.activated(0, self.gates(product, n) + self.gates(projected, n)) for n in range(2))
        if resets_product:
            remembered = reset * self.gates(product, 2)
        else:
            remembered = (reset * hidden) @ self.gates(self.recurrent, 2) + self.gates(self.bias, 2)
        return [(1 - update) * self.activated(1, self.gates(projected, 2) + remembered) + update * hidden]

    def lstm(self, projected: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        sums = hidden @ self.recurrent + self.bias + projected

        def gate(number: int, cell: Tensor) -> Tensor:
            x = self.gates(sums, number)
            return self.activated(0, x if self.peepholes is None else x + self.gates(self.peepholes, number) * cell)

        admitted = gate(0, cell)
        kept = 1 - admitted if self.node.attr("input_forget", 0) else gate(2, cell)
        cell = kept * cell + admitted * self.activated(1, self.gates(sums, 3))
        return [gate(1, cell) * self.activations[2](cell), cell]


# The step, how many gates and states it has, and its activations.
_KINDS: dict[str, tuple[Callable[..., list[Tensor]], int, int, list[str]]] = {
    "RNN": (Cell.rnn, 1, 1, ["tanh"]),
    "GRU": (Cell.gru, 3, 1, ["sigmoid", "tanh"]),
    "LSTM": (Cell.lstm, 4, 2, ["sigmoid", "tanh", "tanh"]),
}


def _steps(
    node: Node, step: Callable[..., list[Tensor]], x: Tensor, states: list[Tensor], reverse: bool
) -> list[Tensor]:
    """The outputs of all steps, and the last states. Past a sequence's length its states stay, and its output is 0."""
    count, lengths = x.shape[0], node.optional(4)

    def body(iteration: Tensor, *old: Tensor) -> list[Tensor]:
        time = count - 1 - iteration if reverse else iteration
        new = step(x.gather(time), *old)
        if lengths is None:
            return [*new, new[0]]
        is_within = time < lengths.cast(time.element).unsqueeze(1)
        return [*map(is_within.select, new, old), is_within.select(new[0], 0)]

    *last, outputs = node.builder.loop(count, states, body)
    return [outputs.slice(0, count - 1, count, -1) if reverse else outputs, *last]


@decomposes(*_KINDS)
def recurrent(node: Node) -> list[Tensor]:
    builder, (step, gates, state_count, defaults) = node.builder, _KINDS[node.op_type]
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    reverses = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    batch_first, activations = node.choice("layout", 0, 1), list(_activations(node, defaults * len(reverses)))
    x = node[0].widened().move_axis(batch_first, 0)
    (_, batch, inputs), size = x.shape, node.attr("hidden_size", node[2].shape[-1])
    width, results = gates * size, []

    def given(position: int, number: int, *shape: Dim) -> Tensor:
        """One direction's part of an input, or zeros."""
        if (tensor := node.optional(position)) is None:
            return builder.zeros(shape, x.element)
        tensor = tensor.move_axis(batch_first, 0) if position in (5, 6) else tensor
        wanted = (len(reverses), *shape)
        node.require(
            *same_shape_constraints(tensor.shape, wanted, f"input {position + 1} has the shape {list(wanted)}")
        )
        return tensor.slice(0, number, 1).reshape(*shape).widened()

    for number, reverse in enumerate(reverses):
        biases = given(3, number, 2 * width)
        peepholes = None if node.optional(7) is None else given(7, number, 3 * size)
        own = activations[number * len(defaults) :]
        cell = Cell(node, given(2, number, width, size).transpose(), biases.slice(0, width, width), peepholes, own)
        projected = x @ given(1, number, width, inputs).transpose() + biases.slice(0, 0, width)
        states = [given(5 + state, number, batch, size) for state in range(state_count)]
        results.append(_steps(node, partial(step, cell), projected, states, reverse))
    outputs, *last = (builder.concat([y.unsqueeze(-3) for y in each], -3) for each in zip(*results, strict=True))
    return [(y.move_axis(-2, 0) if batch_first else y).cast(node[0].element) for y in (outputs, *last)]
