"""Runs native work where no KeyboardInterrupt can land in the middle of it."""

import _thread
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


def on_helper_thread(work: Callable[[], T], stop: Callable[[], object] = lambda: None) -> T:
    """If the wait is interrupted, calls `stop`, and lets any work that has begun come to its end.

    Only built-in locks and queues are used. Ctrl-C can leave those of `threading` and `concurrent.futures` locked.
    """
    outcomes, running, is_wanted = SimpleQueue[tuple[Any, BaseException | None]](), threading.Lock(), True

    def run() -> None:
        with running:
            try:
                outcomes.put((work() if is_wanted else None, None))
            except BaseException as error:
                outcomes.put((None, error))

    try:
        _thread.start_new_thread(run, ())
        result, error = outcomes.get()
    except BaseException:
        is_wanted = False
        stop()
        with running:
            raise
    if error:
        raise error
    found: T = result
    return found
