"""The compiled model, and the two ways to run a graph: compiled, and interpreted."""

import warnings
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from lowfp_compiler.analysis.profile import KernelTime, profile
from lowfp_compiler.api.data import DataLike
from lowfp_compiler.api.export import export_onnx
from lowfp_compiler.api.freeze import freeze
from lowfp_compiler.api.ranks import Ranks, count_interpreted_bytes
from lowfp_compiler.api.recipe_warnings import warn_about
from lowfp_compiler.api.settings import CompileSettings
from lowfp_compiler.api.sources import SavedSource, open_saved, open_source, with_example
from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.driver.interface import signature_of
from lowfp_compiler.driver.variants import Variants
from lowfp_compiler.errors import LowfpError, choose
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.frontends.mlir import write_mlir
from lowfp_compiler.frontends.saved import Saved, write_saved
from lowfp_compiler.interpreter.run import Interpreter
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.source import Source
from lowfp_compiler.locks import StateLock
from lowfp_compiler.passes.pipeline import advance, has_reached
from lowfp_compiler.ranks.agreement import check_place
from lowfp_compiler.ranks.compilation import compilation_for
from lowfp_compiler.recipes.recipe_file import RecipeLike
from lowfp_compiler.runtime.experts import ExpertStats
from lowfp_compiler.runtime.signature import Port, Signature
from lowfp_compiler.shapes.spec import Role
from lowfp_compiler.verify.inputs import seeded_inputs
from lowfp_compiler.verify.report import Report
from lowfp_compiler.verify.verification import verify

Feeds = Mapping[str, Any]
SAVED_STAGE = "select-accumulator"


class Model:
    """A compiled graph. Any number of threads may call it at once."""

    def __init__(self, source: Source, settings: CompileSettings, threads: int | None, lazy: bool = False) -> None:
        self.threads, self.recipe, self.group = settings.thread_count(threads), settings.recipe, settings.group
        self.state: dict[str, Array] = {}
        self.notes: dict[str, str] = {}
        if isinstance(source, SavedSource):
            self.notes = {name: text for name, text in source.saved.notes.items() if name != "training"}
            if has_reached(source.ready, "apply-recipe"):
                self.recipe, self.state = source.saved.recipe, source.saved.state
        self._state_lock = StateLock()
        count, notes = self.threads, self.notes

        def build(program: Program) -> Compilation:
            if not has_reached(program, "apply-recipe") and not program.main.all(nn.GradientOp):
                warn_about(settings.recipe, program)
            compilation = compilation_for(
                settings.group, *settings.apply(program, count, notes), count, settings.expert_memory
            )
            if not lazy:
                compilation.finish()
            return compilation

        self._variants = Variants(source, build)

    @property
    def compilation(self) -> Compilation:
        return self._variants.current

    @property
    def inputs(self) -> list[Port]:
        return list(self._variants.ports.values())

    @property
    def outputs(self) -> list[Port]:
        ports = self.compilation.program.main.all(nn.OutputOp)
        return [Port(op.named, op.source) for op in ports if op.role == Role.DATA]

    @property
    def weight_bytes(self) -> int:
        """The bytes that the packed weights, their scales and all other constants take; with any experts on disk."""
        return self.compilation.executable.interface.weight_bytes

    @property
    def expert_stats(self) -> ExpertStats | None:
        """The hits, reads and waits so far, if experts are read from disk."""
        return self.compilation.executable.expert_stats

    @property
    def stages(self) -> list[str]:
        return list(self.compilation.stages)

    @property
    def readable_stage(self) -> str:
        """The default stage to print or save: all numeric choices are explicit, and nothing is expanded yet.

        If the source is past that stage, it is the source's own.
        """
        return SAVED_STAGE if SAVED_STAGE in self.stages else self.stages[0]

    def run(self, feeds: Feeds) -> dict[str, Array]:
        """The outputs by name, in the graph's order. They belong to the caller."""
        if not self.group.peers:
            return self._variants.call(feeds, self._run)
        with self.group.together():
            return self._variants.call(feeds, self._run)

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """Takes inputs by position or name. Gives one array, or a tuple of several."""
        names = list(self._variants.ports)
        if len(arrays) > len(names) or (named and not named.keys().isdisjoint(names[: len(arrays)])):
            raise LowfpError(f"give each input once; the model takes {', '.join(names) or 'none'}")
        outputs = tuple(self.run(dict(zip(names, arrays, strict=False)) | named).values())
        return outputs[0] if len(outputs) == 1 else outputs

    def _run(self, compilation: Compilation, arrays: dict[str, Array]) -> dict[str, Array]:
        executable = compilation.executable
        signature = executable.signature
        if len(arrays) == len(signature.inputs):
            return for_users(signature, executable.run(arrays, self.threads))
        with self._state_lock.held:
            outputs = executable.run(signature.with_state(arrays, self.state), self.threads)
            self.state = {port.name: outputs[port.name] for port in signature.outputs if port.role == Role.STATE}
        return for_users(signature, outputs)

    def verify(self, feeds: Feeds | None = None, full: bool = False) -> Report:
        """Checks the code against the IR, and the IR against the source. `full` checks large matmuls unsampled."""

        def check(compilation: Compilation, arrays: dict[str, Array]) -> Report:
            inputs = compilation.executable.signature.with_state(arrays, self.state)
            return verify(compilation, self.group, inputs, full)

        with self.group.together():
            return self._variants.call(self.sample_inputs() if feeds is None else feeds, check)

    def profile(self, feeds: Feeds, runs: int = 20) -> list[KernelTime]:
        """The time of each kernel, in the order that they run."""

        def timed(compilation: Compilation, arrays: dict[str, Array]) -> list[KernelTime]:
            return profile(compilation, compilation.executable.signature.with_state(arrays), runs)

        return self._variants.call(feeds, timed)

    def sample_inputs(self, sizes: Mapping[str, int] | None = None, seed: int = 0) -> dict[str, Array]:
        """Valid seeded inputs. `sizes` sets symbolic dimensions by name."""
        return seeded_inputs(self.compilation.program, sizes or {}, seed)

    def ir(self, after: str | None = None) -> str:
        """The text of one of `stages`."""
        return self.compilation.text(after or self.readable_stage)

    def save_ir(self, path: str | PathLike[str], after: str | None = None) -> None:
        """Writes the IR, and its weights beside it. Compiling that file goes on from this stage."""
        stage = choose("stage", after or self.readable_stage, self.stages[:-2])
        write_mlir(self.compilation.at(stage), Path(path).expanduser())

    def save(self, path: str | PathLike[str]) -> None:
        """Writes one file with the graph, recipe, codes and scales. It loads on any CPU, with the same results."""
        write_saved(Saved(self._frozen(), self.recipe, self.state, self.notes), Path(path).expanduser())

    def export(self, path: str | PathLike[str]) -> None:
        """Writes standard Q/DQ ONNX, or refuses what ONNX cannot express."""
        export_onnx(self._frozen(), Path(path).expanduser())

    def __reduce__(self) -> NoReturn:
        raise LowfpError("a compiled model holds native code, and cannot be pickled; use save and load")

    def __copy__(self) -> "Model":
        twin = object.__new__(Model)
        vars(twin).update(vars(self))
        return twin

    def _frozen(self) -> Program:
        if not self._variants.is_general:
            raise LowfpError(
                "this model is compiled anew for each shape, so it has no one graph to write; fix its shapes"
            )
        if has_reached(self.compilation.program, "pack-weights"):
            raise LowfpError(f"IR from after {self.stages[0]} cannot be written out; compile an earlier stage")
        if self._variants.has_special:
            warnings.warn("some calls needed a graph of their own; the file will refuse their shapes", stacklevel=3)
        return freeze(self.compilation.at(self.readable_stage), self.threads)


