"""Keeps text that spells a control token, such as `</s>`, from becoming that token.

Before the template runs, each such spelling in its inputs is broken by a mark. Those that are whole afterwards are the
template's own. They get secret names, and a tokenizer that knows them only by those reads the prompt in one piece, so
that the text around a token is cut as it always is.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

# Digits pass through every filter of a template.
MARK = str(secrets.randbits(96))
# Their messages are the application's and the model's own words, in which tags such as <think> are meant as tokens.
_OWN_ROLES = ("system", "developer", "assistant")


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def _secret_name(token: str) -> str:
    return f"\ue000{MARK}{token.encode().hex()}\ue001"


class _Marker:
    """Puts the mark after the first character of each of some tokens."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._starts = re.compile(f"(?={_any_of(tokens)})(?s:.)")
        self._prefixes = {token[:length] for token in tokens for length in range(1, len(token))}
        self._longest = max(map(len, tokens), default=0)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self(key): self(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(self, value))
        if not isinstance(value, str):
            return value
        # A text may end halfway through a token, which the next one completes.
        end = len(value.rstrip())
        cuts = {at + 1 for at in range(max(end - self._longest, 0), end) if value[at:end] in self._prefixes}
        bounds = sorted(cuts | {match.end() for match in self._starts.finditer(value)})
        return MARK.join(value[start:stop] for start, stop in zip([0, *bounds], [*bounds, None], strict=True))


class ControlTokens:
    """A tokenizer's `special` tokens, and the other added tokens that a template uses as `tags`. Both give ids."""

    def __init__(self, special: Mapping[str, int], tags: Mapping[str, int]) -> None:
        self._tokens = {**special, **tags}
        self._ids = set(self._tokens.values())
        self._whole = re.compile(_any_of(self._tokens))
        self.marked, self._marked_special = _Marker(self._tokens), _Marker(special)

    def marked_message(self, message: dict[str, Any]) -> Any:
        return (self._marked_special if message.get("role") in _OWN_ROLES else self.marked)(message)

    def are_all_meant(self, marked: str, ids: list[int]) -> bool:
        """Whether the text without its marks, whose `ids` these are, has no more control tokens than with them."""
        meant = len(self._whole.findall(marked))
        spelled = len(self._whole.findall(marked.replace(MARK, "")))
        # A normalizer or a merge can make a token of other text too.
        return max(spelled, sum(id in self._ids for id in ids)) <= meant

    def with_secret_names(self, marked: str) -> str:
        pieces = zip(self._whole.split(marked), [*map(_secret_name, self._whole.findall(marked)), ""], strict=True)
        return "".join(text.replace(MARK, "") + name for text, name in pieces)

    def renamed(self, pipeline: dict[str, Any]) -> dict[str, Any]:
        """A tokenizer.json in which the control tokens have their secret names, and all ids are as they were."""
        hidden, model = {token: _secret_name(token) for token in self._tokens}, dict(pipeline["model"])
        if isinstance(model["vocab"], dict):
            model["vocab"] = {hidden.get(token, token): id for token, id in model["vocab"].items()}
        else:
            model["vocab"] = [[hidden.get(token, token), score] for token, score in model["vocab"]]
        if model.get("unk_token") in hidden:
            model["unk_token"] = hidden[model["unk_token"]]
        if "merges" in model:
            pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
            model["merges"] = [pair for pair in pairs if hidden.keys().isdisjoint([*pair, "".join(pair)])]
        exact = {"normalized": False, "single_word": False}
        added = [
            entry | exact | {"content": hidden[entry["content"]]} if entry["content"] in hidden else entry
            for entry in pipeline["added_tokens"]
        ]
        return pipeline | {"model": model, "added_tokens": added}
