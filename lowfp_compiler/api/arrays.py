"""Formats on plain arrays. Each function is a tiny graph, compiled once for all shapes."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.driver.snippets import compiled, symbolic
from lowfp_compiler.errors import LowfpError, whole_number
from lowfp_compiler.formats.arrays import as_array, as_elements
from lowfp_compiler.formats.catalog import INT8, UINT8, Element, dtype_of, element_of, find_format
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.rounding import Rounding, RoundingMode, random_key, rounding_mode
from lowfp_compiler.formats.wide import F32, F64, I8, U8, U64, Array, Wide
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor, rounding_settings
from lowfp_compiler.passes.precision.fuse_scales import placement
from lowfp_compiler.recipes.recipe import DEFAULT_PROMOTION, Quantizer, Summation, block_sizes
from lowfp_compiler.runtime.pool import thread_count
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import BlockShape, QuantizedSpec, Spec


def _numbers(what: str, x: Any) -> tuple[Array, Element]:
    """Converts `x` to an array of numbers. Floats keep their width, so that they are rounded only once."""
    array = as_array(what, x)
    if array.dtype.kind in "biu":
        array = array.astype(np.float64)
    element = element_of(array.dtype)
    return np.require(array.view(element.storage), requirements=["C", "A"]), element


def _key_input(builder: Builder, rounding: Rounding) -> Tensor | None:
    return builder.input("key", (), U64) if rounding.mode == RoundingMode.STOCHASTIC else None


def _key(seed: int | None) -> Array:
    return np.array(
        random_key(secrets.randbits(64) if seed is None else whole_number("seed", seed, 0, 2**64 - 1)), np.uint64
    )


def _encoding(builder: Builder, source: Element, format: Format, rounding: Rounding) -> dict[str, Tensor]:
    x = builder.input("x", symbolic(1), source)
    x = x if isinstance(source, Wide) else x.widened()
    return _with_nan_check({"codes": x.encode(format, rounding, _key_input(builder, rounding))}, x, format, rounding)


def _with_nan_check(outputs: dict[str, Tensor], x: Tensor, format: Format, rounding: Rounding) -> dict[str, Tensor]:
    return (
        outputs
        if format.nan_code is not None or rounding.nan_to_zero
        else outputs | {"has NaN": x.widened().is_nan().max()}
    )


def _refuse_nan(outputs: dict[str, Array], format: Format) -> None:
    if outputs.pop("has NaN", np.False_).all():
        raise LowfpError(f"x holds NaN, which {format} has no code for; pass nan_to_zero=True to store it as zero")


def encode(
    x: Any,
    format: Any,
    rounding: str | None = None,
    saturate: bool = True,
    seed: int | None = None,
    *,
    nan_to_zero: bool = False,
    threads: int | None = None,
) -> Array:
    """One uint8 code for each element, rounded once from x's own type."""
    to = find_format(format)
    values, source = _numbers("x", x)
    how = Rounding(rounding_mode(rounding, to), bool(saturate), bool(nan_to_zero))
    how.check(to, source if isinstance(source, Wide) else F32)
    outputs = compiled(_encoding, source, to, how).run(
        {"x": values.reshape(-1), "key": _key(seed)}, thread_count(threads)
    )
    _refuse_nan(outputs, to)
    return outputs["codes"].reshape(values.shape)


def _codes(what: str, codes: Any, format: Format) -> Array:
    array = as_array(what, codes)
    if array.dtype != dtype_of(format) and (array.dtype.kind in "iu" or array.size == 0):
        array = as_elements(what, array.astype(np.uint8) if array.size == 0 else array, U8)
    elif array.dtype.name == "hifloat8" and find_format(array.dtype) == format:
        array = array.view(np.uint8)
    return as_elements(what, array, format)


def _decoding(builder: Builder, format: Element) -> dict[str, Tensor]:
    return {"values": builder.input("codes", symbolic(1), format).widened()}


def _widened(stored: Array, element: Element, threads: int | None = None) -> Array:
    return (
        compiled(_decoding, element)
        .run({"codes": stored.reshape(-1)}, thread_count(threads))["values"]
        .reshape(stored.shape)
    )


def decode(codes: Any, format: Any, *, threads: int | None = None) -> Array:
    """The float32 value of each code."""
    source = find_format(format)
    return _widened(_codes("codes", codes, source), source, threads)


