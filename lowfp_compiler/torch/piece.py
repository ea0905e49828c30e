"""One of Dynamo's graphs: what its arguments are, and its export with symbolic sizes.

A graph break cuts a model into several such pieces.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export.graph_signature import OutputKind

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.frontends.pytorch.exported import Exported
from lowfp_compiler.frontends.pytorch.guards import Guards
from lowfp_compiler.frontends.pytorch.tracing import decompose, exporting, trace, weight_is_written
from lowfp_compiler.frontends.pytorch.translation import in_layer, translate
from lowfp_compiler.torch.fused_layers import FUSED_LAYERS
from lowfp_compiler.torch.memory import Results, StridedLayout, overlap
from lowfp_compiler.torch.paths import Paths

# Stands for the function that Dynamo traced, as the layer of the ops that it runs itself.
_OWN_LAYER = "L['self']"


class Argument:
    """`traced` is Dynamo's fake tensor or symbol. Dynamo wraps a Python float in a tensor."""

    def __init__(self, node: Any) -> None:
        """Dynamo removes what this reads once the backend has returned."""
        given = node.meta["grapharg"]
        self.node, self.traced = node, node.meta["example_value"]
        self.expression: str = given.source.name
        self.is_float: bool = given.pass_arg_as_tensor
        self.is_tensor = isinstance(self.traced, torch.Tensor) and not self.is_float
        self.is_captured = self.expression.startswith("G[") or getattr(given.source, "is_derefed_cell_contents", False)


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
        # What the exports so far have found: the axes that Dynamo left symbolic and they did not, their own guards,
        # and the arguments that they write to.
        self._fixed: list[tuple[int, int]] = []
        self._guards: list[tuple[list[int], Guards]] = []
        self._written: frozenset[int] = frozenset()

        nodes = graph_module.graph.nodes
        results = graph_module.graph.output_node().args[0]
        traced = [argument.traced for argument in arguments]
        self.results = Results(traced, [node and node.meta["example_value"] for node in results])
        self._reads_layouts = any("as_strided" in str(node.target) for node in nodes)
        toggles = [node.args[0] for node in nodes if node.target is torch._C._set_grad_enabled]
        self.grad_mode_after: bool | None = toggles[-1] if toggles else None

    def constants(self, values: Sequence[Any]) -> tuple[object, ...]:
        """All that an export takes for constant and Dynamo does not."""
        numbers = (None if _is_size(values[at]) else repr(self.number(at, values)) for at in self.numbers)
        shared = self._shared(values)
        laid_out = self.tensors if self._reads_layouts else shared
        return (
            *numbers,
            *(values[at].shape[axis] for at, axis in self._fixed),
            *(values[at].shape for at in self.weights),
            *(guards.hold([_shape(values[at]) for at in positions]) for positions, guards in self._guards),
            *((at, StridedLayout.of(values[at])) for at in laid_out),
            *((at, first, _flat(values[at]).shape) for at, first in shared.items()),
        )

    def number(self, at: int, values: Sequence[Any]) -> Any:
        return values[at].item() if self.arguments[at].is_float else values[at]

    def _shared(self, values: Sequence[Any]) -> dict[int, int]:
        """The tensors that see another's writes, each with the first of those in its storage."""
        storages = set()
        for written in self._written:
            for at in (*self.tensors, *self.weights):
                if at == written or not overlap(values[at], values[written]):
                    continue
                if at in self.weights:
                    raise weight_is_written(self.arguments[at].expression)
                if _whole(values[at]) != _whole(values[written]):
                    names = " and ".join(self.arguments[each].expression for each in (written, at))
                    raise LowfpError(f"{names} share memory in different ways, and one is written to; clone one")
                storages.add(_whole(values[at]))
        groups = [[at for at in self.tensors if _whole(values[at]) == storage] for storage in storages]
        return {at: group[0] for group in sorted(groups) for at in group}

    def fed(self, values: Sequence[Any]) -> dict[int, Any]:
        """A whole number is fed as the length of an empty array, which makes it a symbolic size.

        Tensors that see each other's writes are fed as one: all of their storage.
        """
        sizes = {at: np.empty((values[at], 0), np.float32) for at in self.numbers if _is_size(values[at])}
        shared = self._shared(values)
        storages = {at: _flat(values[at]) for at in shared.values()}
        return {at: values[at] for at in self.tensors if at not in shared} | storages | sizes

    def export(self, values: Sequence[Any]) -> "PieceExport":
        """Weights stay inputs, so that one export serves any weights."""
        for at in self.numbers:
            if not isinstance(self.number(at, values), int | float):
                raise LowfpError(f"{self.arguments[at].expression} is a {type(values[at]).__name__}, not a tensor")
        given, shared = self.fed(values) | {at: values[at] for at in self.weights}, self._shared(values)
        symbolic = [(at, axis) for places in self.axes.values() for at, axis in places if at not in shared]
        symbolic += [(at, 0) for at in self.numbers if at in given]
        shapes = [{axis: torch.export.Dim.AUTO for of, axis in symbolic if of == at} for at in given]
        constants = {at: self.number(at, values) for at in self.numbers if at not in given}
        views = {at: (of, StridedLayout.of(values[at])) for at, of in shared.items()}
        replay = _Replay(self, list(given), constants, views)
        with exporting():
            # Stand-ins share no memory, whatever this call's tensors do.
            examples = [_stand_in(torch.as_tensor(value)) for value in given.values()]
            traced = trace(replay.eval(), (examples,), {}, (shapes,) if given else None)
            program, guards = decompose(traced, may_write_inputs=True)
            positions = dict(zip(program.graph_signature.user_inputs, given, strict=True))
            written = [positions[name] for name in _writes_as_outputs(program)]
            for at in set(written) & set(self.weights):
                raise weight_is_written(self.arguments[at].expression)
            self._written |= {at for at in written if at not in shared}
            if self._shared(values) != shared:
                return self.export(values)
            exported = translate(program)
        inputs = dict(zip(given, exported.inputs, strict=True))
        for at, axis in symbolic:
            is_fixed = at in self.tensors and inputs[at].type.tensor_type.shape.dim[axis].HasField("dim_value")
            if is_fixed and (at, axis) not in self._fixed:
                self._fixed.append((at, axis))
        # The guards choose the export, so its model need not check them.
        if guards.conditions:
            self._guards.append((list(given), guards))
        return PieceExport(exported, {at: value.name for at, value in inputs.items()}, written)


