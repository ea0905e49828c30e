"""Adds a checkpoint's tensors to a graph. Quantized tensors keep their codes and scales, in any supported layout."""

import re
import warnings
from typing import Any

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files import raw_bytes
from lowfp_compiler.formats.catalog import E2M1, E8M0, INT8
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F32, F64, I8, U8
from lowfp_compiler.frontends.graph import Graph
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.checkpoint import Checkpoint
from lowfp_compiler.recipes.recipe import block_sizes
from lowfp_compiler.shapes.spec import BlockShape, QuantizedSpec

NVFP4_BLOCK = 16
# Under these methods, float weights stay floats. Under others, such as bitsandbytes, they are quantized on loading.
_STORED_METHODS = ("fp8", "compressed-tensors", "modelopt", "fbgemm_fp8")
# Tensors that may go unused: rotary tables, which are recomputed, and the scales of activations and KV caches.
_HARMLESS = re.compile(r"\.(inv_freq|input_scale|input_global_scale|[qkv]_scale|kv_scale)$")
_BLOCK = re.compile(r"model\.layers\.\d+\.")


class CheckpointWeights:
    def __init__(self, graph: Graph, checkpoint: Checkpoint) -> None:
        self.graph, self.tensors = graph, checkpoint.tensors
        self._blocks = _declared_blocks(checkpoint.config.quantization)
        self._method = checkpoint.config.quantization.get("quant_method")
        self._has_codes = any(array.dtype.itemsize == 1 for array in self.tensors.values())
        self._taken: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def has_layer(self, layer: str) -> bool:
        return f"{layer}.weight" in self or f"{layer}.weight_packed" in self

    def are_equal(self, layer: str, other: str) -> bool:
        """Whether two layers store the same tensors."""
        first, second = (
            {name.removeprefix(each): array for name, array in self.tensors.items() if _layer(name) == each}
            for each in (layer, other)
        )
        return first.keys() == second.keys() and all(
            (array.dtype, array.shape) == (second[part].dtype, second[part].shape)
            and np.array_equal(raw_bytes(array), raw_bytes(second[part]))
            for part, array in first.items()
        )

    def take(self, name: str, *shape: int) -> Tensor:
        """The named tensor as a weight of the graph. Checks its shape, if one is given."""
        if name not in self.tensors:
            raise LowfpError(
                f"the checkpoint has no tensor {name!r}; is a shard missing, or config.json another model's?"
            )
        array = self.tensors[name]
        if shape and array.shape != shape:
            raise LowfpError(
                f"the tensor {name!r} has shape {list(array.shape)}, but config.json implies {list(shape)}"
            )
        if name not in self._taken:
            self._taken[name] = self.graph.weight(name, array)
        return self._taken[name]

    def vector(self, name: str, size: int) -> Tensor:
        return self.take(name, size).cast(F32)

    def matrix(self, layer: str, rows: int, columns: int) -> Tensor:
        """The float32 values of a layer's [N, K] weights."""
        if f"{layer}.weight_packed" in self:
            return self._nvfp4(layer, "weight_packed", "weight_global_scale", "divide", rows, columns)
        if f"{layer}.weight_scale_2" in self:
            return self._nvfp4(layer, "weight", "weight_scale_2", "multiply", rows, columns)
        stored = self.take(f"{layer}.weight", rows, columns)
        if stored.is_float:
            if self._method not in (None, *_STORED_METHODS) and not self._has_codes:
                raise LowfpError(f"quantization_config's quant_method {self._method!r} is not supported")
            return stored.cast(F32)
        codes = stored.bitcast(INT8) if stored.element is I8 else stored
        # DeepSeek's `weight_scale_inv` multiplies the codes, despite its name.
        name = next((n for n in (f"{layer}.weight_scale_inv", f"{layer}.weight_scale") if n in self), None)
        if name is None or not isinstance(codes.element, Format):
            raise LowfpError(f"{layer}.weight is {stored.element}, in no quantized layout that is supported")
        scales = self.take(name)
        scales = scales.bitcast(E8M0) if scales.element is U8 else scales.cast(F32) if scales.element is F64 else scales
        block = self._block(name, codes)
        return self.graph.assemble(
            codes, scales.reshape(*QuantizedSpec(codes.shape, codes.element, block).grid), block
        ).dequantize()

    def _block(self, name: str, codes: Tensor) -> BlockShape:
        """The block shape of the scales `name`.

        A weight's last block may be partial, so the shapes alone do not tell; the config's block sizes are tried first.
        """
        assert isinstance(codes.element, Format)
        shape = self.tensors[name].shape
        for block in self._blocks:
            if QuantizedSpec(codes.shape, codes.element, block).grid == shape:
                return block
        if np.prod(shape) == 1:
            return None, None
        if shape in (codes.shape[:1], (codes.shape[0], 1)):
            return 1, None
        raise LowfpError(
            f"{name!r} has shape {list(shape)}, which fits no block size in config.json's quantization_config"
        )

    def _nvfp4(self, layer: str, codes: str, global_scale: str, use: str, rows: int, columns: int) -> Tensor:
        pairs = self.take(f"{layer}.{codes}")
        if pairs.element is not U8 or f"{layer}.{global_scale}" not in self:
            raise LowfpError(f"{layer}.{codes} is packed, but not as NVFP4, the only packed layout that is supported")
        pairs = self.take(f"{layer}.{codes}", rows, (columns + 1) // 2).repeat(1, 2, columns)
        unpacked = (pairs >> ((self.graph.iota(columns) & 1) * 4).cast(U8)).bitcast(E2M1)
        scales = self.take(f"{layer}.weight_scale", rows, -(-columns // NVFP4_BLOCK))
        whole = self.take(f"{layer}.{global_scale}").reshape().cast(F32)
        return self.graph.assemble(unpacked, scales, (1, NVFP4_BLOCK), global_scale=whole, global_use=use).dequantize()

    def check_all_taken(self, ignoring: tuple[str, ...]) -> None:
        """Refuses unused tensors that imply arithmetic which this graph leaves out. `ignoring` names layers.

        Those are the extra parts of a quantized layer, and whole decoder layers. transformers skips any others, such
        as a value head or a bias that the config turns off, so they get only a warning.
        """
        layers = {_layer(name) for name in self._taken}
        unused = [
            n for n in self.tensors if n not in self._taken and _layer(n) not in ignoring and not self._is_idle(n)
        ]
        blocks = {match[0] for name in self._taken if (match := _BLOCK.match(name))}
        for name in unused:
            is_part = _layer(name) in layers and not name.endswith(".bias")
            if is_part or ((block := _BLOCK.match(name)) and block[0] not in blocks):
                raise LowfpError(
                    f"the checkpoint has {len(unused)} tensors that this architecture has no use for, such as "
                    f"{name!r}; check config.json's {'quantization_config' if is_part else 'num_hidden_layers'}"
                )
        if unused:
            warnings.warn(
                f"config.json has no use for {len(unused)} of the checkpoint's tensors, such as {unused[0]!r}; "
                "they are skipped, as transformers does",
                stacklevel=2,
            )

    def _is_idle(self, name: str) -> bool:
        """Whether leaving a tensor out changes no result."""
        is_zero = name.endswith("_zero_point") and not any(raw_bytes(self.tensors[name]))
        return is_zero or bool(_HARMLESS.search(name))


def _layer(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def _declared_blocks(quantization: dict[str, Any]) -> list[BlockShape]:
    found = [quantization.get("weight_block_size")]
    groups = quantization.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": {"block_structure": list(block)}}:
                found.append(block)
            case {"weights": {"group_size": int(size)}} if size > 0:
                found.append([1, size])
    return [block_sizes(block, 2) for block in found if block is not None]
