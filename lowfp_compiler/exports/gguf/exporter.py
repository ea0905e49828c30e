"""Puts a GGUF file together from a checkpoint, or from another GGUF file, and the weights that a recipe gave."""

from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.probe import Runner
from lowfp_compiler.errors import file_errors, needs_extra
from lowfp_compiler.exports.checkpoints.folder import check_unquantized
from lowfp_compiler.exports.gguf.blocks import to_blocks
from lowfp_compiler.exports.gguf.settings import architecture_of, check_read_back, settings_of
from lowfp_compiler.exports.gguf.tensors import Stored, converted, renamed
from lowfp_compiler.exports.gguf.types import stored_name, type_of, weight_sites
from lowfp_compiler.exports.gguf.vocabulary import vocabulary_of
from lowfp_compiler.files.mapping import unchanged
from lowfp_compiler.files.writing import atomic_write, check_suffix, output_target
from lowfp_compiler.formats.block_types import TYPES
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values
from lowfp_compiler.lm.checkpoint.merging import merged
from lowfp_compiler.lm.decoder import EMBEDDING, HEAD, Decoder
from lowfp_compiler.lm.gguf.checkpoint import FLOATS, array_of, read_all_parts
from lowfp_compiler.lm.gguf.names import transformers_names
from lowfp_compiler.lm.sources import open_checkpoint
from lowfp_compiler.numerics.narrow_forms import narrowest
from lowfp_compiler.numerics.sites import Site
from lowfp_compiler.progress import progress
from lowfp_compiler.recipes.recipe import Recipe
from lowfp_compiler.shapes.spec import Parts

with needs_extra("gguf"):
    import gguf

DEFAULT_RECIPE = "q8_0+int8"
# These say how the source was stored.
_STALE_KEYS = ("GGUF.", "split.", "quantize.", "general.alignment", "general.file_type")
_TABLE, _OWN_HEAD = f"{EMBEDDING}.weight", f"{HEAD}.weight"


class GgufExport:
    """Making one refuses what cannot be written, before any fit."""

    def __init__(self, source: str | PathLike[str], recipe: Recipe, path: Path) -> None:
        check_suffix(path, "a GGUF export", ".gguf")
        self.checkpoint, self._path = merged(open_checkpoint(source)), path
        config = self.checkpoint.config
        with file_errors("write", path):
            output_target(path).parent.resolve(strict=True)
        program = Decoder(self.checkpoint, Recipe()).program()
        self._sites, used = weight_sites(program.main, recipe), program.used_weights()
        is_tied = not all(any(name.startswith(f"{layer}.") for name in used) for layer in (EMBEDDING, HEAD))
        self._tied = used.get(_TABLE, used.get(_OWN_HEAD)) if is_tied else None
        if config.is_from_gguf:
            metadata, stored = read_all_parts(source)
            self._metadata = {key: value for key, value in metadata.items() if not key.startswith(_STALE_KEYS)}
            self._tensors = {name: Stored(array_of(name, each), each.kind) for name, each in stored.items()}
            return
        # The graph also has tables of its own making, such as the rope's.
        used = {_TABLE if is_tied and name == _OWN_HEAD else name: x for name, x in used.items() if "." in name}
        check_unquantized(used)
        self._tensors = {name: Stored.of_floats(array) for name, array in used.items()}
        settings, self._ropes = settings_of(config)
        shapes = {name: each.array.shape for name, each in renamed(self._tensors, config, architecture_of(config))}
        check_read_back(config, settings, shapes, self._ropes)
        self._metadata = (
            settings | {"general.name": Path(source).name} | vocabulary_of(self.checkpoint.texts, config.vocabulary)
        )

    def write(self, program: Program, threads: int) -> None:
        """`program` stands after `apply-recipe`."""
        changed, config = self._changed(program, threads), self.checkpoint.config
        with unchanged(self.checkpoint.tensors.values()):
            if config.is_from_gguf:
                names = transformers_names([*self._tensors, "output.weight"], config.describe())
                tensors = self._tensors | {name: changed[own] for name, own in names.items() if own in changed}
            else:
                tensors = converted(self._tensors | changed, config, architecture_of(config))
                tensors |= {name: Stored.of_floats(array) for name, array in self._ropes.items()}
            _write(self._path, self._metadata, tensors)

    def _changed(self, program: Program, threads: int) -> dict[str, Stored]:
        """The tensors that were smoothed or rounded, by their names in the checkpoint."""
        smoothed = [op.named for op in program.main.all(nn.WeightOp) if op.made_by == "fit"]
        found = {name: Stored.of_floats(program.weights[name]) for name in smoothed}
        for site, rounded in _rounded_weights(program, self._sites, threads):
            found[f"{site.op.at}.weight" if site.op.at in (EMBEDDING, HEAD) else stored_name(site)] = rounded
        if self._tied is not None and (_TABLE in found or _OWN_HEAD in found):
            # A tied head gets a tensor of its own, unless it is still the table.
            table, head = (found.pop(name, Stored.of_floats(self._tied)) for name in (_TABLE, _OWN_HEAD))
            is_same = table.kind == head.kind and np.array_equal(table.array, head.array)
            found |= {_TABLE: table} | ({} if is_same else {_OWN_HEAD: head})
        return found


def _rounded_weights(program: Program, sites: dict[str, Site], threads: int) -> Iterator[tuple[Site, Stored]]:
    """`program` stands after `apply-recipe`, and `sites` are those of its source."""
    builder, runner, constant = Builder(program.main), Runner(threads), constant_values(program.main)
    layers = [
        op
        for op in program.main.all(nn.LayerOp)
        if op.at in sites and type(op) is type(sites[op.at].op) and op.operands[sites[op.at].operand] in constant
    ]
    for op in progress(layers, "exporting"):
        builder.anchor, site = op, sites[op.at]
        weights, kind = narrowest(builder.operands(op)[site.operand]), type_of(site)
        parts = (weights if site.summed_axis == -1 else weights.move_axis(-2, -1)).plain_parts()
        arrays = Parts(zip(parts, runner.constants([x.value for x in parts.values()], program.weights), strict=True))
        yield site, Stored(arrays.codes if site.quantizer.half else to_blocks(arrays, TYPES[kind.lower()]), kind)


def _write(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Stored]) -> None:
    writer = gguf.GGUFWriter(None, metadata["general.architecture"])
    kind = mode(each.kind for each in tensors.values() if each.array.ndim > 1)
    types = gguf.LlamaFileType.__members__
    file_type = types.get(f"MOSTLY_{kind}", types.get(f"MOSTLY_{kind}_M", types["ALL_F32"]))
    own = {"general.file_type": int(file_type), "general.quantization_version": gguf.GGML_QUANT_VERSION}
    for key, value in {**metadata, **own}.items():
        if key != "general.architecture" and value != []:
            is_count = type(value) is int and 0 <= value < 2**32
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
    for name, (array, kind) in tensors.items():
        shape = array.shape if kind in FLOATS else (*array.shape[:-2], array.shape[-2] * TYPES[kind.lower()].weights)
        writer.add_tensor_info(name, shape, np.dtype(np.float32), array.nbytes, gguf.GGMLQuantizationType[kind])
    with file_errors("write", path), atomic_write(path) as file:
        writer.write_header_to_file(Path(file.name))
        try:
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for array, _ in tensors.values():
                writer.write_tensor_data(np.ascontiguousarray(array).view(np.uint8))
        finally:
            writer.close()
