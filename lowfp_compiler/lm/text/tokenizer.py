"""Between text and token ids: a checkpoint's tokenizer and chat template."""

import json
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from lowfp_compiler.errors import LowfpError, file_errors, needs_extra
from lowfp_compiler.lm.checkpoint.texts import require_fetched
from lowfp_compiler.lm.text.chat import Templates, plain_data, plain_messages, prompt_text
from lowfp_compiler.lm.text.control_tokens import MARK, ControlTokens
from lowfp_compiler.lm.text.streams import TextStream
from lowfp_compiler.lm.text.tokenizer_files import TokenizerFiles

MOST_TOKENS = 2**24
# An added token such as <think> or [INST]. Words and runs of spaces can be added tokens too, and control nothing.
_TAG = re.compile(r"[^\w\s].+[^\w\s]")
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
    """A checkpoint's tokenizer and chat templates."""

    def __init__(self, files: Mapping[str, str]) -> None:
        require_fetched(files, "tokenizer.json", "tokenizer_config.json")
        if "tokenizer.json" not in files:
            raise LowfpError("the checkpoint has no tokenizer.json, so it takes token ids only")
        with file_errors("read", "tokenizer.json or its settings", KeyError, TypeError, ValueError, AttributeError):
            found = TokenizerFiles(files)
            self._special_tokens, settings = found.special_tokens, found.settings
            self._listed_tags = set(settings.get("chat_control_tokens") or ())
        self._files, self._splits = files, bool(settings.get("split_special_tokens"))
        self._tokenizer, self._options = load_tokenizer(found.pipeline, self._splits)
        self._cleans_up = bool(settings.get("clean_up_tokenization_spaces")) and "merges" not in found.pipeline["model"]
        # A single character is text, even if it also serves as padding.
        added = [entry for entry in found.pipeline["added_tokens"] if len(entry["content"]) > 1]
        self._added = [(entry["content"], entry["id"], entry.get("special")) for entry in added]
        self._templates = Templates(files, settings.get("chat_template"))
        self._controls: dict[str, ControlTokens] = {}
        self._guarded: dict[ControlTokens, Any] = {}

    @property
    def special_ids(self) -> dict[str, int]:
        """The id of each special token."""
        return {token: id for token, id, is_special in self._added if is_special}

    @property
    def tokenizer_json(self) -> str:
        """The tokenizer as it is used, for other libraries."""
        return json.dumps(TokenizerFiles(self._files).pipeline)

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name, such as `default` and `tool_use`."""
        return dict(self._templates.named)

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    def encode(self, text: str, add_special_tokens: bool = True, *, sanitize_control_tokens: bool = False) -> list[int]:
        """The ids of a text, with no chat template. It may spell special tokens, unless `sanitize_control_tokens`."""
        if not isinstance(text, str):
            raise LowfpError(f"encode takes one string, not a {type(text).__name__}; for messages, use chat")
        if not sanitize_control_tokens:
            return self._ids(self._tokenizer, text, add_special_tokens)
        controls = self._controls_of("")
        return self._marked_ids(controls, controls.marked(text), add_special_tokens)

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text of these ids."""
        with file_errors("decode", "what is not one sequence of token ids", TypeError):
            ids = list(map(operator.index, token_ids))
        if outside := [id for id in ids if not 0 <= id <= MOST_TOKENS]:
            raise LowfpError(f"the token id {outside[0]} is outside the vocabulary")
        text = str(self._tokenizer.decode(ids, skip_special_tokens=bool(skip_special_tokens)))
        return _STRAY_SPACES.sub(r"\1\2", text) if self._cleans_up else text

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        chat_template: str | None = None,
        continue_final_message: bool | str = False,
        sanitize_control_tokens: bool = True,
        **variables: Any,
    ) -> list[int]:
        """The ids of a conversation, ready for the assistant's turn. Each message has a `role` and `content`.

        `variables`, such as `tools` or `enable_thinking`, go to the template, which must read them.
        Text that spells a control token stays text, unless `sanitize_control_tokens` is false.
        """
        template = self._templates.choose(chat_template, has_tools=variables.get("tools") is not None)
        turns = plain_messages(messages)
        options = {name: plain_data(name, value) for name, value in variables.items()}
        controls = self._controls_of(template) if sanitize_control_tokens is not False else None
        if controls:
            turns = list(map(controls.marked_message, turns))
            options |= {name: controls.marked(value) for name, value in options.items() if not name.endswith("_token")}
        text = prompt_text(template, turns, options, self._special_tokens, continue_final_message)
        return self._marked_ids(controls, text, False) if controls else self.encode(text, False)

    def _ids(self, tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
        with file_errors("tokenize", "the text", UnicodeError, TypeError):
            return list(map(int, tokenizer.encode(text, add_special_tokens=add_special_tokens, **self._options).ids))

    def _controls_of(self, template: str) -> ControlTokens:
        if template not in self._controls:
            special, tags = {}, {}
            for token, id, is_special in self._added:
                if is_special and not self._splits:
                    special[token] = id
                elif not is_special and (token in self._listed_tags or (_TAG.fullmatch(token) and token in template)):
                    tags[token] = id
            self._controls[template] = ControlTokens(special, tags)
        return self._controls[template]

    def _marked_ids(self, controls: ControlTokens, marked: str, add_special_tokens: bool) -> list[int]:
        plain = marked.replace(MARK, "")
        if controls.are_all_meant(marked, ids := self._ids(self._tokenizer, plain, False)):
            return self.encode(plain) if add_special_tokens else ids
        if controls not in self._guarded:
            renamed = controls.renamed(TokenizerFiles(self._files).pipeline)
            self._guarded[controls] = load_tokenizer(renamed, self._splits)[0]
        return self._ids(self._guarded[controls], controls.with_secret_names(marked), add_special_tokens)

    def stream(
        self, token_ids: Iterable[int], after: Sequence[int] = (), *, skip_special_tokens: bool = True
    ) -> Iterator[str]:
        """Yields the text of the ids as they arrive, in whole characters.

        `after` holds the preceding ids, which decide whether the text starts with a space.
        """
        stream = TextStream(partial(self.decode, skip_special_tokens=skip_special_tokens), after)
        yield from filter(None, map(stream.push, token_ids))
        if rest := stream.rest():
            yield rest


def first_tokens(files: Mapping[str, str]) -> list[int]:
    """What the tokenizer begins every text with, such as a BOS token. Some models predict badly without it."""
    require_fetched(files, "tokenizer.json")
    if "tokenizer.json" not in files:
        return []
    text = Text(files)
    marked, plain = text.encode("a"), text.encode("a", add_special_tokens=False)
    return marked[: marked.index(plain[0])] if plain and plain[0] in marked else []
