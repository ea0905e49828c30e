"""A checkpoint's tensors under GGUF's names, and in its order of rows. Whole rows move, so they may be quantized."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from lowfp_compiler.errors import LowfpError, needs_extra
from lowfp_compiler.formats.catalog import element_of
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.checkpoint.config import Config
from lowfp_compiler.lm.gguf.checkpoint import FLOATS
from lowfp_compiler.lm.gguf.config import ARCHITECTURES

with needs_extra("gguf"):
    import gguf

_EXPERTS = re.compile(r"model\.layers\.(\d+)\.(?:mlp|block_sparse_moe)\.(?:experts\.)?(?:\*\.)?(\w+)(?:\.weight)?")
_EXPERT_PARTS = {"w1": "gate", "w3": "up", "w2": "down", "input_linear": "gate_up", "output_linear": "down"}


class Stored(NamedTuple):
    """`kind` is GGUF's name for the type. Blocks are [..., blocks, bytes]."""

    array: Array
    kind: str

    @classmethod
    def of_floats(cls, array: Array) -> "Stored":
        return cls(array, element_of(array.dtype).name.upper())


def converted(tensors: Mapping[str, Stored], config: Config, architecture: str) -> dict[str, Stored]:
    found, norm_offset = {}, np.float32(config.describe().norm_offset)
    for name, (array, kind) in renamed(tensors, config, architecture):
        if ARCHITECTURES[architecture].interleaves_rope and re.search(r"\.attn_[qk]\.", name):
            halves = array.reshape(-1, 2, config.keys.head_size // 2, *array.shape[1:])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        # llama.cpp takes norms, biases and routers only in float32.
        if kind == "F64" or (kind in FLOATS and (array.ndim == 1 or "ffn_gate_inp" in name)):
            array, kind = np.asarray(array).astype(np.float32), "F32"
        found[name] = Stored(array + norm_offset if name.endswith("norm.weight") else array, kind)
    return found


def renamed(tensors: Mapping[str, Stored], config: Config, architecture: str) -> Iterator[tuple[str, Stored]]:
    """Experts whose gate and up projections are one tensor are parted."""
    (number,) = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(number, config.layers)
    for name, (array, kind) in tensors.items():
        match = _EXPERTS.fullmatch(name)
        if match and (".experts." in name or match[2] in _EXPERT_PARTS):
            parts = _EXPERT_PARTS.get(match[2], match[2].removesuffix("_proj")).split("_")
            for part, rows in zip(parts, np.split(array, 2, 1) if parts[1:] else [array], strict=True):
                yield f"blk.{match[1]}.ffn_{part}_exps.weight", Stored(rows, kind)
        elif match and match[2] in ("gate", "router"):
            yield f"blk.{match[1]}.ffn_gate_inp.weight", Stored(array, kind)
        elif own := names.get_name(name, try_suffixes=(".weight", ".bias")):
            yield own, Stored(array, kind)
        else:
            raise LowfpError(f"a GGUF file of {architecture} has no place for the tensor {name!r}")
