"""LLVM IR to machine code."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import repeat
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager
from xdsl.dialects.builtin import ModuleOp

from lowfp_compiler.codegen.code import Library
from lowfp_compiler.codegen.llvm_ir import emit_llvm, emit_unit
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.codegen.units import split
from lowfp_compiler.runtime.jit import in_llvm
from lowfp_compiler.runtime.limits import cores

MOST_THREADS = 8
MOST_KEPT_UNITS = 4096
# The object files that this process has made, the most recently used last. Another recipe or shape of a model shares
# most of its kernels. Only `in_llvm` work touches it, one thread at a time.
compiled_units: dict[tuple[str, str], bytes] = {}


@cache
def initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _unlocked(name: str) -> Any:
    """llvmlite lets one thread into LLVM at a time. A module with its own context and machine needs no such lock."""
    return getattr(llvm.ffi.lib, f"LLVMPY_{name}")._cfn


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
    _unlocked("RunNewModulePassManager")(manager, module, passes)
    # A base class shadows llvmlite's own `_dispose`. Without this call, each compile leaks 90 kB.
    NewPassManager._dispose(manager)
    manager.detach()
    return machine, module


def _object(text: str, target: Target) -> bytes:
    machine, module = _optimized(text, target)
    with llvm.ffi.OutputString() as problem:
        if not (buffer := _unlocked("TargetMachineEmitToMemory")(machine, module, True, problem)):
            raise RuntimeError(str(problem))
    code = ctypes.string_at(llvm.ffi.lib.LLVMPY_GetBufferStart(buffer), llvm.ffi.lib.LLVMPY_GetBufferSize(buffer))
    llvm.ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def emit_object(text: str, target: Target) -> bytes:
    return in_llvm(lambda: _object(text, target))


def emit_objects(module: ModuleOp, target: Target) -> list[bytes]:
    """Object files that link to the module's functions. LLVM works on some while Python writes the next."""

    def emit() -> list[bytes]:
        units = {(target.identity, unit.key): unit for unit in split(module)}
        new = [key for key in units if key not in compiled_units]
        with ThreadPoolExecutor(min(cores(), MOST_THREADS)) as pool:
            texts = (emit_unit(units[key], target) for key in new)
            compiled_units.update(zip(new, pool.map(_object, texts, repeat(target)), strict=True))
        objects = {key: compiled_units.pop(key) for key in units}
        compiled_units.update(objects)
        for key in list(compiled_units)[: max(0, len(compiled_units) - MOST_KEPT_UNITS)]:
            del compiled_units[key]
        return list(objects.values())

    return in_llvm(emit)


def emit_library(library: Library) -> bytes:
    """Object code for standalone functions that are part of no model, such as the runtime."""
    return emit_object(emit_llvm(ModuleOp(list(library.functions.values())), library.target), library.target)


def emit_assembly(text: str, target: Target) -> str:
    def emit() -> str:
        machine, module = _optimized(text, target)
        return str(machine.emit_assembly(module))

    return in_llvm(emit)