def for_users(signature: Signature, outputs: dict[str, Array]) -> dict[str, Array]:
    """Drops the state outputs, and views narrow formats as their ml_dtypes types."""
    shown = signature.shown
    return outputs if shown is None else {name: outputs[name].view(dtype) for name, dtype in shown.items()}


def compile(
    source: Any,
    recipe: RecipeLike = None,
    threads: int | None = None,
    target: str | None = None,
    calibration: DataLike | None = None,
    *,
    page_bytes: int | None = None,
    ranks: Ranks | None = None,
    expert_memory: int | str | None = None,
    expert_parallel: bool = False,
    example: Any = None,
    dynamic_shapes: Any = None,
) -> Model:
    """Compiles a path (.onnx, .mlir, .lowfp), "hf:OWNER/NAME/path/in/repo.onnx", ONNX in memory, a Graph or PyTorch.

    PyTorch is an ExportedProgram, or a module with `example` arguments and optionally torch's `dynamic_shapes`.
    With `ranks`, each of them compiles its own share: of the experts if `expert_parallel`, or else of each layer.
    `expert_memory`, such as "128MB", bounds the memory that experts take; the others are read from disk when needed.
    """
    settings = CompileSettings(
        recipe,
        target,
        calibration,
        page_bytes,
        source,
        ranks,
        expert_memory=expert_memory,
        expert_parallel=expert_parallel,
    )
    return open_model(with_example(source, example, dynamic_shapes), settings, threads)


def open_model(source: Any, settings: CompileSettings, threads: int | None, lazy: bool = False) -> Model:
    """Opens a model. A `lazy` one compiles when it first runs, so printing its IR generates no code."""
    with settings.group.together():
        count = settings.thread_count(threads)
        return Model(open_source(source, settings.recipe), settings, count, lazy)


def load(
    path: str | PathLike[str], threads: int | None = None, target: str | None = None, *, ranks: Ranks | None = None
) -> Model:
    """Compiles what `Model.save` wrote, for this CPU."""
    settings = CompileSettings(None, target, ranks=ranks)
    with settings.group.together():
        return Model(open_saved(path), settings, threads)


def interpret(
    source: Any, feeds: Feeds, recipe: RecipeLike = None, *, ranks: Ranks | None = None, expert_parallel: bool = False
) -> dict[str, Array]:
    """Runs the IR after `expand-math` in NumPy. Slow, and the same bits as `compile(...).run`."""
    settings = CompileSettings(recipe, ranks=ranks, expert_parallel=expert_parallel)

    def run(program: Program, arrays: dict[str, Array]) -> dict[str, Array]:
        graphs = nn.graphs(program.module)
        signature = signature_of(program.main, graphs)
        inputs = signature.with_state(arrays)
        interpreter = Interpreter(graphs, program.weights, signature.sizes(inputs), settings.group)
        outputs = interpreter.run(program.main, inputs)
        count_interpreted_bytes(program, interpreter.sizes, settings.group)
        settings.group.bytes_sent += interpreter.routed_bytes
        return for_users(signature, {name: np.array(array, order="C") for name, array in outputs.items()})

    def expanded(program: Program) -> Program:
        check_place(program, settings.group)
        program, options = settings.apply(program, threads=1, notes={})
        return advance(program.copy(), options, "expand-math")

    with settings.group.together():
        return Variants(open_source(source, settings.recipe), expanded).call(feeds, run)
