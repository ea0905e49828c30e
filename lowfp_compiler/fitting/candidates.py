"""The scales that a fit tries for each block. They come from the compiler's own ops for quantizing."""

from itertools import product

import numpy as np

from lowfp_compiler.driver.snippets import symbolic
from lowfp_compiler.formats.catalog import E1M0
from lowfp_compiler.formats.scaling import RuleName
from lowfp_compiler.formats.wide import F32, U8, Array
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.block_scales import block_reach, hif4_scaled, hif4_scales, two_level_grids, with_sign
from lowfp_compiler.numerics.quantization import quantized_spec
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes.spec import GRIDS, Part, Parts

RATIOS, RATIOS_OF_A_SIDE = 16, 6
# By the bits of a code, the least share of a block's amax that is worth trying.
LEAST_RATIOS = {2: 0.45, 3: 0.62, 4: 0.76, 5: 0.88}
HIF4_RATIOS = (1, 0.8, 0.9, 1.12)
# With these, a code times its step, plus any offset, is a weight.
STEPS, OFFSETS, ZEROS = "steps", "added", "zeros"


def searched_block(how: Quantizer, block: int | None) -> int | None:
    """How many weights along K choose their scales together. HiFloat4's choose only their micro-exponents."""
    micro_exponents = how.block_format.micro_exponents if how.block_format else ()
    return micro_exponents[-1] if micro_exponents else block


def has_two_sides(how: Quantizer) -> bool:
    """Whether a scale's sign matters: two's complement has one more value below zero."""
    return how.element.lowest < 0 and how.element.lowest != -how.element.largest and how.scale_element.lowest < 0


def scale_ratios(how: Quantizer) -> Array:
    """For each candidate, the factors on how far a block reaches below zero and above it.

    Under 1 they clip, and over 1 they shift the grid. Negative ones turn it around.
    """
    if how.rule.name == RuleName.HIF4:
        return np.ones((8, 2), np.float32)
    if not how.search_scales or how.rule.name in (RuleName.MX, RuleName.POW2):
        return np.array([1, 2, 0.5] if how.search_scales else [1], np.float32)[:, None].repeat(2, 1)
    low = LEAST_RATIOS.get(how.element.bits, 0.94)
    if how.is_unsigned_integer or (how.block_format and how.block_format.has_offsets):
        sides = [1, *np.geomspace(low, 1.08, RATIOS_OF_A_SIDE - 1)]
        return np.array(list(product(sides, sides)), np.float32)
    high = 1.6 if how.element.tiers else 1.16 if how.rule.name == RuleName.SIGNED else 1.05
    low *= how.element.largest / -how.element.lowest if has_two_sides(how) and how.rule.name == RuleName.AMAX else 1
    ratios = np.array([1, *np.geomspace(low, high, RATIOS - 1, endpoint=False)], np.float32)
    return np.concatenate([ratios, -ratios] if has_two_sides(how) else [ratios])[:, None].repeat(2, 1)


def shared_scales(builder: Builder, how: Quantizer) -> dict[str, Tensor]:
    """The outermost scales of a nested type. They are fixed first, since its blocks are rounded far apart."""
    x = builder.input("x", symbolic(2))
    spec = quantized_spec(x.shape, how, how.block_for(0))
    if how.rule.name != RuleName.HIF4:
        # They leave room for the candidates that the largest block is likely to choose.
        room = 1.12 * float(np.median(abs(scale_ratios(how)))) if how.search_scales else 1
        below, above = block_reach(x, spec.block)
        grids = two_level_grids(below * room, above * room, how.rule.target, spec)
        return {f"{name}.{Part.SCALES}": grid.parts().scales for name, grid in grids.items()}

    def tried(ratio: float) -> tuple[Tensor, Tensor]:
        quotient, scales = hif4_scaled(x, spec, outermost := hif4_scales(x * ratio, spec))
        errors = (x - builder.assemble(quotient.cast(spec.element), scales, spec.block).dequantize()) / pivots
        squares = (errors * errors).pad(0, 0, outermost.shape[0] * depth - x.shape[0])
        return outermost.bitcast(U8), squares.reshape(outermost.shape[0], depth, x.shape[1]).sum(1, keepdims=False)

    pivots, depth = builder.input("pivots", x.shape[:1]).unsqueeze(1), how.block_for(0)[0] or 1
    (best, least), *others = map(tried, HIF4_RATIOS if how.search_scales else (1,))
    for codes, loss in others:
        best, least = (loss < least).select(codes, best), loss.minimum(least)
    return {[*spec.plain_parts][-1]: best.bitcast(how.scale_element)}


