"""One program on its way to native code: its stages on request, and its executable from the cache or afresh."""

import difflib
import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import count

import numpy as np

from lowfp_compiler.codegen import native
from lowfp_compiler.codegen.llvm_ir import emit_llvm
from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.dialects import dims, lowfp, nn
from lowfp_compiler.dialects.program import PREPARE, Program, note
from lowfp_compiler.errors import LowfpError, choose
from lowfp_compiler.files import release_pages
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.passes.check_weights import check_values
from lowfp_compiler.passes.pipeline import STAGES, Options, advance
from lowfp_compiler.passes.plan_memory import weight_readers
from lowfp_compiler.ranks.group import Group
from lowfp_compiler.ranks.threads import ThreadGroup
from lowfp_compiler.runtime import cache
from lowfp_compiler.runtime.buffers import zeros
from lowfp_compiler.runtime.executable import Executable, Layout
from lowfp_compiler.runtime.joint import JointExecutable, check_place, contracts


class Compilation:
    """`program` is never changed; each stage is made from a copy."""

    def __init__(self, program: Program, options: Options, threads: int, group: Group | None = None) -> None:
        self.group = group or Group()
        check_place(program, self.group)
        lowered_for = note(program.module, "target")
        if lowered_for and find_target(options.target).name not in ("host", lowered_for):
            raise LowfpError(f"this IR is already lowered for {lowered_for}; compile an earlier stage")
        self.target = find_target(lowered_for or options.target)
        self.program, self.options, self.threads = program, replace(options, target=self.target.name), threads
        self.stages = STAGES[STAGES.index(program.stage) :]
        self.from_cache = False

    def at(self, stage: str) -> Program:
        return advance(self.program.copy(), self.options, stage)

    def text(self, stage: str) -> str:
        stage = choose("stage", stage, self.stages)
        if stage not in ("llvm", "asm"):
            return str(self.at(stage))
        text = emit_llvm(self.at(stage).module, self.target)
        return text if stage == "llvm" else native.emit_assembly(text, self.target)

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
        if isinstance(self.group, ThreadGroup):
            raise LowfpError("interpreted ranks run no compiled code; call interpret, or start ranks with mpiexec")
        if not self.target.runs_here:
            raise LowfpError(f"this CPU cannot run {self.target.name} code; use the target 'host' to run the model")
        with self.group.together():
            # A rank reads only its own share of the weights, but its scales depend on the others' too.
            program = self.at("shard") if self.group.peers else self.program
            weights = program.used_weights().values()
            key = cache.key_of((self.target.identity, self.options, program), weights)
            if self.group.peers:
                self.group.agree(contracts(program))
                key = cache.key_of((key, *self.group.gather(key)), ())
            entry = cache.load(key)
            self.from_cache = all(self.group.gather(entry is not None))
            if entry is None or not self.from_cache:
                with _collector_paused():
                    entry = self._build(advance(program.copy(), self.options, "lower"))
                cache.store(key, entry)
        release_pages(weights)
        is_share = note(program.module, "share") is not None
        return self._load(entry.object_code, Layout.from_json(entry.layout), entry.weights, replicas=is_share)

    def _load(self, object_code: bytes, layout: Layout, weights: Array, replicas: bool = False) -> Executable:
        if self.group.peers:
            return JointExecutable(object_code, layout, weights, self.group, replicas)
        return Executable(object_code, layout, weights)

    def _build(self, program: Program) -> cache.Entry:
        graphs = nn.graphs(program.module)
        object_code = native.emit_object(emit_llvm(program.module, self.target), self.target)
        layout = Layout.of(program.main, graphs)
        return cache.Entry(layout.to_json(), object_code, self._lay_out_weights(program, object_code))

    def _lay_out_weights(self, program: Program, object_code: bytes) -> Array:
        """Copies the weights that are used as they are, and has compiled kernels make the rest."""
        graphs, placed = nn.graphs(program.module), program.main.all(nn.WeightOp)
        ends = [(op.offset or 0) + dims.evaluate(op.spec.nbytes, {}) for op in placed]
        block = zeros((max(ends, default=0),), np.dtype(np.uint8))
        views = {
            op.named: block[op.offset : end].view(op.spec.element.storage).reshape(dims.concrete(op.spec.shape, {}))
            for op, end in zip(placed, ends, strict=True)
        }
        prepared: dict[str, Array] = {}
        if PREPARE in graphs:
            prepare = self._load(object_code, Layout.of(graphs[PREPARE], graphs), block)
            sources = {
                p.name: np.require(program.weights[p.name], requirements=["C", "A"]) for p in prepare.signature.inputs
            }
            prepared = prepare.run(sources, self.threads, into=views)
        for name in views.keys() - prepared.keys():
            views[name][...] = program.weights[name]
        _check_panels(program, views)
        return block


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


def _check_panels(program: Program, weights: dict[str, Array]) -> None:
    """Kernels decode packed weights without looking for NaN."""
    for weight, op, call in weight_readers(nn.graphs(program.module)):
        stored, element = weights[weight.named], weight.spec.element
        if isinstance(op, lowfp.UnpageOp):
            stored, element = stored[..., op.start : op.stop], op.spec.element
        if isinstance(op, lowfp.UnpackOp | lowfp.UnpageOp) and isinstance(element, Format):
            check_values(f"{call.at!r}: the quantized weight", stored, element)
