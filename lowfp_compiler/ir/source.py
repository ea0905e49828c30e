"""`Source`: the interface between a front end and the driver."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.shapes.spec import Spec


class NeedsFeeds(LowfpError):
    """Raised when a graph's shapes depend on its inputs in a way that symbolic sizes cannot express.

    The driver then imports the graph again for each call's shapes.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}, so the model is compiled when it first runs; pass it inputs first")
        self.reason = reason

    @property
    def advice(self) -> str:
        return f'{self.reason}. Fix its dimensions, as in sizes={{"batch": 1}} or --size batch=1'


class Source(Protocol):
    @property
    def inputs(self) -> Mapping[str, Spec]:
        """The declared inputs, which are known even if `program` raises `NeedsFeeds`."""

    @property
    def can_specialise(self) -> bool: ...

    def program(self, feeds: Mapping[str, Array] | None = None) -> Program:
        """The graph with symbolic sizes; or, given `feeds`, one specialised to their shapes."""


@dataclass(frozen=True)
class ProgramSource:
    """A graph that is already IR."""

    ready: Program
    can_specialise = False

    @property
    def inputs(self) -> Mapping[str, Spec]:
        return {}

    def program(self, feeds: Mapping[str, Array] | None = None) -> Program:
        return self.ready
