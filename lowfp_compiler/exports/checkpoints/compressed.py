"""Writes a decoder's quantized weights as a compressed-tensors checkpoint, which transformers and vLLM load."""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.driver.probe import Runner
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.exports.checkpoints import compressed_schemes, vllm
from lowfp_compiler.exports.checkpoints.folder import Exportable, quantized_parts, wide_layers, write_checkpoint
from lowfp_compiler.exports.checkpoints.plan import (
    Planned,
    check_blocks_of_experts,
    is_cut,
    matrices_of,
    planned_layers,
)
from lowfp_compiler.formats.catalog import E4M3
from lowfp_compiler.formats.wide import F32, Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import backward_slice, constant_values
from lowfp_compiler.lm.checkpoint.folder import Checkpoint
from lowfp_compiler.lm.decoder import HEAD
from lowfp_compiler.numerics.quantization import quantized_spec
from lowfp_compiler.progress import progress
from lowfp_compiler.recipes.recipe import FIT_KEYS, Quantizer, Recipe
from lowfp_compiler.shapes.spec import QuantizedSpec

Scheme = dict[str, Any]
# transformers unpacks all experts by the first scheme that has such a target, or else by the first scheme.
_EXPERTS = r"re:.*\.experts\..*"


class _Layer(NamedTuple):
    """The weights of a matmul. `spec` is [K, N], and so are the `parts` of each of the checkpoint's matrices."""

    spec: QuantizedSpec
    parts: dict[str, dict[str, Array]]
    inputs: QuantizedSpec | None = None
    input_scale: Array | None = None


def storable_recipe(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    """The recipe, if the export can hold all of it. Refusing now saves the user a fit."""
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


def export_compressed(checkpoint: Exportable, frozen: Program, folder: Path, threads: int) -> None:
    """`frozen` stands after `apply-recipe` of a storable recipe, with its codes and scales as weights."""
    tensors, constant = dict(checkpoint.tensors), constant_values(frozen.main)
    for weight in frozen.main.all(nn.WeightOp):
        if weight.made_by == "fit":
            tensors |= _unstacked(weight.named, frozen.weights[weight.named])
    matmuls = {op.at: op for op in frozen.main.all(nn.MatmulOp) if op.operands[1] in constant}
    schemes: dict[str, Scheme | None] = dict.fromkeys(matmuls)
    quantized, global_scales = [], {}
    for op in progress(matmuls.values(), "exporting"):
        if not (layer := _layer(op, frozen, tensors, threads)):
            continue
        scheme = schemes[op.at] = compressed_schemes.scheme(
            op.at, layer.spec, layer.inputs, is_static=layer.input_scale is not None
        )
        for name, parts in layer.parts.items():
            stored = compressed_schemes.tensors(layer.spec, parts, scheme["format"])
            stored |= {} if layer.input_scale is None else {"input_scale": layer.input_scale}
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{part}": array for part, array in stored.items()}
            quantized.append(name)
            global_scales[name] = float(parts.get("global-scale", 1))

    experts = {name: schemes[name] for name, op in matmuls.items() if op.routed}
    groups = _groups({name: each for name, each in schemes.items() if each and name not in experts}, experts)
    vllm.warn_of_unlike_siblings(schemes, global_scales)
    vllm.warn_of_missing_kernels(groups, _scheme_of_experts(experts))
    write_checkpoint(folder, checkpoint, tensors, _config(groups, wide_layers(checkpoint, quantized)))


def _unstacked(name: str, array: Array) -> dict[str, Array]:
    """The checkpoint's own tensors, of which a stack of experts has one for each."""
    return {name.replace(".*.", f".{n}."): each for n, each in enumerate(array)} if ".*." in name else {name: array}


def _layer(op: nn.MatmulOp, frozen: Program, tensors: dict[str, Array], threads: int) -> _Layer | None:
    """None if the matmul's weights are not quantized."""
    assembled = [source for source in backward_slice(op.operands[1]) if isinstance(source, lowfp.AssembleOp)]
    if not assembled:
        return None
    whole, rounding = lowfp.quantized(op, assembled[0].spec), _quantize_op(op)
    spec = replace(whole, shape=whole.shape[-2:], block=whole.block[-2:])
    if is_cut(op):
        return _uncut(op.at, tensors[f"{op.at}.weight"].T, spec, rounding is not None, threads)
    weights = [(part, nn.producer(value)) for part, value in assembled[0].parts.items()]
    arrays = {part: frozen.weights[weight.named] for part, weight in weights if isinstance(weight, nn.WeightOp)}
    parts = {
        name: {part: x[min(number, len(x) - 1)] if x.ndim == 3 else x for part, x in arrays.items()}
        for number, name in enumerate(matrices_of(op))
    }
    if rounding is None:
        return _Layer(spec, parts)
    scale = rounding.given_parts.get("scales")
    static = None if scale is None else Runner(threads).constants([scale], frozen.weights)[0].reshape(1)
    return _Layer(spec, parts, lowfp.quantized(op, rounding.spec), static)


def _uncut(name: str, matrix: Array, piece: QuantizedSpec, has_activations: bool, threads: int) -> _Layer:
    """Quantizes a whole matrix in the format of its pieces. No calibration saw its own inputs, so theirs is dynamic."""
    how = Quantizer("nvfp4" if piece.global_scale else piece.element, scale_type=str(piece.scale))
    inputs = QuantizedSpec((1, len(matrix)), piece.element, (1, piece.block[0]), F32) if has_activations else None
    return _Layer(
        replace(piece, shape=matrix.shape), {name: quantized_parts(matrix, how, piece.block, threads)}, inputs
    )


def _quantize_op(op: nn.MatmulOp) -> lowfp.QuantizeOp | None:
    source = nn.producer(op.operands[0])
    quantized = source.operands[0].owner if isinstance(source, lowfp.DequantizeOp) else None
    return quantized if isinstance(quantized, lowfp.QuantizeOp) else None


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
