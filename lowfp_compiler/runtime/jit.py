"""Loads object code into this process."""

import ctypes
from functools import cache
from itertools import count
from typing import Any

import llvmlite.binding as llvm
from xdsl.dialects.builtin import ModuleOp

from lowfp_compiler.codegen import native
from lowfp_compiler.codegen.code import Library
from lowfp_compiler.codegen.llvm_ir import emit_llvm

_library_numbers = count()


@cache
def _engine() -> Any:
    native.initialize()
    # The older linker may place an object's code and constants over 2 GiB apart, and then aborts.
    return llvm.create_lljit_compiler(use_jit_link=True)


def build(library: Library, name: str, parameters: int) -> Any:
    """Compiles and loads one of the runtime's own functions."""
    text = emit_llvm(ModuleOp(list(library.functions.values())), library.target)
    return load(native.emit_object(text, library.target), name, parameters)


def load(object_code: bytes, name: str, parameters: int) -> Any:
    """A function of that many words, which releases the GIL while it runs. Its code lives as long as it does."""
    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process().export_symbol(name)
    library = builder.link(_engine(), f"lowfp{next(_library_numbers)}")
    function: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * parameters)(library[name])
    function.library = library
    return function
