"""Keeps a bounded share of a model's experts in memory, and reads the others from disk when rows are routed to them."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.locks import StateLock
from lowfp_compiler.runtime.abi import PAGE_BYTES, ExpertBatch
from lowfp_compiler.runtime.buffers import address, check_room, untouched_zeros
from lowfp_compiler.runtime.entry import DamagedEntry, Entry
from lowfp_compiler.runtime.interface import CallInterface, ExpertStack

# Reads under way at once. A solid-state disk needs several to reach its rate.
READERS = 4
# When an expert has been used this often, all counts are halved, so that old habits fade.
MOST_USES = 256
EMPTY = -1


@dataclass
class ExpertStats:
    """Totals since the model was opened. A request is one matrix of one expert, for one call."""

    requests: int = 0
    hits: int = 0
    bytes_read: int = 0
    pages_read: int = 0
    seconds_waited: float = 0.0

    def __str__(self) -> str:
        return (
            f"{self.hits:,} hits in {self.requests:,} requests for experts; read {self.bytes_read / 1e6:,.0f} MB in "
            f"{self.pages_read:,} pages, and waited {self.seconds_waited:.2f} s"
        )


def slot_counts(stacks: Sequence[ExpertStack], limit: int) -> dict[int, int]:
    """For each size of record, how many to hold: at least one, and otherwise an equal share of each size."""
    records: Counter[int] = Counter()
    for stack in stacks:
        records[stack.record_bytes] += stack.experts
    least, rest = sum(records), sum(size * (count - 1) for size, count in records.items())
    if limit < least:
        raise LowfpError(f"expert_memory must hold one expert, which takes {least:,} bytes; not {limit:,}")
    return {size: 1 + (count - 1) * min(limit - least, rest) // max(rest, 1) for size, count in records.items()}


class _Slots:
    """The memory for the records of one size. `held` has each slot's record."""

    def __init__(self, size: int, count: int) -> None:
        self.memory = untouched_zeros(size * count).reshape(count, size)
        self.held = np.full(count, EMPTY)


class ExpertCache:
    """The least often used record makes room. Evicting the least recent would miss always: layers come in a cycle.

    Records are numbered as the entry's pieces are.
    """

    def __init__(self, entry: Entry, interface: CallInterface, limit: int) -> None:
        self._entry, self._stacks, self.stats = entry, interface.stacks, ExpertStats()
        self._firsts = list(accumulate((stack.experts for stack in self._stacks), initial=0))
        self._stack_at = {step: number for number, stack in enumerate(self._stacks) for step in stack.steps}
        counts = slot_counts(self._stacks, limit)
        self.memory_bytes = sum(size * count for size, count in counts.items())
        check_room(interface.dense_bytes + self.memory_bytes, "lower expert_memory")
        self._slots = {size: _Slots(size, count) for size, count in counts.items()}
        # The last count is that of EMPTY, which is always the least.
        self._uses = np.append(np.zeros(self._firsts[-1]), -1)
        self._memory: dict[int, Array] = {}
        self._reads: dict[int, Future[None]] = {}
        self._lock = StateLock()

    @contextmanager
    def fetching(self) -> Iterator[Callable[[int, Any], None]]:
        """Gives the `fetch` of one call. Calls take turns, since each may need every slot."""
        with self._lock.held, ThreadPoolExecutor(READERS, "lowfp reader") as readers:
            # A call that failed, or one in a parent process, may have left reads that were never checked.
            for record in list(self._reads):
                self._drop(record)
            yield partial(self._fetch, readers)

    def _fetch(self, readers: ThreadPoolExecutor, step: int, batch: Any) -> None:
        if step not in self._stack_at:
            return
        number, count, done = self._stack_at[step], batch[ExpertBatch.COUNT], batch[ExpertBatch.DONE]
        stack, first = self._stacks[number], self._firsts[number]
        experts = batch[ExpertBatch.GROUPS : ExpertBatch.GROUPS + 2 * count : 2]
        wanted = [first + expert for expert in experts[done:] if expert < stack.experts]
        if not done:
            self._count(wanted)

        # The next matmul of a layer takes the same experts, so its reads can begin now.
        if self._start_reads(readers, stack, wanted, kept=wanted) and number + 1 < len(self._stacks):
            following = self._stacks[number + 1]
            if following.routing == stack.routing:
                upcoming = [first + stack.experts + expert for expert in experts if expert < following.experts]
                self._start_reads(readers, following, upcoming, kept=wanted + upcoming)

        ready = {record - first: address(self._memory[record]) for record in self._wait_for_some(wanted)}
        # The rows that name no expert need no weights.
        ready |= {stack.experts: 0} if stack.experts in experts[done:] else {}
        for place, expert in enumerate(sorted(experts[done:], key=lambda expert: expert not in ready), done):
            batch[ExpertBatch.GROUPS + 2 * place] = expert
            batch[ExpertBatch.GROUPS + 2 * place + 1] = ready.get(expert, 0)
        batch[ExpertBatch.READY] = len(ready)

    def _count(self, wanted: list[int]) -> None:
        self.stats.requests += len(wanted)
        self.stats.hits += sum(record in self._memory and record not in self._reads for record in wanted)
        self._uses[wanted] += 1
        if self._uses[wanted].max(initial=0) >= MOST_USES:
            self._uses[:-1] /= 2

    def _start_reads(
        self, readers: ThreadPoolExecutor, stack: ExpertStack, records: list[int], kept: list[int]
    ) -> bool:
        """Starts to read the absent `records`, into slots that hold none of `kept`. Says whether all found room."""
        absent = [record for record in records if record not in self._memory]
        if not absent:
            return True
        slots, worth = self._slots[stack.record_bytes], self._uses.copy()
        worth[kept] = np.inf
        cheapest = [slot for slot in np.argsort(worth[slots.held])[: len(absent)] if worth[slots.held[slot]] < np.inf]
        for record, slot in zip(absent, cheapest, strict=False):
            evicted = int(slots.held[slot])
            if evicted in self._reads:
                wait([self._reads.pop(evicted)])
            self._memory.pop(evicted, None)
            self._reads[record] = readers.submit(self._entry.read_piece, record, slots.memory[slot])
            slots.held[slot], self._memory[record] = record, slots.memory[slot]
            self.stats.bytes_read += stack.record_bytes
            self.stats.pages_read += -(-stack.record_bytes // PAGE_BYTES)
        return len(cheapest) == len(absent)

    def _wait_for_some(self, wanted: list[int]) -> list[int]:
        """Those that are in memory and checked; at least one, if any is wanted."""
        present = [record for record in wanted if record in self._memory]
        if present and all(record in self._reads for record in present):
            started = time.perf_counter()
            wait([self._reads[record] for record in present], return_when="FIRST_COMPLETED")
            self.stats.seconds_waited += time.perf_counter() - started
        for record in present:
            if record in self._reads and self._reads[record].done():
                if error := self._reads[record].exception():
                    raise self._unreadable(error) from error
                del self._reads[record]
        return [record for record in present if record not in self._reads]

    def _drop(self, record: int) -> None:
        del self._reads[record]
        self._memory.pop(record, None)
        for slots in self._slots.values():
            slots.held[slots.held == record] = EMPTY

    def _unreadable(self, error: BaseException) -> LowfpError:
        if isinstance(error, DamagedEntry):
            with suppress(OSError):
                self._entry.path.unlink()
        why = getattr(error, "strerror", None) or error
        return LowfpError(f"cannot read an expert from {self._entry.path}: {why}; compile the model again")
