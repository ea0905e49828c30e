"""What every front end gives the compiler."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.shapes.spec import Spec


class NeedsFeeds(LowfpError):
    """The graph's shapes depend on its inputs in a way that symbols cannot follow. `values` are the inputs to read."""

    def __init__(self, reason: str, values: Collection[str] = ()) -> None:
        super().__init__(f"{reason}, so the model is compiled when it first runs; pass it inputs first")
        self.values = frozenset(values)


class Source(Protocol):
    @property
    def inputs(self) -> Mapping[str, Spec]:
        """The inputs as declared, for a graph that cannot be read without them."""

    @property
    def can_specialise(self) -> bool: ...

    def program(self, feeds: Mapping[str, Array] | None = None, values: Collection[str] = ()) -> Program:
        """The general graph; or, given `feeds`, one for their shapes and for the contents of `values`."""


@dataclass(frozen=True)
class ProgramSource:
    """A graph that is already IR."""

    ready: Program
    can_specialise = False

    @property
    def inputs(self) -> Mapping[str, Spec]:
        return {}

    def program(self, feeds: Mapping[str, Array] | None = None, values: Collection[str] = ()) -> Program:
        return self.ready