def _calculation(builder: Builder, function: str, format: Format, rounding: Rounding) -> dict[str, Tensor]:
    operands = [builder.input(name, symbolic(1), format) for name in "ab"]
    key = _key_input(builder, rounding)
    return {
        "codes": builder.emit(
            lowfp.ARITHMETIC_OPS[function], *operands, *([] if key is None else [key]), **rounding_settings(rounding)
        )
    }


def calculate(function: str, a: Any, b: Any, format: Format, rounding: Rounding, seed: int | None = None) -> Array:
    """add, sub, mul or div of codes, inside their format."""
    left, right = np.broadcast_arrays(_codes("a", a, format), _codes("b", b, format))
    inputs = {"a": left.flatten(), "b": right.flatten(), "key": _key(seed)}
    return compiled(_calculation, function, format, rounding).run(inputs, threads=1)["codes"].reshape(left.shape)


@dataclass(frozen=True, eq=False)
class QuantizedArray:
    """Codes and their scales. A value is its code's, less any zero point, times its block's and any global scale."""

    spec: QuantizedSpec
    parts: dict[str, Array]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def codes(self) -> Array:
        """uint8, one for each element."""
        return self.parts["codes"]

    @property
    def scales(self) -> Array:
        """float32, one for each block, whatever type they are stored in."""
        scales = _widened(self.parts["scales"], self.spec.parts["scales"].element)
        return scales if any(self.spec.block) else scales.reshape(())

    @property
    def zero_points(self) -> Array | None:
        """uint8, one for each block. Only an unsigned format that holds negative values has them."""
        return self.parts.get("zero-points")

    @property
    def global_scale(self) -> float | None:
        return float(self.parts["global-scale"]) if self.spec.global_scale else None

    @property
    def nbytes(self) -> int:
        """The size as a compiled model stores it: formats of up to 4 bits go two to a byte."""
        unused = self.codes.size // 2 if self.spec.element.bits <= 4 else 0
        return sum(part.nbytes for part in self.parts.values()) - unused

    def dequantize(self) -> Array:
        spec = replace(self.spec, shape=symbolic(self.spec.rank))
        return compiled(_dequantizing, spec).run(self.parts, thread_count(None))["values"]

    def __eq__(self, other: object) -> bool:
        """Equal codes and scales, bit for bit."""
        if not isinstance(other, QuantizedArray) or self.spec != other.spec:
            return False
        return all(part.tobytes() == other.parts[name].tobytes() for name, part in self.parts.items())

    def __hash__(self) -> int:
        return hash(self.spec)

    def __repr__(self) -> str:
        return f"QuantizedArray<{self.spec}>"


def _operand_input(builder: Builder, spec: Spec, prefix: str = "") -> Tensor:
    if not isinstance(spec, QuantizedSpec):
        return builder.input(f"{prefix}codes", spec.shape, spec.element)
    parts = [builder.input(prefix + name, part.shape, part.element) for name, part in spec.parts.items()]
    return builder.emit(lowfp.AssembleOp, *parts, spec=spec)


def _dequantizing(builder: Builder, spec: QuantizedSpec) -> dict[str, Tensor]:
    return {"values": _operand_input(builder, spec).dequantize()}


def _quantizing(
    builder: Builder, source: Element, how: Quantizer, block: BlockShape, given: str | None, asymmetric: bool
) -> dict[str, Tensor]:
    x = builder.input("x", symbolic(len(block)), source)
    parts = {}
    if given:
        shape = QuantizedSpec(x.shape, how.element, block).grid if given == "scales" else ()
        parts[given] = builder.input("scale", shape, F64).cast(how.scale_element if given == "scales" else F32)
    outputs = builder.quantize(x, how, block, parts, _key_input(builder, how.round), asymmetric=asymmetric).parts()
    # A derived scale becomes NaN if its block has one, so only given scales need a separate NaN check.
    return _with_nan_check(outputs, x, how.element, how.round) if given == "scales" else outputs


