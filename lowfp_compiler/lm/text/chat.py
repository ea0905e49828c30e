"""Turns a conversation into a prompt's text, with the options of transformers' `apply_chat_template`."""

import json
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import asdict, is_dataclass
from typing import Any

import numpy as np

from lowfp_compiler.errors import LowfpError, file_errors, unknown
from lowfp_compiler.lm.checkpoint.texts import NAMED_TEMPLATES, TEMPLATE, TOOL_TEMPLATE, require_fetched
from lowfp_compiler.lm.text.chat_template import render

Message = dict[str, Any]

# transformers' options for the form of the result, each with the value at which it is a plain list of ids.
_IDLE_OPTIONS = {"tokenize": True} | dict.fromkeys(
    ("return_dict", "padding", "truncation", "return_assistant_tokens_mask"), False
)
_REASONING = ("reasoning_content", "thinking", "reasoning")
_MEDIA = ("image", "video", "audio")
# Stands in a message, to find where the template puts it. Digits pass through every filter.
_TAG = str(secrets.randbits(96))


class Templates:
    """A checkpoint's templates by name. Those in files of their own replace those of tokenizer_config.json."""

    def __init__(self, texts: Mapping[str, str], listed: Any) -> None:
        self._texts = texts
        named = {"default": texts[TEMPLATE]} if TEMPLATE in texts else {}
        for file, text in texts.items():
            if file.startswith(f"{NAMED_TEMPLATES}/"):
                named[file.partition("/")[2].removesuffix(".jinja")] = text
        if isinstance(listed, list):
            listed = {str(entry.get("name")): entry.get("template") for entry in listed if isinstance(entry, dict)}
        found = named or (listed if isinstance(listed, dict) else {"default": listed})
        self._named = {name: text for name, text in found.items() if text and isinstance(text, str)}

    @property
    def named(self) -> dict[str, str]:
        require_fetched(self._texts, TEMPLATE, otherwise="use --raw or text.encode, which need no chat template")
        return self._named

    def choose(self, wanted: Any, has_tools: bool) -> str:
        """`wanted` is a name, a template's own text, or None."""
        if isinstance(wanted, str) and "{" in wanted:
            return wanted
        if wanted is None and has_tools:
            require_fetched(self._texts, TOOL_TEMPLATE, otherwise="pass chat_template='default'")
        if not (named := self.named):
            raise LowfpError("the checkpoint has no chat template; give it plain text")
        if wanted is None:
            wanted = "tool_use" if has_tools and "tool_use" in named else "default"
        if str(wanted) not in named:
            raise unknown("chat template", wanted, named)
        return named[wanted]


def plain_data(what: str, value: Any) -> Any:
    """A copy that holds only what JSON can."""

    def convert(part: Any) -> Any:
        if is_dataclass(part) and not isinstance(part, type):
            return asdict(part)
        if isinstance(part, np.generic | np.ndarray):
            return part.tolist()
        if hasattr(part, "model_dump"):
            return part.model_dump()
        if isinstance(part, Mapping):
            return dict(part)
        remedy = "give a tool's JSON schema, not its function" if callable(part) else "use strings, lists and dicts"
        raise TypeError(f"it cannot take a {type(part).__name__}; {remedy}")

    with file_errors("give the chat template", what, TypeError, ValueError, RecursionError):
        return json.loads(json.dumps(value, default=convert))


def plain_messages(messages: Any) -> list[Message]:
    """As transformers has them: with no field that is None, and with reasoning under the names that templates read."""
    is_listed = isinstance(messages, Iterable) and not isinstance(messages, str | bytes | Mapping)
    found = plain_data("the messages", list(messages)) if is_listed else []
    if not found or not all(isinstance(message, dict) for message in found):
        raise LowfpError('messages is one conversation, such as [{"role": "user", "content": "Hello"}]')
    cleaned = []
    for given in found:
        message = {key: value for key, value in given.items() if value is not None}
        if message.get("role") == "user" and "content" not in message:
            raise LowfpError(f"a user's message needs a 'content', and this has only {', '.join(map(repr, message))}")
        for part in _parts(message):
            if any(medium in str(part["type"]) for medium in _MEDIA):
                raise LowfpError(f"the model reads only text, and a message has a part of the type {part['type']!r}")
        if reasoning := [message[key] for key in _REASONING if key in message]:
            message = {"thinking": reasoning[0]} | message | {"reasoning_content": reasoning[0]}
        cleaned.append(message)
    return cleaned


def _parts(message: Message) -> list[dict[str, Any]]:
    content = message.get("content")
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    return message["content"] if is_parts else []


def _texts(message: Message) -> list[str]:
    """The texts of a content that is a list of text parts."""
    texts: list[Any] = [part.get("text") if part["type"] == "text" else None for part in _parts(message)]
    return texts if all(isinstance(text, str) for text in texts) else []


def prompt_text(
    template: str, messages: list[Message], options: dict[str, Any], tokens: Mapping[str, str], continued: bool | str
) -> str:
    """`options` and the special `tokens` are the template's variables. `continued` is `continue_final_message`."""
    if continued and options.get("add_generation_prompt"):
        raise LowfpError("continue_final_message goes on with the last message, so it excludes add_generation_prompt")
    variables = {"tools": None, "documents": None, "add_generation_prompt": not continued, **tokens, **options}
    if any(map(_texts, messages)) and not _reads_parts(template, messages, variables):
        messages = [each | {"content": "".join(_texts(each))} if _texts(each) else each for each in messages]
    if continued:
        last, final = _with_tag(messages[-1], continued if isinstance(continued, str) else "content")
        messages = [*messages[:-1], last]
    text, names = render(template, variables | {"messages": messages})
    for name, value in options.items():
        if name not in (*names, "add_generation_prompt") and value not in (None, [], _IDLE_OPTIONS.get(name)):
            raise LowfpError(f"the chat template does not read {name!r}, so it would have no effect; leave it out")
    if not continued:
        return text
    start, tag, rest = text.rpartition(_TAG)
    if not tag or final.strip() not in text:
        raise LowfpError("continue_final_message needs the last message whole, and the chat template drops some of it")
    # A template that trimmed the tag's space would have trimmed the message's too.
    return start if rest.startswith(" ") else start.rstrip()


def _reads_parts(template: str, messages: list[Message], variables: dict[str, Any]) -> bool:
    """Most templates expect a string. Given a list they fail, skip it, or print it as Python does."""

    def tagged(message: Message) -> Message:
        parts = [{"type": "text", "text": _TAG} for _ in _texts(message)]
        return message | {"content": parts} if parts else message

    try:
        text = render(template, variables | {"messages": list(map(tagged, messages))}).text
    except LowfpError:
        return False
    return text.count(_TAG) >= sum(len(_texts(message)) for message in messages) and repr(_TAG) not in text


def _with_tag(message: Message, field: str) -> tuple[Message, str]:
    """The message with a tag and a space where `field` ends, and the text before them."""
    if field == "content" and (texts := _texts(message)):
        *earlier, last = message[field]
        return message | {field: [*earlier, last | {"text": f"{texts[-1]}{_TAG} "}]}, texts[-1]
    if not isinstance(final := message.get(field), str):
        raise LowfpError(f"continue_final_message needs text in the last message's {field!r}")
    fields = [name for name in _REASONING if message.get(name) == final] if field in _REASONING else [field]
    return message | dict.fromkeys(fields, f"{final}{_TAG} "), final
