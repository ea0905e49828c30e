"""One of Dynamo's graphs: what its arguments are, and its export with symbolic sizes.

A graph break cuts a model into several such pieces.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.frontends.pytorch import LAYER_ANNOTATION, Exported, export
from lowfp_compiler.torch.paths import Paths

# Stands for the function that Dynamo traced, as the layer of the ops that it runs itself.
_OWN_LAYER = "L['self']"


@dataclass(frozen=True)
class Argument:
    """`traced` is Dynamo's fake tensor or symbol. Dynamo wraps a Python float in a tensor."""

    node: Any
    expression: str
    traced: Any
    is_float: bool
    is_captured: bool

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.traced, torch.Tensor) and not self.is_float


def arguments_of(graph_module: Any) -> list[Argument]:
    """Dynamo removes what this reads once the backend has returned."""
    arguments = []
    for node in graph_module.graph.find_nodes(op="placeholder"):
        given = node.meta["grapharg"]
        is_captured = given.source.name.startswith("G[") or getattr(given.source, "is_derefed_cell_contents", False)
        arguments.append(
            Argument(node, given.source.name, node.meta["example_value"], given.pass_arg_as_tensor, is_captured)
        )
    return arguments


class Piece:
    """Sorts the arguments, by position, into weights, tensors to feed, sizes of those tensors, and other numbers."""

    def __init__(self, graph_module: Any, arguments: list[Argument], values: Sequence[Any], paths: Paths) -> None:
        self.graph_module, self.arguments = graph_module, arguments
        used = [position for position, argument in enumerate(arguments) if argument.node.users]
        tensors = [position for position, argument in enumerate(arguments) if argument.is_tensor]
        self.weights = [at for at in tensors if at in used and _is_weight(arguments[at], values[at], paths)]
        self.tensors = [at for at in tensors if at not in self.weights]
        self.axes: dict[str, list[tuple[int, int]]] = {}
        for at in self.tensors:
            for axis, size in enumerate(arguments[at].traced.shape):
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                    self.axes.setdefault(str(size), []).append((at, axis))
        others = [at for at in used if at not in tensors]
        self.sizes = {at: self.axes[name][0] for at in others if (name := str(arguments[at].traced)) in self.axes}
        self.numbers = [at for at in others if at not in self.sizes]
        # The axes that Dynamo left symbolic and the exporter did not.
        self._fixed: list[tuple[int, int]] = []

        self.results = list(graph_module.graph.output_node().args[0])
        toggles = [node.args[0] for node in graph_module.graph.nodes if node.target is torch._C._set_grad_enabled]
        self.grad_mode_after: bool | None = toggles[-1] if toggles else None

    def constants(self, values: Sequence[Any]) -> tuple[object, ...]:
        """All that an export takes for constant and Dynamo does not."""
        numbers = (None if _is_size(values[at]) else repr(self.number(at, values)) for at in self.numbers)
        return (
            *numbers,
            *(values[at].shape[axis] for at, axis in self._fixed),
            *(values[at].shape for at in self.weights),
        )

    def number(self, at: int, values: Sequence[Any]) -> Any:
        return values[at].item() if self.arguments[at].is_float else values[at]

    def fed(self, values: Sequence[Any]) -> dict[int, Any]:
        """A whole number is fed as the length of an empty array, which makes it a symbolic size."""
        sizes = {at: np.empty((values[at], 0), np.float32) for at in self.numbers if _is_size(values[at])}
        return {at: values[at] for at in self.tensors} | sizes

    def export(self, values: Sequence[Any]) -> tuple[Exported, dict[int, str]]:
        """Weights stay inputs, so that one export serves any weights. Also gives each position's name in the graph."""
        for at in self.numbers:
            if not isinstance(self.number(at, values), int | float):
                raise LowfpError(f"{self.arguments[at].expression} is a {type(values[at]).__name__}, not a tensor")
        given = self.fed(values) | {at: values[at] for at in self.weights}
        symbolic = [place for places in self.axes.values() for place in places]
        symbolic += [(at, 0) for at in self.numbers if at in given]
        shapes = [{axis: torch.export.Dim.AUTO for of, axis in symbolic if of == at} for at in given]
        tensors = [torch.as_tensor(value).detach() for value in given.values()]
        replay = _Replay(self, list(given), {at: self.number(at, values) for at in self.numbers if at not in given})
        names = {f"tensors_{index}": self.arguments[at].expression for index, at in enumerate(given)}
        try:
            exported, _ = export(replay.eval(), (tensors,), {}, (shapes,))
        except LowfpError as error:
            updated = [expression for name, expression in names.items() if f"input {name!r} in place" in str(error)]
            if not updated:
                raise
            raise LowfpError(
                f"the model changes {updated[0]} in place; use an op that gives a new tensor, or if the module is in "
                "training mode, call its eval() first"
            ) from None
        inputs = dict(zip(given, exported.inputs, strict=True))
        for at, axis in symbolic:
            if at in self.tensors and (at, axis) not in self._fixed and _is_fixed(inputs[at], axis):
                self._fixed.append((at, axis))
        return exported, {at: value.name for at, value in inputs.items()}


def _is_fixed(value: Any, axis: int) -> bool:
    return bool(value.type.tensor_type.shape.dim[axis].HasField("dim_value"))


def _is_weight(argument: Argument, tensor: Any, paths: Paths) -> bool:
    """A Parameter that the caller passes is an input like any other."""
    is_registered = "._parameters[" in argument.expression or "._buffers[" in argument.expression
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return is_registered or (is_parameter and (argument.is_captured or paths.owns(tensor)))


def _is_size(value: Any) -> bool:
    return type(value) is int and 2 <= value < 2**31


class _Replay(torch.nn.Module):  # type: ignore[misc]
    """The piece as a module that takes and gives only tensors."""

    def __init__(self, piece: Piece, positions: list[int], constants: dict[int, Any]) -> None:
        super().__init__()
        self.piece, self.positions, self.constants = piece, positions, constants

    def forward(self, tensors: list[Any]) -> list[Any]:
        piece, values = self.piece, dict(zip(self.positions, tensors, strict=True))
        for (first, first_axis), *others in piece.axes.values():
            for at, axis in others:
                torch._check(values[at].shape[axis] == values[first].shape[first_axis])
        values |= {at: values[at].shape[0] for at in piece.numbers if at in values}
        values |= {at: values[of].shape[axis] for at, (of, axis) in piece.sizes.items()} | self.constants
        arguments = [values.get(at) for at in range(len(piece.arguments))]
        with torch.fx.traceback.preserve_node_meta(), torch.no_grad():
            results = _Annotator(piece.graph_module).run(*arguments)
        return [_as_tensor(result) for result in results]


def _as_tensor(result: Any) -> Any:
    if result is None or isinstance(result, torch.Tensor):
        return result
    return torch.scalar_tensor(
        result, dtype=torch.float64 if isinstance(result, float | torch.SymFloat) else torch.int64
    )


class _Annotator(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs a graph while it is traced, and marks each op with the expression for its module."""

    def run_node(self, node: Any) -> Any:
        modules = [expression for expression, _ in node.meta.get("nn_module_stack", {}).values()]
        with torch.fx.traceback.annotate({LAYER_ANNOTATION: modules[-1] if modules else _OWN_LAYER}):
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            if node.op == "call_method" and node.target == "item" and isinstance(args[0], float):
                return args[0]
            return getattr(self, node.op)(node.target, args, kwargs)
