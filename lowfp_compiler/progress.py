"""Progress bars and notes, which only the command line turns on."""

import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
shown: ContextVar[bool] = ContextVar("shown", default=False)
# Set by a command that takes minutes. Where no bar can be drawn, it prints lines instead.
logged: ContextVar[bool] = ContextVar("logged", default=False)
SECONDS_BETWEEN_LINES = 10


def log(text: str) -> None:
    if shown.get() and logged.get():
        from tqdm import tqdm

        tqdm.write(text, sys.stderr)
        sys.stderr.flush()


def progress(items: Collection[T], description: str) -> Iterable[T]:
    if not shown.get():
        return items
    if logged.get() and not sys.stderr.isatty():
        return _in_lines(items, description)
    from tqdm import tqdm

    return tqdm(items, description, leave=False, disable=None, delay=0.5)


def _in_lines(items: Collection[T], description: str) -> Iterator[T]:
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last >= SECONDS_BETWEEN_LINES:
            log(f"{description}: {done} of {len(items)}")
            last = time.monotonic()
        yield item
