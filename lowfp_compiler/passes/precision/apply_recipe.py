"""`apply-recipe`: writes a recipe into the graph. No later pass adds, drops or moves a quantization."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.rounding import MIX_ROUNDS, random_key
from lowfp_compiler.formats.wide import F32, I64, U64, Wide
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import tidy
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.health import operand_range_counts
from lowfp_compiler.numerics.quantization import quantized_spec
from lowfp_compiler.numerics.sites import FOLDED, Site, backward_matmuls, find_sites, fitted_names, precisions
from lowfp_compiler.recipes.recipe import Quantizer, Recipe
from lowfp_compiler.recipes.recipe_file import find_recipe
from lowfp_compiler.shapes.spec import BlockShape, Role, Spec

# The state that counts a training step, and the start of the names of its outputs of gradient health.
STEP_COUNT = "step count"
HEALTH = "health of "
# A sum of 256 products of this size still fits float32.
MOST_PRODUCT = 2.0**120


@dataclass(frozen=True)
class ApplyRecipe(CompilerPass):
    """`recipe` is a preset, a file or a recipe's JSON. `amax` has a calibrated value for each static site.

    `tapers` has FORMAT:SCALE_TARGET for each site whose weights are adaptive.
    Fitting supplies weights: the parts of each fitted site, and the neighbours that it folded smoothing into.
    """

    name = "apply-recipe"
    illegal_before = (legality.KERNEL_CALLS, legality.GRADIENTS)

    recipe: str | None = None
    amax: tuple[float, ...] = ()
    tapers: tuple[str, ...] = ()

    def transform(self, program: Program) -> None:
        graph, recipe = program.main, find_recipe(self.recipe)
        chosen = precisions(graph, recipe)
        origins = backward_matmuls(graph, chosen)
        for matmul, precision in (chosen | {op: chosen[origin] for op, origin in origins.items()}).items():
            if isinstance(matmul, nn.MatmulOp):
                summation = precision.summation
                matmul.accumulate = Accumulator(summation.accumulator) if summation.accumulator else None
                matmul.exact, matmul.compress_zeros = summation.exact, precision.compress_zeros
                matmul.promote_every = None if summation.promote_every == "auto" else summation.promote_every or "never"
                matmul.max_error = summation.max_error and float(summation.max_error)

        quantize_sites(graph, recipe, self.tapers, self._calibrated)
        for weight in graph.all(nn.WeightOp):
            if weight.named + FOLDED in program.weights:
                weight.named += FOLDED
        _report_health(graph, origins)
        tidy(graph)

    def _calibrated(self, builder: Builder, number: int) -> Tensor:
        if number >= len(self.amax):
            raise builder.error("static scales need `calibration` inputs, or a `scale` in the recipe")
        return _data(builder, self.amax[number], F32)


def quantize_sites(
    graph: nn.GraphOp, recipe: Recipe, tapers: Sequence[str], calibrated: Callable[[Builder, int], Tensor]
) -> None:
    """`calibrated` gives the amax of the nth site that needs one."""
    builder, numbers = Builder(graph), count()
    shared: dict[object, Tensor] = {}
    is_step = any(op.gradient_of is not None for op in graph.all(nn.MatmulOp))

    def round_once(x: Tensor, how: Quantizer, block: BlockShape, amax: Tensor | None, number: int) -> Tensor:
        """Shares codes between views of one tensor, where the blocks allow.

        The three matmuls of a training step have such views, and so do a table and the head that is tied to it.
        """
        view = x.op
        if isinstance(view, nn.TransposeOp):
            turned = tuple(block[view.order.index(axis)] for axis in range(x.rank))
            is_tied = (view.operands[0], how, turned, amax) in tables and not (
                how.is_stochastic or how.scaling == "delayed"
            )
            if is_step or is_tied:
                return builder.like(view, round_once(x.operands[0], how, turned, amax, number))
        if is_step and isinstance(view, nn.ReshapeOp) and not any(block):
            return builder.like(view, round_once(x.operands[0], how, (None,) * view.source.rank, amax, number))
        key = (x.value, how, block, amax)
        if key not in shared:
            stem = stems.get(sites[number])
            shared[key] = _fitted(x, how, block, stem) if stem else rounded(x, how, block, amax, number)
        return shared[key]

    sites = find_sites(graph, recipe, tapers)
    _check_products(sites)
    stems = fitted_names(sites)
    tables = {(s.value, s.quantizer, s.block, None) for s in sites if isinstance(s.op, nn.GatherOp)}
    for number, site in enumerate(sites):
        builder.anchor, builder.layer_name = site.op, site.op.at
        amax = calibrated(builder, next(numbers)) if site.needs_calibration else None
        site.op.operands[site.operand] = round_once(
            builder.tensor(site.value), site.quantizer, site.block, amax, number
        ).value


def _check_products(sites: list[Site]) -> None:
    """Refuses two formats so wide, or so small, that float32 cannot hold a sum of their products."""
    other_operands: dict[nn.TensorOp, Quantizer] = {}
    for site in sites:
        how = site.quantizer
        if how.half or how.scale is not None:
            continue
        if (
            other := other_operands.get(site.op)
        ) and not 1 / MOST_PRODUCT < other.rule.target * how.rule.target < MOST_PRODUCT:
            raise LowfpError(
                f"{site.op.at!r}: sums of {other.format} times {how.format} would leave float32's range, since their "
                f"values are scaled to {other.rule.target:.3g} and {how.rule.target:.3g}; set a scale_target near 1"
            )
        other_operands[site.op] = how


def _report_health(graph: nn.GraphOp, origins: dict[nn.MatmulOp, nn.MatmulOp]) -> None:
    first = {origin: op for op, origin in reversed(origins.items())}
    names = Counter(origin.at for origin in first)
    for origin, op in first.items():
        builder = Builder(graph)
        builder.anchor, builder.layer_name = op, op.at
        name = origin.at if origin.at and names[origin.at] == 1 else f"{origin.at}#{origin.product}"
        builder.output(HEALTH + name, operand_range_counts(builder.operands(op)[op.gradient_of or 0]))


def rounded(x: Tensor, how: Quantizer, block: BlockShape, amax: Tensor | None = None, number: int = 0) -> Tensor:
    """x, quantized and back in its own type. `number` sets a site's random stream and history apart."""
    builder, given = x.builder, {}
    if how.half:
        return x.cast(how.half).cast(x.element)
    if how.adaptive:
        raise builder.error("an adaptive format is chosen from all of a model's weights, so only `compile` can use it")
    if how.scale is not None:
        given["scales"] = _data(builder, float(how.scale), F32).cast(how.scale_element).with_rank(x.rank)
    elif amax is not None:
        given["scales"] = _scale_for(amax, how, x.rank)
    elif how.scaling == "delayed":
        given["scales"] = _scale_for(_delayed_amax(x, how, f"amax history {number}"), how, x.rank)
    asymmetric = how.is_unsigned_integer and not given
    key = _key(builder, how.seed or 0, number) if how.is_stochastic else None
    return builder.quantize(x, how, block, given, key, asymmetric=asymmetric).dequantize().cast(x.element)


