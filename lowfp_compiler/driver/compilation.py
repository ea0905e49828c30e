"""Compiles one program: prints any of its stages, and builds its executable or loads it from the cache."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from xdsl.dialects.builtin import ModuleOp

from lowfp_compiler.codegen import native
from lowfp_compiler.codegen.llvm_ir import emit_llvm
from lowfp_compiler.codegen.module_target import target_for
from lowfp_compiler.codegen.runtime.calls import runtime_code
from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.interface import call_interface
from lowfp_compiler.driver.weights import Overflow, WeightPacker
from lowfp_compiler.errors import LowfpError, choose
from lowfp_compiler.files.mapping import unchanged
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.program import Program
from lowfp_compiler.locks import COMPILING, cached_property, collector_paused
from lowfp_compiler.passes.pipeline import PassOptions, advance, stage_before, stages_with
from lowfp_compiler.runtime import cache
from lowfp_compiler.runtime.buffers import forget, untouched_zeros
from lowfp_compiler.runtime.executable import CompiledGraph, Executable
from lowfp_compiler.runtime.experts import slot_counts
from lowfp_compiler.runtime.keys import key_of


class Compilation:
    """`program` is never changed; each stage is made from a copy.

    `expert_memory` bounds the bytes that experts take. The others are read from the cache, by the same code.
    """

    def __init__(self, program: Program, options: PassOptions, threads: int, expert_memory: int | None = None) -> None:
        self.target = target_for(program.module, options.target)
        self.program, self.options, self.threads = program, replace(options, target=self.target.name), threads
        stages = stages_with(options)
        self.stages = tuple(stages[stages.index(program.stage) :])
        self.expert_memory, self.key, self.from_cache = expert_memory, "", False

    def at(self, stage: str) -> Program:
        with unchanged(self.program.weights.values()):
            return advance(self.program.copy(), self.options, stage)

    def text(self, stage: str) -> str:
        stage = choose("stage", stage, self.stages)
        if stage not in ("llvm", "asm"):
            return str(self.at(stage))
        with COMPILING:
            text = emit_llvm(_lowered_module(self.at(stage)), self.target)
        return text if stage == "llvm" else native.emit_assembly(text, self.target)

    def diffs(self, stages: Sequence[str]) -> Iterator[str]:
        """Yields a unified diff for each of these passes. Values keep their names, so only real changes show."""
        program, numbers = self.program.copy(), count()
        for stage in stages:
            previous = stage_before(stage, self.options)
            advance(program, self.options, previous).name_values(numbers)
            old, new = str(program), str(advance(program, self.options, stage))
            yield "".join(difflib.unified_diff(old.splitlines(True), new.splitlines(True), previous, stage))

    def finish(self) -> None:
        """Compiles eagerly, so that errors are raised here and not at the first call.

        Code for another CPU is only lowered.
        """
        if self.target.runs_here:
            self.executable  # noqa: B018
        else:
            self.at("lower")

    @cached_property
    def executable(self) -> Executable:
        if not self.target.runs_here:
            raise LowfpError(f"this CPU cannot run {self.target.name} code; use the target 'host' to run the model")
        with COMPILING:
            # Another thread may have compiled it while this one waited.
            if "executable" not in vars(self):
                vars(self)["executable"] = self._make_executable()
        return self.executable

    def held_bytes(self) -> int:
        """The memory that the weights take, once they are compiled."""
        return self.executable.weights.nbytes if "executable" in vars(self) else 0

    def adopt(self, key: str, executable: Executable) -> None:
        """Takes over an executable that was loaded from the cache entry `key`, if that is this program's."""
        if key == self._key_of(self._keyed(self.program)):
            self.key, self.from_cache, vars(self)["executable"] = key, True, executable

    def _keyed(self, program: Program) -> Program:
        """No key can cover calibration data or a user's code, so it covers what those made."""
        wanted = [each.name for each in self.options.passes] + (["calibrate"] if self.options.measurements else [])
        last = max(wanted, key=stages_with(self.options).index, default=None)
        return advance(program.copy(), self.options, last) if last else program

    def _key_of(self, program: Program) -> str:
        options = replace(self.options, measurements=None, passes=())
        return key_of((self.target.identity, options, program), program.used_weights().values())

    def _make_executable(self) -> Executable:
        return self._load(self._compiled(self.program))

    def _compiled(self, program: Program) -> CompiledGraph:
        """Loads the compiled program from the cache, or else builds it and stores it there."""
        program = self._keyed(program)
        with unchanged(program.weights.values()):
            self.key, compiled = self._look_up(self._key_of(program))
        self.from_cache = compiled is not None
        if compiled is None:
            with collector_paused():
                compiled = self._build(advance(program.copy(), self.options, "lower"))
        return compiled

    def _look_up(self, key: str) -> tuple[str, CompiledGraph | None]:
        """Returns the key to store under, and the cached entry if any. `JointCompilation` overrides this."""
        return key, cache.load(key, self.expert_memory)

    def _load(self, compiled: CompiledGraph) -> Executable:
        return Executable(compiled, runtime_code())

    def _build(self, program: Program) -> CompiledGraph:
        code = native.emit_objects(_lowered_module(program), self.target)
        interface = call_interface(program.main, nn.graphs(program.module))
        on_disk = self.expert_memory if interface.stacks else None
        block = untouched_zeros(interface.resident_bytes(with_experts=not on_disk))

        def pack(overflow: Overflow | None = None) -> None:
            # Nothing may be stored under the key of other bytes.
            with unchanged(self.program.weights.values()):
                packer = WeightPacker(program, block, overflow)
                packer.pack(lambda prepare: self._load(CompiledGraph(prepare, code, block)), self.threads)

        if not on_disk:
            pack()
            cache.store(self.key, compiled := CompiledGraph(interface, code, block))
            return compiled
        # A limit that is too small is refused before the long work.
        slot_counts(interface.stacks, on_disk)
        with cache.storing(self.key, interface, code) as entry:
            pack(entry.write)
            entry.write(0, block)
        forget(block)
        if (stored := cache.load(self.key, on_disk)) is None:
            raise LowfpError(f"the experts are gone from {cache.folder()} already; raise LOWFP_CACHE_GB")
        return stored


def _lowered_module(program: Program) -> ModuleOp:
    legality.check_legal("llvm", program.module, (legality.UNLOWERED_KERNELS,))
    return program.module
