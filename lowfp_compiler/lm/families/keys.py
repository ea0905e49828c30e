"""Reads the keys of a config.json, and names the key when a value is wrong."""

from collections.abc import Mapping
from typing import Any

from lowfp_compiler.errors import LowfpError, positive_number, whole_number


class Keys(dict[str, Any]):
    """An absent key takes the family's default, but one that is null stays unset. `given` is the file's own table."""

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        super().__init__((key, value) for key, value in {**defaults, **given}.items() if value is not None)
        self.given = given

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31) -> int:
        return whole_number(f"config.json's {key}", self.get(key, default), least, most)

    def number(self, key: str, default: float | None = None) -> float:
        return positive_number(f"config.json's {key}", self.get(key, default))

    def flag(self, key: str) -> bool:
        if self.get(key, False) not in (True, False):
            raise LowfpError(f"config.json's {key} must be true or false, not {self[key]!r}")
        return bool(self.get(key))

    def table(self, key: str) -> dict[str, Any]:
        found = self.get(key, {})
        if not isinstance(found, dict):
            raise LowfpError(f"config.json's {key} must be an object, not {found!r}")
        return found

    def listed(self, key: str) -> list[Any]:
        found = self.get(key, [])
        if not isinstance(found, list):
            raise LowfpError(f"config.json's {key} must be a list, not {found!r}")
        return found

    def spelling(self, *names: str) -> str:
        """The first of a key's names that is set, or else the last."""
        return next((name for name in names if name in self), names[-1])

    @property
    def layers(self) -> int:
        return self.size("num_hidden_layers", most=2**14)

    @property
    def context(self) -> int:
        return self.size("max_position_embeddings", 2048)

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        return self.size("num_key_value_heads", self.heads)

    @property
    def head_size(self) -> int:
        return self.size("head_dim", self.size("hidden_size") // self.heads, most=2**16)
