"""One compiled graph, ready to call."""

import ctypes
import struct
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lowfp_compiler.errors import LowfpError, unstorable_nan
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.runtime import abi, jit
from lowfp_compiler.runtime.abi import Frame
from lowfp_compiler.runtime.buffers import address, aligned_bytes, check_room, empty
from lowfp_compiler.runtime.experts import ExpertCache, ExpertStats
from lowfp_compiler.runtime.found_sizes import GrowingCall
from lowfp_compiler.runtime.helper_thread import on_helper_thread
from lowfp_compiler.runtime.interface import CallInterface
from lowfp_compiler.runtime.overflows import tally_overflows
from lowfp_compiler.runtime.pool import WorkerLoop, WorkerPool, shared_pool
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Role

# Called after each kernel with its step and the addresses of its operands and result.
Hook = Callable[[int, Sequence[int]], None]
_CALLBACK_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_size_t))
# A call that touches fewer bytes than this runs on one thread: it would end before a worker woke.
LEAST_PARALLEL_BYTES = 2**15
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
    """The parts of a call that depend only on its input sizes, cached for each set of sizes."""

    symbols: list[int]
    outputs: list[tuple[str, tuple[int, ...], np.dtype[Any]]]
    arena: int
    scratch: int
    is_worth_sharing: bool
    is_long: bool
    sizes: dict[str, int]
    total_bytes: int


class _Workspace:
    """The arena and the frame of one running call. Later calls reuse them."""

    def __init__(self, size: int, words: int) -> None:
        self.size, self.arena = size, aligned_bytes(size)
        self.start = address(self.arena)
        self.frame = (ctypes.c_int64 * words)()
        self.frame_address = ctypes.addressof(self.frame)
        self.grown: dict[int, Array] = {}


