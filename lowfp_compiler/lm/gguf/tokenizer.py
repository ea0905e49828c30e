"""A GGUF file's vocabulary as the files that transformers keeps, with the token ids that llama.cpp gives."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.lm.checkpoint.texts import NAMED_TEMPLATES, TEMPLATE
from lowfp_compiler.lm.gguf.metadata import GgufMetadata
from lowfp_compiler.lm.text.pipelines import ENDINGS, SPACE, cutting, replacing, spelled_spaces, words

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
_LONGEST_PIECE = 256


class PreTokenizer(NamedTuple):
    """Each of the `patterns` cuts the pieces that those before it left."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False
    adds_bos: bool = False


def _by_case(ending: str, digits: str) -> str:
    """Words are cut where the case changes. llama.cpp knows the case only of ASCII letters."""
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    cased = f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    return rf"{cased}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_THREE_DIGITS = words(digits=r"\p{N}{1,3}")
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
_PRE_TOKENIZERS = {
    "gpt-2 phi-2 olmo mpt": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r": PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer((_THREE_DIGITS,), True, adds_bos=True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_THREE_DIGITS,)),
    "glm4": PreTokenizer((_THREE_DIGITS,), True),
    "qwen2 deepseek-r1-qwen stablelm2": PreTokenizer((words(),)),
    "qwen35": PreTokenizer((words(letters=r"\p{L}\p{M}"),)),
    "tekken pixtral": PreTokenizer((_by_case("", r"\p{N}"),), True, adds_bos=True),
    "gpt-4o": PreTokenizer((_by_case(f"{ENDINGS}?", r"\p{N}{1,3}"),)),
    "deepseek-v3": PreTokenizer(_DEEPSEEK),
}
PRE_TOKENIZERS = {name: each for names, each in _PRE_TOKENIZERS.items() for name in names.split()}
# llama.cpp ends an answer at these too, since many files name only one end token.
_END_OF_TURN = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|return|>", "<|call|>"),
    *("<|endoftext|>", "<|end_of_text|>", "<|tool_response>"),
}
NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class Vocabulary:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.keys = keys = GgufMetadata(values, "tokenizer.ggml")
        self.tokens = keys.listed("tokens", str)
        has_kinds = keys.get("token_type") is not None
        self.kinds = keys.listed("token_type", int, len(self.tokens)) if has_kinds else [NORMAL] * len(self.tokens)
        # A token that comes twice has its last id, and the first needs a spelling of its own.
        self.ids = {token: id for id, token in enumerate(self.tokens)}
        self.ids |= {f"{token}<{id}>": id for id, token in enumerate(self.tokens) if self.ids[token] != id}

    def named(self, name: str) -> int | None:
        id = self.keys.get(f"{name}_token_id")
        return id if isinstance(id, int) and 0 <= id < len(self.tokens) else None

    @property
    def end_tokens(self) -> list[int]:
        names = _END_OF_TURN - {"<|end|>"} if "<|return|>" in self.ids else _END_OF_TURN
        ids = [*map(self.named, ("eos", "eot", "eom")), *sorted(self.ids[name] for name in names & self.ids.keys())]
        return [id for id in dict.fromkeys(ids) if id is not None]

    def added_tokens(self, strips_right: bool) -> list[dict[str, Any]]:
        """Phi-3's swallow the white space after them."""
        ends, flags = set(self.end_tokens), {"single_word": False, "lstrip": False, "normalized": False}
        found = []
        for id, (token, kind) in enumerate(zip(self.tokens, self.kinds, strict=True)):
            if token and self.ids[token] == id and (kind in (UNKNOWN, CONTROL, USER_DEFINED) or id in ends):
                strips = strips_right and token not in ("<unk>", "<s>", "<|endoftext|>")
                is_special = kind != USER_DEFINED or id in ends
                found.append({"id": id, "content": token, "special": is_special, "rstrip": strips} | flags)
        return found

    def listed_merges(self) -> list[list[str]]:
        ids, merges = self.ids, []
        for merge in self.keys.listed("merges", str):
            at = merge.find(" ", 1)
            if (left := merge[:at]) in ids and (right := merge[at + 1 :]) in ids and left + right in ids:
                merges.append([left, right])
        return merges

    def merges_by_score(self) -> list[list[str]]:
        """SentencePiece joins the two neighbours that give the piece with the best score."""
        scores, ids = self.keys.listed("scores", float, len(self.tokens)), self.ids
        merges = []
        for id in sorted(range(len(scores)), key=lambda id: -scores[id]):
            token = self.tokens[id]
            cuts = range(min(len(token), _LONGEST_PIECE) - 1, 0, -1) if ids[token] == id else ()
            merges += [[token[:at], token[at:]] for at in cuts if token[:at] in ids and token[at:] in ids]
        return merges


