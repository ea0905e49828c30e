"""Turns a compiled model's results into tensors."""

from typing import Any, NoReturn

import torch

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import Array


def as_tensor(array: Array) -> Any:
    """With no copy. torch takes bfloat16 and the 8-bit floats from NumPy only as integers."""
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))


class WithoutBackward(torch.autograd.Function):  # type: ignore[misc]
    """Gives a tensor that autograd traces to `sources`, so asking for their gradients fails, rather than gives none."""

    @staticmethod
    def forward(context: Any, array: Array, *sources: Any) -> Any:
        return as_tensor(array)

    @staticmethod
    def backward(context: Any, gradient: Any) -> NoReturn:
        raise LowfpError("the lowfp backend is for inference, and has no backward pass; train the uncompiled module")
