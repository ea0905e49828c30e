"""One compiled graph, which Python calls through the same runtime as a C program does."""

import ctypes
import math
import struct
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from lowfp_compiler.formats.wide import Array
from lowfp_compiler.runtime import abi, jit
from lowfp_compiler.runtime.abi import Frame, ModelWord, TensorWord, Workspace
from lowfp_compiler.runtime.buffers import address, empty
from lowfp_compiler.runtime.describe import describe
from lowfp_compiler.runtime.description import NONE, CallDescription, serialized
from lowfp_compiler.runtime.experts import ExpertCache, ExpertStats
from lowfp_compiler.runtime.helper_thread import on_helper_thread
from lowfp_compiler.runtime.interface import CallInterface
from lowfp_compiler.runtime.limits import memory_bytes
from lowfp_compiler.runtime.native import Runtime, error_for, load_runtime
from lowfp_compiler.runtime.overflows import tally_overflows
from lowfp_compiler.shapes.spec import Role

# Called after each kernel with its step and the addresses of its operands and result.
Hook = Callable[[int, Sequence[int]], None]
_CALLBACK_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_size_t))
_POOL = ModelWord.POOL.value
MAX_PLANS = 256
# A call with this much work, about a tenth of a second, runs on a helper thread, so that Ctrl-C can interrupt it.
LONG_WORK = 2**34


class CompiledGraph(NamedTuple):
    """The compiler's output to the runtime. `weights` is one block of bytes, laid out as the code expects.

    If there are `experts`, they are read from disk, and the block ends where theirs would begin.
    """

    interface: CallInterface
    objects: Sequence[bytes]
    weights: Array
    experts: ExpertCache | None = None


class _Plan(NamedTuple):
    """What Python needs to know of a call with these input sizes. `tensors` lack only their addresses."""

    tensors: bytes
    outputs: list[tuple[str, tuple[int, ...], np.dtype[Any]]]
    is_worth_sharing: bool
    is_long: bool
    sizes: dict[str, int]


class _Caller:
    """The records with which one thread at a time calls the runtime. The inputs and outputs follow the workspace."""

    def __init__(self, runtime: Runtime, description: CallDescription, model: Mapping[ModelWord, int]) -> None:
        counts, self.stride = (len(description.inputs), len(description.outputs)), description.tensor_words
        start, self._values_at = description.workspace_words, description.values_at
        self.workspace = (ctypes.c_int64 * (start + sum(counts) * self.stride))()
        self.tensors = (ctypes.c_int64 * (sum(counts) * self.stride)).from_buffer(self.workspace, 8 * start)
        self.tensor_bytes = memoryview(self.workspace).cast("B")[8 * start :]
        self.model, self.message = (ctypes.c_int64 * ModelWord.SIZE)(), ctypes.create_string_buffer(abi.MESSAGE_BYTES)
        for word, value in {**model, ModelWord.IDLE: ctypes.addressof(self.workspace)}.items():
            self.model[word] = value
        inputs = ctypes.addressof(self.tensors)
        self.outputs = inputs + 8 * counts[0] * self.stride, counts[1]
        self.arguments = ctypes.addressof(self.model), inputs, counts[0], *self.outputs, ctypes.addressof(self.message)
        buffers = len(description.buffers) + sum(counts)
        weakref.finalize(self, _release, runtime, self.workspace, buffers, self.stride).atexit = False

    def values(self, first: int, count: int = 1) -> list[int]:
        return self.workspace[self._values_at + first : self._values_at + first + count]

    def output(self, number: int) -> tuple[int, tuple[int, ...]]:
        """Its address and shape."""
        start = len(self.tensors) + (number - self.outputs[1]) * self.stride
        words = self.tensors[start : start + self.stride]
        return words[TensorWord.DATA], tuple(words[TensorWord.SHAPE : TensorWord.SHAPE + words[TensorWord.RANK]])


def _release(runtime: Runtime, workspace: Any, count: int, stride: int) -> None:
    """Frees what the runtime allocated for the last tensors of a workspace."""
    runtime.release(ctypes.addressof(workspace) + 8 * (len(workspace) - count * stride), count, stride)


