"""The half of a model that needs the compiler: its graph, compiled for the sizes that calls bring."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.driver.freeze import freeze
from lowfp_compiler.driver.interface import main_signature
from lowfp_compiler.driver.variants import Variants
from lowfp_compiler.errors import LowfpError, choose, warn
from lowfp_compiler.exports.c.build import build
from lowfp_compiler.exports.layouts import GRAPH_LAYOUTS
from lowfp_compiler.exports.linalg.files import export_linalg
from lowfp_compiler.exports.onnx.files import export_onnx
from lowfp_compiler.files.mapping import unchanged
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.model.pass_options import options_for
from lowfp_compiler.model.quick_start import Start
from lowfp_compiler.model.recipe_checks import warn_about
from lowfp_compiler.model.settings import CompileSettings
from lowfp_compiler.model.sources import open_source
from lowfp_compiler.passes.pipeline import STAGES, has_reached, stage_before
from lowfp_compiler.performance.profile import KernelTime, profile
from lowfp_compiler.ranks.compilation import compilation_for
from lowfp_compiler.runtime.signature import Signature
from lowfp_compiler.storage.ir_text import write_with_weights
from lowfp_compiler.storage.metadata import Metadata
from lowfp_compiler.storage.saved import write_saved
from lowfp_compiler.storage.saved_file import SavedFile
from lowfp_compiler.traces.trace import Trace
from lowfp_compiler.traces.values import trace_layers
from lowfp_compiler.verify.inputs import seeded_inputs
from lowfp_compiler.verify.report import Report
from lowfp_compiler.verify.verification import verify

SAVED_STAGE = "select-accumulator"


class ModelGraph:
    """A `lazy` one compiles when it first runs, so printing its IR generates no code."""

    def __init__(self, source: Any, settings: CompileSettings, threads: int, lazy: bool) -> None:
        opened, self.metadata = open_source(source, settings.recipe, settings.sizes)
        self.group, self._is_lazy = settings.group, lazy
        has_recipe = isinstance(source, SavedFile) and has_reached(opened.program(), "apply-recipe")
        self.is_as_saved = has_recipe and not settings.passes

        def compiled(program: Program) -> Compilation:
            if not has_reached(program, "apply-recipe") and not program.main.all(nn.GradientOp):
                warn_about(settings.recipe, program)
            options = options_for(settings, program, threads, self.metadata.texts)
            compilation = compilation_for(settings.group, program, options, threads, settings.expert_memory)
            if not lazy:
                compilation.finish()
            return compilation

        self.variants = Variants(opened, compiled, held_bytes=Compilation.held_bytes)

    def start(self) -> Start:
        if self._is_lazy or self.variants.needs or self.group.peers or not self.variants.current.target.runs_here:
            return Start(self.metadata, self.variants.ports)
        return Start(self.metadata, self.variants.ports, self.variants.current.executable, self.variants.current.key)

    @property
    def signature(self) -> Signature:
        return main_signature(self.variants.current.program)

    @property
    def readable_stage(self) -> str:
        stages = self.variants.current.stages
        return SAVED_STAGE if SAVED_STAGE in stages else stages[0]

    def verify(self, feeds: Mapping[str, Any], state: Mapping[str, Array], full: bool) -> Report:
        def check(compilation: Compilation, arrays: dict[str, Array]) -> Report:
            inputs = compilation.executable.signature.with_state(arrays, state)
            with unchanged(compilation.program.weights.values()):
                return verify(compilation, self.group, inputs, full)

        return self.variants.call(feeds, check)

    def trace(self, feeds: Mapping[str, Any], state: Mapping[str, Array], match: str | Sequence[str]) -> Trace:
        if self.group.peers:
            raise LowfpError("a trace is of a whole model; compile it without ranks")
        return self.variants.call(feeds, partial(trace_layers, state=state, match=match))

    def profile(self, feeds: Mapping[str, Any], runs: int) -> list[KernelTime]:
        def timed(compilation: Compilation, arrays: dict[str, Array]) -> list[KernelTime]:
            return profile(compilation, compilation.executable.signature.with_state(arrays), runs)

        return self.variants.call(feeds, timed)

    def sample_inputs(self, sizes: Mapping[str, int], seed: int) -> dict[str, Array]:
        return seeded_inputs(self.variants.current.program, sizes, seed)

    def save_ir(self, path: Path, after: str) -> None:
        compilation = self.variants.current
        program = compilation.at(choose("stage", after, compilation.stages[:-2]))
        write_with_weights(str(program), program.used_weights(), path)

    def save(self, path: Path, metadata: Metadata) -> None:
        write_saved(self._frozen(), metadata, path)

    def export(self, path: Path, layout: str | None) -> None:
        usual = "linalg" if path.suffix.lower() == ".mlir" else "qdq"
        if (layout := choose("layout", usual if layout is None else layout, GRAPH_LAYOUTS)) == "linalg":
            export_linalg(self._frozen(), path)
        else:
            export_onnx(self._frozen(), path, layout, self.variants.current.threads)

    def build(self, folder: Path, name: str, state: Mapping[str, Array]) -> list[Path]:
        if self.group.peers:
            raise LowfpError("a built model runs in one process; compile it without ranks")
        return build(self._only_variant(), state, folder, name)

    def _only_variant(self) -> Compilation:
        if needs := self.variants.needs:
            raise LowfpError(
                f"this model is compiled anew for each shape, so it has no one graph to write: {needs.advice}"
            )
        if self.variants.has_special:
            warn("some calls needed a graph of their own; the file will refuse their shapes")
        return self.variants.current

    def _frozen(self) -> Program:
        compilation = self._only_variant()
        if has_reached(compilation.program, "pack-weights"):
            raise LowfpError(f"IR from after {compilation.stages[0]} cannot be written out; compile an earlier stage")
        stages = compilation.stages
        kept = stage_before(STAGES[STAGES.index(self.readable_stage) + 1], compilation.options)
        if later := [each.name for each in compilation.options.passes if stages.index(each.name) > stages.index(kept)]:
            raise LowfpError(f"a file holds the IR after {kept}, so it would lose the pass {later[0]}; use save_ir")
        return freeze(compilation.at(kept), compilation.threads)