class PieceExport(NamedTuple):
    """`names` has each position's name in the graph. The first outputs are the new values of the `written` ones."""

    exported: Exported
    names: dict[int, str]
    written: list[int]


def _writes_as_outputs(program: Any) -> list[str]:
    """Makes ordinary outputs of the new values of inputs, and names those inputs."""
    specs = [spec for spec in program.graph_signature.output_specs if spec.kind == OutputKind.USER_INPUT_MUTATION]
    for spec in specs:
        spec.kind = OutputKind.USER_OUTPUT
    return [spec.target for spec in specs]


def _stand_in(tensor: Any) -> Any:
    return StridedLayout.of(tensor).empty(tensor.dtype) if tensor.layout == torch.strided else tensor.detach()


def _whole(tensor: Any) -> tuple[object, ...]:
    return tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes(), tensor.dtype


def _flat(tensor: Any) -> Any:
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)


def _shape(value: Any) -> Sequence[int]:
    return (value, 0) if isinstance(value, int) else value.shape


def _is_weight(argument: Argument, tensor: Any, paths: Paths) -> bool:
    """A Parameter that the caller passes is an input like any other."""
    is_registered = "._parameters[" in argument.expression or "._buffers[" in argument.expression
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return is_registered or (is_parameter and (argument.is_captured or paths.owns(tensor)))


def _is_size(value: Any) -> bool:
    return type(value) is int and 2 <= value < 2**31


class _Replay(torch.nn.Module):  # type: ignore[misc]
    """The piece as a module that takes and gives only tensors. `views` are the arguments that lie in another input."""

    def __init__(
        self, piece: Piece, positions: list[int], constants: dict[int, Any], views: dict[int, tuple[int, StridedLayout]]
    ) -> None:
        super().__init__()
        self.piece, self.positions, self.constants, self.views = piece, positions, constants, views

    def forward(self, tensors: list[Any]) -> list[Any]:
        piece, values = self.piece, dict(zip(self.positions, tensors, strict=True))
        values |= {at: values[of].as_strided(*layout) for at, (of, layout) in self.views.items()}
        for (first, first_axis), *others in piece.axes.values():
            for at, axis in others:
                torch._check(values[at].shape[axis] == values[first].shape[first_axis])
        values |= {at: values[at].shape[0] for at in piece.numbers if at in values}
        values |= {at: values[of].shape[axis] for at, (of, axis) in piece.sizes.items()} | self.constants
        arguments = [values.get(at) for at in range(len(piece.arguments))]
        with torch.fx.traceback.preserve_node_meta(), torch.no_grad():
            results = _Annotator(piece.graph_module).run(*arguments)
        computed = [None if number in piece.results.views else result for number, result in enumerate(results)]
        # The last result carries the assertions, if there is no other.
        return [_as_tensor(result) for result in (*computed, 0)]


def _as_tensor(result: Any) -> Any:
    if result is None or isinstance(result, torch.Tensor):
        return result
    is_float = isinstance(result, float | torch.SymFloat)
    return torch.scalar_tensor(result, dtype=torch.float64 if is_float else torch.int64)


class _Annotator(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs a graph while it is traced, and marks each op with the expression for its module."""

    def run_node(self, node: Any) -> Any:
        modules = [expression for expression, _ in node.meta.get("nn_module_stack", {}).values()]
        layer = modules[-1] if modules else _OWN_LAYER
        with in_layer(layer):
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            if node.op == "call_method" and node.target == "item" and isinstance(args[0], float):
                return args[0]
            if spelt_out := FUSED_LAYERS.get(node.target):
                return spelt_out(layer, *args, **kwargs)
            return getattr(self, node.op)(node.target, args, kwargs)