def quantize(
    x: Any,
    format: Any,
    block: Sequence[int | None] | None = None,
    scale: Any = None,
    *,
    scale_type: str | None = None,
    scale_rule: str | None = None,
    rounding: str | None = None,
    saturate: bool = True,
    nan_to_zero: bool = False,
    seed: int | None = None,
    threads: int | None = None,
) -> QuantizedArray:
    """`block` has one entry per axis, None for the whole axis. `scale` is used in place of a derived one.

    A block format is blocked along the last axis unless `block` says otherwise; nvfp4's `scale` is its global one.
    """
    how = Quantizer(
        format, None, scale_type, scale_rule, rounding=rounding, saturate=bool(saturate), nan_to_zero=bool(nan_to_zero)
    )
    values, source = _numbers("x", x)
    if block is None:
        block = [None] * values.ndim if how.block_format is None else [*[1] * values.ndim, how.block_format.block][1:]
    spec = QuantizedSpec(
        values.shape,
        how.element,
        block_sizes(block, values.ndim),
        how.scale_element,
        global_scale="multiply" * how.has_global_scale,
    )
    inputs = {"x": values, "key": _key(seed)}
    given = None if scale is None else "global-scale" if how.has_global_scale else "scales"
    if given:
        inputs["scale"] = _given_scales(scale, spec.parts[given])
    elif how.is_unsigned_integer and ((values if isinstance(source, Wide) else _widened(values, source)) < 0).any():
        spec = replace(spec, zero_point=True)
    outputs = compiled(_quantizing, source, how, spec.block, given, spec.zero_point).run(inputs, thread_count(threads))
    _refuse_nan(outputs, how.element)
    return QuantizedArray(spec, outputs)


def _given_scales(scale: Any, wanted: Spec) -> Array:
    shape, stored = dims.concrete(wanted.shape, {}), wanted.element
    values, element = _numbers("scale", scale)
    values = (values if isinstance(element, Wide) else _widened(values, element)).astype(np.float64)
    if not ((values >= stored.smallest) & (values <= stored.largest)).all():
        raise LowfpError(f"a scale stored as {stored} must lie between {stored.smallest:.3g} and {stored.largest:.3g}")
    if values.size != 1 and [size for size in values.shape if size != 1] != [size for size in shape if size != 1]:
        raise LowfpError(
            f"scale must be one number, or one for each block: shape {list(shape)}, not {list(values.shape)}"
        )
    return np.full(shape, values.item()) if values.size == 1 else values.reshape(shape).copy()


def _product(builder: Builder, left: Spec, right: Spec, summation: Summation, has_start: bool) -> dict[str, Tensor]:
    operands = [_operand_input(builder, left, "a "), _operand_input(builder, right, "b ")]
    if has_start:
        operands.append(builder.input("start", (left.shape[0], right.shape[1]), F32))
    scales = placement(left, -1, summation.accumulator), placement(right, -2, summation.accumulator)
    with builder.layer("scaled_matmul"):
        demands = {"accumulate": summation.accumulator, "promote_every": summation.promote_every or "never"}
        return {"product": builder.emit(lowfp.ScaledMatmulOp, *operands, spec=Spec((), F32), scales=scales, **demands)}


def _matrix(name: str, operand: Any) -> tuple[Spec, dict[str, Array]]:
    if isinstance(operand, QuantizedArray):
        spec: Spec = operand.spec
        parts = operand.parts
    else:
        array = as_array(name, operand)
        stored = element_of(array.dtype)
        element = {I8: INT8, U8: UINT8}.get(stored, stored) if isinstance(stored, Wide) else stored
        if isinstance(element, Wide) and not (element.is_float and element.bits <= 32):
            element, array = F32, as_elements(name, array.astype(np.float64), F32)
        spec, parts = (
            Spec(array.shape, element),
            {"codes": np.require(array.view(element.storage), requirements=["C", "A"])},
        )
    if spec.rank != 2:
        raise LowfpError(f"{name} must be a matrix, not of shape {list(spec.shape)}")
    return spec, {f"{name} {part}": array for part, array in parts.items()}


def scaled_matmul(
    a: Any,
    b: Any,
    accumulator: str | None = None,
    promote_every: int | None = DEFAULT_PROMOTION,
    *,
    start: Any = None,
    threads: int | None = None,
) -> Array:
    """[M, K] times [K, N], in float32. Each side is quantized or a plain array.

    `start`, of shape [M, N], begins the first partial sum, as the C operand of a tensor core does.
    """
    summation = Summation(accumulator, promote_every)
    (left, inputs), (right, right_inputs) = _matrix("a", a), _matrix("b", b)
    if left.shape[1] != right.shape[0]:
        raise LowfpError(f"cannot multiply {list(left.shape)} by {list(right.shape)}: the summed axes differ")
    if start is not None:
        inputs["start"] = as_elements("start", start, F32)
    specs = left.resized(0, dims.symbol("rows")), right.resized(1, dims.symbol("columns"))
    return compiled(_product, *specs, summation, start is not None).run(inputs | right_inputs, thread_count(threads))[
        "product"
    ]
