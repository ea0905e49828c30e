"""A checkpoint's config.json. A setting that would change the arithmetic is either honoured or refused by name."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowfp_compiler.errors import LowfpError, positive_number, whole_number
from lowfp_compiler.files import parse_json
from lowfp_compiler.formats.wide import Array

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
LARGEST_HEAD = 2**16
ROPE_TYPES = ("default", "linear", "llama3")


@dataclass(frozen=True)
class Config:
    """`rope` and `quantization` are the config's own tables."""

    layers: int
    vocabulary: int
    width: int
    inner_width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    epsilon: float
    ties_embeddings: bool
    norms_heads: bool
    rope: dict[str, Any]
    quantization: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> "Config":
        table = {key: value for key, value in parse_json(text, "config.json").items() if value is not None}
        kind = _check_architecture(table)

        def size(key: str, default: int | None = None) -> int:
            return whole_number(f"config.json's {key}", table.get(key, default), 1)

        heads, ties_embeddings = size("num_attention_heads"), table.get("tie_word_embeddings", False)
        if ties_embeddings not in (True, False):
            raise LowfpError(f"config.json's tie_word_embeddings must be true or false, not {ties_embeddings!r}")
        config = cls(
            layers=size("num_hidden_layers"),
            vocabulary=size("vocab_size"),
            width=size("hidden_size"),
            inner_width=size("intermediate_size"),
            heads=heads,
            kv_heads=size("num_key_value_heads", heads),
            head_size=size("head_dim", 128 if kind == "qwen3" else size("hidden_size") // heads),
            context=size("max_position_embeddings", 2048 if kind == "llama" else 32768),
            epsilon=positive_number("config.json's rms_norm_eps", table.get("rms_norm_eps", 1e-6)),
            ties_embeddings=bool(ties_embeddings),
            norms_heads=kind == "qwen3",
            rope={key: table[key] for key in ("rope_theta", "partial_rotary_factor") if key in table}
            | _table(table, "rope_parameters")
            | _table(table, "rope_scaling"),
            quantization=_table(table, "quantization_config"),
        )
        whole_number("config.json's head_dim", config.head_size, 1, LARGEST_HEAD)
        if config.heads % config.kv_heads or config.head_size % 2:
            raise LowfpError("config.json's heads must be a multiple of its key-value heads, and of an even size")
        return config

    def rotary_frequencies(self) -> Array:
        rope = self.rope
        kind = rope.get("type", "default") if rope.get("rope_type", "default") == "default" else rope["rope_type"]
        if kind not in ROPE_TYPES:
            raise LowfpError(f"the rope type {kind!r} is not supported; these are: {', '.join(ROPE_TYPES)}")
        if rope.get("partial_rotary_factor", 1) != 1:
            raise LowfpError("a partial_rotary_factor other than 1 is not supported")

        def number(key: str, default: float | None = None) -> float:
            return positive_number(f"the rope setting {key}", rope.get(key, default))

        frequencies = number("rope_theta", 10000.0) ** -(np.arange(0, self.head_size, 2) / self.head_size)
        if kind == "linear":
            frequencies /= number("factor")
        if kind == "llama3":
            turns = number("original_max_position_embeddings") * frequencies / (2 * math.pi)
            kept = np.interp(turns, [number("low_freq_factor"), number("high_freq_factor")], [0, 1])
            frequencies *= kept + (1 - kept) / number("factor")
        return np.asarray(frequencies, np.float32)


def _table(table: dict[str, Any], key: str) -> dict[str, Any]:
    found = table.get(key, {})
    if not isinstance(found, dict):
        raise LowfpError(f"config.json's {key} must be an object, not {found!r}")
    return found


def _check_architecture(table: dict[str, Any]) -> str:
    kind = str(table.get("model_type"))
    named = table.get("architectures") or [ARCHITECTURES.get(kind, kind)]
    if kind not in ARCHITECTURES or named != [ARCHITECTURES[kind]]:
        supported = ", ".join(ARCHITECTURES.values())
        raise LowfpError(f"the architecture {named} (model_type {kind!r}) is not supported; these are: {supported}")
    if table.get("hidden_act", "silu") not in ("silu", "swish"):
        raise LowfpError(f"hidden_act {table['hidden_act']!r} is not supported; only silu is")
    if table.get("use_sliding_window") or "sliding" in str(table.get("layer_types")):
        raise LowfpError("use_sliding_window (sliding_attention layers) is not supported")
    if table.get("rope_interleaved"):
        raise LowfpError("rope_interleaved is not supported")
    return kind
