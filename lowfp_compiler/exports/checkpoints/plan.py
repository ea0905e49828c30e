"""What a recipe asks of each matrix of a checkpoint. An export stores all of that, or refuses the recipe."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from typing import NamedTuple

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError, warn
from lowfp_compiler.exports.checkpoints.folder import LINEAR
from lowfp_compiler.files.mapping import in_pieces
from lowfp_compiler.formats.catalog import element_of
from lowfp_compiler.formats.finite import check_values
from lowfp_compiler.lm.checkpoint.folder import Checkpoint
from lowfp_compiler.lm.decoder import HEAD, Decoder
from lowfp_compiler.numerics.sites import find_sites, precisions
from lowfp_compiler.recipes.presets import PRESETS, find_preset
from lowfp_compiler.recipes.recipe import Precision, Quantizer, Recipe, Summation
from lowfp_compiler.shapes import dims

# What an export reads of a recipe. Any other setting is refused.
_STORED = ("weights", "activations", "summation", "layers", "embeddings", "match")
_NOTHING = Recipe()
_LOADERS_SUMS = Summation(), Summation("f32"), Summation("i32")
# Between them, these suit every layout and shape.
_FOUR_BITS, _EIGHT_BITS = ["int4", "mxfp4"], ["int8-block", "int8", "e4m3-block"]


class Planned(NamedTuple):
    """A linear layer, or one projection of all of a block's experts. Each of `matrices` is a layer of `shape`, [K, N].

    Latent attention multiplies by pieces of a matrix, which then `is_cut`.
    """

    name: str
    matrices: list[str]
    shape: tuple[int, ...]
    weights: Quantizer | None
    activations: Quantizer | None
    is_expert: bool
    is_cut: bool


def planned_layers(checkpoint: Checkpoint, recipe: Recipe, check: Callable[[list[Planned]], object]) -> list[Planned]:
    """`check` refuses what a layout cannot hold. A refusal names the nearest preset that it accepts."""
    graph = Decoder(checkpoint, Recipe()).program().main
    try:
        check(layers := _plan(graph, checkpoint, recipe))
    except LowfpError as refusal:
        for name in _nearest_presets(recipe):
            try:
                check(_plan(graph, checkpoint, find_preset("recipe", name)))
            except LowfpError:
                continue
            raise LowfpError(f"{refusal}. This would export: --recipe {name}") from None
        raise
    quantized = [layer for layer in layers if layer.weights]
    for name in [f"{matrix}.weight" for layer in quantized for matrix in layer.matrices]:
        array = checkpoint.tensors[name]
        check_values(f"the weight {name!r}", in_pieces(array), element_of(array.dtype), finite=True)
    if cut := [layer.name for layer in quantized if layer.is_cut]:
        warn(
            f"layers such as {cut[0]!r} are rounded to nearest as one matrix, as loaders need. The recipe's own run "
            "rounds each head's halves, so measure the export itself"
        )
    return layers


def matrices_of(op: nn.MatmulOp) -> list[str]:
    """The checkpoint's layers that a matmul with weights reads."""
    if not op.routed:
        return [op.at]
    block, _, part = op.at.rpartition(".")
    return [f"{block}.{number}.{part}" for number in range(dims.evaluate(op.operand_specs[1].shape[0], {}))]


def is_cut(op: nn.TensorOp) -> bool:
    return isinstance(op, nn.MatmulOp) and not op.routed and op.operand_specs[1].rank > 2


