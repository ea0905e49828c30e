"""Adds a checkpoint's tensors to a graph. Quantized tensors keep their codes and scales, in any supported layout."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lowfp_compiler.errors import LowfpError, warn
from lowfp_compiler.files.mapping import raw_bytes
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.frontends.graph import Graph
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.checkpoint.folder import Checkpoint
from lowfp_compiler.lm.layouts import act_order
from lowfp_compiler.lm.layouts.settings import Settings
from lowfp_compiler.lm.layouts.stored import Matrix, Store, StoredLayer, check_shape
from lowfp_compiler.lm.layouts.table import LAYOUTS, read_matrix

# Tensors that may go unused: rotary tables, which are recomputed, and the scales of activations and KV caches.
_ROUNDED = "input|output|activation|[qkv]|kv|kv_cache|prob"
_HARMLESS = re.compile(
    rf"(\.inv_freq|[._]({_ROUNDED})_(scale|scale_ub|global_scale|zero_point)|_quantizer\._amax|\.[kv]_bias)$"
)
_BLOCK = re.compile(r"model\.layers\.\d+\.")


class StoredExperts(NamedTuple):
    """`values` is float32 [E, N, K]. NVFP4 has a global scale for each expert, [E], to apply to the matmul's result."""

    values: Tensor
    global_scale: Tensor | None = None
    global_use: str = "multiply"
    orders: Tensor | None = None

    def product(self, x: Tensor, chosen: Tensor) -> Tensor:
        """The rows of `x`, [..., chosen or 1, K], times their experts' weights."""
        if self.orders is not None:
            # Each row takes the order of k that its expert's weights were sorted into.
            indices = self.orders.gather(chosen)
            x = x.broadcast_to(indices.shape).gather(indices, -1, pointwise=True)
        y = x.routed_matmul(self.values.transpose(0, 2, 1), chosen)
        if self.global_scale is None:
            return y
        scales = self.global_scale.gather(chosen).unsqueeze(-1)
        return y / scales if self.global_use == "divide" else y * scales


