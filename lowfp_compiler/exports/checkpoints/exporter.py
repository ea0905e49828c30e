"""Writes a decoder's quantized weights in a layout, from the IR that the recipe gave."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.driver.freeze import freeze
from lowfp_compiler.driver.probe import Runner
from lowfp_compiler.exports.checkpoints.folder import Exportable, wide_layers, write_checkpoint
from lowfp_compiler.exports.checkpoints.plan import is_cut, matrices_of
from lowfp_compiler.fitting.weight_error import nearest_parts
from lowfp_compiler.formats.wide import F32, Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import backward_slice, constant_values
from lowfp_compiler.lm.checkpoint.folder import Checkpoint
from lowfp_compiler.lm.layouts.description import Layout
from lowfp_compiler.progress import progress
from lowfp_compiler.recipes.recipe import Quantizer, Recipe
from lowfp_compiler.shapes.spec import Part, Parts, QuantizedSpec


class QuantizedLayer(NamedTuple):
    """The weights of a matmul. `spec` is [K, N], and so are the `parts` of each of the checkpoint's matrices."""

    name: str
    spec: QuantizedSpec
    parts: dict[str, Parts[Array]]
    inputs: QuantizedSpec | None = None
    input_scale: Array | None = None


class CheckpointLayout(Protocol):
    """A module that says how one kind of checkpoint is stored."""

    DEFAULT_RECIPE: str

    def storable_recipe(self, recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
        """The recipe to compile with. It refuses what the layout cannot hold, which saves the user a fit."""

    def layout(self, layer: QuantizedLayer) -> Layout: ...

    def config(self, layers: dict[nn.MatmulOp, QuantizedLayer | None], wide: list[str]) -> dict[str, Any]:
        """The keys for config.json. `wide` names the checkpoint's matrices that are not quantized."""


def export_checkpoint(
    kind: CheckpointLayout, checkpoint: Exportable, program: Program, folder: Path, threads: int
) -> None:
    """`program` stands after `apply-recipe` of a storable recipe."""
    frozen = freeze(program, threads)
    tensors, constant = dict(checkpoint.tensors), constant_values(frozen.main)
    for weight in frozen.main.all(nn.WeightOp):
        if weight.made_by == "fit":
            tensors |= _unstacked(weight.named, frozen.weights[weight.named])
    matmuls = {op.at: op for op in frozen.main.all(nn.MatmulOp) if op.operands[1] in constant}
    layers, quantized = dict[nn.MatmulOp, QuantizedLayer | None](), []
    for op in progress(matmuls.values(), "exporting"):
        layers[op] = layer = _layer(op, frozen, tensors, threads)
        if layer is None:
            continue
        for name, parts in layer.parts.items():
            del tensors[f"{name}.weight"]
            stored = kind.layout(layer).write(layer.spec, parts) | {"input_scale": layer.input_scale}
            tensors |= {f"{name}.{part}": np.ascontiguousarray(x) for part, x in stored.items() if x is not None}
            quantized.append(name)
    write_checkpoint(folder, checkpoint, tensors, kind.config(layers, wide_layers(checkpoint, quantized)))


def _unstacked(name: str, array: Array) -> dict[str, Array]:
    """The checkpoint's own tensors, of which a stack of experts has one for each."""
    return {name.replace(".*.", f".{n}."): each for n, each in enumerate(array)} if ".*." in name else {name: array}


def _layer(op: nn.MatmulOp, frozen: Program, tensors: dict[str, Array], threads: int) -> QuantizedLayer | None:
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
        name: Parts({part: x[min(number, len(x) - 1)] if x.ndim == 3 else x for part, x in arrays.items()})
        for number, name in enumerate(matrices_of(op))
    }
    if rounding is None:
        return QuantizedLayer(op.at, spec, parts)
    scale = rounding.given_parts.get(Part.SCALES)
    static = None if scale is None else Runner(threads).constants([scale], frozen.weights)[0].reshape(1)
    return QuantizedLayer(op.at, spec, parts, lowfp.quantized(op, rounding.spec), static)


def _uncut(name: str, matrix: Array, piece: QuantizedSpec, has_activations: bool, threads: int) -> QuantizedLayer:
    """Quantizes a whole matrix in the format of its pieces. No calibration saw its own inputs, so theirs is dynamic."""
    how = Quantizer("nvfp4" if piece.global_scale else piece.element, scale_type=str(piece.scale))
    inputs = QuantizedSpec((1, len(matrix)), piece.element, (1, piece.block[0]), F32) if has_activations else None
    parts = nearest_parts(np.ascontiguousarray(matrix, np.float32), how, piece.block, threads)
    return QuantizedLayer(name, replace(piece, shape=matrix.shape), {name: Parts(parts)}, inputs)


def _quantize_op(op: nn.MatmulOp) -> lowfp.QuantizeOp | None:
    source = nn.producer(op.operands[0])
    quantized = source.operands[0].owner if isinstance(source, lowfp.DequantizeOp) else None
    return quantized if isinstance(quantized, lowfp.QuantizeOp) else None
