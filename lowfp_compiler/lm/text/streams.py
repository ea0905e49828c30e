"""Turns ids into text as they arrive."""

from collections.abc import Callable, Sequence

# What a decoder gives for a character whose bytes have not all come yet.
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# The most tokens that it looks back for the start of a character.
_MOST_CONTEXT = 64


class TextStream:
    """`after` holds the preceding ids, which decide whether the text starts with a space."""

    def __init__(self, decode: Callable[[list[int]], str], after: Sequence[int]) -> None:
        self._decode, self.is_incomplete = decode, False
        self._pending, self._shown = self._context(list(after))

    def push(self, token: int) -> str:
        """The whole characters that the token adds."""
        self._pending.append(token)
        text, shown = self._decode(self._pending), self._shown
        self.is_incomplete = text != shown and text.endswith(_INCOMPLETE)
        if text == shown or self.is_incomplete:
            return ""
        self._pending, self._shown = self._context(self._pending)
        return _beyond(shown, text)

    def rest(self) -> str:
        """What is left if no more tokens come."""
        return _beyond(self._shown, self._decode(self._pending))

    def _context(self, ids: list[int]) -> tuple[list[int], str]:
        """The last few ids, and their text. They begin at a whole character, or all the bytes after would be marks."""
        for count in range(1, min(len(ids), _MOST_CONTEXT) + 1):
            if (text := self._decode(ids[-count:])).strip() and _INCOMPLETE not in text:
                return ids[-count:], text
        return ids[-_MOST_CONTEXT:], self._decode(ids[-_MOST_CONTEXT:])


def _beyond(shown: str, text: str) -> str:
    """What `text` adds to the start that it shares with `shown`."""
    pairs = enumerate(zip(shown, text, strict=False))
    return text[next((at for at, (old, new) in pairs if old != new), len(shown)) :]
