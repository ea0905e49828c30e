"""Buffers that lie against a page that faults, so that a stray load or store ends the process."""

import ctypes
import mmap
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from lowfp_compiler.driver import weights as packing
from lowfp_compiler.runtime import executable
from lowfp_compiler.runtime.abi import ModelWord, TensorWord
from lowfp_compiler.shapes import dims

_mprotect = ctypes.CDLL(None).mprotect


def guarded(shape, dtype, at_end):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    # Whatever reads memory that nothing wrote gets NaN.
    pages.fill(0xFF)
    for offset in (0, mmap.PAGESIZE + room):
        assert _mprotect(ctypes.c_void_p(pages.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    return np.ndarray(shape, dtype, pages, mmap.PAGESIZE + (room - size) * at_end)


@contextmanager
def guard_pages(at_end):
    """Every call gets guarded copies of its inputs and weights, and a guarded arena and outputs."""
    run, staged = executable.Executable.run, []

    def stage(count):
        staged.append(guarded((count,), np.uint8, at_end))
        return staged[-1]

    def placed(array):
        copy = guarded(array.shape, array.dtype, at_end)
        copy[...] = array
        return copy

    def is_filled_later(array):
        """While weights are packed, some sources are written only between the kernels."""
        return any(np.shares_memory(array, buffer) for buffer in staged)

    def guarded_run(self, inputs, threads, *arguments, **options):
        copies = {name: array if is_filled_later(array) else placed(array) for name, array in inputs.items()}
        caller, weights, layout = self._new_caller(), placed(self.weights), self._description
        caller.model[ModelWord.WEIGHTS] = weights.ctypes.data
        # The runtime uses the buffers that a workspace has already. A scratch that grows is left to it.
        sizes, buffers = self.signature.sizes(inputs), []
        for number, need in enumerate((self.interface.arena, self.interface.scratch * threads)):
            if dims.symbols(need) <= sizes.keys():
                buffers.append(guarded((dims.evaluate(need, sizes),), np.uint8, at_end))
                start = layout.buffers_at + number * layout.tensor_words
                caller.workspace[start + TensorWord.DATA] = buffers[-1].ctypes.data
                caller.workspace[start + TensorWord.BYTES] = buffers[-1].size
        with patch.object(self, "_idle", [caller]):
            return run(self, copies, threads, *arguments, **options)

    with (
        patch.object(executable.Executable, "run", guarded_run),
        patch.object(executable, "empty", lambda shape, dtype: guarded(shape, dtype, at_end)),
        patch.multiple(packing, untouched_zeros=stage, forget=lambda buffer: buffer.fill(0xFF)),
    ):
        yield
