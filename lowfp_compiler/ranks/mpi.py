"""The ranks that `mpiexec` started."""

import atexit
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from lowfp_compiler.errors import file_errors, needs_extra
from lowfp_compiler.ranks.group import INTERRUPTED, Bytes, Kind, RankGroup

with needs_extra("mpi"), file_errors("load", "an MPI library (the extra 'mpi' has one)", RuntimeError):
    from mpi4py import MPI

# A rank that dies of an exception gives the others this long to print theirs.
GRACE_SECONDS = 2
# A waiting rank spins for SPIN_SECONDS, and then sleeps for NAP_SECONDS between polls.
SPIN_SECONDS = 0.05
NAP_SECONDS = 2e-4


class MpiGroup(RankGroup):
    def __init__(self) -> None:
        # A communicator of our own keeps these messages apart from the program's.
        self._world, self._deadline = MPI.COMM_WORLD.Dup(), math.inf
        super().__init__(self._world.rank, self._world.size)
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        places = {(MPI.Get_processor_name(), core) for core in cores}
        self.neighbours = sum(not places.isdisjoint(theirs) for theirs in self.gather(places))

    def _swap(self, kind: Kind, outgoing: Sequence[Bytes], into: Sequence[Bytes]) -> list[tuple[int, Bytes]]:
        world, status, answers = self._world, MPI.Status(), []
        requests = [world.Isend((data, MPI.BYTE), peer, kind) for peer, data in zip(self.peers, outgoing, strict=True)]
        for number, peer in enumerate(self.peers):
            message = self._wait_for(partial(world.Improbe, peer, MPI.ANY_TAG, status), SPIN_SECONDS)
            size = status.Get_count()
            buffer = into[number] if into and len(into[number]) == size else bytearray(size)
            requests.append(message.Irecv((buffer, MPI.BYTE)))
            answers.append((status.tag, buffer))
        self._wait_for(partial(MPI.Request.Testall, requests), math.inf)
        return answers

    def _wait_for(self, poll: Callable[[], Any], spin_seconds: float) -> Any:
        """Polls until there is a result. MPI's blocking waits would hold the core and ignore Ctrl-C."""
        started = time.monotonic()
        while not (found := poll()):
            if (now := time.monotonic()) > self._deadline:
                self._world.Abort(1)
            time.sleep(NAP_SECONDS) if now - started > spin_seconds else os.sched_yield()
        return found

    def leave(self) -> None:
        if MPI.Is_finalized():
            return
        sys.stdout.flush()
        if self._ended == INTERRUPTED and self.peers:
            self._world.Abort(1)
        if hasattr(sys, "last_value"):
            self._deadline = time.monotonic() + GRACE_SECONDS
        super().leave()


@cache
def world() -> MpiGroup:
    group = MpiGroup()
    atexit.register(group.leave)
    return group
