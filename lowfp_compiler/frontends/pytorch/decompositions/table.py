"""The table of decompositions, and what they share."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

F = TypeVar("F", bound=Callable[..., Any])
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
# For ops whose faster translation has no gradient.
IN_TRAINING: dict[Any, Callable[..., Any]] = {}
aten, prims = torch.ops.aten, torch.ops.prims


def _overloads(*ops: Any) -> Iterator[Any]:
    """A name such as `aten.amax` stands for all of its overloads that write to no argument."""
    for op in ops:
        if isinstance(op, torch._ops.OpOverload):
            yield op
        else:
            yield from (each for each in op.op_overloads() if not each._schema.is_mutable)


def registers(table: dict[Any, Callable[..., Any]], *ops: Any, with_op: bool = False) -> Callable[[F], F]:
    """`with_op` passes the overload as a first argument."""

    def register(function: F) -> F:
        for op in _overloads(*ops):
            table[op] = partial(function, op) if with_op else function
        return function

    return register


decomposes = partial(registers, DECOMPOSITIONS)


def is_half(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16)


def widened(x: Any) -> Any:
    return x.float() if is_half(x) else x


def is_empty(x: Any) -> bool:
    return bool(statically_known_true(x.numel() == 0))


def per_axis(values: Any, rank: int) -> list[Any]:
    """A setting of a pool, such as its stride, may be one number for all axes."""
    listed = list(values) if isinstance(values, list | tuple) else [values]
    return listed * rank if len(listed) == 1 else listed
