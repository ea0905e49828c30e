"""The `.lowfp` file: a safetensors file with the IR in its metadata. It holds no pickle and no native code."""

import json
import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files.mapping import in_pieces, raw_bytes, unchanged
from lowfp_compiler.files.tensor_file import write_tensors
from lowfp_compiler.files.writing import check_suffix
from lowfp_compiler.formats import packing
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.recipes.recipe import Recipe
from lowfp_compiler.recipes.recipe_file import from_json, to_json
from lowfp_compiler.shapes import dims
from lowfp_compiler.storage.ir_text import bind_weights, parse_module
from lowfp_compiler.storage.saved_file import NOTE, STATE, WEIGHT, SavedFile

# Version 2 packs codes of 5 and 6 bits. A file with none is written as version 1, which older releases read too.
VERSIONS = ("1", "2")


@dataclass(frozen=True)
class Saved:
    """The contents of a `.lowfp` file.

    `recipe` is informational, since it is already applied to the IR. `notes` holds other texts, such as a tokenizer.
    """

    program: Program
    recipe: Recipe
    state: dict[str, Array] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)


def _packed_weights(graph: nn.GraphOp, version: str) -> dict[str, tuple[tuple[int, ...], int]]:
    """The shape of each weight whose codes take less than a byte, and their bits."""
    widths = (4,) if version == "1" else (4, 6)
    return {
        op.named: (dims.concrete(op.spec.shape, {}), element.stored_bits)
        for op in graph.all(nn.WeightOp)
        if isinstance(element := op.spec.element, Format) and element.stored_bits in widths
    }


def _checksum(tensors: dict[str, Array], metadata: dict[str, str]) -> str:
    crc = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(name.encode(), crc)
        for piece in in_pieces(tensors[name]):
            crc = zlib.crc32(raw_bytes(piece), crc)
    return f"{crc:08x}"


def write_saved(saved: Saved, path: Path) -> None:
    check_suffix(path, "a saved model", ".lowfp")
    weights = saved.program.used_weights()
    packed = _packed_weights(saved.program.main, VERSIONS[-1])
    with unchanged(weights[name] for name in packed):
        weights |= {name: packing.pack(np.asarray(weights[name]), bits) for name, (_, bits) in packed.items()}
    version = VERSIONS[any(bits == 6 for _, bits in packed.values())]
    tensors = {WEIGHT + name: array for name, array in weights.items()} | {
        STATE + name: array for name, array in saved.state.items()
    }
    metadata = {"format": "lowfp", "version": version, "ir": str(saved.program), "recipe": to_json(saved.recipe)}
    metadata |= {NOTE + name: text for name, text in saved.notes.items()}
    write_tensors(path, tensors, metadata | {"checksum": _checksum(tensors, metadata)})


def read_saved(file: SavedFile) -> Saved:
    path, tensors, metadata = file.path, file.tensors, dict(file.metadata)
    if metadata.get("format") != "lowfp":
        raise LowfpError(f"{path} is not a saved lowfp model")
    if metadata.get("version") not in VERSIONS:
        raise LowfpError(
            f"{path} has format version {metadata.get('version')}, and this lowfp reads up to {VERSIONS[-1]}; "
            "upgrade lowfp"
        )
    if metadata.pop("checksum", None) != _checksum(tensors, metadata) or not {"ir", "recipe"} <= metadata.keys():
        raise LowfpError(f"{path} is damaged: its checksum does not match; save or copy it again")

    module, weights = parse_module(metadata["ir"], str(path)), file.weights
    for name, (shape, bits) in _packed_weights(Program(module).main, metadata["version"]).items():
        stream, count = weights.get(name), math.prod(shape)
        if stream is not None and stream.dtype == np.uint8 and stream.size == packing.packed_bytes(count, bits):
            weights[name] = packing.unpack(stream.reshape(-1), bits, count).reshape(shape)
    return Saved(bind_weights(module, weights, str(path)), from_json(metadata["recipe"]), file.state, file.notes)
