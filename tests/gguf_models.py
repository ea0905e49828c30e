"""Writes GGUF files for tests, with the `gguf` package."""

import json
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from helpers import lowfp_

FIXTURES = Path(__file__).parent / "fixtures" / "gguf"
# llama.cpp quantized this one, with a different type for each matrix.
EVERY_TYPE = FIXTURES / "every-type" / "model.gguf"
TEXTS = [
    "Hello world! It's 2024, and I'M paying $1,234,567.89 for 12345678 things.\n\n  Indented,\ttabbed   and spaced.  ",
    "def camelCase(x_1):\r\n    return x_1**2 // 10  # ====----\n\n\n}}); https://example.org/a?b=c\n",
    "Привет, мир! ÉcoleNormale e\u0301 你好世界123 こんにちは 한국어 नमस्ते ภาษาไทย ٣٤٥ ½ 🙂👨‍👩‍👧",
    " <s>one</s> two<tag>three <tag>\n",
    "",
]


def read(path):
    """A file's metadata, each with its types, and its tensors, each with its type."""
    reader = gguf.GGUFReader(path)
    fields = {name: (field.contents(), field.types) for name, field in reader.fields.items() if name[:5] != "GGUF."}
    return fields, {each.name: (np.array(each.data), each.tensor_type) for each in reader.tensors}


def write(path, fields, tensors, **options):
    """A field is a value or a pair of one and its types; None leaves it out."""
    fields = {
        name: field if isinstance(field, tuple) else (field, ()) for name, field in fields.items() if field is not None
    }
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture")[0], **options)
    for name, (value, types) in fields.items():
        writer.add_key_value(name, value, *(types or [gguf.GGUFValueType.get_type(value)]))
    for name, (array, kind) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edited(source, path, fields=None, tensors=None, **options):
    own_fields, own_tensors = read(source)
    kept = {name: tensor for name, tensor in (own_tensors | (tensors or {})).items() if tensor is not None}
    return write(path, own_fields | (fields or {}), kept, **options)


def dequantized(source, path):
    tensors = {name: (gguf.dequantize(*tensor), None) for name, tensor in read(source)[1].items()}
    return edited(source, path, tensors=tensors)


def tokenizer_fields(vocabulary, pre):
    """`vocabulary` is one of those in `tokenizers.json`."""
    fields = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    ends = {f"tokenizer.ggml.{end}_token_id": (id, [gguf.GGUFValueType.UINT32]) for end, id in (("bos", 1), ("eos", 2))}
    return fields | ends | {"tokenizer.ggml.pre": pre}


@cache
def tokenizers():
    """Small vocabularies, and llama.cpp's ids for `TEXTS` with each pre-tokenizer."""
    return json.loads((FIXTURES / "tokenizers.json").read_text())


def talker(path, model="gpt2", **fields):
    """A tiny Llama with a tokenizer and a chat template."""
    vocabulary = tokenizers()["vocabularies"][model]
    tables = np.random.default_rng(0).standard_normal((2, len(vocabulary["tokens"]), 16), np.float32) / 2
    template = "{% for each in messages %}<s>{{ each.role }}: {{ each.content }}{{ eos_token }}{% endfor %}<s>"
    fields = tokenizer_fields(vocabulary, "qwen2") | {"tokenizer.chat_template": template} | fields
    tensors = {f"{name}.weight": (table, None) for name, table in zip(("token_embd", "output"), tables, strict=True)}
    return edited(FIXTURES / "llama.gguf", path, fields, tensors)


def export(source, path, recipe, *options):
    lowfp_(["export", source, "--recipe", recipe, "-o", path, *options])
    return path