class CheckpointWeights:
    def __init__(self, graph: Graph, checkpoint: Checkpoint) -> None:
        self.graph, self.tensors = graph, checkpoint.tensors
        self._store, self._settings = Store(graph, checkpoint.tensors), Settings(checkpoint)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    @cached_property
    def layouts(self) -> dict[str, frozenset[object]]:
        """Layers whose layouts are equal can be stacked."""
        found: dict[str, frozenset[object]] = defaultdict(frozenset)
        for name, array in self.tensors.items():
            layer, _, part = name.rpartition(".")
            if part != "bias" and not _HARMLESS.search(name):
                found[layer] |= {(part, array.dtype, array.shape)}
        return found

    def has_layer(self, layer: str) -> bool:
        return any(f"{layer}.{part}" in self for part in LAYOUTS)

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
        array = self._store.array(name)
        if shape:
            check_shape(name, array, shape)
        return self._store.add(name, array, [name])

    def vector(self, name: str, size: int) -> Tensor:
        return self.take(name, size).cast(F32)

    def floats(self, name: str, *shape: int) -> Tensor:
        """A small tensor in float32. Formats differ in how they shape such ones, so only the count is checked."""
        if self._store.array(name).size != math.prod(shape):
            check_shape(name, self._store.array(name), shape)
        return self.take(name).reshape(*shape).cast(F32)

    def matrix(self, layer: str, rows: int, columns: int) -> Tensor:
        """The float32 values of a layer's [N, K] weights."""
        return self._values(read_matrix(self._stored([layer], (), rows, columns)))

    def linear(self, layer: str, x: Tensor, outputs: int) -> Tensor:
        """`x` times the transpose of a layer's weights, with no bias."""
        inputs = x.shape[-1]
        assert isinstance(inputs, int)
        matrix, order = act_order.sorted_by_group(read_matrix(self._stored([layer], (), outputs, inputs)))
        return (x if order is None else x.gather(order, -1)) @ self._values(matrix).transpose()

    def stack(self, layers: Sequence[str], rows: int, columns: int, sort: bool = False) -> StoredExperts:
        """The weights of one layer for each expert.

        `sort` keeps act-order weights in blocks, for a caller that only takes their `product`.
        """
        return self._experts(replace(self._stored(layers, (len(layers),), rows, columns), is_stacked=True), sort)

    def fused_stack(self, name: str, experts: int, rows: int, columns: int, transposed: bool = False) -> StoredExperts:
        """The weights in the tensor `name`, which is [E, N, K], or [E, K, N] if `transposed`."""
        layer, _, stem = name.rpartition(".")
        stored = replace(self._stored([layer], (experts,), rows, columns), stem=stem)
        # Packed codes run along K, however the floats would lie.
        if not transposed or name not in self:
            return self._experts(stored)
        if not self.take(name).is_float:
            raise stored.unsupported("weight")
        return StoredExperts(self._experts(replace(stored, rows=columns, columns=rows)).values.transpose(0, 2, 1))

    def _stored(self, layers: Sequence[str], lead: tuple[int, ...], rows: int, columns: int) -> StoredLayer:
        return StoredLayer(layers, lead, rows, columns, self._store, self._settings)

    def _experts(self, layer: StoredLayer, sort: bool = False) -> StoredExperts:
        matrix = read_matrix(layer)
        matrix, orders = act_order.sorted_by_group(matrix) if sort else (matrix, None)
        values = self._values(matrix._replace(global_scale=None))
        return StoredExperts(values, matrix.global_scale, matrix.global_use, orders)

    def _values(self, matrix: Matrix) -> Tensor:
        if matrix.scales is None:
            return matrix.codes
        matrix = act_order.scaled_by_column(matrix)
        block = (*(1,) * (matrix.codes.rank - 2), *matrix.block)
        return self.graph.assemble(
            matrix.codes,
            matrix.scales,
            block,
            matrix.zero_points,
            matrix.global_scale,
            matrix.global_use,
            offsets=matrix.offsets,
        ).dequantize()

    def check_all_taken(self, ignoring: tuple[str, ...]) -> None:
        """Refuses unused tensors that imply arithmetic which this graph leaves out. `ignoring` names layers.

        Those are the extra parts of a quantized layer, and whole decoder layers. transformers skips any others, such
        as a value head or a bias that the config turns off, so they get only a warning.
        """
        taken = self._store.taken
        layers = {_layer(name) for name in taken}
        weighted = {layer for layer in layers if self.has_layer(layer)}
        unused = [n for n in self.tensors if n not in taken and _layer(n) not in ignoring and not self._is_idle(n)]
        blocks = {match[0] for name in taken if (match := _BLOCK.match(name))}
        for name in unused:
            # ModelOpt and adapters keep a layer's parts in modules below it.
            is_part = (_layer(name) in layers and not name.endswith(".bias")) or _is_below(name, weighted)
            if is_part or ((block := _BLOCK.match(name)) and block[0] not in blocks):
                raise LowfpError(
                    f"the checkpoint has {len(unused)} tensors that this architecture has no use for, such as "
                    f"{name!r}; check config.json's {'quantization_config' if is_part else 'num_hidden_layers'}"
                )
        if unused:
            warn(
                f"config.json has no use for {len(unused)} of the checkpoint's tensors, such as {unused[0]!r}; "
                "they are skipped, as transformers does",
            )

    def _is_idle(self, name: str) -> bool:
        """Whether leaving a tensor out changes no result."""
        # AutoGPTQ stores a bias of zeros for a layer that has none.
        is_zero = name.endswith(("_zero_point", ".bias")) and not any(raw_bytes(self.tensors[name]))
        return is_zero or bool(_HARMLESS.search(name))


def _is_below(tensor: str, layers: set[str]) -> bool:
    return any(tensor[: dot.start()] in layers for dot in re.finditer(r"\.", _layer(tensor)))


def _layer(tensor: str) -> str:
    return tensor.rpartition(".")[0]
