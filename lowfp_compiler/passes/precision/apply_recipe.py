"""`apply-recipe`: writes a recipe into the graph. No later pass adds, drops or moves a quantization."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import scope_of, tidy, value_key
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.attention import narrow_attention
from lowfp_compiler.numerics.health import operand_range_counts
from lowfp_compiler.numerics.quantization import quantized_spec
from lowfp_compiler.numerics.rotation import rotated_operand
from lowfp_compiler.numerics.site_rounding import Calibrated, data_constant, rounded
from lowfp_compiler.numerics.sites import Site, backward_matmuls, find_sites, narrow_attentions, precisions
from lowfp_compiler.recipes.recipe import Quantizer, Recipe
from lowfp_compiler.recipes.recipe_file import find_recipe
from lowfp_compiler.shapes.spec import BlockShape, Spec

# Begins the names of a training step's outputs of gradient health.
HEALTH = "health of "
# A sum of 256 products of this size still fits float32.
MOST_PRODUCT = 2.0**120


@dataclass(frozen=True)
class ApplyRecipe(CompilerPass):
    """`recipe` is a preset, a file or a recipe's JSON. What depends on data, earlier stages noted on the layers."""

    name = "apply-recipe"
    illegal_before = (legality.KERNEL_CALLS, legality.GRADIENTS)

    recipe: str | None = None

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

        attentions = narrow_attentions(graph, recipe)
        quantize_sites(graph, recipe, _noted_range)
        for attention in attentions:
            narrow_attention(attention, Quantizer(str(recipe.attention)), recipe.summation)
        _check_fitted_parts(program)
        _report_health(origins)
        tidy(graph)


def _noted_range(builder: Builder, site: Site) -> Calibrated:
    if (amax := site.finding("amax")) is None:
        raise builder.error("static scales need `calibration` inputs, or a `scale` in the recipe")
    how, zero_point = site.quantizer, site.finding("zero_point") or 0
    if not (amax >= 0 and 0 <= zero_point <= (how.top_code if how.is_unsigned_integer else 0)):
        raise builder.error(f"the amax {amax} and the zero point {zero_point} are no range for {how.format}")
    return Calibrated(data_constant(builder, float(amax), F32), zero_point)


def _check_fitted_parts(program: Program) -> None:
    """Text from after `fit` may have been edited, or come with another recipe."""
    specs: dict[str, Spec] = {}
    for op in program.main.all(nn.WeightOp):
        if specs.setdefault(op.named, op.spec) != op.spec or (program.weights and op.named not in program.weights):
            raise LowfpError(f"there is no {op.named!r} of the type {op.spec}; it was fitted for another recipe")


def quantize_sites(graph: nn.GraphOp, recipe: Recipe, calibrated: Callable[[Builder, Site], Calibrated]) -> None:
    """`calibrated` gives the range of a site that needs one."""
    builder = Builder(graph)
    shared, first_numbers = dict[object, Tensor](), dict[object, int]()
    is_step = any(op.gradient_of is not None for op in graph.all(nn.MatmulOp))

    def round_once(x: Tensor, how: Quantizer, block: BlockShape, amax: Calibrated | None, number: int) -> Tensor:
        """Shares codes between views of one tensor, where the blocks allow.

        The three matmuls of a training step have such views, and so do a table and the head that is tied to it.
        """
        view = x.op
        if isinstance(view, nn.TransposeOp):
            turned = tuple(block[view.order.index(axis)] for axis in range(x.rank))
            is_repeatable = not (how.is_stochastic or how.scaling == "delayed")
            is_tied = is_repeatable and (view.operands[0], how, turned, amax) in tables
            if is_step or is_tied:
                return builder.like(view, round_once(x.operands[0], how, turned, amax, number))
        if is_step and isinstance(view, nn.ReshapeOp) and not any(block):
            return builder.like(view, round_once(x.operands[0], how, (None,) * view.source.rank, amax, number))
        key = (how, block, amax, scope_of(sites[number].op))
        if (x.value, key) not in shared:
            # Each convolution rounds its own patches. Equal ones draw the same random numbers, and are merged later.
            draws = first_numbers.setdefault((value_key(x.value), key), number) if how.is_stochastic else number
            if how.is_fitted:
                shared[x.value, key] = _fitted(x, how, block, sites[number].finding("fitted"))
            else:
                shared[x.value, key] = rounded(x, how, block, amax, draws, trains=is_step)
        return shared[x.value, key]

    sites = find_sites(graph, recipe)
    _check_products(sites)
    _rotate(builder, sites)
    tables = {(s.value, s.quantizer, s.block, None) for s in sites if isinstance(s.op, nn.GatherOp)}
    for number, site in enumerate(sites):
        builder.move_to(site.op)
        amax = calibrated(builder, site) if site.needs_calibration else None
        x = builder.tensor(site.value)
        site.op.operands[site.operand] = round_once(x, site.quantizer, site.block, amax, number).value
    _drop_findings(graph, sites)


