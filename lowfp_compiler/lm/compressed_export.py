"""Writes a decoder's quantized weights as a compressed-tensors checkpoint, which transformers and vLLM load."""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.driver.snippets import constant_arrays
from lowfp_compiler.errors import LowfpError, warn
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import backward_slice, constant_values
from lowfp_compiler.lm import compressed_schemes
from lowfp_compiler.lm.checkpoint import Checkpoint
from lowfp_compiler.lm.decoder import EMBEDDING, HEAD
from lowfp_compiler.lm.export import write_checkpoint
from lowfp_compiler.numerics.sites import FOLDED
from lowfp_compiler.progress import progress
from lowfp_compiler.recipes.recipe import Override, Recipe
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import QuantizedSpec


class _Layer(NamedTuple):
    """One matrix of the checkpoint. `spec` and `parts` are [K, N]."""

    name: str
    spec: QuantizedSpec
    parts: dict[str, Array]


def storable_recipe(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    """The recipe without what the layout leaves to the loader. Says what it drops, and refuses what it cannot."""
    if any(each.smoothing for each in recipe.precisions):
        raise LowfpError(
            "a checkpoint has no place for `smoothing` factors; use +fit, which folds them into the weights"
        )
    wide = [EMBEDDING, HEAD] if checkpoint.config.ties_embeddings else [EMBEDDING]
    overrides = [recipe.override_for([name, f"{name}.weight"]) or recipe.embeddings for name in wide]
    if any(each and each.weights for each in overrides):
        warn(f"the export leaves {' and '.join(wide)} unquantized, as its loaders expect")
    if recipe.kv_cache:
        warn("the export says nothing of kv_cache, which its loaders choose themselves")
    return replace(recipe, layers=(*recipe.layers, *(Override(match=name) for name in wide)), kv_cache=None)


def export_compressed(checkpoint: Checkpoint, frozen: Program, folder: Path, threads: int) -> None:
    """`frozen` stands after `apply-recipe`, with its codes and scales as weights."""
    tensors, constant = dict(checkpoint.tensors), constant_values(frozen.main)
    for name, array in frozen.used_weights().items():
        if name.endswith(FOLDED):
            tensors |= _unstacked(name.removesuffix(FOLDED), array)
    targets: dict[str, list[str]] = defaultdict(list)
    # For each input, how each of the layers that read it is stored.
    siblings: dict[object, dict[str, object]] = defaultdict(dict)
    dropped, ignored = [], []
    for op in progress([op for op in frozen.main.all(nn.MatmulOp) if op.operands[1] in constant], "exporting"):
        layers, rounding = _layers(op, frozen, checkpoint), _quantize_op(op)
        ignored += [] if layers else _checkpoint_layers(op)
        kinds = siblings[(rounding or op).operands[0]]
        kinds[op.at] = None
        for name, spec, parts in layers:
            inputs, input_parts = _inputs(rounding, spec, frozen, constant, threads)
            dropped += [name] if rounding and not inputs else []
            scheme = compressed_schemes.scheme(name, spec, inputs)
            stored = compressed_schemes.tensors(spec, parts, scheme["format"]) | input_parts
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{part}": array for part, array in stored.items()}
            targets[json.dumps(scheme)].append(name)
            kinds[op.at] = json.dumps(scheme), float(parts.get("global-scale", 1))
    if not targets:
        raise LowfpError("the recipe quantizes no layer that this layout can hold; try --recipe nvfp4+fit")
    if dropped:
        warn(
            f"the layout cannot hold the activations' format of layers such as {dropped[0]!r}; only weights are written"
        )
    _warn_of_unlike_siblings(list(siblings.values()))
    write_checkpoint(folder, checkpoint, tensors, _config(targets, ignored))


def _inputs(
    op: lowfp.QuantizeOp | None, weights: QuantizedSpec, frozen: Program, constant: set[SSAValue], threads: int
) -> tuple[dict[str, Any] | None, dict[str, Array]]:
    """The scheme of a layer's activations, if the layout has one, and any static scale."""
    scale = op.given_parts.get("scales") if op else None
    if op is None or (scale is not None and scale not in constant):
        return None, {}
    scheme = compressed_schemes.activation_scheme(lowfp.quantized(op, op.spec), weights, is_static=scale is not None)
    if scheme is None or scale is None:
        return scheme, {}
    return scheme, {"input_scale": constant_arrays(frozen, [scale], threads)[0].reshape(1)}


def _unstacked(name: str, array: Array) -> dict[str, Array]:
    """The checkpoint's own tensors, of which a stack of experts has one for each."""
    return {name.replace(".*.", f".{n}."): each for n, each in enumerate(array)} if ".*." in name else {name: array}


def _checkpoint_layers(op: nn.MatmulOp) -> list[str]:
    block, _, part = op.at.rpartition(".")
    experts = range(dims.evaluate(op.operand_specs[1].shape[0], {}))
    return [f"{block}.{number}.{part}" for number in experts] if op.routed else [op.at]


def _quantize_op(op: nn.MatmulOp) -> lowfp.QuantizeOp | None:
    source = nn.producer(op.operands[0])
    quantized = source.operands[0].owner if isinstance(source, lowfp.DequantizeOp) else None
    return quantized if isinstance(quantized, lowfp.QuantizeOp) else None


def _layers(op: nn.MatmulOp, frozen: Program, checkpoint: Checkpoint) -> list[_Layer]:
    """Empty if the matmul's weights are not quantized. Half floats stay as the checkpoint has them."""
    assembled = [source for source in backward_slice(op.operands[1]) if isinstance(source, lowfp.AssembleOp)]
    if not assembled:
        return []
    spec, names = lowfp.quantized(op, assembled[0].spec), _checkpoint_layers(op)
    whole = [checkpoint.tensors.get(f"{name}.weight", np.empty(0)).shape[::-1] == spec.shape[-2:] for name in names]
    if not (names and all(whole)) or spec.rank != 2 + op.routed:
        raise LowfpError(f"{op.at!r} is no whole matrix of the checkpoint, so it cannot be exported; leave it wide")
    weights = [(part, nn.producer(value)) for part, value in assembled[0].parts.items()]
    parts = {part: frozen.weights[weight.named] for part, weight in weights if isinstance(weight, nn.WeightOp)}
    if not op.routed:
        return [_Layer(names[0], spec, parts)]
    one = replace(spec, shape=spec.shape[1:], block=spec.block[1:])
    return [
        _Layer(name, one, {part: x[min(number, len(x) - 1)] if x.ndim else x for part, x in parts.items()})
        for number, name in enumerate(names)
    ]


def _warn_of_unlike_siblings(groups: list[dict[str, object]]) -> None:
    """vLLM multiplies by q, k and v in one kernel, and by gate and up."""
    for group in groups:
        projections = {name: kind for name, kind in group.items() if name.endswith("_proj")}
        if len(set(projections.values())) > 1:
            warn(
                f"vLLM needs one format and one global scale for {', '.join(projections)}, and these differ; "
                "transformers does not. +fit shares the global scale, and tune --for compressed-tensors the format"
            )
            return


def _config(targets: dict[str, list[str]], ignored: list[str]) -> dict[str, Any]:
    groups = [
        json.loads(scheme) | {"targets": names if len(targets) > 1 else ["Linear"]} for scheme, names in targets.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignored,
    }
