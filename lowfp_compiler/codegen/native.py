"""LLVM IR to machine code."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager
from xdsl.dialects.builtin import ModuleOp

from lowfp_compiler.codegen.code import Library
from lowfp_compiler.codegen.llvm_ir import emit_llvm
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.runtime.jit import in_llvm


@cache
def initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _optimized(text: str, target: Target) -> tuple[Any, Any]:
    initialize()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.llvm_features, opt=2, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    # Lowering has already vectorised and unrolled the loops, so LLVM must not do so again.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    manager = passes.getModulePassManager()
    manager.run(module, passes)
    # A base class shadows llvmlite's own `_dispose`. Without this call, each compile leaks 90 kB.
    NewPassManager._dispose(manager)
    manager.detach()
    return machine, module


def _emitted(method: str, text: str, target: Target) -> Any:
    machine, module = _optimized(text, target)
    return getattr(machine, method)(module)


def emit_object(text: str, target: Target) -> bytes:
    return bytes(in_llvm(lambda: _emitted("emit_object", text, target)))


def emit_library(library: Library) -> bytes:
    """Object code for standalone functions that are part of no model, such as the workers' loop."""
    return emit_object(emit_llvm(ModuleOp(list(library.functions.values())), library.target), library.target)


def emit_assembly(text: str, target: Target) -> str:
    return str(in_llvm(lambda: _emitted("emit_assembly", text, target)))