def _fitted(x: Tensor, how: Quantizer, block: BlockShape, stem: str) -> Tensor:
    builder, spec = x.builder, quantized_spec(x.shape, how, block)
    parts = [builder.emit(nn.WeightOp, spec=part, named=f"{stem}.{name}") for name, part in spec.parts.items()]
    return builder.emit(lowfp.AssembleOp, *parts, spec=spec).dequantize().cast(x.element)


def _data(builder: Builder, value: float, element: Wide) -> Tensor:
    return builder.emit(nn.ConstantOp, spec=Spec((), element), value=value, data=True)


def _key(builder: Builder, seed: int, number: int) -> Tensor:
    """A training step folds its count in, so that each step draws afresh."""
    key = _data(builder, random_key(seed, number), U64)
    for step in [op for op in builder.graph.all(nn.InputOp) if (op.named, op.role) == (STEP_COUNT, Role.STATE)]:
        key = key + builder.tensor(step.result)
        for shift, multiplier in MIX_ROUNDS:
            key = (key ^ (key >> shift)) * multiplier
    return key


def _scale_for(amax: Tensor, how: Quantizer, rank: int) -> Tensor:
    """The scale that the quantizer's rule gives a tensor whose largest magnitude is `amax`, with the margin."""
    builder = amax.builder
    key = builder.constant(0, U64) if how.is_stochastic else None
    largest = (amax * how.margin).reshape(*(1,) * rank)
    return builder.quantize(largest, how, (None,) * rank, key=key).parts()["scales"]


def _delayed_amax(x: Tensor, how: Quantizer, name: str) -> Tensor:
    """The largest amax of earlier calls, or this call's while there is none. Infinity and NaN are not recorded."""
    builder = x.builder
    history = builder.input(name, (how.history,), F32, role=Role.STATE)
    current = abs(x.widened()).max().reshape(1).maximum(0)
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