class Executable:
    """Loaded object code with its weights. Several threads may call it at once."""

    def __init__(self, compiled: CompiledGraph, runtime_code: bytes, exchange: int = 0) -> None:
        """`exchange` is the address of the function that swaps messages with other ranks."""
        interface, objects, self.weights, self.experts = compiled
        self.runtime, self.interface, self.signature = load_runtime(runtime_code), interface, interface.signature
        self._library, self._exchange = jit.link(objects, [interface.entry]), exchange
        self._description = describe(interface)
        self._described = np.frombuffer(serialized(self._description), np.uint8)
        self._input_names = [port.name for port in self.signature.inputs]
        self._size_inputs = [port.name for port in self.signature.inputs if port.role == Role.SIZE]
        found = interface.found
        self._symbols = [*self.signature.symbols, *(found.layers if found else ())]
        # The runtime allocates the outputs whose sizes it finds.
        self._late = {n: port for n, port in enumerate(self.signature.outputs) if found and found.decide(port)}
        self._plans: dict[object, _Plan] = {}
        self._idle: list[_Caller] = []
        self._counters = [port.name for port in self.signature.outputs if port.role == Role.OVERFLOWS]
        # By layer, how many results have overflowed a fixed-point accumulator so far.
        self.overflows: Counter[str] = Counter()

    @property
    def expert_stats(self) -> ExpertStats | None:
        return replace(self.experts.stats) if self.experts else None

    def _new_caller(self) -> _Caller:
        model = {
            ModelWord.DESCRIPTION: address(self._described),
            ModelWord.ENTRY: self._library[self.interface.entry],
            ModelWord.MEMORY_BYTES: memory_bytes(),
            ModelWord.HELD_BYTES: self.weights.nbytes + (self.experts.memory_bytes if self.experts else 0),
            ModelWord.WEIGHTS: address(self.weights),
            ModelWord.EXCHANGE: self._exchange,
        }
        return _Caller(self.runtime, self._description, model)

    def _plan(
        self, caller: _Caller, inputs: Mapping[str, Array], addresses: list[Any], provided: Collection[str]
    ) -> _Plan:
        """Asks the runtime for the outputs' shapes. Those that are `provided` take no more memory."""
        ports, stride = self.signature.outputs, caller.stride
        given = b"".join([_tensor(stride, inputs[name].shape, inputs[name].itemsize) for name in self._input_names])
        caller.tensor_bytes[:] = given.ljust(len(caller.tensor_bytes), b"\0")
        caller.tensors[::stride] = [*addresses, *[port.name in provided for port in ports]]
        if status := self.runtime.shapes(*caller.arguments):
            raise error_for(status, caller.message.value)
        outputs = [(port.name, caller.output(n)[1], port.spec.element.storage) for n, port in enumerate(ports)]
        tensors = given + b"".join([_tensor(stride, shape, dtype.itemsize) for _, shape, dtype in outputs])
        (touched,), (work,) = map(caller.values, (self._description.touched_bytes, self._description.work))
        is_long = work >= LONG_WORK or self.experts is not None
        return _Plan(tensors, outputs, touched >= abi.LEAST_PARALLEL_BYTES, is_long, self._sizes(caller))

    def _sizes(self, caller: _Caller) -> dict[str, int]:
        return dict(zip(self._symbols, caller.values(0, len(self._symbols)), strict=True))

    def run(
        self,
        inputs: Mapping[str, Array],
        threads: int,
        into: Mapping[str, Array] | None = None,
        hook: Hook | None = None,
        on_start: Callable[[Mapping[str, int]], None] | None = None,
    ) -> dict[str, Array]:
        """Calls the graph.

        `inputs` must be contiguous, have their storage dtypes, and include the states. An output is written to the
        buffer of its name in `into`, if there is one. With a `hook`, `on_start` is called just before the first kernel,
        with the call's sizes. Those that data decides change there as they are found.

        A small model's whole call takes a few microseconds, so this makes few Python calls.
        """
        key: list[object] = []
        buffers: list[Any] = []
        for name in self._input_names:
            key.append(inputs[name].shape)
            buffers.append(address(inputs[name]))
        for name in self._size_inputs:
            key.append(inputs[name].tobytes())
        try:
            caller = self._idle.pop()
        except IndexError:
            caller = self._new_caller()
        if self.interface.in_place:
            into = {**(into or {}), **{name: inputs[name] for name in self.interface.in_place}}
        if (plan := self._plans.get(tuple(key))) is None:
            if len(self._plans) >= MAX_PLANS:
                self._plans = {}
            plan = self._plans[tuple(key)] = self._plan(caller, inputs, buffers, into or ())
        outputs = {}
        for name, shape, dtype in plan.outputs:
            outputs[name] = into[name] if into and name in into else empty(shape, dtype)
            buffers.append(address(outputs[name]))
        for number in self._late:
            buffers[len(self._input_names) + number] = 0
        caller.tensor_bytes[:] = plan.tensors
        caller.tensors[:: caller.stride] = buffers
        caller.model[_POOL] = self.runtime.pool(threads) if threads > 1 and plan.is_worth_sharing else 0

        if hook is None and not plan.is_long:
            status = self.runtime.run(*caller.arguments)
        else:
            status = self._run_on_another_thread(caller, plan, hook, on_start, held=(dict(inputs), dict(outputs)))
        if status:
            raise self._failure(status, caller.message.value)
        if self._late:
            outputs |= self._late_outputs(caller)
        self._idle.append(caller)
        if self._counters:
            tally_overflows(self._counters, outputs, self.overflows)
        return outputs

    def _late_outputs(self, caller: _Caller) -> dict[str, Array]:
        arrays = {}
        for number, port in self._late.items():
            # A new state has moved to its input.
            replaced = self._description.outputs[number].replaces
            start, shape = caller.output(number if replaced == NONE else replaced - len(self._input_names))
            arrays[port.name] = array = empty(shape, port.spec.element.storage)
            ctypes.memmove(address(array), start, array.nbytes)
        _release(self.runtime, caller.workspace, len(caller.tensors) // caller.stride, caller.stride)
        return arrays

    def _run_on_another_thread(
        self,
        caller: _Caller,
        plan: _Plan,
        hook: Hook | None,
        on_start: Callable[[Mapping[str, int]], None] | None,
        held: object,
    ) -> int:
        """Runs the call on a helper thread, because Python handles no Ctrl-C while it is inside generated code.

        The helper keeps a reference to `held`, so that the buffers outlive an interrupted call.
        """
        errors, sizes = list[BaseException](), dict(plan.sizes)
        stop = partial(caller.workspace.__setitem__, Workspace.FRAME + Frame.FAILED_CHECK, abi.STOPPED)

        def callback(function: Hook) -> Any:
            """An exception cannot unwind through generated code, so it stops the call, and is raised after it."""

            def guarded(step: int, words: Any) -> None:
                try:
                    if self.interface.found:
                        sizes.update(self._sizes(caller))
                    function(step, words)
                except BaseException as error:
                    errors.append(error)
                    stop()

            return _CALLBACK_TYPE(guarded)

        def enter(held: object) -> int:
            with self.experts.fetching() if self.experts else nullcontext() as fetch:
                native = {ModelWord.HOOK: hook and callback(hook), ModelWord.FETCH: fetch and callback(fetch)}
                for word, function in native.items():
                    caller.model[word] = ctypes.cast(function or 0, ctypes.c_void_p).value or 0
                if on_start:
                    on_start(sizes)
                status: int = self.runtime.run(*caller.arguments)
            caller.model[ModelWord.HOOK] = caller.model[ModelWord.FETCH] = 0
            sizes.update(self._sizes(caller))
            return status

        status = on_helper_thread(partial(enter, held), stop)
        if errors:
            raise errors[0]
        return status

    def _failure(self, status: int, message: bytes) -> BaseException:
        return error_for(status, message)


@lru_cache(256)
def _tensor(stride: int, shape: tuple[int, ...], element_bytes: int) -> bytes:
    """The words of a tensor that has no address yet."""
    axes = (*shape, *(0,) * stride)[: stride - TensorWord.SHAPE]
    return struct.pack(f"{stride}q", 0, math.prod(shape) * element_bytes, len(shape), 0, *axes)