def _pipeline(vocabulary: Vocabulary, kind: str) -> tuple[dict[str, Any], bool]:
    """The steps of tokenizer.json that depend on the kind of tokenizer, and whether it adds a BOS token by default."""
    keys, model = vocabulary.keys, dict[str, Any](type="BPE", vocab=vocabulary.ids)
    if kind == "gpt2":
        if (how := PRE_TOKENIZERS.get(name := keys.one("pre", str, "default"))) is None:
            raise LowfpError(
                f"the pre-tokenizer {name!r} is not supported; these are: {', '.join(sorted(PRE_TOKENIZERS))}"
            )
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        model |= {"merges": vocabulary.listed_merges(), "ignore_merges": how.takes_whole_words}
        cutter = {"type": "Sequence", "pretokenizers": [*map(cutting, how.patterns), as_bytes]}
        return {"model": model, "pre_tokenizer": cutter, "decoder": as_bytes}, how.adds_bos
    if kind not in ("llama", "gemma4"):
        raise LowfpError(f"the GGUF tokenizer {kind!r} is not supported; these are: gemma4, gpt2, llama")
    merges = vocabulary.merges_by_score() if kind == "llama" else vocabulary.listed_merges()
    has_prefix = keys.one("add_space_prefix", bool, kind == "llama")
    prefix = [{"type": "Prepend", "prepend": SPACE}] if has_prefix else []
    return {
        "model": model | {"merges": merges, "byte_fallback": True},
        "normalizer": {"type": "Sequence", "normalizers": [*prefix, replacing(" ", SPACE)]},
        "decoder": spelled_spaces(has_prefix),
    }, True


def _around_text(vocabulary: Vocabulary, adds_bos: bool) -> dict[str, Any]:
    ends = {end: vocabulary.named(end) for end in ("bos", "eos")}
    ids = {
        end: id
        for end, id in ends.items()
        if id is not None and vocabulary.keys.one(f"add_{end}_token", bool, adds_bos and end == "bos")
    }
    text = {"Sequence": {"id": "A", "type_id": 0}}
    single = [
        {"SpecialToken": {"id": part, "type_id": 0}} if part else text
        for part in ("bos", "", "eos")
        if part in ("", *ids)
    ]
    special = {end: {"id": end, "ids": [id], "tokens": [vocabulary.tokens[id]]} for end, id in ids.items()}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}


def tokenizer_texts(values: Mapping[str, Any]) -> dict[str, str]:
    """With the chat templates and the end tokens. Empty for a file with no tokenizer."""
    kind = GgufMetadata(values, "tokenizer.ggml").one("model", str, "none")
    if kind in ("none", "no_vocab"):
        return {}
    vocabulary, name = Vocabulary(values), str(values.get("general.name")).lower()
    steps, adds_bos = _pipeline(vocabulary, kind)
    pipeline: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": vocabulary.added_tokens("phi-3" in name or "phi3" in name),
    }
    # Naming an ordinary token would make it a special one.
    added = {each["id"]: each["content"] for each in pipeline["added_tokens"] if each["special"]}
    named = {key: added[id] for key, own in NAMED.items() if (id := vocabulary.named(own)) in added}
    files = {
        "tokenizer.json": pipeline | steps | {"post_processor": _around_text(vocabulary, adds_bos)},
        "tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", **named},
        "generation_config.json": {"eos_token_id": vocabulary.end_tokens},
    }
    texts, templates = {file: json.dumps(content) for file, content in files.items()}, GgufMetadata(values, "tokenizer")
    for key in (key.removeprefix("tokenizer.") for key in values if key.startswith("tokenizer.chat_template")):
        if key != "chat_templates":
            own = key.partition(".")[2]
            texts[f"{NAMED_TEMPLATES}/{own}.jinja" if own else TEMPLATE] = templates.one(key, str)
    return texts
