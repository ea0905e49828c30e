"""Small tokenizer.json files, with a token for each byte."""

import json
import string

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def added(number, content, special=True):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": content, "special": special, **flags}


def _file(tokens, merges, specials, **parts):
    vocabulary = {token: number for number, token in enumerate([*specials, *tokens, *map("".join, merges)])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, **parts.pop("model", {})}
    empty = dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor"))
    tokens = [added(number, content) for number, content in enumerate(specials)]
    return {"version": "1.0", **empty, "added_tokens": tokens, "model": model, **parts}


def byte_fallback(**parts):
    """As Llama 2's: letters are tokens, and any other character is spelled in bytes."""
    replace = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    normalizers = [{"type": "Prepend", "prepend": SPACE}, {**replace, "pattern": {"String": " "}, "content": SPACE}]
    own = {
        "model": {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": [replace, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
    }
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), SPACE, *string.ascii_lowercase]
    return _file(tokens, [[SPACE, "o"], [SPACE + "o", "k"]], ["<unk>", "<s>", "</s>"], **own | parts)


def byte_level(**parts):
    """As SmolLM2's, which cuts digits apart before it looks at words."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*map(chr, visible), *(chr(256 + number) for number in range(256 - len(visible)))]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    cuts = {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, to_bytes]}
    merges = [["\u0120", "o"], ["\u0120o", "k"], ["\u010a", "\u010a"], ["1", "2"], ["'", "S"]]
    return _file(tokens, merges, ["<|endoftext|>"], **{"pre_tokenizer": cuts, "decoder": to_bytes} | parts)


def as_texts(**files):
    """`tokenizer_config={...}` becomes the text of tokenizer_config.json."""
    return {f"{name}.json": json.dumps(content) for name, content in files.items()}


TRUNCATED = {"truncation": {"direction": "Right", "max_length": 16, "strategy": "LongestFirst", "stride": 0}}
PADDED = {
    "padding": {"strategy": {"Fixed": 64}, "direction": "Right", "pad_to_multiple_of": None}
    | {"pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
}
