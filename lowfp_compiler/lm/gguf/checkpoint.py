"""A GGUF file, or the files that it is split into, as a checkpoint."""

import json
import re
from os import PathLike
from typing import Any

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files import hub
from lowfp_compiler.files.reading import beside
from lowfp_compiler.formats.block_types import TYPES
from lowfp_compiler.formats.wide import BF16, F16, F32, F64, Array
from lowfp_compiler.lm.checkpoint.config import supported_config
from lowfp_compiler.lm.checkpoint.folder import Checkpoint
from lowfp_compiler.lm.gguf.config import ROPE_TENSORS, config_keys
from lowfp_compiler.lm.gguf.container import StoredTensor, read_container
from lowfp_compiler.lm.gguf.metadata import GgufMetadata
from lowfp_compiler.lm.gguf.names import transformers_names
from lowfp_compiler.lm.gguf.tokenizer import tokenizer_texts

FLOATS = {"F32": F32, "F16": F16, "BF16": BF16, "F64": F64}
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")


def read_gguf(name: str | PathLike[str]) -> Checkpoint:
    values, stored = read_all_parts(name)
    lists = {key: array_of(key, stored.pop(key)).reshape(-1)[: 2**16] for key in ROPE_TENSORS if key in stored}
    config_text = json.dumps(config_keys(values, {key: each.shape for key, each in stored.items()}, lists))
    try:
        config = supported_config(config_text)
    except LowfpError as error:
        raise LowfpError(str(error).replace("config.json's", "the GGUF file's")) from error
    metadata = GgufMetadata(values, values["general.architecture"])
    blocks = config.layers + metadata.size("nextn_predict_layers", 0, least=0)
    extra = {key for key in stored if (block := _BLOCK.match(key)) and config.layers <= int(block[1]) < blocks}
    arrays = _apart(
        {key: (array_of(key, each), each.kind) for key, each in stored.items() if key not in extra}, config.keys
    )
    tensors = {}
    for key, own in transformers_names(list(arrays), config.describe()).items():
        if own is None:
            raise LowfpError(f"the GGUF file has the tensor {key!r}, which this architecture has no use for")
        array, kind = arrays[key]
        tensors[own if kind in FLOATS else f"{own}_{kind.lower()}"] = array
    return Checkpoint(config, {"config.json": config_text} | tokenizer_texts(values), tensors)


def read_all_parts(name: str | PathLike[str]) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """Any of the parts may be named. The first has the metadata."""
    values, tensors = read_container(path := hub.find_file(name))
    if (count := GgufMetadata(values, "split").size("count", 1, least=0)) <= 1:
        return values, tensors
    if not (match := _SPLIT.fullmatch(path.name)) or int(match[2]) != count:
        raise LowfpError(f"{path} is one of {count} parts, which need names such as model-00001-of-{count:05}.gguf")
    parts = []
    for file in (f"{match[1]}-{number + 1:05}-of-{match[2]}.gguf" for number in range(count)):
        hub.fetch_beside(path, name, file)
        parts.append((values, tensors) if file == path.name else read_container(beside(path, file)))
    values, tensors = parts[0][0], {key: tensor for _, own in parts for key, tensor in own.items()}
    numbers = [each.get("split.no") for each, _ in parts]
    if numbers != list(range(count)) or len(tensors) != values.get("split.tensors.count"):
        raise LowfpError(f"the parts of {path} are not of one model; download them again")
    return values, tensors


def array_of(name: str, tensor: StoredTensor) -> Array:
    """Floats in their shape, or blocks as [..., blocks, bytes]."""
    if tensor.kind in FLOATS:
        return np.reshape(tensor.content.view(FLOATS[tensor.kind].storage), tensor.shape)
    if (kind := TYPES.get(tensor.kind.lower())) is None:
        raise LowfpError(
            f"the tensor {name!r} has the GGUF type {tensor.kind}, which is not supported; use a file with only these: "
            + ", ".join([*map(str.upper, TYPES), *FLOATS])
        )
    if len(tensor.shape) < 2:
        raise LowfpError(f"the vector {name!r} has the GGUF type {tensor.kind}; only matrices may be quantized")
    return tensor.content.reshape(*tensor.shape[:-1], -1, kind.size)


def _apart(arrays: dict[str, tuple[Array, str]], keys: dict[str, Any]) -> dict[str, tuple[Array, str]]:
    """Parts the layers whose rows the converter has joined, and gives a gate of one row its axis back."""
    found = {}
    for name, (array, kind) in arrays.items():
        block, _, part = name.removesuffix(".weight").rpartition(".")
        if part == "attn_qkv_gate":
            gates = keys.get("linear_num_value_heads", 0) * keys.get("linear_value_head_dim", 0)
            pieces = {"attn_qkv": array[:-gates], "attn_gate": array[-gates:]}
        elif part == "ssm_beta_alpha":
            pieces = {"ssm_beta": array[: len(array) // 2], "ssm_alpha": array[len(array) // 2 :]}
        else:
            found[name] = array[None] if part == "ffn_gate_inp_shexp" and array.ndim == 1 else array, kind
            continue
        found |= {f"{block}.{own}.weight": (piece, kind) for own, piece in pieces.items()}
    return found
