"""Loads object code into this process."""

import ctypes
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import count
from typing import Any, TypeVar

import llvmlite.binding as llvm

from lowfp_compiler.locks import COMPILING
from lowfp_compiler.runtime.helper_thread import on_helper_thread

T = TypeVar("T")
_library_numbers = count()


@cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker may place an object's code and constants over 2 GiB apart, and then aborts.
    return llvm.create_lljit_compiler(use_jit_link=True)


def link(objects: Sequence[bytes], names: Iterable[str]) -> Any:
    """Links the object files. The result gives the address of each name, and keeps the code loaded while it lives."""

    def work() -> Any:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for name in names:
            builder.export_symbol(name)
        for object_code in objects:
            builder.add_object_img(object_code)
        return builder.link(_engine(), f"lowfp{next(_library_numbers)}")

    return in_llvm(work)


def function(library: Any, name: str, parameters: int, result: Any = None) -> Any:
    """A linked function that takes `parameters` machine words. It releases the GIL while it runs."""
    native: Any = ctypes.CFUNCTYPE(result, *[ctypes.c_size_t] * parameters)(library[name])
    native.library = library
    return native


def load(objects: Sequence[bytes], name: str, parameters: int) -> Any:
    return function(link(objects, [name]), name, parameters)


def in_llvm(work: Callable[[], T]) -> T:
    """Calls llvmlite. It takes its lock in Python code, so a KeyboardInterrupt there would leave that held."""
    with COMPILING:
        return on_helper_thread(work)


def _before_fork() -> None:
    """Any thread may be freeing LLVM's objects, under llvmlite's lock."""
    COMPILING.acquire()
    llvm.ffi.lib._lock.__enter__()


def _after_fork() -> None:
    llvm.ffi.lib._lock.__exit__(None, None, None)
    COMPILING.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
