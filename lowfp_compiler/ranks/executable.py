"""A compiled graph that several ranks run together."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

from lowfp_compiler.codegen.runtime.calls import runtime_code
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ranks.agreement import fingerprint
from lowfp_compiler.ranks.group import RankGroup
from lowfp_compiler.runtime.abi import Frame, Status
from lowfp_compiler.runtime.executable import CompiledGraph, Executable, Hook

_WORDS = ctypes.POINTER(ctypes.c_int64)
_EXCHANGE_TYPE = ctypes.CFUNCTYPE(None, _WORDS, _WORDS)
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_size_t, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200


class JointExecutable(Executable):
    """An executable whose exchanges go through a rank group.

    `replicas` is set for the shards of one model. Each call then checks that all ranks have the same inputs.
    """

    def __init__(self, compiled: CompiledGraph, group: RankGroup, replicas: bool) -> None:
        self._group, self._replicas = group, replicas
        self._errors: list[BaseException] = []
        errors = self._errors

        def exchange(frame: Any, table: Any) -> None:
            try:
                words = table[: 4 * len(group.peers)]
                buffers = [
                    _memory_at(start, size, _WRITABLE) for start, size in zip(words[::2], words[1::2], strict=True)
                ]
                group.exchange(buffers[::2], buffers[1::2])
                frame[Frame.FAILED_CHECK] = 0
            # An exception cannot unwind through generated code, so save it, and raise it once the call has stopped.
            except BaseException as error:
                errors.append(error)

        self._callback = _EXCHANGE_TYPE(exchange)
        super().__init__(compiled, runtime_code(), ctypes.cast(self._callback, ctypes.c_void_p).value or 0)

    def run(
        self,
        inputs: Mapping[str, Array],
        threads: int,
        into: Mapping[str, Array] | None = None,
        hook: Hook | None = None,
        on_start: Callable[[Mapping[str, int]], None] | None = None,
    ) -> dict[str, Array]:
        with self._group.together():
            if self._replicas:
                self._group.agree({port.label: fingerprint(inputs[name]) for name, port in self.signature.fed.items()})
            return super().run(inputs, threads, into, hook, on_start)

    def _failure(self, status: int, message: bytes) -> BaseException:
        if status != Status.STOPPED:
            return super()._failure(status, message)
        # The list is empty only if Ctrl-C arrived before the callback entered its `try`.
        return self._errors.pop() if self._errors else KeyboardInterrupt()