def check_settings(precision: Precision) -> None:
    """Refuses the settings that no checkpoint can state."""
    if precision.smoothing:
        raise LowfpError("a checkpoint has no place for `smoothing` factors; +fit folds them into the weights")
    if precision.weights and precision.weights.rotate:
        raise LowfpError("a checkpoint cannot tell its loader to rotate the activations; drop +rot")
    for name in [field.name for field in fields(precision) if field.name not in _STORED]:
        if getattr(precision, name) != getattr(_NOTHING, name):
            raise LowfpError(f"a checkpoint has no place for the recipe's `{name}`")
    if precision.summation not in _LOADERS_SUMS:
        raise LowfpError("a checkpoint cannot say how products are summed, which the recipe does")
    if how := precision.activations:
        plain = Quantizer(how.format)
        # A static scale is stored, however it was found. A loader derives dynamic ones by its own rule.
        if how.half or how.round != plain.round or how.scaling == "delayed":
            raise LowfpError("a checkpoint cannot state the activations' 16-bit type, rounding or delayed scaling")
        if how.scaling == "dynamic" and (how.rule, how.scale_element) != (plain.rule, plain.scale_element):
            raise LowfpError("a loader derives the activations' scales in float32 and by amax, unlike the recipe")


def check_blocks_of_experts(formats: Mapping[str, object]) -> None:
    """`formats` has one for each projection of each block. Loaders hold a block's experts as one module."""
    first: dict[str, str] = {}
    for name, format in formats.items():
        if formats[other := first.setdefault(name.rpartition(".")[0], name)] != format:
            raise LowfpError(
                f"loaders need one format for all projections of an expert, and {name!r} is unlike {other!r}"
            )


def _plan(graph: nn.GraphOp, checkpoint: Checkpoint, recipe: Recipe) -> list[Planned]:
    for precision in (recipe, *precisions(graph, recipe).values()):
        check_settings(precision)
    asked: dict[tuple[str, bool], Quantizer] = {}
    for site in find_sites(graph, recipe):
        stored = checkpoint.tensors.get(f"{site.op.at}.weight")
        if site.is_weight and stored is not None and element_of(stored.dtype) == site.quantizer.half:
            continue
        _check_is_linear(site.op, checkpoint)
        asked[site.op.at, site.is_weight] = site.quantizer
    layers = {}
    for op in [op for op in graph.all(nn.MatmulOp) if LINEAR.search(op.at) or (op.at, True) in asked]:
        names, weights, activations = matrices_of(op), asked.get((op.at, True)), asked.get((op.at, False))
        if f"{names[0]}.weight" not in checkpoint.tensors:
            raise LowfpError(f"the experts of {op.at!r} differ in type; store them all in one")
        if (weights and (weights.half or weights.adaptive)) or (activations and not weights):
            raise LowfpError(f"{op.at!r}: an export holds weights in a fixed narrow format, or the layer as it is")
        shape = checkpoint.tensors[f"{names[0]}.weight"].shape[::-1]
        layers[op.at] = Planned(op.at, names, shape, weights, activations, bool(op.routed), is_cut(op))
    if not any(layer.weights for layer in layers.values()):
        raise LowfpError("the recipe quantizes no layer")
    return list(layers.values())


def _check_is_linear(op: nn.TensorOp, checkpoint: Checkpoint) -> None:
    if LINEAR.search(op.at) or (op.at == HEAD and not checkpoint.config.ties_embeddings):
        return
    if op.at == HEAD or isinstance(op, nn.GatherOp):
        raise LowfpError(f"the recipe quantizes {op.at!r}, and an export keeps the embedding table wide")
    raise LowfpError(
        f"the recipe quantizes {op.at!r}, and loaders quantize neither routers nor attention's own matmuls; "
        "end the pattern that matches it with a projection's name, as in '*_proj'"
    )


def _nearest_presets(recipe: Recipe) -> Iterator[str]:
    """First those with the recipe's own weights, and then those with about as many bits."""
    first = next((each for each in recipe.precisions if each.weights and not each.weights.half), PRESETS["int8"])
    how = first.weights
    assert how is not None
    own = [name for name, preset in PRESETS.items() if "+" not in name and preset.weights == how.fitted(False)]
    others = _FOUR_BITS + _EIGHT_BITS if how.element.bits <= 4 else _EIGHT_BITS
    has_own_activations = first.activations and first.activations.format == how.format
    names = [f"{name}+act" for name in own if has_own_activations] + own + others
    if how.is_fitted:
        yield from (f"{name}+fit" for name in names)
    yield from names
