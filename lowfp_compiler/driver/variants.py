"""The compiled variants of one model: usually one with symbolic sizes, or else one for each set of input shapes."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from lowfp_compiler.driver.interface import main_signature
from lowfp_compiler.errors import LowfpError, ShapeError, warn
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.source import NeedsFeeds, Source
from lowfp_compiler.locks import COMPILING
from lowfp_compiler.runtime.signature import Port, accept

T = TypeVar("T")
R = TypeVar("R")
# Each specialised variant has its own weights. Past either limit, the least recently used are dropped.
MAX_VARIANTS = 32
MOST_HELD_BYTES = 2**29


class Variants(Generic[T]):
    """With `held_bytes`, the variants are compiled ones, and a warning says so when they first multiply."""

    def __init__(
        self, source: Source, build: Callable[[Program], T], held_bytes: Callable[[T], int] | None = None
    ) -> None:
        self._source, self._build, self._held_bytes = source, build, held_bytes
        self._has_warned = held_bytes is None
        self._special: dict[object, T] = {}
        self._general: T | NeedsFeeds
        try:
            program = self._imported()
        except NeedsFeeds as needs:
            self._general = needs.with_traceback(None)
            self.ports = {name: Port(name, spec) for name, spec in source.inputs.items()}
            self._warn_once(f"this model is compiled anew for each shape, and cannot be saved: {needs.advice}")
        else:
            self._general = build(program)
            self.ports = main_signature(program).fed

    def _imported(self, arrays: dict[str, Array] | None = None) -> Program:
        with COMPILING:
            return self._source.program(arrays)

    def _can_import(self, arrays: dict[str, Array]) -> bool:
        try:
            self._imported(arrays)
        except LowfpError:
            return False
        return True

    def _warn_once(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(problem)

    @property
    def has_special(self) -> bool:
        return bool(self._special)

    @property
    def needs(self) -> NeedsFeeds | None:
        """Why there is no variant with symbolic sizes."""
        return self._general if isinstance(self._general, NeedsFeeds) else None

    @property
    def current(self) -> T:
        """The variant with symbolic sizes if there is one, or else the latest specialised one."""
        if not isinstance(self._general, NeedsFeeds):
            return self._general
        if not self._special:
            raise self._general
        return list(self._special.values())[-1]

    def call(self, feeds: Mapping[str, Any], use: Callable[[T, dict[str, Array]], R]) -> R:
        arrays = accept(self.ports, feeds)
        if isinstance(self._general, NeedsFeeds):
            return use(self._specialised(arrays), arrays)
        try:
            return use(self._general, arrays)
        except MemoryError as error:
            raise LowfpError(f"there is not enough memory ({error}); use smaller inputs") from error
        except ShapeError as error:
            # Either the general graph assumed too much, say that a symbolic axis is never broadcast, or the feeds are
            # wrong. Specialising to their shapes tells which.
            if not self._source.can_specialise:
                raise
            cause = str(error).removesuffix(ShapeError.REMEDY)
            try:
                special = self._specialised(arrays)
            except LowfpError as problem:
                if not self._can_import(arrays):
                    raise error from None
                raise ShapeError(
                    f"{cause}. These shapes need a compile of their own, with any calibration data in the same shapes, "
                    f"and that failed: {problem}"
                ) from None
        self._warn_once(f"this call's shapes needed a compile of their own, as will others like them: {cause}")
        return use(special, arrays)

    def _specialised(self, arrays: dict[str, Array]) -> T:
        key = tuple(array.shape for array in arrays.values())
        variant = self._special[key] if key in self._special else self._build(self._imported(arrays))
        others = [(other, each) for other, each in self._special.items() if other != key][1 - MAX_VARIANTS :]
        while self._held_bytes and sum(self._held_bytes(each) for _, each in others) > MOST_HELD_BYTES:
            del others[0]
        self._special = dict([*others, (key, variant)])
        return variant
