"""Samples for what lowfp translates and PyTorch's `op_db` leaves out."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional
from torch.testing._internal.opinfo.core import SampleInput


@dataclass
class Op:
    """As much of an OpInfo as the sweep reads. `op` takes a tensor of each shape, and then one of the settings."""

    full_name: str
    op: Callable
    shapes: list
    settings: tuple = (None,)

    def supported_dtypes(self, device):
        return {torch.float32}

    def sample_inputs(self, device, dtype):
        for setting in self.settings:
            yield SampleInput(*(torch.randn(shape) * 3 for shape in self.shapes), setting)


def resized(mode):
    def resize(x, how):
        return functional.interpolate(x, mode=mode, **{"size" if isinstance(how, tuple) else "scale_factor": how})

    return resize


def rotated(x, angles, _):
    turn = torch.polar(torch.ones_like(angles), angles)
    z = torch.view_as_complex(x)
    return (
        z * turn,
        z * turn.conj(),
        (z + torch.complex(angles, -angles)).view(1, 3, 4).transpose(0, 1)[:, :, 1:],
        z.abs(),
    )


def fake_quantized(x, high):
    scales, zeros = torch.tensor([0.125, 0.25, 0.5]), torch.tensor([0, 3, 9], dtype=torch.int32)
    x, low = x.nan_to_num(0), -128 * (high == 127)
    return (
        torch.fake_quantize_per_tensor_affine(x, 0.125, 3, low, high),
        torch.fake_quantize_per_tensor_affine(x, scales[1], zeros[1], low, high),
        torch.fake_quantize_per_channel_affine(x.clamp(-99, 99), scales, zeros, 0, low, high),
    )


def quantized(x, low):
    ops, x = torch.ops.quantized_decomposed, x.nan_to_num(0)
    whole = 0.125, 3, low, 127, torch.int8
    by_channel = torch.tensor([0.125, 0.25, 0.5]), torch.tensor([0, 3, 9]), 0, low, 127, torch.int8
    return (
        ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *whole), *whole),
        ops.dequantize_per_channel(ops.quantize_per_channel(x, *by_channel), *by_channel),
    )


def masked(x, value, position):
    y = x.clone()
    y[(slice(None),) * position + (x.select(1 - position, 0) > 0,)] = value
    y[x < -1] = 2
    return y


def recurrent(x, weight, kind):
    x, weight = x.nan_to_num(0, 0, 0), weight.nan_to_num(0, 0, 0)
    state, weights = x[:1] * 0, [weight[: 4 * {"lstm": 4, "gru": 3, "rnn_tanh": 1}[kind]] / 8] * 2
    return getattr(torch, kind)(
        x, (state, state) if kind == "lstm" else state, weights, False, 1, 0, False, False, False
    )


def on_scalars(x, n):
    aten = torch.ops.aten
    arithmetic = aten.add, aten.sub, aten.mul, aten.div, aten.fmod, aten.remainder, aten.eq, aten.ne, aten.lt, aten.le
    return *(op.Scalar(x, n) for op in (*arithmetic, aten.gt, aten.ge)), x.clamp_min(n), x.clamp_max(n), x**n, n**x


def on_integers(x, y, _):
    a, b = (each.nan_to_num(0, 0, 0).long() for each in (x, y))
    a, b = a * (2**31 + 1), torch.where(b == 0, 7, b)
    return (
        a // b,
        a % b,
        a.fmod(b),
        a.div(b, rounding_mode="trunc"),
        a // 3,
        a % -3,
        a & 5,
        a >> 2,
        b << 3,
        a | 1,
        a ^ 2,
        (a > 0).cumsum(0),
    )


MORE_OPS = [
    *(
        Op(f"more.interpolate.{mode}", resized(mode), [(1, 2, 10, 14)], (0.7, 1.1, 2.3, 3, (1, 1), (14, 46), (23, 6)))
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
    ),
    Op(
        "more.antialiased.interpolate.bicubic",
        lambda x, size: functional.interpolate(x, size, mode="bicubic", antialias=True),
        [(1, 2, 10, 14)],
        ((3, 5), (12, 7)),
    ),
    Op("more.rotated", rotated, [(3, 4, 2), (3, 4)]),
    Op("more.fake_quantize", fake_quantized, [(3, 16)], (127, 255)),
    Op("more.quantize", quantized, [(3, 16)], (-128, -20)),
    Op("more.masked_assignment", masked, [(5, 5), ()], (0, 1)),
    Op("more.recurrent", recurrent, [(3, 2, 4), (16, 4)], ("lstm", "gru", "rnn_tanh")),
    Op("more.scalars", on_scalars, [(32,)], (2, -3, 0.5)),
    Op("more.integers", on_integers, [(32,), (32,)]),
    Op("more.windows", lambda n: (torch.hann_window(n), torch.hamming_window(n), torch.blackman_window(n)), [], (1, 8)),
    Op(
        "more.grouped_mm",
        lambda x, stack, _: torch._grouped_mm(x.bfloat16(), stack.bfloat16()),
        [(3, 8, 8), (3, 8, 8)],
    ),
]
