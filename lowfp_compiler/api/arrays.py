"""Quantized arrays: codes with their scales."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowfp_compiler.api.codes import (
    as_codes,
    as_float64,
    as_numbers,
    converted,
    encode,
    key_for,
    key_input,
    refuse_nan,
    with_nan_check,
)
from lowfp_compiler.driver.snippets import compiled, dequantize, symbolic
from lowfp_compiler.errors import LowfpError, positive_number, whole_number
from lowfp_compiler.formats.arrays import as_array
from lowfp_compiler.formats.catalog import Element, dtype_of
from lowfp_compiler.formats.narrow import Format, IntFormat
from lowfp_compiler.formats.taper_search import FittedFormat, Magnitudes, best_taper
from lowfp_compiler.formats.wide import F32, F64, Array, Wide
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.quantization import quantized_spec
from lowfp_compiler.recipes.recipe import Quantizer, block_sizes
from lowfp_compiler.runtime.limits import thread_count
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import BlockShape, Part, Parts, QuantizedSpec, Spec


@dataclass(frozen=True, eq=False)
class QuantizedArray:
    """Codes and their scales. A value is its code's, less any zero point, times its block's and any global scale."""

    spec: QuantizedSpec
    parts: Parts[Array]

    @classmethod
    def from_codes(
        cls,
        codes: Any,
        format: Any,
        scales: Any = 1.0,
        block: Sequence[int | None] | None = None,
        *,
        scale_type: str | None = None,
        zero_points: Any = None,
        global_scale: float | None = None,
    ) -> "QuantizedArray":
        """From raw codes, one to a byte, and one scale for each block. Nothing is rounded.

        `block` and `scale_type` are as in `quantize`. A narrow type's scales are values, or its codes if uint8.
        """
        how = Quantizer(format, scale_type=scale_type)
        if how.block_format and how.block_format.has_levels:
            raise LowfpError(f"{how.format} has more than one scale for each block; make it with `quantize`")
        spec = replace(_spec(as_array("codes", codes).shape, how, block), zero_point=zero_points is not None)
        spec = replace(spec, global_scale="multiply") if global_scale is not None else spec
        if spec.zero_point and not isinstance(how.element, IntFormat):
            raise LowfpError(f"only integer formats have zero points, and {how.element} is none")
        parts = Parts(codes=as_codes("codes", codes, how.element).copy(order="C"))
        parts[Part.SCALES] = _stored_scales("scales", scales, spec.parts.scales)
        if spec.zero_point:
            points = as_codes("zero_points", zero_points, how.element)
            parts[Part.ZERO_POINTS] = _one_per_block("zero_points", points, spec.parts.zero_points)
        if spec.global_scale:
            number = 1 if global_scale is None else positive_number("global_scale", global_scale)
            parts[Part.GLOBAL_SCALE] = np.array(number, np.float32)
        return cls(spec, parts)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, and of the codes."""
        return self.codes.shape

    @property
    def codes(self) -> Array:
        """uint8, one for each element."""
        return self.parts.codes

    @property
    def scales(self) -> Array:
        """float32, one for each block, whatever type they are stored in. In hif4, one for each 4 elements."""
        if isinstance(nested := self.spec.parts.scales, QuantizedSpec):
            return QuantizedArray(nested, self.parts.within(Part.SCALES)).dequantize()
        scales = converted(self.parts.scales, self.spec.parts.scales.element)
        return scales if any(self.spec.block) else scales.reshape(())

    @property
    def zero_points(self) -> Array | None:
        """uint8, one for each block. Only an unsigned format that holds negative values has them."""
        return self.parts.get(Part.ZERO_POINTS)

    @property
    def global_scale(self) -> float | None:
        """The one scale above the blocks' own, if the format has it, as nvfp4 does."""
        return float(self.parts.global_scale) if self.spec.global_scale else None

    @property
    def nbytes(self) -> int:
        """The size as a model stores it, where a code takes as many bits as its format has."""
        return self.spec.packed_bytes

    def dequantize(self) -> Array:
        """The values, in float32."""
        return dequantize(self.spec, self.parts, thread_count(None))

    def __eq__(self, other: object) -> bool:
        """Equal codes and scales, bit for bit."""
        if not isinstance(other, QuantizedArray) or self.spec != other.spec:
            return False
        return all(part.tobytes() == other.parts[name].tobytes() for name, part in self.parts.items())

    def __hash__(self) -> int:
        return hash(self.spec)

    def __repr__(self) -> str:
        return f"QuantizedArray<{self.spec}>"


def _quantizing(
    builder: Builder, source: Element, how: Quantizer, block: BlockShape, given: Part | None, asymmetric: bool
) -> dict[str, Tensor]:
    x = builder.input("x", symbolic(len(block)), source)
    parts = {}
    if given:
        shape = QuantizedSpec(x.shape, how.element, block).grid if given == Part.SCALES else ()
        parts[given] = builder.input("scale", shape, F64).cast(how.scale_element if given == Part.SCALES else F32)
    outputs = builder.quantize(x, how, block, parts, key_input(builder, how.round), asymmetric=asymmetric).plain_parts()
    # A derived scale becomes NaN if its block has one, so only given scales need a separate NaN check.
    return with_nan_check(outputs, x, how.element, how.round) if given == Part.SCALES else outputs


