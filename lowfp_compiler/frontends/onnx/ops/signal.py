"""Fourier transforms, and the mel filter bank."""

from lowfp_compiler.formats.wide import F32, F64
from lowfp_compiler.frontends.onnx import computed_axes
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.ir import fourier
from lowfp_compiler.ir.fourier import Complex
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.constraints import at_least
from lowfp_compiler.shapes.dims import Dim


def _as_complex(node: Node, x: Tensor) -> Complex:
    """From a last axis of one number or of two."""
    if (parts := node.fixed(x.shape[-1])) not in (1, 2):
        raise node.error(f"takes a last axis of 1 for real numbers or of 2 for complex ones, not of {parts}")
    pair = x.cast(F64).pad(-1, 0, 2 - parts)
    return Complex(*(pair.slice(-1, part, 1).reshape(*x.shape[:-1]) for part in range(2)))


def _joined(node: Node, *parts: Tensor) -> Tensor:
    return node.builder.concat([part.cast(node[0].element).unsqueeze(-1) for part in parts], -1)


def _resized(z: Complex, length: Dim) -> Complex:
    return z.mapped(lambda x: x.pad(-1, 0, length - x.shape[-1]))


def _mirrored(half: Complex, length: Dim) -> Complex:
    """The whole spectrum of a real signal."""
    places = half.real.builder.iota(length)
    real, imaginary = _resized(half, length // 2 + 1).mapped(lambda x: x.gather(places.minimum(length - places), -1))
    return Complex(real, (2 * places > length).select(-imaginary, imaginary))


@decomposes("DFT")
def dft(node: Node) -> Tensor:
    x, is_inverse, is_onesided = node[0], node.attr("inverse", 0), node.attr("onesided", 0)
    given = None if node.optional(1) is None else node.sizes(1)[0]

    def along(axis: int) -> Tensor:
        z, points = _as_complex(node, x.move_axis(axis, -2)), x.shape[axis]
        length = given if given is not None else 2 * (points - 1) if is_inverse and is_onesided else points
        if is_inverse and is_onesided:
            return _joined(node, fourier.inverse(_mirrored(z, length)).real).move_axis(-2, axis)
        z = (fourier.inverse if is_inverse else fourier.transform)(_resized(z, length))
        return _joined(node, *(_resized(z, length // 2 + 1) if is_onesided else z)).move_axis(-2, axis)

    if node.optional(2) is not None:
        return computed_axes.along_axis(node, 2, x.rank, x.rank - 1, along)
    return along(range(x.rank - 1)[x.axis(node.attr("axis", 1 if node.opset < 20 else -2))])


@decomposes("STFT")
def stft(node: Node) -> Tensor:
    builder, window, step = node.builder, node.optional(2), node.sizes(1)[0]
    signal = _as_complex(node, node[0].unsqueeze(2) if node[0].rank == 2 else node[0])
    samples = signal.real.shape[1]
    size = window.shape[0] if window is not None else samples if node.optional(3) is None else node.sizes(3)[0]
    node.require(at_least(step, 1, "frames lie at least one sample apart"), at_least(samples, size, "a frame must fit"))
    if isinstance(size, int) and isinstance(step, int):
        frames = signal.mapped(lambda x: x.window(1, size, step))
    else:
        places = builder.iota((samples - size) // step + 1).unsqueeze(1) * step + builder.iota(size)
        frames = signal.mapped(lambda x: x.gather(places, 1))
    z = fourier.transform(frames if window is None else frames.mapped(lambda x: x * window.cast(F64)))
    return _joined(node, *(_resized(z, size // 2 + 1) if node.attr("onesided", 1) else z))


@decomposes("MelWeightMatrix")
def mel_weight_matrix(node: Node) -> Tensor:
    builder, bands, length = node.builder, node.sizes(0)[0], node.sizes(1)[0]
    rate, *hertz = (node[position].reshape().cast(F64) for position in (2, 3, 4))
    low, high = (builder.apply("log1p", each / 700) for each in hertz)
    mels = low + builder.iota(bands + 2).cast(F64) * ((high - low) / (bands + 2))
    edges = (700 * builder.apply("expm1", mels) * (length + 1) / rate).floor()
    left, center, right = (edges.slice(0, first, bands) for first in range(3))
    bins = builder.iota(length // 2 + 1).cast(F64).unsqueeze(1)
    slopes = (bins < center).select((bins - left) / (center - left), (right - bins) / (right - center))
    weights = bins.eq(center).select(1.0, ((bins > left) & (bins < right)).select(slopes, 0.0))
    return weights.cast(node.element("output_datatype", F32))
