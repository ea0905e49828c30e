"""Writes a built model: NAME.h, NAME.o, NAME.weights, and libNAME.so if there is a linker."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from lowfp_compiler.codegen.code import Library
from lowfp_compiler.codegen.llvm_ir import emit_unit
from lowfp_compiler.codegen.native import emit_object
from lowfp_compiler.codegen.runtime.calls import define_runtime
from lowfp_compiler.codegen.runtime.sizes import EVALUATE
from lowfp_compiler.codegen.targets import Target, find_target
from lowfp_compiler.codegen.units import whole
from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.driver.interface import call_interface
from lowfp_compiler.errors import LowfpError, file_errors, warn
from lowfp_compiler.exports.c.checksum import CHECKSUM, STRIPE_BYTES, checksum, define_checksum
from lowfp_compiler.exports.c.cpu_check import checkable, oldest
from lowfp_compiler.exports.c.functions import PUBLIC, BuiltModel, define_functions
from lowfp_compiler.exports.c.header import MARKER, header_text
from lowfp_compiler.files.writing import not_ours, output_target
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.locks import COMPILING, collector_paused
from lowfp_compiler.passes.pipeline import has_reached
from lowfp_compiler.runtime.abi import ALIGNMENT, MAX_RANK
from lowfp_compiler.runtime.describe import InitialStates, describe
from lowfp_compiler.runtime.description import serialized
from lowfp_compiler.runtime.interface import CallInterface


def build(compilation: Compilation, state: Mapping[str, Array], folder: Path, name: str) -> list[Path]:
    """Returns the files. `state` is what the model's states start as, where that is not zeros."""
    _check_name(name)
    if not compilation.target.is_linux:
        raise LowfpError(f"lowfp builds models for Linux, and this is {compilation.target.triple}")
    files = [folder / each for each in (f"{name}.h", f"{name}.o", f"{name}.weights", f"lib{name}.so")]
    with file_errors("write", folder):
        _check_places(files)
    with collector_paused():
        program = compilation.at("lower")
    interface = call_interface(program.main, nn.graphs(program.module))
    _check_ranks(interface)
    block, target = _packed_weights(compilation), checkable(compilation.target)
    with file_errors("write", folder):
        folder.mkdir(parents=True, exist_ok=True)
        # The old files stay until all the new ones are complete.
        with TemporaryDirectory(dir=folder) as drafts:
            header, code, weights, library = (Path(drafts, file.name) for file in files)
            description = serialized(describe(interface, _write_weights(weights, block, state)))
            content = np.memmap(weights, mode="r")
            built = BuiltModel(name, target, interface.entry, description, content.size, checksum(content))
            code.write_bytes(_object_code(program, built))
            header.write_text(header_text(name, interface.signature, compilation.target.name))
            _link(code, library, target)
            for file in files:
                if (draft := Path(drafts, file.name)).exists():
                    shutil.move(draft, output_target(file))
                else:
                    file.unlink(missing_ok=True)
    return [file for file in files if file.exists()]


def _check_name(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"(?!lowfp(_|$))[a-z][a-z0-9_]{0,63}", name, re.I | re.ASCII)):
        raise LowfpError(
            f"{name!r} cannot start the names of C functions; use a letter and then up to 63 letters, digits or "
            "underscores, and not the prefix lowfp"
        )


def _check_places(files: list[Path]) -> None:
    """Only an earlier build's files are replaced. Its header says that it is one."""
    header, taken = files[0], [file for file in files if output_target(file).exists()]
    if taken and not (header.exists() and header.read_bytes().startswith(MARKER.encode())):
        raise not_ours(taken[0], header.parent)


def _check_ranks(interface: CallInterface) -> None:
    for port in (*interface.signature.inputs, *interface.signature.outputs):
        if port.spec.rank > MAX_RANK:
            raise LowfpError(f"{port.name!r} has {port.spec.rank} axes, and the C interface takes {MAX_RANK}")


def _packed_weights(compilation: Compilation) -> Array:
    """This CPU packs them for any other: the layout is fixed before any code is chosen."""
    program, options = compilation.program, compilation.options
    if compilation.target.runs_here and not compilation.expert_memory:
        return compilation.executable.weights
    if not has_reached(program, "select-tiles"):
        program, options = compilation.at("plan-memory"), replace(options, measurements=None, passes=())
    return Compilation(program, replace(options, target="host"), compilation.threads).executable.weights


def _write_weights(path: Path, block: Array, state: Mapping[str, Array]) -> InitialStates:
    initial = {}
    with path.open("wb") as file:
        file.write(block.data)
        for name, array in state.items():
            initial[name] = file.seek(-file.tell() % ALIGNMENT, os.SEEK_CUR), array.shape
            file.write(array.tobytes())
        file.truncate((file.tell() // STRIPE_BYTES + 1) * STRIPE_BYTES)
    return initial


def _object_code(program: Program, built: BuiltModel) -> bytes:
    """The kernels and the runtime in one object, in which only the header's functions are visible."""
    with COMPILING, collector_paused():
        library = Library(built.target)
        define_runtime(library)
        define_checksum(library)
        define_functions(library, built)
        # These may run before the CPU has been checked, or after it has been refused.
        anywhere = dict.fromkeys(library.functions.keys() - {EVALUATE, CHECKSUM}, oldest(built.target))
        public = {f"{built.name}_{each}" for each in PUBLIC}
        program.module.body.block.add_ops(library.functions.values())
        text = emit_unit(whole(program.module)._replace(shared=public), built.target, anywhere)
    return emit_object(text, built.target)


def _link(code: Path, library: Path, target: Target) -> None:
    """Tries $CC, and then the usual compiler for the target, since $CC may be one for another machine."""
    is_native = target.is_arm == find_target("host").is_arm
    usual = "cc" if is_native else f"{target.triple.partition('-')[0]}-linux-gnu-gcc"
    options = "-shared", f"-Wl,-soname,{library.name}", "-pthread", "-Wl,--as-needed", "-lm"
    problem = f"{usual} is not installed"
    for linker in (shlex.split(os.environ.get("CC", "")), [usual]):
        if linker and shutil.which(linker[0]):
            command = [*linker, "-o", library.name, code.name, *options]
            done = subprocess.run(command, cwd=code.parent, capture_output=True, text=True, errors="replace")
            if done.returncode == 0:
                return
            problem = f"{linker[0]} failed: {done.stderr.strip()[-500:]}"
    library.unlink(missing_ok=True)
    warn(f"there is no {library.name}, since {problem}; set CC to a C compiler, or link {code.name} yourself")
