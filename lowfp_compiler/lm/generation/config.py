"""What a checkpoint says about generating. A key that changes transformers' tokens is honoured or refused by name."""

from collections.abc import Iterable, Mapping
from typing import Any

from lowfp_compiler.errors import LowfpError, whole_number
from lowfp_compiler.files.reading import parse_json
from lowfp_compiler.lm.checkpoint.texts import require_fetched

# Keys that are not supported, each with the value at which it does nothing.
_REFUSED = {
    "num_beams": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "penalty_alpha": 0,
    "token_healing": False,
    **dict.fromkeys(("sequence_bias", "forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "stop_strings", "dola_layers")),
    "max_time": None,
}
_REFUSED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


class GenerationConfig:
    """generation_config.json, or config.json if there is none. End tokens that the first lacks are the second's."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        require_fetched(texts, "generation_config.json")
        self.file = "generation_config.json" if "generation_config.json" in texts else "config.json"
        self.keys = _set_keys(texts, self.file)
        self.keys.setdefault("eos_token_id", _set_keys(texts, "config.json").get("eos_token_id", []))

    def check_support(self, is_sampling: bool) -> None:
        for key, idle in (_REFUSED | (_REFUSED_IN_SAMPLING if is_sampling else {})).items():
            if self.keys.get(key, idle) not in (idle, [], {}):
                raise LowfpError(f"{self.file}'s {key} = {self.keys[key]!r} is not supported; remove it to generate")

    def count(self, key: str) -> int:
        return whole_number(f"{self.file}'s {key}", self.keys.get(key, 0), 0)

    def ids(self, key: str) -> list[int]:
        return id_list(key, self.keys.get(key, ()))

    def sequences(self, key: str) -> list[list[int]]:
        listed = self.keys.get(key, [])
        return [id_list(key, ids) for ids in (listed if isinstance(listed, list) else [listed])]


def _set_keys(texts: Mapping[str, str], file: str) -> dict[str, Any]:
    given = parse_json(texts[file], file)
    # A multimodal model's config may leave these keys to that of its text part.
    inner = given["text_config"] if isinstance(given.get("text_config"), dict) else {}
    return {key: value for key, value in (*inner.items(), *given.items()) if value is not None}


def id_list(what: str, ids: Any) -> list[int]:
    return [whole_number(f"each id of {what}", id, 0) for id in (ids if isinstance(ids, Iterable) else [ids])]