def _rotate(builder: Builder, sites: list[Site]) -> None:
    weights = {site.op: site.operand for site in sites if site.quantizer.rotate}
    for site in sites:
        if site.op in weights and site.quantizer.scaling == "static":
            raise LowfpError(f"{site.op.at!r}: a static scale does not fit rotated values; give its operands a block")
    for op, weight in weights.items():
        builder.move_to(op)
        for side, x in enumerate(builder.operands(op)[:2]):
            op.operands[side] = rotated_operand(x, -1 - side, side == weight).value


def _drop_findings(graph: nn.GraphOp, sites: list[Site]) -> None:
    for site in sites:
        is_static = site.needs_calibration
        used = {"amax": is_static, "zero_point": is_static, "fitted": site.quantizer.is_fitted}
        site.op.note_findings(site.operand, **{name: None for name in nn.FINDINGS if used.get(name, True)})
    for op in graph.all(nn.LayerOp):
        if not op.attributes.keys().isdisjoint(nn.FINDINGS):
            raise LowfpError(f"{op.at!r} was fitted or calibrated for another recipe; compile it with that one")


def _check_products(sites: list[Site]) -> None:
    """Refuses two formats so wide, or so small, that float32 cannot hold a sum of their products."""
    other_operands: dict[nn.TensorOp, Quantizer] = {}
    for site in sites:
        how = site.quantizer
        if how.half or how.scale is not None:
            continue
        other = other_operands.get(site.op)
        if other and not 1 / MOST_PRODUCT < other.rule.target * how.rule.target < MOST_PRODUCT:
            raise LowfpError(
                f"{site.op.at!r}: sums of {other.format} times {how.format} would leave float32's range, since their "
                f"values are scaled to {other.rule.target:.3g} and {how.rule.target:.3g}; set a scale_target near 1"
            )
        other_operands[site.op] = how


def _report_health(origins: dict[nn.MatmulOp, nn.MatmulOp]) -> None:
    first = {origin: op for op, origin in reversed(origins.items())}
    names = Counter(origin.at for origin in first)
    for origin, op in first.items():
        builder = Builder.at(op)
        name = origin.at if origin.at and names[origin.at] == 1 else f"{origin.at}#{origin.product}"
        builder.output(HEALTH + name, operand_range_counts(builder.operands(op)[op.gradient_of or 0]))


def fitted_parts(x: Tensor, how: Quantizer, block: BlockShape, stem: str) -> dict[str, Tensor]:
    parts = quantized_spec(x.shape, how, block).plain_parts
    return {name: x.builder.emit(nn.WeightOp, spec=part, named=f"{stem}.{name}") for name, part in parts.items()}


def _fitted(x: Tensor, how: Quantizer, block: BlockShape, stem: str | None) -> Tensor:
    if stem is None:
        raise x.builder.error("+fit needs the stage fit, with the weights and calibration inputs; start before it")
    parts, spec = fitted_parts(x, how, block, stem), quantized_spec(x.shape, how, block)
    return x.builder.from_plain_parts(spec, parts).dequantize().cast(x.element)
