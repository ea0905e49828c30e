"""Locks and lazy values that survive `fork` and Ctrl-C, and a pause for the garbage collector."""

import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeVar, overload
from weakref import WeakSet

T = TypeVar("T")

# Held while anything is imported or compiled. A fork waits for it, since a child would inherit the locks of Python's
# importer, xDSL and LLVM, but not the thread that is to release them.
COMPILING = threading.RLock()


class StateLock:
    """Guards state that is only ever replaced whole, so a forked child can start with it unlocked.

    Use `with lock.held`. That is the built-in lock, whose release no KeyboardInterrupt can skip.
    """

    def __init__(self) -> None:
        self.held = threading.Lock()
        _STATE_LOCKS.add(self)


_STATE_LOCKS: WeakSet[StateLock] = WeakSet()


def _unlock_in_child() -> None:
    COMPILING.release()
    for lock in _STATE_LOCKS:
        lock.held = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=_unlock_in_child)


class cached_property(Generic[T]):
    """As `functools.cached_property`, without the lock for the whole class that it has in Python 3.11."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type) -> T: ...

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self.compute.__name__, self.compute(instance))


@contextmanager
def collector_paused() -> Iterator[None]:
    """Goes around a compile, a fifth of which the garbage collector would spend scanning IR that is still live."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
