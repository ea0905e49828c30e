"""The protocol between ranks. In each round every rank sends to every other, so all learn of a fault at once."""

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
    """The ranks of one job. This base class is a single rank with no peers; subclasses add a transport.

    `neighbours` is how many ranks, this one included, share its cores.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self.neighbours = rank, size, 1
        self.peers = [other for other in range(size) if other != rank]
        self.bytes_sent = 0
        self._lock, self._is_together, self._ended = threading.RLock(), False, ""

    def _swap(self, kind: Kind, outgoing: Sequence[Bytes], into: Sequence[Bytes]) -> list[tuple[int, Bytes]]:
        """Sends `outgoing[i]` to peer i, and returns the kind and content of each peer's message.

        A message is received into `into[i]` if that buffer has the right size.
        """
        return []

    def _round(self, kind: Kind, outgoing: Sequence[Bytes], into: Sequence[Bytes] = ()) -> list[Bytes]:
        if not self.peers:
            return []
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
        """Raises on every rank unless all of them pass equal `terms`."""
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
        if not self.peers:
            # With no one to wait for, an interrupt ends nothing.
            yield
            return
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
        """Tells the peers that this rank is ending, so that one that waits for it gets an error and does not hang."""
        with suppress(JointError):
            self._tell(Kind.LEAVING)
