"""Reads the values of a GGUF file's metadata, and names the key when one is wrong."""

from collections.abc import Mapping
from typing import Any, TypeVar

from lowfp_compiler.errors import LowfpError, whole_number

T = TypeVar("T")


class GgufMetadata:
    """The keys that begin with `prefix`."""

    def __init__(self, values: Mapping[str, Any], prefix: str) -> None:
        self._values, self._prefix = values, prefix

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(f"{self._prefix}.{key}", default)

    def error(self, key: str, wanted: str) -> LowfpError:
        return LowfpError(f"the GGUF file's {self._prefix}.{key} must be {wanted}, not {str(self.get(key))[:60]}")

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31) -> int:
        return whole_number(f"the GGUF file's {self._prefix}.{key}", self.get(key, default), least, most)

    def one(self, key: str, kind: type[T], default: T | None = None) -> T:
        if not isinstance(value := self.get(key, default), kind):
            raise self.error(key, f"of the type {kind.__name__}")
        return value

    def listed(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        values = self.get(key)
        if not (
            isinstance(values, list) and length in (None, len(values)) and all(isinstance(x, kind) for x in values[:1])
        ):
            raise self.error(key, f"a list of {kind.__name__}" + (f", {length} long" if length else ""))
        return values

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A size that is given for each layer, or once for all."""
        layers = self.size("block_count", most=2**14)
        if isinstance(self.get(key), list):
            return self.listed(key, int, layers)
        return [self.size(key, default, least=0)] * layers
