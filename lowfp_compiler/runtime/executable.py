"""One compiled graph, ready to call."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lowfp_compiler.codegen import abi
from lowfp_compiler.codegen.abi import Frame
from lowfp_compiler.dialects import dims, nn
from lowfp_compiler.dialects.dims import Dim
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.passes.form_kernels import behind_reshapes
from lowfp_compiler.passes.plan_memory import updated_state
from lowfp_compiler.runtime import jit
from lowfp_compiler.runtime.buffers import address, aligned_bytes, empty
from lowfp_compiler.runtime.pool import shared_pool
from lowfp_compiler.runtime.signature import Signature

# Called after each kernel with its step and the addresses of its operands and result.
Hook = Callable[[int, Sequence[int]], None]
_HOOK_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_size_t))
# A call that touches less memory than this is over before a worker would wake.
LEAST_PARALLEL_BYTES = 2**15


@dataclass(frozen=True)
class Layout:
    """What the entry function of a graph expects of its caller."""

    entry: str
    signature: Signature
    arena: Dim
    scratch: Dim
    in_place: tuple[str, ...]
    checks: dict[str, list[str]]

    @classmethod
    def of(cls, graph: nn.GraphOp, graphs: dict[str, nn.GraphOp]) -> "Layout":
        calls = graph.all(nn.CallOp)
        updates = {call.result for call in calls if updated_state(call, graphs)}
        return cls(
            abi.entry_name(graph.named),
            Signature.of(graph, graphs),
            sum(graph.slots),
            graph.scratch,
            tuple(op.named for op in graph.all(nn.OutputOp) if behind_reshapes(op.operands[0]) in updates),
            {str(step): list(call.checks) for step, call in enumerate(calls) if call.checks},
        )

    def to_json(self) -> list[Any]:
        return [self.entry, self.signature.to_json(), str(self.arena), str(self.scratch), self.in_place, self.checks]

    @classmethod
    def from_json(cls, data: list[Any]) -> "Layout":
        entry, signature, arena, scratch, in_place, checks = data
        return cls(
            entry, Signature.from_json(signature), dims.parse(arena), dims.parse(scratch), tuple(in_place), checks
        )


class _Plan(NamedTuple):
    """All of a call that follows from its sizes."""

    symbols: list[int]
    outputs: list[tuple[str, tuple[int, ...], np.dtype[Any]]]
    arena: int
    scratch: int
    is_worth_sharing: bool


class Executable:
    """May be called from several threads at once: each call in flight has an arena of its own."""

    def __init__(self, object_code: bytes, layout: Layout, weights: Array) -> None:
        self.layout, self.signature, self.weights = layout, layout.signature, weights
        self._entry = jit.load(object_code, layout.entry, parameters=1)
        self._input_names = [port.name for port in self.signature.inputs]
        self._size_inputs = [port.name for port in self.signature.inputs if port.role == "size"]
        words = Frame.SYMBOLS + len(self.signature.symbols) + len(self.signature.inputs) + len(self.signature.outputs)
        self._frame_type = ctypes.c_int64 * words
        self._port_bytes = sum(port.spec.nbytes for port in (*self.signature.inputs, *self.signature.outputs))
        self._plans: dict[object, _Plan] = {}
        self._idle_arenas: list[Array] = []

    def _plan(self, inputs: Mapping[str, Array]) -> _Plan:
        sizes = self.signature.sizes(inputs)
        arena = dims.evaluate(self.layout.arena, sizes)
        return _Plan(
            [sizes[name] for name in self.signature.symbols],
            [(p.name, dims.concrete(p.spec.shape, sizes), p.spec.element.storage) for p in self.signature.outputs],
            arena,
            dims.evaluate(self.layout.scratch, sizes),
            arena + self.weights.nbytes + dims.evaluate(self._port_bytes, sizes) >= LEAST_PARALLEL_BYTES,
        )

    def run(
        self,
        inputs: Mapping[str, Array],
        threads: int,
        into: Mapping[str, Array] | None = None,
        hook: Hook | None = None,
    ) -> dict[str, Array]:
        """`inputs` are contiguous, of their storage types, and include the states. Outputs go `into` any buffers given."""
        arrays = [inputs[name] for name in self._input_names]
        key = (*[array.shape for array in arrays], *[inputs[name].tobytes() for name in self._size_inputs])
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) > 256:
                self._plans = {}
            plan = self._plans[key] = self._plan(inputs)
        if self.layout.in_place:
            into = {name: inputs[name] for name in self.layout.in_place}
        outputs = {
            name: into[name] if into and name in into else empty(shape, dtype) for name, shape, dtype in plan.outputs
        }

        if not plan.is_worth_sharing:
            threads = 1
        arena = self._take_arena(plan.arena + threads * plan.scratch)
        start = address(arena)
        frame = self._frame_type(
            *(0, 0, 0, 0, 0, 1, start + plan.arena, plan.scratch, start, address(self.weights), 0),
            *plan.symbols,
            *map(address, arrays),
            *map(address, outputs.values()),
        )
        if hook is not None:
            callback = _HOOK_TYPE(hook)
            frame[Frame.HOOK] = ctypes.cast(callback, ctypes.c_void_p).value
        pool = shared_pool(threads) if threads > 1 else None
        if pool is not None and pool.acquire():
            try:
                frame[Frame.POOL], frame[Frame.THREADS] = pool.address, threads
                self._entry(ctypes.addressof(frame))
            finally:
                pool.release()
        else:
            self._entry(ctypes.addressof(frame))
        self._idle_arenas.append(arena)

        if frame[Frame.FAILED_CHECK]:
            layer = self.layout.checks[str(frame[Frame.FAILED_STEP])][frame[Frame.FAILED_CHECK] - 1]
            index, size = frame[Frame.BAD_INDEX], frame[Frame.AXIS_SIZE]
            raise LowfpError(f"{layer!r}: index {index} is out of range for an axis of size {size}; check the inputs")
        return outputs

    def _take_arena(self, size: int) -> Array:
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            return aligned_bytes(size)
        # Room to spare, since a decoder's arena grows with every token.
        return arena if arena.size >= size else aligned_bytes(max(size, arena.size * 3 // 2))
