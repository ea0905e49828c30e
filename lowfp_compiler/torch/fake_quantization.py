"""Rounds a tensor with lowfp's kernels inside PyTorch's autograd, so that any format can be trained with."""

from collections.abc import Sequence
from typing import Any

from lowfp_compiler.api.arrays import quantize
from lowfp_compiler.errors import LowfpError, needs_extra

with needs_extra("torch"):
    import torch


class _StraightThrough(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: Any, settings: dict[str, Any]) -> Any:
        rounded = quantize(_as_numpy(tensor), **settings).dequantize()
        return torch.from_numpy(rounded).to(tensor.device, tensor.dtype)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None]:
        return gradient, None


def _as_numpy(tensor: Any) -> Any:
    """float32 holds each narrower type exactly, so the values are still rounded only once."""
    return tensor.detach().to("cpu", torch.float64 if tensor.dtype == torch.float64 else torch.float32).numpy()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def fake_quantize(
    tensor: Any, format: Any, block: Sequence[int | None] | None = None, scale: Any = None, **options: Any
) -> Any:
    """`tensor`, quantized and back in its own type. The gradient passes straight through, also where a value clips.

    The other arguments are those of `lowfp.quantize`.
    """
    if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point()):
        raise LowfpError(f"fake_quantize takes a tensor of floats, not {getattr(tensor, 'dtype', type(tensor))}")
    settings = {"format": format, "block": block, "scale": _as_numpy(scale) if torch.is_tensor(scale) else scale}
    return _StraightThrough.apply(tensor, {"threads": torch.get_num_threads()} | settings | options)
