"""Worker threads. They spin in generated code during and just after a call, and otherwise sleep in Python."""

import ctypes
import os
import threading
from bisect import bisect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

from lowfp_compiler.errors import LowfpError, whole_number
from lowfp_compiler.locks import COMPILING
from lowfp_compiler.runtime import jit
from lowfp_compiler.runtime.abi import CALL, SERVE, Pool
from lowfp_compiler.runtime.helper_thread import on_helper_thread
from lowfp_compiler.runtime.limits import cores

MAX_THREADS = 1024
# Returns the object code of the workers' loop. It is a callback, so a single-threaded program never compiles it.
WorkerLoop = Callable[[], bytes]


def thread_count(threads: int | None, processes: int = 1) -> int:
    """Checks `threads`. None means the cores that affinity and container quota allow, divided by `processes`."""
    if threads is not None:
        return whole_number("threads", threads, 1, MAX_THREADS)
    return max(1, cores() // processes)


def move_to_core(number: int, after: int = -1) -> None:
    """Moves this thread to the `number`th allowed core after the core `after`, without pinning it there.

    Linux often wakes a thread on the waker's core, and takes milliseconds to migrate it.
    """
    if hasattr(os, "sched_setaffinity"):
        with suppress(OSError):
            allowed = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [allowed[(bisect(allowed, after) + number) % len(allowed)]])
            os.sched_setaffinity(0, allowed)


_current_core = getattr(ctypes.PyDLL(None), "sched_getcpu", lambda: -1)


@cache
def _native(worker_loop: WorkerLoop) -> tuple[Any, Any]:
    """The functions that a worker and a caller run."""
    with COMPILING:
        serve, call = jit.load([worker_loop()], SERVE, parameters=2), jit.load([worker_loop()], CALL, parameters=4)
    # A worker may still be spinning in this code while the interpreter shuts down.
    serve.library.detach()
    return serve, call


class _Worker:
    def __init__(self) -> None:
        self.is_asleep, self.alarm = True, SimpleQueue[None]()


class WorkerPool:
    """Serves one call at a time. A call that finds the pool busy runs single-threaded, with the same results.

    Generated code takes the pool and gives it back, so a KeyboardInterrupt cannot come between the two.
    """

    def __init__(self, threads: int, worker_loop: WorkerLoop) -> None:
        self._words = (ctypes.c_int64 * Pool.SIZE)()
        self.threads, self.address = threads, ctypes.addressof(self._words)
        self._serve, self._call = _native(worker_loop)
        self._callers_core, self._is_abandoned = -1, False
        self._workers = [_Worker() for _ in range(threads - 1)]
        on_helper_thread(self._start_workers)

    def _start_workers(self) -> None:
        started = []
        try:
            for number, worker in enumerate(self._workers, 1):
                thread = threading.Thread(target=self._work, args=(number, worker), name="lowfp worker", daemon=True)
                thread.start()
                started.append(thread)
        except (RuntimeError, MemoryError) as error:
            # Those that did start hold all the threads or the address space that the process may have.
            self._is_abandoned = True
            for worker, thread in zip(self._workers, started, strict=False):
                worker.alarm.put(None)
                thread.join()
            raise LowfpError(
                f"the system started only {len(started) + 1} of {self.threads} threads; ask for fewer, or raise ulimit"
            ) from error

    def _work(self, number: int, worker: _Worker) -> None:
        while True:
            worker.is_asleep = True
            if not self._words[Pool.IN_USE]:
                worker.alarm.get()
            if self._is_abandoned:
                return
            worker.is_asleep = False
            while not worker.alarm.empty():
                worker.alarm.get()
            if _current_core() == self._callers_core:
                move_to_core(number - 1, after=self._callers_core)
            self._serve(self.address, number)

    def call(self, entry: int, frame: int) -> None:
        """Takes the addresses of a graph's entry function and of its frame."""
        for worker in self._workers:
            if worker.is_asleep:
                self._callers_core = _current_core()
                worker.alarm.put(None)
        self._call(entry, frame, self.address, self.threads)


@cache
def shared_pool(threads: int, worker_loop: WorkerLoop) -> WorkerPool:
    return WorkerPool(threads, worker_loop)


# A forked child has none of its parent's threads.
os.register_at_fork(after_in_child=shared_pool.cache_clear)
