"""Worker threads. They spin in generated code during and just after a call, and otherwise sleep in Python."""

import ctypes
import math
import os
import threading
from bisect import bisect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from lowfp_compiler.errors import whole_number
from lowfp_compiler.runtime import jit
from lowfp_compiler.runtime.abi import SERVE, Pool

MAX_THREADS = 1024
# Returns the object code of the workers' loop. It is a callback, so a single-threaded program never compiles it.
WorkerLoop = Callable[[], bytes]


def thread_count(threads: int | None, processes: int = 1) -> int:
    """Checks `threads`. None means the cores that affinity and container quota allow, divided by `processes`."""
    if threads is not None:
        return whole_number("threads", threads, 1, MAX_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, _container_quota()) // processes)


@cache
def _container_quota() -> int:
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    return MAX_THREADS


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
def _serve(worker_loop: WorkerLoop) -> Any:
    serve = jit.load(worker_loop(), SERVE, parameters=2)
    # A worker may still be spinning in this code while the interpreter shuts down.
    serve.library.detach()
    return serve


class WorkerPool:
    """Serves one call at a time. A call that finds the pool busy runs single-threaded, with the same results."""

    def __init__(self, threads: int, worker_loop: WorkerLoop) -> None:
        self._words = (ctypes.c_int64 * Pool.SIZE)()
        self.threads, self.address = threads, ctypes.addressof(self._words)
        self._lock = threading.Lock()
        self._callers_core = -1
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        for worker, alarm in enumerate(self._alarms, 1):
            threading.Thread(
                target=self._work, args=(_serve(worker_loop), worker, alarm), name="lowfp worker", daemon=True
            ).start()

    def _work(self, serve: Any, worker: int, alarm: threading.Event) -> None:
        while True:
            alarm.clear()
            if self._words[Pool.IN_USE]:
                alarm.set()
            alarm.wait()
            if _current_core() == self._callers_core:
                move_to_core(worker - 1, after=self._callers_core)
            serve(self.address, worker)

    def acquire(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return False
        self._words[Pool.IN_USE] = 1
        for alarm in self._alarms:
            if not alarm.is_set():
                self._callers_core = _current_core()
                alarm.set()
        return True

    def release(self) -> None:
        self._words[Pool.IN_USE] = 0
        self._lock.release()


@cache
def shared_pool(threads: int, worker_loop: WorkerLoop) -> WorkerPool:
    return WorkerPool(threads, worker_loop)


# A forked child has none of its parent's threads.
os.register_at_fork(after_in_child=shared_pool.cache_clear)
