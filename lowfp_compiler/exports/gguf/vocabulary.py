"""A checkpoint's tokenizer and chat templates as GGUF's metadata."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.lm.generation.config import GenerationConfig
from lowfp_compiler.lm.gguf.tokenizer import (
    CONTROL,
    NAMED,
    NORMAL,
    PRE_TOKENIZERS,
    UNKNOWN,
    USER_DEFINED,
    tokenizer_texts,
)
from lowfp_compiler.lm.text.pipelines import SPACE
from lowfp_compiler.lm.text.tokenizer import Text, first_tokens
from lowfp_compiler.lm.text.tokenizer_files import TokenizerFiles

UNUSED, BYTE = 5, 6
# Each of llama.cpp's pre-tokenizers cuts this in another way.
_PROBE = (
    "It's 2024, and I'M sure they'LL pay $1,234,567.89 for 12345678 things.\n\n  Indented,\ttabbed   and spaced.  \n"
    "def camelCase(x_1):\r\n    return getHTTPResponse(x_1**2) // 10  # ====----\n\n\n}}); https://example.org/a?b=c.\n/"
    "Привет, мир! ÉcoleNormale 你好，世界123 こんにちは 한국어 नमस्ते दुनिया ภาษาไทยที่นี่ ٣٤٥ ½ 🙂 don't (self.value) a  1"  # noqa: RUF001
)


def vocabulary_of(texts: Mapping[str, str], size: int) -> dict[str, Any]:
    """A file names its pre-tokenizer, so this takes the first that gives the checkpoint's own ids."""
    if "tokenizer.json" not in texts:
        return {"tokenizer.ggml.model": "none"}
    text, files = Text(texts), TokenizerFiles(texts)
    usual = _tokens(files, size) | _ends(texts, text, files, size)
    wanted = text.encode(_PROBE)
    for kind in _kinds(files.pipeline, usual["tokens"]):
        metadata = {f"tokenizer.ggml.{key}": value for key, value in (usual | kind).items()}
        if Text(tokenizer_texts(metadata)).encode(_PROBE) == wanted:
            return metadata | _templates(text.chat_templates)
    raise LowfpError("this checkpoint's tokenizer cuts text unlike any that a GGUF file can name")


def _tokens(files: TokenizerFiles, size: int) -> dict[str, Any]:
    if not isinstance((model := files.pipeline["model"]).get("merges"), list):
        raise LowfpError("only a BPE tokenizer can be written to a GGUF file")
    spells_bytes = model.get("byte_fallback")
    found = {
        id: (token, BYTE if spells_bytes and re.fullmatch("<0x[0-9A-F]{2}>", token) else NORMAL)
        for token, id in model["vocab"].items()
    }
    for entry in files.pipeline["added_tokens"]:
        token, id = entry["content"], entry["id"]
        if entry["special"]:
            found[id] = token, UNKNOWN if spells_bytes and token == files.special_tokens.get("unk_token") else CONTROL
        # llama.cpp prints an added token as it is, so a run of SentencePiece's spaces stays a piece.
        elif not (spells_bytes and SPACE in token and id in found):
            found[id] = token, USER_DEFINED
    tokens, kinds = zip(*(found.get(id, (f"[PAD{id}]", UNUSED)) for id in range(size)), strict=True)
    return {"tokens": list(tokens), "token_type": list(kinds)}


def _ends(texts: Mapping[str, str], text: Text, files: TokenizerFiles, size: int) -> dict[str, Any]:
    added = {entry["content"]: entry["id"] for entry in files.pipeline["added_tokens"]}
    ids = {NAMED[key]: added[token] for key, token in files.special_tokens.items() if key in NAMED}
    ends = dict.fromkeys([*([ids["eos"]] if "eos" in ids else []), *GenerationConfig(texts).ids("eos_token_id")])
    ids |= dict(zip(("eos", "eot", "eom"), ends, strict=False))
    if first := first_tokens(texts):
        ids["bos"] = first[0]
    adds_eos = len(text.encode("a")) > len(first) + len(text.encode("a", add_special_tokens=False))
    flags = {"add_bos_token": bool(first), "add_eos_token": adds_eos}
    return {f"{name}_token_id": id for name, id in ids.items() if id < size} | flags


def _kinds(pipeline: Mapping[str, Any], tokens: list[str]) -> Iterator[dict[str, Any]]:
    model = pipeline["model"]
    merges = [merge.split(" ", 1) if isinstance(merge, str) else merge for merge in model["merges"]]
    if model.get("byte_fallback"):
        # SentencePiece joins the neighbours that give the best score, so a piece's score is its first merge's rank.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        scores = [-float(ranks.get(token, len(merges))) for token in tokens]
        yield from ({"model": "llama", "scores": scores, "add_space_prefix": prefix} for prefix in (True, False))
        return
    own = json.dumps(pipeline.get("pre_tokenizer"))

    def unlikeness(name: str) -> tuple[bool, ...]:
        how = PRE_TOKENIZERS[name]
        kinds = (
            ("Digits" in own) != (how.patterns[0] == r"\p{N}"),
            how.takes_whole_words != bool(model.get("ignore_merges")),
        )
        return (not all(json.dumps(pattern) in own for pattern in how.patterns), *kinds)

    first_names: dict[object, str] = {}
    for name, how in PRE_TOKENIZERS.items():
        first_names.setdefault(how, name)
    for name in sorted(first_names.values(), key=unlikeness):
        yield {"model": "gpt2", "pre": name, "merges": list(map(" ".join, merges))}


def _templates(named: Mapping[str, str]) -> dict[str, Any]:
    others = [name for name in named if name != "default"]
    found: dict[str, Any] = {f"tokenizer.chat_template.{name}": named[name] for name in others}
    found |= {"tokenizer.chat_templates": others} if others else {}
    return found | ({"tokenizer.chat_template": named["default"]} if "default" in named else {})
