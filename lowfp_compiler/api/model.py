"""The compiled model, and the ways to open one. A start from the cache imports no more of the compiler than this."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.errors import LowfpError, ShapeError, collected_warnings, whole_number, without_warnings
from lowfp_compiler.files.reading import tracking_sources
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.locks import COMPILING, StateLock, cached_property, collector_paused
from lowfp_compiler.model.data import DataLike
from lowfp_compiler.model.quick_start import QuickStart, Start
from lowfp_compiler.model.settings import CompileSettings
from lowfp_compiler.model.source_files import Stored, read_stored
from lowfp_compiler.recipes.recipe_file import RecipeLike
from lowfp_compiler.runtime.executable import Executable
from lowfp_compiler.runtime.experts import ExpertStats
from lowfp_compiler.runtime.signature import Port, accept
from lowfp_compiler.shapes.spec import Role
from lowfp_compiler.storage.metadata import Metadata
from lowfp_compiler.storage.saved_file import read_saved_file

if TYPE_CHECKING:
    from lowfp_compiler.api.ranks import Ranks
    from lowfp_compiler.driver.compilation import Compilation
    from lowfp_compiler.model.graph import ModelGraph
    from lowfp_compiler.performance.profile import KernelTime
    from lowfp_compiler.traces.trace import Trace
    from lowfp_compiler.verify.report import Report

Feeds = Mapping[str, Any]


class Model:
    """A compiled graph, from `compile` or `load`. Any number of threads may call it at once.

    y = model(x)                    # inputs by position or name
    outputs = model.run({"x": x})   # a dict of arrays
    print(model.verify())           # checks the code against the interpreter
    """

    def __init__(
        self,
        source: Any,
        settings: CompileSettings,
        threads: int | None,
        lazy: bool = False,
        read: Callable[[Any], Any] = read_stored,
    ) -> None:
        """Starts from the cache if it can. Otherwise it compiles: now, or if `lazy`, when the model first runs."""
        self.group, self._state_lock, self._sources = settings.group, StateLock(), set[Path]()
        with settings.group.together(), tracking_sources(self._sources):
            self.threads, source = settings.thread_count(threads), read(source)
            self._open_graph = partial(_open_graph, source, settings, self.threads)
            is_quick = isinstance(source, Stored) and settings.is_repeatable and find_target(settings.target).runs_here
            memo = QuickStart(source, settings) if is_quick and not lazy else None
            metadata, self._ports, self._executable, self._entry = (memo and memo.recall()) or self._compile(memo, lazy)
        self.recipe, self.state, self.texts = metadata.recipe, metadata.state, metadata.texts

    def _compile(self, memo: QuickStart | None, lazy: bool) -> Start:
        with collected_warnings() as warnings:
            vars(self)["_graph"] = self._open_graph(lazy)
        # The source may be large, and is not needed again.
        del self._open_graph
        start = self._graph.start()
        if memo:
            memo.remember(start, warnings)
        return start

    @cached_property
    def _graph(self) -> "ModelGraph":
        """After a start from the cache, it is built only if something asks for it. That start gave its warnings."""
        with without_warnings():
            graph = self._open_graph(lazy=True)
        graph.variants.current.adopt(self._entry, self.executable)
        return graph

    @property
    def compilation(self) -> "Compilation":
        """The program, its target and its options."""
        return self._graph.variants.current

    @property
    def executable(self) -> Executable:
        """The native code and the packed weights."""
        return self._executable or self.compilation.executable

    @property
    def inputs(self) -> list[Port]:
        """The name, shape and type of each input."""
        return list(self._ports.values())

    @property
    def outputs(self) -> list[Port]:
        """The name, shape and type of each output."""
        signature = self._executable.signature if self._executable else self._graph.signature
        return [port for port in signature.outputs if port.role == Role.DATA]

    @property
    def weight_bytes(self) -> int:
        """The bytes that the packed weights, their scales and all other constants take; with any experts on disk."""
        return self.executable.interface.weight_bytes

    @property
    def expert_stats(self) -> ExpertStats | None:
        """The hits, reads and waits so far, if experts are read from disk."""
        return self.executable.expert_stats

    @property
    def overflows(self) -> dict[str, int]:
        """For each layer that has had any, how many of its results have overflowed a fixed-point accumulator."""
        return dict(self.executable.overflows)

    @property
    def stages(self) -> list[str]:
        """The names of the pipeline's stages, which `ir` takes."""
        return list(self.compilation.stages)

    @property
    def readable_stage(self) -> str:
        """The default stage to print or save: all numeric choices are explicit, and nothing is expanded yet.

        If the source is past that stage, it is the source's own.
        """
        return self._graph.readable_stage

    def run(self, feeds: Feeds, seed: int | None = None) -> dict[str, Array]:
        """The outputs by name, in the graph's order. They belong to the caller.

        With a `seed`, a graph's random ops draw the same numbers in every call and on every CPU.
        """
        seed = checked_seed(seed)
        if self._executable:
            try:
                return self._run(self._executable, accept(self._ports, feeds), seed)
            except (ShapeError, MemoryError):
                pass  # The graph may have a variant for these sizes, and otherwise says what is wrong.
        with self.group.together():
            return self._graph.variants.call(feeds, lambda variant, arrays: self._run(variant.executable, arrays, seed))

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """Takes inputs by position or name, and the `seed` of `run`. Gives one array, or a tuple of several."""
        names, seed = list(self._ports), None if "seed" in self._ports else named.pop("seed", None)
        if len(arrays) > len(names) or (named and not named.keys().isdisjoint(names[: len(arrays)])):
            raise LowfpError(f"give each input once; the model takes {', '.join(names) or 'none'}")
        outputs = tuple(self.run(dict(zip(names, arrays, strict=False)) | named, seed).values())
        return outputs[0] if len(outputs) == 1 else outputs

    def _run(self, executable: Executable, arrays: dict[str, Array], seed: int | None) -> dict[str, Array]:
        signature = executable.signature
        if len(arrays) < len(signature.inputs):
            arrays = signature.with_seed(arrays, seed, self.group.gather)
        if len(arrays) == len(signature.inputs):
            return signature.for_users(executable.run(arrays, self.threads))
        with self._state_lock.held:
            outputs = executable.run(signature.with_state(arrays, self.state), self.threads)
            self.state = {port.name: outputs[port.name] for port in signature.outputs if port.role == Role.STATE}
        return signature.for_users(outputs)

    def verify(self, feeds: Feeds | None = None, full: bool = False) -> "Report":
        """Checks the code against the IR, and the IR against the source. `full` checks large matmuls unsampled."""
        with self.group.together():
            return self._graph.verify(self.sample_inputs() if feeds is None else feeds, self.state, full)

    def trace(self, feeds: Feeds, match: str | Sequence[str] = "*") -> "Trace":
        """Golden values: the inputs, codes, scales and outputs of the layers that fit `match`, by name.

        They are the bits that `run` computes. The model's state does not advance.
        """
        return self._graph.trace(feeds, self.state, match)

    def profile(self, feeds: Feeds, runs: int = 20) -> "list[KernelTime]":
        """The time of each kernel, in the order that they run."""
        return self._graph.profile(feeds, runs)

    def sample_inputs(self, sizes: Mapping[str, int] | None = None, seed: int = 0) -> dict[str, Array]:
        """Valid seeded inputs. `sizes` sets symbolic dimensions by name."""
        return self._graph.sample_inputs(sizes or {}, seed)

    def ir(self, after: str | None = None) -> str:
        """The text of one of `stages`."""
        return self.compilation.text(after or self.readable_stage)

    def save_ir(self, path: str | PathLike[str], after: str | None = None) -> None:
        """Writes the IR, and its weights beside it. Compiling that file goes on from this stage."""
        with tracking_sources(set(self._sources)):
            self._graph.save_ir(Path(path).expanduser(), after or self.readable_stage)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes one file with the graph, recipe, codes and scales. It loads on any CPU, with the same results."""
        # A model that was loaded may go back to its own file, with its new state, since that loses nothing.
        with tracking_sources(set() if self._graph.is_as_saved else set(self._sources)):
            self._graph.save(Path(path).expanduser(), Metadata(self.recipe, self.state, self.texts))

    def export(self, path: str | PathLike[str], layout: str | None = None) -> None:
        """Writes standard Q/DQ ONNX, or refuses what ONNX cannot express.

        With the layout "matmul-nbits", 4- and 8-bit integers in blocks become onnxruntime's own ops, which run faster.
        The layout "linalg", which is the default for a .mlir file, writes upstream MLIR for other compilers.
        """
        with tracking_sources(set(self._sources)):
            self._graph.export(Path(path).expanduser(), layout)

    def build(self, folder: str | PathLike[str], name: str = "model") -> list[Path]:
        """Writes NAME.h, NAME.o, NAME.weights and libNAME.so, with which a C program gets this model's bits.

        The code is for the model's `target`, and any states start as they are now. Returns the files.
        """
        with tracking_sources(set(self._sources)):
            return self._graph.build(Path(folder).expanduser(), name, self.state)

    def __reduce__(self) -> NoReturn:
        raise LowfpError("a compiled model holds native code, and cannot be pickled; use save and load")

    def __copy__(self) -> "Model":
        twin = object.__new__(Model)
        vars(twin).update(vars(self))
        return twin


def checked_seed(seed: int | None) -> int | None:
    return None if seed is None else whole_number("seed", seed, 0, 2**64 - 1)


def compile(
    source: Any,
    recipe: RecipeLike = None,
    threads: int | None = None,
    target: str | None = None,
    calibration: DataLike | None = None,
    *,
    page_bytes: int | None = None,
    ranks: "Ranks | None" = None,
    expert_memory: int | str | None = None,
    expert_parallel: bool = False,
    sizes: Mapping[str, int] | None = None,
    example: Any = None,
    dynamic_shapes: Any = None,
    passes: Mapping[str, Any] | None = None,
) -> Model:
    """Compiles a path (.onnx, .mlir, .lowfp), "hf:OWNER/NAME/path/in/repo.onnx", ONNX in memory, a Graph or PyTorch.

        model = lowfp.compile("model.onnx", "int8-block+int8")

    `recipe` is a preset's name, a TOML file or a `Recipe`; None leaves the graph as written. `calibration` has typical
    inputs, as feeds or a path, for recipes that need data. By default it uses every core, and compiles for this CPU.
    PyTorch is an ExportedProgram, or a module with `example` arguments and optionally torch's `dynamic_shapes`.
    `sizes`, such as {"batch": 1}, fixes symbolic dimensions.
    With `ranks`, each of them compiles its own share: of the experts if `expert_parallel`, or else of each layer.
    `expert_memory`, such as "128MB", bounds the memory that experts take; the others are read from disk when needed.
    `passes`, such as {"after-fuse-scales": MyPass()}, adds passes that are written with `lowfp_compiler.extension`.
    """
    settings = CompileSettings(
        recipe, target, calibration, page_bytes, source, ranks, expert_memory, expert_parallel, sizes, passes
    )
    if example is not None or dynamic_shapes is not None:
        with COMPILING:
            from lowfp_compiler.model.sources import open_module
        with settings.group.together():
            source = open_module(source, example, dynamic_shapes)
    return Model(source, settings, threads)


def load(
    path: str | PathLike[str], threads: int | None = None, target: str | None = None, *, ranks: "Ranks | None" = None
) -> Model:
    """Compiles what `Model.save` wrote, for this CPU."""
    return Model(path, CompileSettings(None, target, ranks=ranks), threads, read=read_saved_file)


def _open_graph(source: Any, settings: CompileSettings, threads: int, lazy: bool) -> "ModelGraph":
    with collector_paused():
        with COMPILING:
            from lowfp_compiler.model.graph import ModelGraph
        return ModelGraph(source, settings, threads, lazy)