class Executable:
    """Loaded object code with its weights. Several threads may call it at once."""

    def __init__(self, compiled: CompiledGraph, worker_loop: WorkerLoop, exchange: int = 0) -> None:
        """`exchange` is the address of the function that swaps messages with other ranks."""
        interface, objects, weights, self.experts = compiled
        self.worker_loop = worker_loop
        self.interface, self.signature, self.weights = interface, interface.signature, weights
        self._entry = jit.load(objects, interface.entry, parameters=1)
        self._fixed_words = address(weights), 0, exchange, 0
        ports = *self.signature.inputs, *self.signature.outputs
        self._input_names = [port.name for port in self.signature.inputs]
        self._size_inputs = [port.name for port in self.signature.inputs if port.role == Role.SIZE]
        self._words = Frame.SYMBOLS + len(self.signature.symbols) + len(ports)
        self._output_words = dict(enumerate(self.signature.outputs, self._words - len(self.signature.outputs)))
        tail = 1 + (interface.found.words if interface.found else 0)
        self._fill_frame = struct.Struct(f"{self._words}q{8 * tail}x").pack_into
        self._words += tail
        self._port_bytes = sum(port.spec.nbytes for port in ports)
        self._plans: dict[object, _Plan] = {}
        self._idle: list[_Workspace] = []
        self._counters = [port.name for port in self.signature.outputs if port.role == Role.OVERFLOWS]
        # By layer, how many results have overflowed a fixed-point accumulator so far.
        self.overflows: Counter[str] = Counter()

    @property
    def expert_stats(self) -> ExpertStats | None:
        return replace(self.experts.stats) if self.experts else None

    def _plan(self, key: object, inputs: Mapping[str, Array], provided: Collection[str]) -> _Plan:
        """`provided` names the outputs that have buffers already."""
        sizes, interface = self.signature.sizes(inputs), self.interface
        sizes |= dict.fromkeys(interface.found.layers if interface.found else (), 0)
        arena, scratch, work, port_bytes = dims.concrete(
            (interface.arena, interface.scratch, interface.work, self._port_bytes), sizes
        )
        late = {port.name for port in self.signature.outputs if interface.found and interface.found.decide(port)}
        placed = {*interface.in_place, *provided, *late}
        written = [port for port in self.signature.outputs if port.name not in placed]
        held = self.weights.nbytes + (self.experts.memory_bytes if self.experts else 0)
        check_room(total_bytes := held + arena + scratch + sum(dims.evaluate(p.spec.nbytes, sizes) for p in written))
        outputs = []
        for port in self.signature.outputs:
            name, spec = port.name, port.spec
            shape = inputs[name].shape if name in interface.in_place else dims.concrete(spec.shape, sizes)
            outputs.append((name, (0,) if name in late else shape, spec.element.storage))
        symbols = [sizes[name] for name in self.signature.symbols]
        is_open = interface.found is not None
        is_worth_sharing = arena + interface.weight_bytes + port_bytes >= LEAST_PARALLEL_BYTES or is_open
        is_long = work >= LONG_WORK or self.experts is not None or is_open
        plan = _Plan(symbols, outputs, arena, scratch, is_worth_sharing, is_long, sizes, total_bytes)
        if len(self._plans) >= MAX_PLANS:
            self._plans = {}
        self._plans[key] = plan
        return plan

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
        buffers = []
        for name in self._input_names:
            key.append(inputs[name].shape)
            buffers.append(address(inputs[name]))
        for name in self._size_inputs:
            key.append(inputs[name].tobytes())
        plan = self._plans.get(tuple(key)) or self._plan(tuple(key), inputs, into or ())
        symbols, wanted, arena, scratch, is_worth_sharing, is_long, _, _ = plan
        if self.interface.in_place:
            into = {**(into or {}), **{name: inputs[name] for name in self.interface.in_place}}
        outputs = {}
        for name, shape, dtype in wanted:
            outputs[name] = into[name] if into and name in into else empty(shape, dtype)
            buffers.append(address(outputs[name]))

        pool = shared_pool(threads, self.worker_loop) if threads > 1 and is_worth_sharing else None
        workspace = self._take_workspace(arena + scratch * (threads if pool else 1))
        frame, start = workspace.frame, workspace.start
        self._fill_frame(
            frame, 0, 0, 0, 0, 0, 0, 1, start + arena, scratch, start, *self._fixed_words, *symbols, *buffers
        )
        if hook is None and not is_long:
            self._enter(workspace, pool)
        else:
            sizes, callbacks, growing = dict(plan.sizes), {Frame.HOOK.value: hook}, None
            if self.interface.found:
                growing = GrowingCall(self.interface.found, frame, sizes, workspace.grown)
                growing.start(self._output_words, self.interface.scratch, threads, plan.total_bytes)
                callbacks[growing.callback_word] = growing.reached
            begin = on_start and partial(on_start, sizes)
            self._enter_on_another_thread(workspace, pool, callbacks, begin, held=(dict(inputs), outputs))
            if growing and not frame[Frame.FAILED_CHECK]:
                outputs |= growing.outputs()
        failure = self._failure(frame) if frame[0] else None
        self._idle.append(workspace)
        if failure:
            raise failure
        if self._counters:
            tally_overflows(self._counters, outputs, self.overflows)
        return outputs

    def _enter(self, workspace: _Workspace, pool: WorkerPool | None) -> None:
        if pool is None:
            self._entry(workspace.frame_address)
        else:
            pool.call(self._entry.address, workspace.frame_address)

    def _enter_on_another_thread(
        self,
        workspace: _Workspace,
        pool: WorkerPool | None,
        callbacks: Mapping[int, Hook | None],
        on_start: Callable[[], None] | None,
        held: object,
    ) -> None:
        """Runs the call on a helper thread, because Python handles no Ctrl-C while it is inside generated code.

        The helper keeps a reference to `held`, so that the buffers outlive an interrupted call.
        """
        frame, errors = workspace.frame, list[BaseException]()
        stop = partial(frame.__setitem__, Frame.FAILED_CHECK, abi.STOPPED)

        def callback(function: Callable[[int, Any], None]) -> Any:
            """An exception cannot unwind through generated code, so it stops the call, and is raised after it."""

            def guarded(step: int, words: Any) -> None:
                try:
                    function(step, words)
                except BaseException as error:
                    errors.append(error)
                    stop()

            return _CALLBACK_TYPE(guarded)

        def enter(held: object) -> None:
            with self.experts.fetching() if self.experts else nullcontext() as fetch:
                native = {word: each and callback(each) for word, each in {**callbacks, Frame.FETCH: fetch}.items()}
                for word, function in native.items():
                    frame[word] = ctypes.cast(function or 0, ctypes.c_void_p).value or 0
                if on_start:
                    on_start()
                self._enter(workspace, pool)

        on_helper_thread(partial(enter, held), stop)
        if errors:
            raise errors[0]

    def _failure(self, frame: Any) -> BaseException:
        layer = self.interface.checks[str(frame[Frame.FAILED_STEP])][frame[Frame.FAILED_CHECK] - 1]
        index, size = frame[Frame.BAD_INDEX], frame[Frame.AXIS_SIZE]
        if size == abi.FOUND_NAN:
            return unstorable_nan(layer)
        return LowfpError(f"{layer!r}: index {index} is out of range for an axis of size {size}; check the inputs")

    def _take_workspace(self, size: int) -> _Workspace:
        try:
            workspace = self._idle.pop()
        except IndexError:
            return _Workspace(size, self._words)
        # Grow by at least half, because a decoder's arena grows with every token.
        return workspace if workspace.size >= size else _Workspace(max(size, workspace.size * 3 // 2), self._words)
