"""A checkpoint's config.json. A key that changes transformers' result is either honoured or refused by name."""

from dataclasses import dataclass, field
from typing import Any

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files.reading import parse_json
from lowfp_compiler.lm.families.description import Description, Family
from lowfp_compiler.lm.families.gguf_conventions import CONVENTIONS, as_converted
from lowfp_compiler.lm.families.keys import Keys
from lowfp_compiler.lm.families.rope import long_rope_after
from lowfp_compiler.lm.families.table import FAMILIES


@dataclass(frozen=True)
class Config:
    """What all families have. `quantization` is the config's own table."""

    layers: int
    vocabulary: int
    width: int
    context: int
    epsilon: float
    ties_embeddings: bool
    quantization: dict[str, Any]
    family: Family = field(repr=False)
    keys: Keys = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> "Config":
        given = parse_json(text, "config.json")
        family = _family_of(given)
        keys = Keys(family.text_keys(Keys(given, {})) if family.text_keys else given, family.defaults)
        keys.update(family.usual_keys(keys) if family.usual_keys else {})
        return cls(
            layers=keys.layers,
            vocabulary=keys.size("vocab_size"),
            width=keys.size("hidden_size"),
            context=family.context(keys),
            epsilon=keys.number("rms_norm_eps", 1e-6),
            ties_embeddings=keys.flag("tie_word_embeddings"),
            quantization=keys.table("quantization_config"),
            family=family,
            keys=keys,
        )

    @property
    def is_from_gguf(self) -> bool:
        return CONVENTIONS in self.keys

    @property
    def long_rope_after(self) -> int | None:
        return long_rope_after(self.keys)

    def describe(self) -> Description:
        description = self.family.describe(self.keys)
        return as_converted(description, Keys(self.keys.table(CONVENTIONS), {})) if self.is_from_gguf else description


def supported_config(text: str) -> Config:
    """The config of a checkpoint that is to be compiled. A saved model's graph is fixed, so it needs only `parse`."""
    config = Config.parse(text)
    if not config.keys.get("is_causal", True):
        raise LowfpError("is_causal = false is not supported: each token would see those after it")
    for key in ("per_layer_config", "kv_sharing_modes"):
        if config.keys.get(key) and key not in config.family.reads:
            raise LowfpError(f"config.json's {key} is not supported")
    if config.quantization.get("transform_config"):
        raise LowfpError("quantization_config's transform_config, which rotates activations, is not supported")
    config.describe()
    return config


def _family_of(given: dict[str, Any]) -> Family:
    kind, named = str(given.get("model_type")), given.get("architectures") or []
    family = FAMILIES.get(kind)
    spellings = [[f"{family.name}{head}".lower()] for head in family.classes] if family else []
    if not (family and isinstance(named, list) and [str(name).lower() for name in named] in [[], *spellings]):
        supported = ", ".join(f"{each.name}{each.classes[0]} ({name})" for name, each in FAMILIES.items())
        raise LowfpError(f"the architecture {named} (model_type {kind!r}) is not supported; these are: {supported}")
    return family
