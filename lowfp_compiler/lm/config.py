"""A checkpoint's config.json. A key that changes transformers' result is either honoured or refused by name."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from lowfp_compiler.errors import LowfpError, positive_number, whole_number
from lowfp_compiler.files import parse_json
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.rope import rope_settings, rotary_frequencies

LARGEST_HEAD = 2**16
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")


class Family(NamedTuple):
    """`defaults` are transformers' values for absent keys. `biases` names the layers that each flag gives a bias."""

    name: str
    defaults: dict[str, Any]
    biases: dict[str, tuple[str, ...]]
    always_biased: tuple[str, ...] = ()
    norms_heads: bool = False


_SHARED = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_LLAMA = _SHARED | {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048}
_QWEN = _SHARED | {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}
_QWEN |= {"num_key_value_heads": 32, "use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
FAMILIES = {
    "llama": Family("Llama", _LLAMA, {"attention_bias": _ATTENTION, "mlp_bias": _MLP}),
    "qwen2": Family("Qwen2", _QWEN, {}, always_biased=_ATTENTION[:3]),
    "qwen3": Family("Qwen3", _QWEN | {"head_dim": 128}, {"attention_bias": _ATTENTION}, norms_heads=True),
}


@dataclass(frozen=True)
class Config:
    """`quantization` is the config's own table. `biased` holds the last part of the names of layers with a bias."""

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
    biased: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, text: str) -> "Config":
        family, table = _family_and_keys(text)

        def size(key: str, default: int | None = None) -> int:
            return whole_number(f"config.json's {key}", table.get(key, default), 1)

        heads, context = size("num_attention_heads"), size("max_position_embeddings", 2048)
        flagged = [layer for key, layers in family.biases.items() if table.get(key) for layer in layers]
        config = cls(
            layers=size("num_hidden_layers"),
            vocabulary=size("vocab_size"),
            width=size("hidden_size"),
            inner_width=size("intermediate_size"),
            heads=heads,
            kv_heads=size("num_key_value_heads", heads),
            head_size=size("head_dim", size("hidden_size") // heads),
            context=context,
            epsilon=positive_number("config.json's rms_norm_eps", table.get("rms_norm_eps", 1e-6)),
            ties_embeddings=_flag(table, "tie_word_embeddings"),
            norms_heads=family.norms_heads,
            rope=rope_settings(table, _table(table, "rope_scaling") or _table(table, "rope_parameters"), context),
            quantization=_table(table, "quantization_config"),
            biased=frozenset([*family.always_biased, *flagged]),
        )
        whole_number("config.json's head_dim", config.head_size, 1, LARGEST_HEAD)
        return config

    def rotary_frequencies(self) -> Array:
        return rotary_frequencies(self.rope, self.head_size)


def supported_config(text: str) -> Config:
    """The config of a checkpoint that is to be compiled. A saved model's graph is fixed, so it needs only `parse`."""
    config, (family, table) = Config.parse(text), _family_and_keys(text)
    if config.heads % config.kv_heads or config.head_size % 2:
        raise LowfpError("config.json's heads must be a multiple of its key-value heads, and of an even size")
    if table.get("hidden_act", "silu") not in ("silu", "swish"):
        raise LowfpError(f"hidden_act {table['hidden_act']!r} is not supported; only silu is")
    if not table.get("is_causal", True):
        raise LowfpError("is_causal = false is not supported: each token would see those after it")
    for key in ("per_layer_config", "kv_sharing_modes"):
        if table.get(key):
            raise LowfpError(f"config.json's {key} is not supported")
    if config.quantization.get("transform_config"):
        raise LowfpError("quantization_config's transform_config, which rotates activations, is not supported")
    _check_windows(table, family, config)
    config.rotary_frequencies()
    return config


def _check_windows(table: dict[str, Any], family: Family, config: Config) -> None:
    """Refuses a layer that forgets tokens within the context. Even a Llama does, in transformers' cache."""
    has_switch = "use_sliding_window" in family.defaults
    keys = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
    windows = {kind: table[key] for kind, key in keys.items() if key in table}
    if has_switch:
        first = whole_number("config.json's max_window_layers", table.get("max_window_layers", 0), 0)
        is_sliding = table.get("use_sliding_window") and "sliding_window" in table and first < config.layers
        kinds = table.get("layer_types", ["sliding_attention"] if is_sliding else [])
    else:
        kinds = table.get("layer_types", list(windows)[:1])
    for kind in set(map(str, kinds if isinstance(kinds, list) else [kinds])) - {"full_attention", "attention"}:
        if kind not in windows:
            raise LowfpError(f"layer_types has {kind!r}, which is not supported")
        if whole_number(f"config.json's {keys[kind]}", windows[kind], 1) < config.context:
            switch = " (use_sliding_window)" * has_switch
            raise LowfpError(
                f"{keys[kind]} = {windows[kind]}{switch} is not supported; to run sequences up to that length, "
                "lower max_position_embeddings to it"
            )


def _flag(table: dict[str, Any], key: str) -> bool:
    if table.get(key, False) not in (True, False):
        raise LowfpError(f"config.json's {key} must be true or false, not {table[key]!r}")
    return bool(table.get(key))


def _table(table: dict[str, Any], key: str) -> dict[str, Any]:
    found = table.get(key, {})
    if not isinstance(found, dict):
        raise LowfpError(f"config.json's {key} must be an object, not {found!r}")
    return found


def _family_and_keys(text: str) -> tuple[Family, dict[str, Any]]:
    """An absent key takes the family's default, but one that is null stays unset."""
    given = parse_json(text, "config.json")
    kind, named = str(given.get("model_type")), given.get("architectures") or []
    family = FAMILIES.get(kind)
    spellings = [[f"{family.name}{head}".lower()] for head in ("ForCausalLM", "Model")] if family else []
    if not (family and isinstance(named, list) and [str(name).lower() for name in named] in [[], *spellings]):
        supported = ", ".join(f"{each.name}ForCausalLM" for each in FAMILIES.values())
        raise LowfpError(f"the architecture {named} (model_type {kind!r}) is not supported; these are: {supported}")
    return family, {key: value for key, value in (family.defaults | given).items() if value is not None}
