"""A compiled graph that several ranks run together."""

import ctypes
import zlib
from collections.abc import Mapping
from typing import Any

from lowfp_compiler.codegen.abi import STOPPED, Frame
from lowfp_compiler.dialects.collectives import RankedOp, WireOp
from lowfp_compiler.dialects.program import Program
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files import raw_bytes
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ranks.group import Group
from lowfp_compiler.runtime.executable import Executable, Hook, Layout

_WORDS = ctypes.POINTER(ctypes.c_int64)
_EXCHANGE_TYPE = ctypes.CFUNCTYPE(None, _WORDS, _WORDS)
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_size_t, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200
SAMPLED_ELEMENTS = 1024


def fingerprint(array: Array) -> str:
    return f"shape {list(array.shape)} and checksum {zlib.crc32(raw_bytes(array)):08x}"


def model_terms(program: Program) -> dict[str, object]:
    """What tells two models apart. Only the start of each weight is read, since a rank may never need the rest."""
    if program.main.all(RankedOp):
        return {}
    graph = {"the checksum of the graph": f"{zlib.crc32(str(program).encode()):08x}"}
    starts = {name: array.flat[:SAMPLED_ELEMENTS] for name, array in program.used_weights().items()}
    return graph | {f"the start of the weight {name!r}": fingerprint(start) for name, start in starts.items()}


def check_place(program: Program, group: Group) -> None:
    for op in program.module.walk():
        if isinstance(op, RankedOp) and (op.rank, op.ranks) != (group.rank, group.size):
            raise LowfpError(
                f"this IR is for rank {op.rank} of {op.ranks}, and this is rank {group.rank} of {group.size}; "
                "compile a stage before shard"
            )


def contracts(program: Program) -> dict[str, object]:
    """What the graphs of all ranks must have in common, even if they came from edited IR."""
    terms: dict[str, object] = {}
    for number, op in enumerate(op for op in program.module.walk() if isinstance(op, WireOp)):
        terms |= {f"the {name} of wire {number}": value for name, value in {"op": op.name, **op.wire.terms}.items()}
    return terms


class JointExecutable(Executable):
    """The shares of one model are `replicas`: each must be given the same inputs."""

    def __init__(self, object_code: bytes, layout: Layout, weights: Array, group: Group, replicas: bool) -> None:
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
            # No exception crosses generated code, so this one is raised when the call has stopped.
            except BaseException as error:
                errors.append(error)

        self._callback = _EXCHANGE_TYPE(exchange)
        super().__init__(object_code, layout, weights, ctypes.cast(self._callback, ctypes.c_void_p).value or 0)

    def run(
        self,
        inputs: Mapping[str, Array],
        threads: int,
        into: Mapping[str, Array] | None = None,
        hook: Hook | None = None,
    ) -> dict[str, Array]:
        with self._group.together():
            if self._replicas:
                self._group.agree({port.label: fingerprint(inputs[name]) for name, port in self.signature.fed.items()})
            return super().run(inputs, threads, into, hook)

    def _failure(self, frame: Any) -> BaseException:
        if frame[Frame.FAILED_CHECK] != STOPPED:
            return super()._failure(frame)
        # Only a Ctrl-C on the way into the callback leaves no error.
        return self._errors.pop() if self._errors else KeyboardInterrupt()