def quantize(
    x: Any,
    format: Any,
    block: Sequence[int | None] | None = None,
    scale: Any = None,
    *,
    scale_type: str | None = None,
    scale_rule: str | None = None,
    scale_target: float | None = None,
    rounding: str | None = None,
    saturate: bool = True,
    nan_to_zero: bool = False,
    seed: int | None = None,
    threads: int | None = None,
) -> QuantizedArray:
    """Scales each block of `x` to the range of `format`, and rounds it.

        q = lowfp.quantize(w, "e4m3", block=(128, 128))

    `block` has one entry per axis, None for the whole axis. By default there is one scale, but a block format such as
    mxfp4 is blocked along the last axis. `scale` is used in place of a derived one; for nvfp4, of the global one.
    `scale_target` is what each block's largest magnitude is scaled to, if not the format's own choice.
    """
    how = Quantizer(
        format,
        None,
        scale_type,
        scale_rule,
        scale_target,
        rounding=rounding,
        saturate=bool(saturate),
        nan_to_zero=bool(nan_to_zero),
    )
    values, source = as_numbers("x", x)
    spec = _spec(values.shape, how, block)
    inputs = {"x": values, "key": key_for(seed)}
    given = None if scale is None else Part.GLOBAL_SCALE if how.has_global_scale else Part.SCALES
    if given and spec.has_levels:
        raise LowfpError(f"{how.format} defines its own blocks and scales; drop the scale")
    if given:
        inputs["scale"] = _given_scales(scale, spec.parts[given])
    elif how.is_unsigned_integer and ((values if isinstance(source, Wide) else converted(values, source)) < 0).any():
        spec = replace(spec, zero_point=True)
    executable = compiled(_quantizing, source, how, spec.as_summed.block, given, spec.zero_point)
    outputs = executable.run(inputs, thread_count(threads))
    refuse_nan(outputs, how.element)
    return QuantizedArray(spec, Parts(outputs))


def _spec(shape: tuple[int, ...], how: Quantizer, block: Sequence[int | None] | None) -> QuantizedSpec:
    if how.half:
        raise LowfpError(f"{how.format} is a plain cast, with no codes or scales")
    if block is None:
        block = [None] * len(shape) if how.block_format is None else [*[1] * len(shape), how.block_format.block][1:]
    sizes, own = block_sizes(block, len(shape)), how.block_format
    if own and own.has_levels and [size for size in sizes if size != 1] != [own.block]:
        raise LowfpError(f"{how.format} has blocks of {own.block} along one axis, and of 1 along any others")
    return replace(quantized_spec(shape, how, sizes), zero_point=False)


def fit_format(x: Any, bits: int = 8) -> FittedFormat:
    """The tapered format with the least squared error for `x` under one scale, and the scale target that goes with it.

    format, target = lowfp.fit_format(x)
    q = lowfp.quantize(x, format, scale_target=target)
    """
    magnitudes = abs(as_float64("x", x)).reshape(-1)
    if not (np.isfinite(magnitudes).all() and magnitudes.any()):
        raise LowfpError("to fit a format, x must be finite, and not all zero")
    return best_taper(Magnitudes(magnitudes / magnitudes.max()), whole_number("bits", bits, 3, 8))


def _stored_scales(what: str, scales: Any, wanted: Spec) -> Array:
    """Takes numbers that the scale's type holds exactly, or for a narrow type its codes, as uint8."""
    array, element = as_array(what, scales), wanted.element
    if isinstance(element, Format) and array.dtype in (np.uint8, dtype_of(element)):
        return _one_per_block(what, as_codes(what, array, element), wanted)
    values = as_float64(what, array)
    with np.errstate(over="ignore"):
        stored = encode(values, element) if isinstance(element, Format) else values.astype(element.storage)
    if not np.array_equal(converted(stored, element), values, equal_nan=True):
        raise LowfpError(f"{what} has values that {element} cannot hold; round them, or give another scale_type")
    return _one_per_block(what, stored, wanted)


def _one_per_block(what: str, values: Array, wanted: Spec) -> Array:
    shape = dims.concrete(wanted.shape, {})
    if values.size != 1 and [size for size in values.shape if size != 1] != [size for size in shape if size != 1]:
        raise LowfpError(
            f"{what} must be one number, or one for each block: shape {list(shape)}, not {list(values.shape)}"
        )
    return np.broadcast_to(values.reshape(() if values.size == 1 else shape), shape).copy()


def _given_scales(scale: Any, wanted: Spec) -> Array:
    stored, values = wanted.element, as_float64("scale", scale)
    if not ((values >= stored.smallest) & (values <= stored.largest)).all():
        raise LowfpError(f"a scale stored as {stored} must lie between {stored.smallest:.3g} and {stored.largest:.3g}")
    return _one_per_block("scale", values, wanted)
