"""The layout compressed-tensors, which holds any mix of FP8, integers, NVFP4 and MXFP4."""

import json
from collections import defaultdict
from typing import Any

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.exports.checkpoints import compressed_schemes, vllm
from lowfp_compiler.exports.checkpoints.exporter import QuantizedLayer
from lowfp_compiler.exports.checkpoints.plan import (
    Planned,
    check_blocks_of_experts,
    planned_layers,
)
from lowfp_compiler.formats.catalog import E4M3
from lowfp_compiler.lm.checkpoint.folder import Checkpoint
from lowfp_compiler.lm.decoder import HEAD
from lowfp_compiler.lm.layouts.compressed_tensors import FORMATS
from lowfp_compiler.lm.layouts.description import Layout
from lowfp_compiler.numerics.quantization import quantized_spec
from lowfp_compiler.recipes.recipe import FIT_KEYS, Recipe
from lowfp_compiler.shapes.spec import Part, QuantizedSpec

DEFAULT_RECIPE = "e4m3"
Scheme = dict[str, Any]
# transformers unpacks all experts by the first scheme that has such a target, or else by the first scheme.
_EXPERTS = r"re:.*\.experts\..*"


def storable_recipe(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    planned_layers(checkpoint, recipe, _check)
    return recipe


def planned_scheme(layer: Planned) -> Scheme | None:
    """Refuses what the layout cannot hold. None if the layer stays wide."""
    weights, rows = layer.weights, layer.activations
    if weights is None:
        return None
    if layer.is_cut and not weights.choices.keys() <= {"block", "scale_type", *FIT_KEYS}:
        raise LowfpError(f"{layer.name!r} is exported as its format rounds it by default; give it a preset")
    spec = quantized_spec(layer.shape, weights, weights.block_for(0))
    inputs = quantized_spec((1, layer.shape[0]), rows, rows.block_for(1)) if rows else None
    scheme = compressed_schemes.scheme(layer.name, spec, inputs, is_static=bool(rows and rows.scaling == "static"))
    if layer.is_expert:
        compressed_schemes.check_experts(layer.name, scheme)
    return scheme


def _check(layers: list[Planned]) -> None:
    schemes = {layer.name: planned_scheme(layer) for layer in layers}
    experts = {layer.name: schemes[layer.name] for layer in layers if layer.is_expert}
    check_blocks_of_experts(experts)
    _scheme_of_experts(experts)


def _scheme_of_experts(experts: dict[str, Scheme | None]) -> Scheme | None:
    """transformers has one for the whole model. Only under FP8 does it let wide experts pass."""
    first, scheme = next(((name, each) for name, each in experts.items() if each), ("", None))
    for name, other in experts.items():
        if scheme and other != scheme and (other or scheme["format"] != "float-quantized"):
            raise LowfpError(f"transformers needs one format for all experts, and {name!r} is unlike {first!r}")
    return scheme


def _scheme(layer: QuantizedLayer) -> Scheme:
    return compressed_schemes.scheme(layer.name, layer.spec, layer.inputs, is_static=layer.input_scale is not None)


def layout(layer: QuantizedLayer) -> Layout:
    return FORMATS[_scheme(layer)["format"]]


def config(layers: dict[nn.MatmulOp, QuantizedLayer | None], wide: list[str]) -> dict[str, Any]:
    schemes = {op.at: _scheme(layer) if layer else None for op, layer in layers.items()}
    experts = {op.at: schemes[op.at] for op in layers if op.routed}
    groups = _groups({name: each for name, each in schemes.items() if each and name not in experts}, experts)
    matrices = [matrix for layer in layers.values() if layer for matrix in layer.parts.items()]
    vllm.warn_of_unlike_siblings(schemes, {name: float(parts.get(Part.GLOBAL_SCALE, 1)) for name, parts in matrices})
    vllm.warn_of_missing_kernels(groups, _scheme_of_experts(experts))
    return _config(groups, wide)


def _groups(dense: dict[str, Scheme], experts: dict[str, Scheme | None]) -> list[Scheme]:
    """Each scheme, with the layers that it targets."""
    names: dict[str, list[str]] = defaultdict(list)
    for name, scheme in dense.items():
        names[json.dumps(scheme)].append(name)
    groups = [json.loads(scheme) | {"targets": targets} for scheme, targets in names.items()]
    # To vLLM a head is no Linear.
    if len(groups) == 1 and HEAD not in dense:
        groups[0]["targets"] = ["Linear"]
    if not experts:
        return groups
    # Wide experts are listed as ignored. transformers looks for a scheme even so, and under FP8 takes them as they are.
    fp8 = compressed_schemes.scheme("", QuantizedSpec((1, 1), E4M3, (None, 1)), None, is_static=False)
    return [(_scheme_of_experts(experts) or fp8) | {"targets": [_EXPERTS]}, *groups]


def _config(groups: list[Scheme], ignored: list[str]) -> dict[str, Any]:
    formats = {group["format"] for group in groups}
    quantization = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignored,
    }
    # transformers unpacks dense layers with narrow scales to bfloat16, and then fails in a model of any other type.
    is_bfloat16 = any("scale_dtype" in group["weights"] and group["targets"] != [_EXPERTS] for group in groups)
    types = {"dtype": "bfloat16", "torch_dtype": "bfloat16"} if is_bfloat16 else {}
    return types | {"quantization_config": quantization}
