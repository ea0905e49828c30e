"""Steps and patterns that the tokenizer.json files of many families have."""

from typing import Any

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"


def words(letters: str = r"\p{L}", digits: str = r"\p{N}") -> str:
    """Where Qwen, Llama 3 and others cut text before they merge bytes."""
    word = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+"
    return rf"{ENDINGS}|{word}|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def replacing(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def spelled_spaces(has_prefix: bool) -> dict[str, Any]:
    """Decodes SentencePiece's pieces. If the text got a space as a prefix, it loses that again."""
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if has_prefix else []
    return {"type": "Sequence", "decoders": [replacing(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]}


def cutting(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
