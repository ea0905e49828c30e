"""One program on its way to native code: its stages on request, and its executable from the cache or afresh."""

import difflib
import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import count

from lowfp_compiler.codegen import native
from lowfp_compiler.codegen.llvm_ir import emit_llvm
from lowfp_compiler.codegen.targets import target_for
from lowfp_compiler.codegen.workers import worker_loop
from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.interface import call_interface
from lowfp_compiler.driver.weights import lay_out_weights
from lowfp_compiler.errors import LowfpError, choose
from lowfp_compiler.files import release_pages
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.program import Program
from lowfp_compiler.passes.pipeline import STAGES, PassOptions, advance
from lowfp_compiler.runtime import cache
from lowfp_compiler.runtime.executable import CompiledGraph, Executable


class Compilation:
    """`program` is never changed; each stage is made from a copy."""

    def __init__(self, program: Program, options: PassOptions, threads: int) -> None:
        self.target = target_for(program.module, options.target)
        self.program, self.options, self.threads = program, replace(options, target=self.target.name), threads
        self.stages = STAGES[STAGES.index(program.stage) :]
        self.from_cache = False

    def at(self, stage: str) -> Program:
        return advance(self.program.copy(), self.options, stage)

    def text(self, stage: str) -> str:
        stage = choose("stage", stage, self.stages)
        if stage not in ("llvm", "asm"):
            return str(self.at(stage))
        text = self._llvm(self.at(stage))
        return text if stage == "llvm" else native.emit_assembly(text, self.target)

    def _llvm(self, lowered: Program) -> str:
        legality.check_legal("llvm", lowered.module, (legality.UNLOWERED_KERNELS,))
        return emit_llvm(lowered.module, self.target)

    def diffs(self, stages: Sequence[str]) -> Iterator[str]:
        """What each of these passes changes. A value that lives on keeps its name, so that they diff well."""
        program, numbers = self.program.copy(), count()
        for stage in stages:
            previous = STAGES[STAGES.index(stage) - 1]
            for op in advance(program, self.options, previous).module.walk():
                for result in op.results:
                    result.name_hint = result.name_hint or f"v{next(numbers)}"
            old, new = str(program), str(advance(program, self.options, stage))
            yield "".join(difflib.unified_diff(old.splitlines(True), new.splitlines(True), previous, stage))

    def finish(self) -> None:
        """Compiles now, so that errors come now. Code for another CPU is only lowered."""
        if self.target.runs_here:
            self.executable  # noqa: B018
        else:
            self.at("lower")

    @cached_property
    def executable(self) -> Executable:
        if not self.target.runs_here:
            raise LowfpError(f"this CPU cannot run {self.target.name} code; use the target 'host' to run the model")
        return self._make_executable()

    def _make_executable(self) -> Executable:
        return self._load(self._compiled(self.program))

    def _compiled(self, program: Program) -> CompiledGraph:
        """From the cache, or else built and stored there."""
        weights = program.used_weights().values()
        key, compiled = self._look_up(cache.key_of((self.target.identity, self.options, program), weights))
        self.from_cache = compiled is not None
        if compiled is None:
            with _collector_paused():
                compiled = self._build(advance(program.copy(), self.options, "lower"))
            cache.store(key, compiled)
        release_pages(weights)
        return compiled

    def _look_up(self, key: str) -> tuple[str, CompiledGraph | None]:
        """The key that the result is stored under, and what the cache holds for it."""
        return key, cache.load(key)

    def _load(self, compiled: CompiledGraph) -> Executable:
        return Executable(compiled, worker_loop)

    def _build(self, program: Program) -> CompiledGraph:
        code = native.emit_object(self._llvm(program), self.target)
        weights = lay_out_weights(
            program, lambda interface, block: self._load(CompiledGraph(interface, code, block)), self.threads
        )
        return CompiledGraph(call_interface(program.main, nn.graphs(program.module)), code, weights)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """IR grows until it is all dropped at once. Searching it for garbage meanwhile takes a fifth of a compile."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
