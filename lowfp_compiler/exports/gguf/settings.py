"""A checkpoint's config.json as GGUF's metadata. It is read back, so that no setting is lost on the way."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.checkpoint.config import Config, supported_config
from lowfp_compiler.lm.families.description import Attention, Description, Experts, Mlp
from lowfp_compiler.lm.families.gguf_conventions import CONVENTIONS, as_converted
from lowfp_compiler.lm.families.keys import Keys
from lowfp_compiler.lm.families.rope import ORIGINAL_CONTEXT, Rope, rope_settings
from lowfp_compiler.lm.families.table import FAMILIES
from lowfp_compiler.lm.gguf.config import FULL, ROPE_TENSORS, SLIDING, config_keys

# By `model_type`. llama.cpp's converter changes the tensors of other families in ways of their own.
_ARCHITECTURES = {name: name for name in ("llama", "smollm3", "granite", "granitemoe", "qwen2", "qwen3", "gemma2")}
_ARCHITECTURES |= {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
_ARCHITECTURES |= {name: name for name in ("gemma3", "phi3", "olmo2")}
_CONVERT_FIRST = "make a bf16 GGUF file with llama.cpp's converter, and export that"


def architecture_of(config: Config) -> str:
    for model_type, architecture in _ARCHITECTURES.items():
        if FAMILIES[model_type] is config.family:
            return architecture
    raise LowfpError(f"lowfp cannot lay a {config.family.name} checkpoint out as GGUF; {_CONVERT_FIRST}")


def settings_of(config: Config) -> tuple[dict[str, Any], dict[str, Array]]:
    """The metadata, and the tensors that are settings of the rope."""
    name, description = architecture_of(config), config.describe()
    attention, mlp = description.layers[0].mixer, description.layers[0].mlp
    assert isinstance(attention, Attention) and isinstance(mlp, Mlp | Experts)
    own: dict[str, Any] = {
        "block_count": config.layers,
        "context_length": config.context,
        "vocab_size": config.vocabulary,
        "embedding_length": config.width,
        "feed_forward_length": (mlp.each if isinstance(mlp, Experts) else mlp).inner_width,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_size,
        "attention.value_length": attention.head_size,
        "attention.layer_norm_rms_epsilon": float(config.epsilon),
    }
    if isinstance(mlp, Experts):
        own |= {"expert_count": mlp.count, "expert_used_count": mlp.chosen}
        own["expert_feed_forward_length"] = mlp.each.inner_width
    if name.startswith("granite"):
        own |= {"attention.scale": float(attention.scale), "logit_scale": float(description.logit_divisor)}
        own |= {key: float(getattr(description, key)) for key in ("embedding_scale", "residual_scale")}
    if name.startswith("gemma") or name == "phi3":
        own["attention.sliding_window"] = config.keys.get("sliding_window", 0)
        caps = {"attn_logit_softcapping": attention.score_cap, "final_logit_softcapping": description.logit_cap}
        own |= {key: float(cap) for key, cap in caps.items() if cap}
    rope, tensors = _rope(config.keys, description)
    own |= {f"rope.{key}": value for key, value in rope.items()}
    return {"general.architecture": name} | {f"{name}.{key}": value for key, value in own.items()}, tensors


def _rope(keys: Keys, description: Description) -> tuple[dict[str, Any], dict[str, Array]]:
    ropes = [layer.mixer.rope for layer in description.layers if isinstance(layer.mixer, Attention)]
    rope, by_kind = next(filter(None, ropes), Rope(())), keys.table("rope_parameters")
    settings = rope_settings(keys, by_kind[FULL] | keys.table("rope_scaling") if FULL in by_kind else None)
    kind, theta, pairs = settings["rope_type"], float(settings["rope_theta"]), len(rope.frequencies)
    found: dict[str, Any] = {"freq_base": theta, "dimension_count": 2 * pairs}
    if local := by_kind.get(SLIDING, {}).get("rope_theta", keys.get("rope_local_base_freq")):
        found["freq_base_swa"] = float(local)
    if kind in ("yarn", "longrope"):
        found["scaling.original_context_length"] = int(settings[ORIGINAL_CONTEXT])
    if kind in ("linear", "yarn"):
        factor = settings.get("factor") or keys.context / settings[ORIGINAL_CONTEXT]
        found |= {"scaling.type": kind, "scaling.factor": float(factor)}
        found |= {
            f"scaling.yarn_{key}": float(settings[key]) for key in ("beta_fast", "beta_slow") if settings.get(key)
        }
    if kind == "longrope":
        lists = {name: np.array(settings[key], np.float32) for name, key in ROPE_TENSORS.items() if "factor" in key}
        return found | {"scaling.attn_factor": float(rope.gain)}, lists
    if kind == "llama3":
        return found, {
            "rope_freqs.weight": (theta ** -(np.arange(pairs) / pairs) / rope.frequencies).astype(np.float32)
        }
    return found, {}


def check_read_back(
    config: Config, metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], ropes: Mapping[str, Array]
) -> None:
    written = supported_config(json.dumps(config_keys(metadata, shapes, ropes)))
    wanted = replace(as_converted(config.describe(), Keys(written.keys.table(CONVENTIONS), {})), rename=None)
    for name in _differences(wanted, written.describe(), "model"):
        raise LowfpError(f"a GGUF file of {metadata['general.architecture']} cannot state this checkpoint's `{name}`")


def _differences(wanted: Any, found: Any, name: str) -> Iterator[str]:
    if is_dataclass(wanted) and type(wanted) is type(found):
        for field in fields(wanted):
            yield from _differences(getattr(wanted, field.name), getattr(found, field.name), field.name)
    elif all(isinstance(x, Sequence) and not isinstance(x, str) for x in (wanted, found)) and len(wanted) == len(found):
        for pair in zip(wanted, found, strict=True):
            yield from _differences(*pair, name)
    elif wanted != found and not (type(wanted) is type(found) is float and math.isclose(wanted, found, rel_tol=1e-6)):
        yield name
