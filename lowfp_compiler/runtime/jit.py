"""Loads object code into this process."""

import ctypes
from functools import cache
from itertools import count
from typing import Any

import llvmlite.binding as llvm

_library_numbers = count()


@cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker may place an object's code and constants over 2 GiB apart, and then aborts.
    return llvm.create_lljit_compiler(use_jit_link=True)


def load(object_code: bytes, name: str, parameters: int) -> Any:
    """Links the object code, and returns its function `name`, which takes `parameters` machine words.

    The function releases the GIL while it runs, and keeps its code loaded for as long as it lives.
    """
    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process().export_symbol(name)
    library = builder.link(_engine(), f"lowfp{next(_library_numbers)}")
    function: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * parameters)(library[name])
    function.library = library
    return function
