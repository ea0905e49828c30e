"""The compiled variants of one model: usually one with symbolic sizes, or else one for each set of input shapes."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.interface import signature_of
from lowfp_compiler.errors import LowfpError, ShapeError
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.source import NeedsFeeds, Source
from lowfp_compiler.locks import COMPILING
from lowfp_compiler.runtime.signature import Port, accept

T = TypeVar("T")
R = TypeVar("R")
MAX_VARIANTS = 32


class Variants(Generic[T]):
    def __init__(self, source: Source, build: Callable[[Program], T]) -> None:
        self._source, self._build = source, build
        self._special: dict[object, T] = {}
        self._general: T | NeedsFeeds
        self._deciding: frozenset[str] = frozenset()
        try:
            program = self._imported()
        except NeedsFeeds as needs:
            self._general, self._deciding = needs.with_traceback(None), needs.values
            self.ports = {name: Port(name, spec) for name, spec in source.inputs.items()}
        else:
            self._general = build(program)
            self.ports = signature_of(program.main, nn.graphs(program.module)).fed

    def _imported(self, arrays: dict[str, Array] | None = None) -> Program:
        with COMPILING:
            return self._source.program(arrays, self._deciding)

    @property
    def has_special(self) -> bool:
        return bool(self._special)

    @property
    def is_general(self) -> bool:
        return not isinstance(self._general, NeedsFeeds)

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
            try:
                special = self._specialised(arrays)
            except LowfpError:
                raise error from None
        return use(special, arrays)

    def _specialised(self, arrays: dict[str, Array]) -> T:
        key = tuple(
            (array.shape, array.tobytes() if name in self._deciding else None) for name, array in arrays.items()
        )
        variant = self._special.get(key)
        if variant is None:
            try:
                variant = self._build(self._imported(arrays))
            except NeedsFeeds as needs:
                if needs.values <= self._deciding:
                    raise
                self._deciding |= needs.values
                return self._specialised(arrays)
            self._special = dict([*self._special.items(), (key, variant)][-MAX_VARIANTS:])
        return variant
