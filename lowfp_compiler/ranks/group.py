"""How ranks stay in step. In each round every rank writes to every other, so all learn of a fault at once."""

import pickle
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any, TypeVar

from lowfp_compiler.errors import LowfpError

T = TypeVar("T")
# Anything with the buffer protocol, whose length is in bytes.
Bytes = Any
INTERRUPTED = "this rank was interrupted while the others waited for it"


class Kind(IntEnum):
    VALUE = 0
    TENSOR = 1
    DONE = 2
    FAILED = 3
    LEAVING = 4


class JointError(LowfpError):
    """Raised on every rank in the same round."""


class RankGroup:
    """As it stands, one rank with no peers. `neighbours` is how many ranks, itself included, share its cores."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self.neighbours = rank, size, 1
        self.peers = [other for other in range(size) if other != rank]
        self.bytes_sent = 0
        self._lock, self._is_together, self._ended = threading.RLock(), False, ""

    def _swap(self, kind: Kind, outgoing: Sequence[Bytes], into: Sequence[Bytes]) -> list[tuple[int, Bytes]]:
        """Each peer's message and its kind. It lands in the buffer of `into`, if there is one of its size."""
        return []

    def _round(self, kind: Kind, outgoing: Sequence[Bytes], into: Sequence[Bytes] = ()) -> list[Bytes]:
        if self._ended:
            raise JointError(self._ended)
        self._ended = INTERRUPTED
        answers = dict(zip(self.peers, self._swap(kind, outgoing, into), strict=True))
        self._ended = next((f"rank {p} has ended" for p, (theirs, _) in answers.items() if theirs == Kind.LEAVING), "")
        for peer, (theirs, content) in answers.items():
            if theirs == Kind.FAILED:
                raise JointError(f"rank {peer} failed: {bytes(content).decode()}")
        if any(theirs != kind for theirs, _ in answers.values()):
            raise JointError(self._ended or "the ranks are out of step; all must make the same calls in one order")
        return [content for _, content in answers.values()]

    def _tell(self, kind: Kind, content: bytes = b"") -> list[Bytes]:
        return self._round(kind, [content] * len(self.peers))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [pickle.loads(content) for content in self._tell(Kind.VALUE, pickle.dumps(value))]
        values.insert(self.rank, value)
        return values

    def exchange(self, outgoing: Sequence[Bytes], into: Sequence[Bytes]) -> None:
        """Sends a buffer to each peer, and fills one from each."""
        for peer, found, wanted in zip(self.peers, self._round(Kind.TENSOR, outgoing, into), into, strict=True):
            if len(found) != len(wanted):
                raise LowfpError(f"rank {peer} sent {len(found)} bytes, where rank {self.rank} expects {len(wanted)}")
        self.bytes_sent += sum(map(len, outgoing))

    def agree(self, terms: Mapping[str, object]) -> None:
        """Stops every rank unless all have the same terms."""
        first, *others = self.gather(dict(terms))
        for rank, theirs in enumerate(others, 1):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    raise JointError(
                        f"the ranks disagree on {name}: rank 0 has {first.get(name)}, and rank {rank} has "
                        f"{theirs.get(name)}; give all of them the same"
                    )

    @contextmanager
    def together(self) -> Iterator[None]:
        """The work inside succeeds on every rank, or raises on every rank."""
        with self._lock:
            if self._is_together:
                yield
                return
            self._is_together = True
            try:
                yield
                self._tell(Kind.DONE)
            except JointError:
                raise
            except Exception as error:
                with suppress(JointError):
                    self._tell(Kind.FAILED, str(error).encode(errors="replace"))
                raise
            except BaseException:
                self._ended = INTERRUPTED
                raise
            finally:
                self._is_together = False

    def leave(self) -> None:
        """A rank that still needs this one gets an error, rather than wait for ever."""
        with suppress(JointError):
            self._tell(Kind.LEAVING)
