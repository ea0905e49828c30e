"""A stack of arrays that lie apart, such as the experts of one layer in a checkpoint."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from lowfp_compiler.formats.wide import Array


class StackedArray:
    """Stands for `np.stack(members)` as a program's weight, and copies nothing until NumPy asks for the whole."""

    def __init__(self, members: Sequence[Array]) -> None:
        self.members, first = list(members), members[0]
        self.shape, self.ndim, self.dtype = (len(members), *first.shape), first.ndim + 1, first.dtype
        self.size, self.nbytes, self.itemsize = len(members) * first.size, len(members) * first.nbytes, first.itemsize

    def view(self, dtype: Any) -> Array:
        return stacked([member.view(dtype) for member in self.members])

    def __getitem__(self, where: tuple[slice, ...]) -> Array:
        within: Any = (*where[1:], ...)
        members = [member[within] for member in self.members[where[0]]]
        return stacked(members) if members else np.empty(self.shape, self.dtype)[where]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.stack(self.members, dtype=dtype)


def stacked(members: Sequence[Array]) -> Array:
    """The members must share a shape and a dtype. Code that needs the elements calls `np.asarray`."""
    return cast(Array, StackedArray(members))


def members_of(array: Array) -> list[Array]:
    """The arrays that hold the elements, in order."""
    return array.members if isinstance(array, StackedArray) else [array]
