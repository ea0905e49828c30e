"""Ranks as threads of one process, so that the interpreter needs no MPI."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

from lowfp_compiler.ranks.group import Bytes, JointError, Kind, RankGroup

T = TypeVar("T")


class ThreadGroup(RankGroup):
    """`mail[a][b]` holds the messages from rank a to rank b."""

    def __init__(self, rank: int, mail: list[list[SimpleQueue[tuple[int, Bytes]]]]) -> None:
        super().__init__(rank, len(mail))
        self._mail = mail

    def _swap(self, kind: Kind, outgoing: Sequence[Bytes], into: Sequence[Bytes]) -> list[tuple[int, Bytes]]:
        for peer, content in zip(self.peers, outgoing, strict=True):
            self._mail[self.rank][peer].put((kind, content))
        return [self._mail[peer][self.rank].get() for peer in self.peers]


def run_ranks(count: int, work: Callable[[RankGroup], T]) -> list[T]:
    mail = [[SimpleQueue[tuple[int, Bytes]]() for _ in range(count)] for _ in range(count)]

    def run(rank: int) -> T:
        group = ThreadGroup(rank, mail)
        try:
            return work(group)
        finally:
            group.leave()

    with ThreadPoolExecutor(count) as pool:
        outcomes = [pool.submit(run, rank) for rank in range(count)]
    # Raise the original error, rather than the JointError that it caused on the other ranks.
    for error in (outcome.exception() for outcome in outcomes):
        if error and not isinstance(error, JointError):
            raise error
    return [outcome.result() for outcome in outcomes]
