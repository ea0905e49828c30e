"""Attention in a narrow type, as the recipe key `attention` defines it. docs/numerics.md has the formulas."""

import math

from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.catalog import INT8, UINT8
from lowfp_compiler.formats.narrow import Format, IntFormat
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.wide import F32, I32
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.rewriting import expand_own_steps, replace
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.narrow_forms import narrowest
from lowfp_compiler.numerics.rotation import hadamard
from lowfp_compiler.recipes.recipe import Quantizer, Summation
from lowfp_compiler.shapes import dims

# The keys whose weights share a scale. Blocks are fixed by position, so decoding rounds as prefill does.
WEIGHT_BLOCK = 64
# A block of weights counts as having at least this one, so that its scale has a reciprocal.
LEAST_WEIGHT = 2.0**-100
# The most channels that a Hadamard rotation mixes. Its cost grows with their number, and its gain with the root.
ROTATED_CHANNELS = 32
# 2^f - 1 for f from -1/2 to 1/2, within a relative 1.02e-4 of 2^f: a minimax fit, from the highest power down.
_EXP2 = (0.05500874, 0.24221113, 0.69328297)


def rotated(x: Tensor, how: Quantizer, is_query: bool) -> Tensor:
    """Spreads each channel's outliers over its neighbours, which integers need. No dot product changes."""
    size = math.gcd(dims.multiple(x.shape[-1]), ROTATED_CHANNELS)
    if how.half or not isinstance(how.element, IntFormat) or size == 1:
        return x
    return hadamard(x, size, 1 / size if is_query else 1)


def narrowed(x: Tensor, how: Quantizer) -> Tensor:
    """A half float, or else codes with a scale for each row, which is one head's part of one token."""
    return x.cast(how.half) if how.half else x.builder.quantize(x, how, (*(1,) * (x.rank - 1), None))


def widened(x: Tensor, how: Quantizer) -> Tensor:
    return x.widened() if how.half else x.dequantize()


def narrow_attention(attention: nn.AttentionOp, how: Quantizer, summation: Summation) -> None:
    """Causal attention has its keys and values from a narrow cache, and its queries rotated to match."""
    builder = Builder.at(attention)
    if attention.causal and narrowest(builder.operands(attention.steps[-1])[1]).element != (how.half or how.element):
        raise builder.error(f"its cache is not in {how.format}; compile the checkpoint itself with this recipe")
    expand_own_steps(builder, attention)
    scores, *between, mix = attention.steps
    for exp in [step for step in between if nn.is_function(step, "exp")]:
        builder.anchor = exp
        replace(exp, _coarse_exp(builder.operands(exp)[0]).value)

    builder.anchor = scores
    (queries, keys), values = builder.operands(scores), builder.operands(mix)[1]
    if not attention.causal:
        queries, by_key = rotated(queries, how, is_query=True), rotated(keys.move_axis(-1, -2), how, is_query=False)
        keys, values = widened(narrowed(by_key, how).move_axis(-1, -2), how), widened(narrowed(values, how), how)
    scores.operands = [widened(narrowed(queries, how), how).value, keys.value]
    builder.anchor = mix
    mix.operands = [x.value for x in _mix_operands(builder.operands(mix)[0], values, how)]
    if how.half:
        is_named = isinstance(summation.accumulator, Accumulator) and summation.accumulator.takes_bfloat16
        accumulator = Accumulator(summation.accumulator if is_named else Accumulator.BF16_DOT)
        for matmul in (scores, mix):
            matmul.configure({"accumulate": accumulator})


def _coarse_exp(x: Tensor) -> Tensor:
    """Good to 13 bits, which is more than the weights keep, in half the instructions. It is exactly 0 below -88."""
    bounded, shifter = x.clamp(-88.0, 89.0), 1.5 * 2**23 + 127
    shifted = bounded.fma(1 / math.log(2), shifter)
    fraction, power = bounded.fma(1 / math.log(2), shifter - shifted), (shifted.bitcast(I32) << 23).bitcast(F32)
    return fraction.fma(_EXP2[0], _EXP2[1]).fma(fraction, _EXP2[2]).fma(fraction, 1) * power


def _mix_operands(weights: Tensor, values: Tensor, how: Quantizer) -> tuple[Tensor, Tensor]:
    """The softmax's division is done once for each row or block, and not for each weight."""
    share = weights.builder.constant(1)
    if nn.is_function(weights.op, "div") and weights.op.operand_specs[1].shape[-1:] == (1,) != weights.shape[-1:]:
        weights, share = weights.operands[0], 1 / weights.operands[1]
    if how.half:
        return (weights * share).cast(how.half).widened(), values
    # A scale that changes with each key cannot be applied to a sum over keys, so the weights take the values' scales.
    parts = narrowest(values).parts()
    return _in_blocks(weights * parts.scales.move_axis(-1, -2), share, how.element), parts.codes.widened()


def _in_blocks(weights: Tensor, share: Tensor, format: Format) -> Tensor:
    """Rounds the weights, which are not negative, and multiplies their scales by `share`."""
    *rows, keys = weights.shape
    format = UINT8 if format == INT8 else format
    blocks = dims.ceil_div(keys, WEIGHT_BLOCK)
    padded = weights.pad(-1, 0, blocks * WEIGHT_BLOCK - keys).reshape(*rows, blocks, WEIGHT_BLOCK)
    scales = abs(padded).max(-1, keepdims=False).maximum(LEAST_WEIGHT) * (1 / format.scale_target)
    codes = (weights * (1 / scales).repeat(-1, WEIGHT_BLOCK, keys)).encode(format, Rounding(RoundingMode.NEAREST_EVEN))
    return weights.builder.assemble(codes, scales * share, (*(1,) * len(rows), WEIGHT_BLOCK)).dequantize()
