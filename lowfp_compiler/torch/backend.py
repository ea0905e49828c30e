"""The `torch.compile` backend: runs each of Dynamo's graphs as a model compiled for the weights of the call."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from lowfp_compiler.errors import LowfpError, needs_extra, unknown

with needs_extra("torch"):
    import onnxscript  # noqa: F401
    import torch

from xxhash import xxh3_128_digest

from lowfp_compiler.api.model import Model, compile
from lowfp_compiler.driver.variants import Variants
from lowfp_compiler.files.mapping import raw_bytes
from lowfp_compiler.formats.arrays import as_array
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.frontends.pytorch.exported import TorchSource, Weight
from lowfp_compiler.locks import COMPILING
from lowfp_compiler.recipes.recipe import Recipe
from lowfp_compiler.recipes.recipe_file import find_recipe
from lowfp_compiler.torch.memory import write
from lowfp_compiler.torch.paths import Callers, Paths, find_callers, find_compile_call
from lowfp_compiler.torch.piece import Argument, Piece, PieceExport
from lowfp_compiler.torch.recipes import check_patterns, recipe_for
from lowfp_compiler.torch.tensors import WithoutBackward, as_tensor

T = TypeVar("T")

OPTIONS = ("recipe", "threads", "frozen_weights")
# For each graph. The blocks of a deep model can all share one graph, and each needs a model of its own.
MOST_MODELS = 128
MOST_EXPORTS = 8

# Once Dynamo has traced a function 8 times, for any backends and options, it runs it in PyTorch: unquantized, with no
# error. A backend has no limit of its own, so this lifts the default to Dynamo's hard limit.
_LIMITS = torch._dynamo.config._config
_LIMITS["recompile_limit"].default = _LIMITS["accumulated_recompile_limit"].default


@dataclass(frozen=True)
class BackendOptions:
    recipe: Recipe
    threads: int | None
    frozen_weights: bool

    @staticmethod
    def parse(options: Mapping[str, Any], mode: str | None) -> "BackendOptions":
        if mode is not None:
            raise LowfpError(f"the lowfp backend has no mode {mode!r}; its options are {', '.join(OPTIONS)}")
        for name in options:
            if name not in OPTIONS:
                raise unknown("option", name, OPTIONS)
        if not isinstance(frozen := options.get("frozen_weights", False), bool):
            raise LowfpError(f"frozen_weights must be True or False, not {frozen!r}")
        return BackendOptions(find_recipe(options.get("recipe")), options.get("threads"), frozen)


_OPTIONS: "weakref.WeakKeyDictionary[Any, BackendOptions]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Kept:
    """A compiled model, the weights and modules that it was made from, and the state of those weights then."""

    model: Model
    written: list[int]
    owners: list[weakref.ref[Any]]
    state: list[object]

    @property
    def is_alive(self) -> bool:
        return all(owner() is not None for owner in self.owners)


def compile_graph(
    graph_module: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., list[Any]]:
    """All work waits for the first call. Dynamo would wrap an error from here, or be set to run eagerly instead."""
    _forbid_fallback()
    return _CompiledGraph(graph_module, options or {}, mode).run


def _forbid_fallback() -> None:
    """If this is the last trace that Dynamo allows the function, going over the limit becomes an error."""
    config, traced = torch._dynamo.config, torch._guards.CompileContext.current_compile_id()
    if traced and traced.frame_compile_id + 1 >= min(config.recompile_limit, config.accumulated_recompile_limit):
        _LIMITS["fail_on_recompile_limit_hit"].default = True


class _CompiledGraph:
    def __init__(self, graph_module: Any, options: Mapping[str, Any], mode: str | None) -> None:
        self._graph_module, self._asked = graph_module, (options, mode)
        self._arguments = [Argument(node) for node in graph_module.graph.find_nodes(op="placeholder")]
        self._piece: Piece | None = None
        # These are replaced whole, so that a call needs no lock to read them.
        self._exports: dict[Hashable, PieceExport] = {}
        self._models: dict[Hashable, _Kept] = {}

    def run(self, *values: Any) -> list[Any]:
        if self._piece is None:
            self._piece = Piece(self._graph_module, self._arguments, values, Paths(find_callers()))
        piece = self._piece
        kept = self._model_for(piece, self._options(), values)
        feeds = piece.fed(values)
        outputs = kept.model.run(self._named(feeds))
        sources = [value for value in values if isinstance(value, torch.Tensor) and value.requires_grad]
        for number, at in enumerate(kept.written):
            # Autograd follows the write wherever eager PyTorch's would have: not to a leaf that needs a gradient.
            is_followed = self._arguments[at].traced.grad_fn is not None and torch.is_grad_enabled()
            with torch.set_grad_enabled(is_followed):
                write(feeds[at], WithoutBackward.apply(outputs[str(number)], *sources))
        with torch.enable_grad():
            numbered = enumerate(piece.results.results, len(kept.written))
            computed = [_result(traced, outputs.get(str(number)), sources) for number, traced in numbered]
            results = piece.results.laid_out(values, computed)
        if piece.grad_mode_after is not None:
            torch.set_grad_enabled(piece.grad_mode_after)
        return results

    def _options(self) -> BackendOptions:
        """Dynamo reuses a graph for equal options, but each call of `torch.compile` reads them and its recipe anew."""
        call = find_compile_call() or self
        if call not in _OPTIONS:
            _OPTIONS[call] = BackendOptions.parse(*self._asked)
        return _OPTIONS[call]

    def _named(self, feeds: dict[int, Any]) -> dict[str, Any]:
        return {self._arguments[at].node.name: value for at, value in feeds.items()}

    def _model_for(self, piece: Piece, options: BackendOptions, values: Sequence[Any]) -> _Kept:
        weights = [values[at] for at in piece.weights]
        # Only patterns make a model depend on where in a module it is.
        callers = find_callers()[:2] if options.recipe.layers else ()
        owners = [*weights, *(module for module in callers if module is not None)]
        identities = tuple(map(id, owners))
        state = [_state(weight, options.frozen_weights) for weight in weights]
        kept = self._models.get((identities, options.recipe, piece.constants(values)))
        if kept and kept.state == state and kept.is_alive:
            return kept
        with COMPILING:
            self._models = {key: other for key, other in self._models.items() if other.is_alive and other is not kept}
            model, written = self._compiled(piece, options, values, find_callers())
            kept = _Kept(model, written, list(map(weakref.ref, owners)), state)
            self._models = _with(self._models, (identities, options.recipe, piece.constants(values)), kept, MOST_MODELS)
        return kept

    def _compiled(
        self, piece: Piece, options: BackendOptions, values: Sequence[Any], callers: Callers
    ) -> tuple[Model, list[int]]:
        weights = {at: (self._arguments[at].expression, values[at]) for at in piece.weights}
        paths = Paths(callers, weights.values())
        if callers.is_module:
            check_patterns(options.recipe, paths)
        if piece.constants(values) not in self._exports:
            made = piece.export(values)
            self._exports = _with(self._exports, piece.constants(values), made, MOST_EXPORTS)
        exported, names, written = self._exports[piece.constants(values)]
        source = TorchSource(
            exported,
            {names[at]: self._arguments[at].node.name for at in piece.fed(values)},
            [str(number) for number in range(len(exported.outputs))],
            {names[at]: Weight(paths.of_weight(*weight), weight[1]) for at, weight in weights.items()},
            layer_name=cache(paths.of_layer),
        )
        recipe = options.recipe
        if recipe != Recipe():
            graphs = Variants(source, lambda program: program.main)
            recipe = recipe_for(graphs.call(self._named(piece.fed(values)), lambda main, _: main), recipe, paths)
        return compile(source, recipe, options.threads), written


def _with(entries: dict[Hashable, T], key: Hashable, entry: T, most: int) -> dict[Hashable, T]:
    return dict([*entries.items(), (key, entry)][-most:])


def _state(weight: Any, is_frozen: bool) -> object:
    """Changes whenever the weight does. torch counts writes, but not those through `.data` or NumPy."""
    if is_frozen:
        return weight.data_ptr(), None if weight.is_inference() else weight._version
    return xxh3_128_digest(raw_bytes(as_array("a weight", weight)))


def _result(traced: Any, array: Array | None, sources: Sequence[Any]) -> Any:
    if array is None:
        return None
    if not isinstance(traced, torch.Tensor):
        return bool(array) if isinstance(traced, bool | torch.SymBool) else array.item()
    tensor = WithoutBackward.apply(array, *sources) if traced.requires_grad else as_tensor(array)
    if tensor.dtype != traced.dtype:
        raise LowfpError(f"PyTorch's exporter made a result of {traced.dtype} one of {tensor.dtype}; cast it yourself")
    return tensor
