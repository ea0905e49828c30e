"""The generated runtime (`codegen/runtime/`), loaded into this process."""

import ctypes
import os
from functools import cache

from lowfp_compiler.errors import LowfpError, ShapeError
from lowfp_compiler.runtime import jit
from lowfp_compiler.runtime.abi import MESSAGE_BYTES, RuntimeCall, Status
from lowfp_compiler.runtime.helper_thread import on_helper_thread


class Runtime:
    def __init__(self, code: bytes) -> None:
        self.code, library = code, jit.link([code], RuntimeCall)
        self.shapes = jit.function(library, RuntimeCall.SHAPES, 6, ctypes.c_int)
        self.run = jit.function(library, RuntimeCall.RUN, 6, ctypes.c_int)
        self.release = jit.function(library, RuntimeCall.RELEASE, 3)
        self._open_pool = jit.function(library, RuntimeCall.OPEN_POOL, 3, ctypes.c_int)
        # A worker may still be spinning in this code while the interpreter shuts down.
        library.detach()
        self._pools: dict[int, int] = {}
        # A forked child has none of its parent's threads.
        os.register_at_fork(after_in_child=self._pools.clear)

    def pool(self, threads: int) -> int:
        """The address of the pool that all models with this many threads share."""
        if threads not in self._pools:
            on_helper_thread(lambda: self._start_pool(threads))
        return self._pools[threads]

    def _start_pool(self, threads: int) -> None:
        pool, message = ctypes.c_size_t(), ctypes.create_string_buffer(MESSAGE_BYTES)
        if status := self._open_pool(threads, ctypes.addressof(pool), ctypes.addressof(message)):
            raise error_for(status, message.value)
        self._pools.setdefault(threads, pool.value)


load_runtime = cache(Runtime)


def error_for(status: int, message: bytes) -> LowfpError:
    return (ShapeError if status == Status.UNSUPPORTED_SIZE else LowfpError)(message.decode(errors="replace"))
