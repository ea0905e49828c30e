"""The ops that round one operand as a recipe's quantizer says: with dynamic, static or delayed scales."""

import math
from typing import NamedTuple

from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.rounding import Rounding, RoundingMode, random_key
from lowfp_compiler.formats.wide import F32, I64, U64, Wide
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.random import mixed
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes.spec import BlockShape, Part, Role, Spec

# The state that counts a training step.
STEP_COUNT = "step count"


class Calibrated(NamedTuple):
    """For an unsigned format, `amax` is the width of the values' range, and `zero_point` the code of 0 in it."""

    amax: Tensor
    zero_point: int = 0


def rounded(
    x: Tensor,
    how: Quantizer,
    block: BlockShape,
    calibrated: Calibrated | None = None,
    number: int = 0,
    *,
    trains: bool = False,
) -> Tensor:
    """x, quantized and back in its own type. `number` sets a site's random stream and history apart.

    A NaN in `x` shows in a NaN code or scale. Under a static scale it can do neither, and is an error of the call;
    except in a step that `trains`, which must run to its end to be skipped.
    """
    builder, given = x.builder, {}
    if how.half:
        return x.cast(how.half).cast(x.element)
    if how.adaptive:
        raise builder.error("an adaptive format is chosen from all of a model's weights, so only `compile` can use it")
    if how.scale is not None:
        given[Part.SCALES] = data_constant(builder, float(how.scale), F32).cast(how.scale_element).with_rank(x.rank)
    elif calibrated:
        given[Part.SCALES] = _scale_for(calibrated.amax, how, x.rank)
        if calibrated.zero_point:
            given[Part.ZERO_POINTS] = _code(data_constant(builder, float(calibrated.zero_point), F32), how, x.rank)
    elif how.scaling == "delayed":
        given = _delayed_parts(x.widened(), how, f"amax history {number}")
    hides_nan = bool(given) and how.element.nan_code is None and not how.nan_to_zero
    if hides_nan and (trains or how.scaling == "delayed"):
        has_nan = abs(x.widened()).max().is_nan()
        given[Part.SCALES] = has_nan.select(math.nan, given[Part.SCALES].widened()).cast(how.scale_element)
        hides_nan = False
    asymmetric = how.is_unsigned_integer and not given
    key = _key(builder, how.seed or 0, number) if how.is_stochastic else None
    q = builder.quantize(x, how, block, given, key, asymmetric=asymmetric, refuses_nan=hides_nan)
    return q.dequantize().cast(x.element)


def data_constant(builder: Builder, value: float, element: Wide) -> Tensor:
    return builder.emit(nn.ConstantOp, spec=Spec((), element), value=value, data=True)


def _code(value: Tensor, how: Quantizer, rank: int) -> Tensor:
    return value.encode(how.element, Rounding(RoundingMode.NEAREST_EVEN)).reshape(*(1,) * rank)


def _delayed_parts(x: Tensor, how: Quantizer, name: str) -> dict[Part, Tensor]:
    """An unsigned format's history is of the range's width. This call's values say where in the range 0 lies."""
    x = x.is_nan().select(0.0, x) if how.nan_to_zero else x
    if not how.is_unsigned_integer:
        return {Part.SCALES: _scale_for(_delayed_amax(abs(x).max().reshape(1).maximum(0), how, name), how, x.rank)}
    below, above = (side.max().reshape(1).maximum(0) for side in (-x, x))
    scales = _scale_for(_delayed_amax(below + above, how, name), how, x.rank)
    return {Part.SCALES: scales, Part.ZERO_POINTS: _code(below / (below + above) * how.top_code, how, x.rank)}


def _key(builder: Builder, seed: int, number: int) -> Tensor:
    """A training step folds its count in, so that each step draws afresh."""
    key = data_constant(builder, random_key(seed, number), U64)
    for step in [op for op in builder.graph.all(nn.InputOp) if (op.named, op.role) == (STEP_COUNT, Role.STATE)]:
        key = mixed(key + builder.tensor(step.result))
    return key


def _scale_for(amax: Tensor, how: Quantizer, rank: int) -> Tensor:
    """The scale that the quantizer's rule gives a tensor whose largest magnitude is `amax`, with the margin."""
    builder = amax.builder
    key = builder.constant(0, U64) if how.is_stochastic else None
    largest = (amax * how.margin).reshape(*(1,) * rank)
    return builder.quantize(largest, how, (None,) * rank, key=key).parts().scales


def _delayed_amax(current: Tensor, how: Quantizer, name: str) -> Tensor:
    """The largest amax of earlier calls, or this call's while there is none. Infinity and NaN are not recorded."""
    builder = current.builder
    history = builder.input(name, (how.history,), F32, role=Role.STATE)
    recorded = (current <= F32.largest).select(current, 0)
    builder.output(name, builder.concat([history.slice(0, 1, how.history - 1), recorded], 0), role=Role.STATE)
    earlier = history.max()
    amax = (earlier > 0).select(earlier, current)
    if how.refresh == 1:
        return amax
    held, age = (
        builder.input(f"{name} {part}", (1,), element, role=Role.STATE)
        for part, element in (("held", F32), ("age", I64))
    )
    amax = (age.eq(0) | ~((held > 0) & (held <= F32.largest))).select(amax, held)
    builder.output(f"{name} held", amax, role=Role.STATE)
    builder.output(f"{name} age", (age + 1 < how.refresh).select(age + 1, 0), role=Role.STATE)
    return amax
