"""Between text and token ids: a checkpoint's tokenizer and chat template."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from lowfp_compiler.errors import LowfpError, file_errors, needs_extra
from lowfp_compiler.lm.chat_template import TemplateError, render
from lowfp_compiler.lm.tokenizer_files import TokenizerFiles

# What a decoder gives for a character whose bytes have not all come yet.
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# The most tokens that streaming looks back for the start of a character.
_MOST_CONTEXT = 64
MOST_TOKENS = 2**24
_STRAY_SPACES = re.compile(r" (')(?: )| ([.?!,]|n't|'m|'s|'ve|'re)")


def _check_ids(described: Mapping[str, Any]) -> None:
    """`tokenizers` sizes its tables by the largest id, and aborts the process if they do not fit in memory."""
    with file_errors("read", "tokenizer.json", KeyError, TypeError, AttributeError):
        vocabulary, added = described["model"].get("vocab"), described.get("added_tokens") or ()
        ids = [*(vocabulary.values() if isinstance(vocabulary, dict) else ()), *(token["id"] for token in added)]
        if (largest := max(ids, default=0)) > MOST_TOKENS:
            raise LowfpError(f"tokenizer.json has the token id {largest}, over the limit of {MOST_TOKENS:,}")


def load_tokenizer(described: Mapping[str, Any], splits_special_tokens: bool = False) -> tuple[Any, dict[str, bool]]:
    """The tokenizer that a tokenizer.json describes, and the options that its `encode` needs."""
    _check_ids(described)
    with needs_extra("text"):
        from tokenizers import Tokenizer
    # `tokenizers` raises a bare `Exception`.
    with file_errors("read", "tokenizer.json", Exception):
        tokenizer: Any = Tokenizer.from_str(json.dumps(described))
        # tokenizers 1.x has `compile`. 0.x does not, and transformers still requires 0.x.
        if hasattr(tokenizer, "compile"):
            return tokenizer.compile(), {"encode_special_tokens": splits_special_tokens}
    tokenizer.encode_special_tokens = splits_special_tokens
    return tokenizer, {}


class Text:
    """A checkpoint's tokenizer and chat template."""

    def __init__(self, files: Mapping[str, str]) -> None:
        if "tokenizer.json" not in files:
            raise LowfpError("the checkpoint has no tokenizer.json, so it takes token ids only")
        with file_errors("read", "tokenizer.json or its settings", KeyError, TypeError, ValueError, AttributeError):
            found = TokenizerFiles(files)
            self._special_tokens, settings = found.special_tokens, found.settings
        splits = bool(settings.get("split_special_tokens"))
        self._tokenizer, self._options = load_tokenizer(found.pipeline, splits)
        self._cleans_up = bool(settings.get("clean_up_tokenization_spaces")) and "merges" not in found.pipeline["model"]
        template = files.get("chat_template.jinja") or settings.get("chat_template")
        if isinstance(template, list):
            template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
        self.chat_template: str | None = template.get("default") if isinstance(template, dict) else template

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text, with no chat template."""
        with file_errors("tokenize", "the text", UnicodeError, TypeError):
            encoding = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, **self._options)
        return list(map(int, encoding.ids))

    def unpadded(self, text: str) -> list[int]:
        """The same as `encode`, which never pads."""
        return self.encode(text)

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text of these ids, without special tokens."""
        text = str(self._tokenizer.decode(list(map(int, token_ids)), skip_special_tokens=True))
        return _STRAY_SPACES.sub(r"\1\2", text) if self._cleans_up else text

    def chat(self, messages: Sequence[Mapping[str, str]], **variables: Any) -> list[int]:
        """The ids of a conversation, ready for the assistant's turn. Each message has a `role` and `content`.

        `variables`, such as `tools` or `enable_thinking`, go to the template.
        """
        with needs_extra("text"):
            import jinja2  # noqa: F401
        if not isinstance(self.chat_template, str):
            raise LowfpError("the checkpoint has no chat template; give it plain text")
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **self._special_tokens}
        with file_errors("apply", "the chat template", TemplateError, TypeError, ValueError):
            text = render(self.chat_template, defaults | variables | {"messages": list(messages)})
        return self.encode(text, add_special_tokens=False)

    def stream(self, token_ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text of the ids as they arrive, in whole characters.

        `after` holds the preceding ids, which decide whether the text starts with a space.
        """
        pending, shown = self._context(list(after))
        for token in token_ids:
            pending.append(token)
            text = self.decode(pending)
            if text != shown and not text.endswith(_INCOMPLETE):
                yield _beyond(shown, text)
                pending, shown = self._context(pending)
        if rest := _beyond(shown, self.decode(pending)):
            yield rest

    def _context(self, ids: list[int]) -> tuple[list[int], str]:
        """The last few ids, and their text. They begin at a whole character, or all the bytes after would be marks."""
        for count in range(1, min(len(ids), _MOST_CONTEXT) + 1):
            if (text := self.decode(ids[-count:])).strip() and _INCOMPLETE not in text:
                return ids[-count:], text
        return ids[-_MOST_CONTEXT:], self.decode(ids[-_MOST_CONTEXT:])


def _beyond(shown: str, text: str) -> str:
    """What `text` adds to the start that it shares with `shown`."""
    pairs = enumerate(zip(shown, text, strict=False))
    return text[next((at for at, (old, new) in pairs if old != new), len(shown)) :]


def first_tokens(files: Mapping[str, str]) -> list[int]:
    """What the tokenizer begins every text with, such as a BOS token. Some models predict badly without it."""
    if "tokenizer.json" not in files:
        return []
    text = Text(files)
    marked, plain = text.encode("a"), text.encode("a", add_special_tokens=False)
    return marked[: marked.index(plain[0])] if plain and plain[0] in marked else []
