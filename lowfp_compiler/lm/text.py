"""Between text and token ids: a checkpoint's tokenizer and chat template."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from lowfp_compiler.errors import LowfpError, file_errors, needs_extra
from lowfp_compiler.files import parse_json

# What a decoder gives for a character whose bytes have not all come yet.
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Text:
    def __init__(self, files: Mapping[str, str]) -> None:
        with needs_extra("text"):
            from tokenizers import Tokenizer
        if "tokenizer.json" not in files:
            raise LowfpError("the checkpoint has no tokenizer.json, so it takes token ids only")
        # `tokenizers` raises a bare `Exception`.
        with file_errors("read", "tokenizer.json", Exception):
            tokenizer: Any = Tokenizer.from_str(files["tokenizer.json"])
            # tokenizers 1.x has `compile`. 0.x does not, and transformers still requires 0.x.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self._settings = parse_json(files.get("tokenizer_config.json", "{}"), "tokenizer_config.json")
        template = files.get("chat_template.jinja") or self._settings.get("chat_template")
        if isinstance(template, list):
            template = next(
                (
                    entry.get("template")
                    for entry in template
                    if isinstance(entry, dict) and entry.get("name") == "default"
                ),
                None,
            )
        self.chat_template: str | None = template

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        with file_errors("tokenize", "the text", UnicodeError, TypeError):
            return list(map(int, self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids))

    def unpadded(self, text: str) -> list[int]:
        """As `encode`, less any padding that the tokenizer is set to add."""
        encoding = self._tokenizer.encode(text)
        return [int(id) for id, is_real in zip(encoding.ids, encoding.attention_mask, strict=True) if is_real]

    def decode(self, token_ids: Iterable[int]) -> str:
        return str(self._tokenizer.decode(list(map(int, token_ids)), skip_special_tokens=True))

    def chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The ids of a conversation, ready for the assistant's turn. Each message has a `role` and `content`."""
        with needs_extra("text"):
            from jinja2 import TemplateError
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        if not isinstance(self.chat_template, str):
            raise LowfpError("the checkpoint has no chat template; give it plain text")

        def refuse(message: str) -> NoReturn:
            raise TemplateError(message)

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals |= {
            "raise_exception": refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        tokens: dict[str, Any] = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self._settings.items()
            if key.endswith("_token") and value is not None
        }
        # A template runs code, so it can raise any exception.
        with file_errors("apply", "the chat template", Exception):
            text = environment.from_string(self.chat_template).render(
                tokens, messages=messages, add_generation_prompt=True
            )
        return self.encode(text, add_special_tokens=False)

    def stream(self, token_ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text of the ids as they arrive, in whole characters.

        `after` holds the preceding ids, which decide whether the text starts with a space.
        """
        pending = list(after[-4:])
        shown, fresh = len(self.decode(pending)), 0
        for token in token_ids:
            pending.append(token)
            text, fresh = self.decode(pending), fresh + 1
            if len(text) > shown and not text.endswith(_INCOMPLETE):
                yield text[shown:]
                pending = pending[-fresh:]
                shown, fresh = len(self.decode(pending)), 0
        if rest := self.decode(pending)[shown:]:
            yield rest
