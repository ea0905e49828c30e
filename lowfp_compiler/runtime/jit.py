"""Loads object code into this process."""

import ctypes
from functools import cache
from itertools import count
from typing import Any

import llvmlite.binding as llvm

from lowfp_compiler.codegen import native

_library_numbers = count()


@cache
def _engine() -> Any:
    native.initialize()
    return llvm.create_lljit_compiler()


def load(object_code: bytes, name: str, parameters: int) -> Any:
    """A function of that many words, which releases the GIL while it runs. Its code lives as long as it does."""
    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process().export_symbol(name)
    library = builder.link(_engine(), f"lowfp{next(_library_numbers)}")
    function: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * parameters)(library[name])
    function.library = library
    return function
