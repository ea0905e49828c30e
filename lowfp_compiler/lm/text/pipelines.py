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


# Decodes SentencePiece's pieces.
SPELLED_SPACES = (replacing(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"})
