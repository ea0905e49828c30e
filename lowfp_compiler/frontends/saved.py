"""The `.lowfp` file: a safetensors file with the IR in its metadata. It holds no pickle and no native code."""

import json
import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files import in_pieces, raw_bytes
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.frontends.mlir import bind_weights, parse_module
from lowfp_compiler.frontends.saved_file import NOTE, STATE, WEIGHT, SavedFile
from lowfp_compiler.frontends.tensor_file import write_tensors
from lowfp_compiler.ir.program import Program
from lowfp_compiler.recipes.recipe import Recipe
from lowfp_compiler.recipes.recipe_file import from_json, to_json

VERSION = 1


@dataclass(frozen=True)
class Saved:
    """The contents of a `.lowfp` file.

    `recipe` is informational, since it is already applied to the IR. `notes` holds other texts, such as a tokenizer.
    """

    program: Program
    recipe: Recipe
    state: dict[str, Array] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)


def _nibble_weights(graph: nn.GraphOp) -> dict[str, tuple[int, ...]]:
    narrow = [op for op in graph.all(nn.WeightOp) if 1 < op.spec.element.bits <= 4]
    return {op.named: tuple(size for size in op.spec.shape if isinstance(size, int)) for op in narrow}


def _checksum(tensors: dict[str, Array], metadata: dict[str, str]) -> str:
    crc = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(name.encode(), crc)
        for piece in in_pieces(tensors[name]):
            crc = zlib.crc32(raw_bytes(piece), crc)
    return f"{crc:08x}"


def write_saved(saved: Saved, path: Path) -> None:
    weights = saved.program.used_weights()
    for name in _nibble_weights(saved.program.main):
        codes = np.append(weights[name], np.zeros(weights[name].size % 2, np.uint8))
        weights[name] = codes[::2] | codes[1::2] << 4
    tensors = {WEIGHT + name: array for name, array in weights.items()} | {
        STATE + name: array for name, array in saved.state.items()
    }
    metadata = {"format": "lowfp", "version": str(VERSION), "ir": str(saved.program), "recipe": to_json(saved.recipe)}
    metadata |= {NOTE + name: text for name, text in saved.notes.items()}
    write_tensors(path, tensors, metadata | {"checksum": _checksum(tensors, metadata)})


def read_saved(file: SavedFile) -> Saved:
    path, tensors, metadata = file.path, file.tensors, dict(file.metadata)
    if metadata.get("format") != "lowfp":
        raise LowfpError(f"{path} is not a saved lowfp model")
    if metadata.get("version") != str(VERSION):
        raise LowfpError(
            f"{path} has format version {metadata.get('version')}, and this lowfp reads {VERSION}; upgrade lowfp"
        )
    if metadata.pop("checksum", None) != _checksum(tensors, metadata) or not {"ir", "recipe"} <= metadata.keys():
        raise LowfpError(f"{path} is damaged: its checksum does not match; save or copy it again")

    module, weights = parse_module(metadata["ir"], str(path)), file.weights
    for name, shape in _nibble_weights(Program(module).main).items():
        if name in weights and weights[name].size == (math.prod(shape) + 1) // 2:
            pairs = weights[name]
            weights[name] = np.stack([pairs & 15, pairs >> 4], -1).reshape(-1)[: math.prod(shape)].reshape(shape)
    return Saved(bind_weights(module, weights, str(path)), from_json(metadata["recipe"]), file.state, file.notes)
