"""The `.lowfp` file: a safetensors file with the IR in its metadata. It holds no pickle and no native code."""

import json
import math
import zlib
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
from lowfp_compiler.recipes.recipe_file import to_json
from lowfp_compiler.shapes import dims
from lowfp_compiler.storage.ir_text import bind_weights, parse_module
from lowfp_compiler.storage.metadata import Metadata
from lowfp_compiler.storage.saved_file import STATE, TEXT, TRAINING, WEIGHT, SavedFile

VERSION = 3
# For each version, the widths at which codes are packed. A format takes the least that holds it.
_PACKED_BITS = {"1": (4,), "2": (4, 6), "3": range(1, 8)}


def _packed_weights(graph: nn.GraphOp, version: str) -> dict[str, tuple[tuple[int, ...], int]]:
    """The shape of each weight whose codes take less than a byte, and their bits."""
    widths = _PACKED_BITS[version]
    return {
        op.named: (dims.concrete(op.spec.shape, {}), min(bits for bits in widths if bits >= element.bits))
        for op in graph.all(nn.WeightOp)
        if isinstance(element := op.spec.element, Format) and element.bits <= max(widths)
    }


def _checksum(tensors: dict[str, Array], header: dict[str, str]) -> str:
    crc = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(name.encode(), crc)
        for piece in in_pieces(tensors[name]):
            crc = zlib.crc32(raw_bytes(piece), crc)
    return f"{crc:08x}"


def write_saved(program: Program, metadata: Metadata, path: Path) -> None:
    check_suffix(path, "a saved model", ".lowfp")
    weights, packed = program.used_weights(), _packed_weights(program.main, str(VERSION))
    with unchanged(weights[name] for name in packed):
        weights |= {name: packing.pack(np.ravel(weights[name]), bits) for name, (_, bits) in packed.items()}
    tensors = {WEIGHT + name: array for name, array in weights.items()}
    tensors |= {STATE + name: array for name, array in metadata.state.items()}
    header = {"format": "lowfp", "version": str(VERSION), "ir": str(program), "recipe": to_json(metadata.recipe)}
    texts = metadata.texts | ({TRAINING: metadata.training} if metadata.training else {})
    header |= {TEXT + name: text for name, text in texts.items()}
    write_tensors(path, tensors, header | {"checksum": _checksum(tensors, header)})


def read_saved(file: SavedFile) -> tuple[Program, Metadata]:
    path, header = file.path, dict(file.header)
    if header.get("format") != "lowfp":
        raise LowfpError(f"{path} is not a saved lowfp model")
    if (version := header.get("version")) not in _PACKED_BITS:
        raise LowfpError(f"{path} has format version {version}, and this lowfp reads up to {VERSION}; upgrade lowfp")
    if header.pop("checksum", None) != _checksum(file.tensors, header) or not {"ir", "recipe"} <= header.keys():
        raise LowfpError(f"{path} is damaged: its checksum does not match; save or copy it again")

    module, weights = parse_module(header["ir"], str(path)), file.weights
    for name, (shape, bits) in _packed_weights(Program(module).main, header["version"]).items():
        stream, count = weights.get(name), math.prod(shape)
        if stream is not None and stream.dtype == np.uint8 and stream.size == packing.packed_bytes(count, bits):
            weights[name] = packing.unpack(stream.reshape(-1), bits, count).reshape(shape)
    return bind_weights(module, weights, str(path)), file.model_metadata()