def candidates(x: Tensor, how: Quantizer, across: int | None) -> dict[str, Tensor]:
    """The stored parts and the grids of a block `x`, each as [rows, candidates, columns]."""
    ratios = x.builder.input("ratios", [len(scale_ratios(how)), 2])
    if how.rule.name == RuleName.HIF4:
        return _micro_exponents(x, how, len(scale_ratios(how)))
    below, above = (side * abs(ratios.slice(1, n, 1)) for n, side in enumerate(block_reach(x, (None, 1))))
    is_turned = ratios.slice(1, 0, 1) < 0
    if how.block_format and how.block_format.has_levels:
        found = _two_levels(is_turned.select(above, below), is_turned.select(below, above), how)
    else:
        found = _plain_scales(below, above, is_turned, how, across)
    return {name: part.unsqueeze(0) for name, part in found.items()}


def _plain_scales(
    below: Tensor, above: Tensor, is_turned: Tensor, how: Quantizer, across: int | None
) -> dict[str, Tensor]:
    builder, (count, columns) = below.builder, below.shape
    # The extremes decide a block's scale, so the rows between them need not be scaled by each ratio.
    extremes = builder.concat([-below.unsqueeze(1), above.unsqueeze(1)], 1)
    given = {Part.GLOBAL_SCALE: builder.input(Part.GLOBAL_SCALE, ())} if how.has_global_scale else {}
    q = builder.quantize(extremes, how, (1, None, across), given, asymmetric=how.is_unsigned_integer)
    parts = Parts({name: part.reshape(count, part.shape[2]) for name, part in q.parts().items() if name in GRIDS})
    if how.search_scales and has_two_sides(how):
        below, above = (side.reshape(*parts.scales.shape) for side in block_reach(extremes, (1, None, across)))
        scales = with_sign(abs(parts.scales.widened()), below, above, how.element)
        parts[Part.SCALES] = is_turned.select(-scales, scales).cast(how.scale_element)

    def by_column(part: Tensor) -> Tensor:
        return part.repeat(1, across, columns) if across else part.broadcast_to([count, columns])

    steps = parts.scales.widened() * given.get(Part.GLOBAL_SCALE, 1)
    zeros = {ZEROS: by_column(parts.zero_points.widened())} if how.is_unsigned_integer else {}
    return parts | {STEPS: by_column(steps)} | zeros


def _two_levels(below: Tensor, above: Tensor, how: Quantizer) -> dict[str, Tensor]:
    """Each candidate stands for a block of its own, under the one shared scale."""
    builder, (count, columns), depth = below.builder, below.shape, how.block_for(0)[0] or 1
    spec = quantized_spec((count, depth, columns), how, (1, depth, 1))

    def shared(name: str) -> Tensor:
        return builder.input(f"{name}.{Part.SCALES}", (1, columns), how.scale_element).broadcast_to((count, 1, columns))

    given = {name: shared(name) for name in spec.nested_parts}
    grids, found = two_level_grids(below.unsqueeze(1), above.unsqueeze(1), how.rule.target, spec, given), {}
    for name, grid in grids.items():
        found[f"{name}.{Part.CODES}" if given else name] = grid.parts().codes
        found[STEPS if name == Part.SCALES else OFFSETS] = grid.dequantize() if given else grid.widened()
    return {name: part.reshape(count, columns) for name, part in found.items()}


def _micro_exponents(x: Tensor, how: Quantizer, count: int) -> dict[str, Tensor]:
    """The bits of a candidate's number are the micro-exponent of all eight, and then those of each four."""
    builder, (depth, columns) = x.builder, x.shape
    _, of_fours, of_eight, outermost = quantized_spec(x.shape, how, how.block_for(0)).plain_parts
    numbers, fours = builder.iota(count).reshape(1, count, 1), (depth + 3) // 4
    bits = {of_eight: numbers & 1, of_fours: (numbers >> (builder.iota(fours) + 1).reshape(fours, 1, 1)) & 1}
    factors = ((bits[of_eight] + 1) * (bits[of_fours] + 1)).cast(F32)
    steps = factors * builder.input(outermost, (1, columns), how.scale_element).widened()
    parts = {name: each.cast(U8).broadcast_to((each.shape[0], count, columns)) for name, each in bits.items()}
    return {name: part.bitcast(E1M0) for name, part in parts.items()} | {STEPS: steps}
