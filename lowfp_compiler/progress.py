"""Progress bars, which only the command line turns on."""

from collections.abc import Collection, Iterable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
shown: ContextVar[bool] = ContextVar("shown", default=False)


def progress(items: Collection[T], description: str) -> Iterable[T]:
    if not shown.get():
        return items
    from tqdm import tqdm

    return tqdm(items, description, leave=False, disable=None, delay=0.5)
