"""Puts a checkpoint's tokenizer files together, as transformers' AutoTokenizer does."""

from collections.abc import Mapping
from typing import Any

from lowfp_compiler.files.reading import parse_json
from lowfp_compiler.lm.checkpoint.texts import require_fetched
from lowfp_compiler.lm.text.pipelines import SPACE, cutting, replacing, spelled_spaces, words

_QWEN_WORDS = {"Qwen2Tokenizer": words(), "Qwen3_5Tokenizer": words(letters=r"\p{L}\p{M}")}
_END = "<|endoftext|>"
# The special tokens that each tokenizer class has unless the files name others.
_CLASS_TOKENS = {
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    **dict.fromkeys(_QWEN_WORDS, dict.fromkeys(("unk_token", "eos_token", "pad_token"), _END)),
    "GPT2Tokenizer": dict.fromkeys(("unk_token", "bos_token", "eos_token"), _END),
    "GemmaTokenizer": {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")},
}
# By `model_type`: the class that holds whatever the files declare, and the one for files that declare none.
_FORCED_CLASSES = {"qwen2": "Qwen2Tokenizer"}
_FORCED_CLASSES |= dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer")
_FORCED_CLASSES |= dict.fromkeys(("mistral", "ministral", "ministral3", "mistral3", "mixtral", "phi3"), "")
_FORCED_CLASSES |= dict.fromkeys(("granite", "granitemoe", "granitemoehybrid", "glm4_moe", "olmo2"), "")
_DEFAULT_CLASSES = dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer") | {
    "qwen3_5_text": "Qwen3_5Tokenizer"
}
_DEFAULT_CLASSES |= dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer")
_SPELLS_SPACES = ("LlamaTokenizer", "GemmaTokenizer")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerFiles:
    """`pipeline` is tokenizer.json as it is used, and `settings` is tokenizer_config.json with the older files."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        def read(name: str) -> dict[str, Any]:
            return parse_json(texts.get(name, "{}"), name)

        # Padding and truncation are left over from training. transformers applies neither unless it is asked to.
        self.pipeline: dict[str, Any] = read("tokenizer.json") | {"padding": None, "truncation": None}
        self.settings = read("tokenizer_config.json")
        added = self.settings.get("added_tokens_decoder")
        if added is None:
            require_fetched(texts, "special_tokens_map.json", "added_tokens.json")
            self.settings |= read("special_tokens_map.json")
            added = {number: {"content": text} for text, number in read("added_tokens.json").items()}
        if kind := self._class_name(read("config.json")):
            self.settings = _CLASS_TOKENS[kind] | self.settings
            self._rebuild_as(kind)
        self._add_tokens([token for _, token in sorted(added.items(), key=lambda entry: int(entry[0]))])

    def _named_tokens(self) -> dict[str, Any]:
        extra = self.settings.get("extra_special_tokens")
        named = {key: token for key, token in self.settings.items() if key.endswith("_token")}
        named |= extra if isinstance(extra, dict) else {}
        return {key: token for key, token in named.items() if token and isinstance(token, str | dict)}

    @property
    def special_tokens(self) -> dict[str, str]:
        """Such as `bos_token`, by name."""
        return {key: _content(token) for key, token in self._named_tokens().items()}

    def _class_name(self, config: dict[str, Any]) -> str | None:
        """The class, if it is one that keeps only the vocabulary and the merges of tokenizer.json."""
        declared = str(self.settings.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")
        family, is_byte_level = str(config.get("model_type")), _is_byte_level(self.pipeline.get("pre_tokenizer") or {})
        declared = _FORCED_CLASSES.get(family, declared or _DEFAULT_CLASSES.get(family, ""))
        fits = "merges" in self.pipeline["model"] and is_byte_level != (declared in _SPELLS_SPACES)
        return declared if fits and declared in _CLASS_TOKENS else None

    def _rebuild_as(self, kind: str) -> None:
        is_llama, prefix = kind == "LlamaTokenizer", self.settings.get("add_prefix_space")
        prefix = is_llama if prefix is None else bool(prefix)
        self.pipeline["model"] |= {"dropout": None, "unk_token": None, "ignore_merges": False}
        self.pipeline["model"] |= dict.fromkeys(("fuse_unk", "byte_fallback"), kind in _SPELLS_SPACES)
        if kind == "GemmaTokenizer":
            self.pipeline["model"]["unk_token"] = self.special_tokens.get("unk_token")
            decoder = spelled_spaces(has_prefix=False)
            self.pipeline |= {"normalizer": replacing(" ", SPACE), "pre_tokenizer": None, "decoder": decoder}
            return
        if is_llama:
            scheme = "never" if not prefix else "always" if self.settings.get("legacy") else "first"
            cut = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
            self.pipeline |= {"normalizer": None, "pre_tokenizer": cut, "decoder": spelled_spaces(prefix)}
            return
        to_bytes = {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True, "use_regex": True}
        self.pipeline |= {"normalizer": None, "pre_tokenizer": to_bytes, "decoder": to_bytes}
        if kind in _QWEN_WORDS:
            both = {"type": "Sequence", "pretokenizers": [cutting(_QWEN_WORDS[kind]), to_bytes | {"use_regex": False}]}
            self.pipeline |= {"normalizer": {"type": "NFC"}, "pre_tokenizer": both}

    def _add_tokens(self, listed: list[dict[str, Any]]) -> None:
        """Adds the tokens that only the other files know, each with its id in the vocabulary or else the next."""
        extra = self.settings.get("extra_special_tokens") or self.settings.get("additional_special_tokens")
        specials = [*self._named_tokens().values(), *(extra if isinstance(extra, list) else ())]
        entries = {entry["content"]: entry for entry in self.pipeline.get("added_tokens") or ()}
        vocabulary = self.pipeline["model"]["vocab"]
        ids = dict(vocabulary) if isinstance(vocabulary, dict) else {entry[0]: n for n, entry in enumerate(vocabulary)}
        ids |= {content: entry["id"] for content, entry in entries.items()}
        special_texts = set(map(_content, specials))
        for token in (*listed, *(token for token in specials if _content(token) not in entries)):
            content, given = _content(token), token if isinstance(token, dict) else {}
            is_special = content in special_texts or given.get("special", False)
            flags = dict.fromkeys(_TOKEN_FLAGS, False) | {"normalized": not is_special, "special": is_special}
            entry = {"id": ids.setdefault(content, len(ids)), "content": content} | flags | entries.get(content, {})
            entries[content] = entry | {flag: given[flag] for flag in _TOKEN_FLAGS[:-1] if flag in given}
            entries[content]["special"] |= is_special
        self.pipeline["added_tokens"] = sorted(entries.values(), key=lambda entry: entry["id"])


def _content(token: str | dict[str, Any]) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _is_byte_level(step: dict[str, Any]) -> bool:
    return step.get("type") == "ByteLevel" or any(map(_is_byte_level, step.get("pretokenizers", ())))
