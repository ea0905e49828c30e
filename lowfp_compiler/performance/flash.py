"""A model of high-bandwidth flash. Nothing here is measured."""

from collections import defaultdict
from dataclasses import dataclass, fields

import numpy as np

from lowfp_compiler.errors import LowfpError, positive_number, whole_number
from lowfp_compiler.formats.wide import Array

SHOWN_SENSES = 12


@dataclass(frozen=True)
class Reads:
    """The cost of a sequence of reads. To sense a page is to load it from the flash cells into a bank's buffer.

    `senses` exceeds `pages` when evicted pages are read again. `bank_order` has the banks of the first few senses.
    """

    requests: int
    bytes_returned: int
    pages: int
    senses: int
    channels_used: int
    rounds: int
    seconds: float
    bank_order: list[int]


@dataclass(frozen=True)
class Flash:
    """A flash device. Pages are interleaved over its channels, and then over their banks, which work in parallel.

    A bank senses one page a round, in the order asked, and evicts the least recently used when its buffer is full.
    """

    request_bytes: int = 64
    page_bytes: int = 4096
    channels: int = 16
    banks: int = 1
    buffered_pages: int = 2
    sense_us: float = 5.0
    host_gb_per_s: float = 100.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            whole_number(field.name, value, 1) if field.type is int else positive_number(field.name, value)
        if self.page_bytes % self.request_bytes:
            raise LowfpError(f"a page of {self.page_bytes} bytes must hold whole requests of {self.request_bytes}")

    def requests_for(self, starts: Array, lengths: Array) -> Array:
        """The addresses of the requests that read these byte ranges in order. The host requests none twice."""
        firsts = starts // self.request_bytes
        counts = np.where(lengths > 0, (starts + lengths - 1) // self.request_bytes - firsts + 1, 0)
        asked = np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        return np.asarray(asked[np.sort(np.unique(asked, return_index=True)[1])] * self.request_bytes)

    def read(self, addresses: Array) -> Reads:
        """Simulates these requests, starting with empty buffers. Sensing and transfer do not overlap."""
        pages = addresses // self.page_bytes
        buffers: dict[int, list[int]] = defaultdict(list)
        sensed = []
        for page in pages[np.diff(pages, prepend=-1) != 0].tolist():
            bank = page % (self.channels * self.banks)
            if page not in buffers[bank]:
                sensed.append(bank)
            buffers[bank] = [*(held for held in buffers[bank] if held != page), page][-self.buffered_pages :]
        rounds = int(np.unique(sensed, return_counts=True)[1].max(initial=0))
        returned = len(addresses) * self.request_bytes
        return Reads(
            requests=len(addresses),
            bytes_returned=returned,
            pages=len(np.unique(pages)),
            senses=len(sensed),
            channels_used=len({bank % self.channels for bank in buffers}),
            rounds=rounds,
            seconds=rounds * self.sense_us / 1e6 + returned / self.host_gb_per_s / 1e9,
            bank_order=sensed[:SHOWN_SENSES],
        )
