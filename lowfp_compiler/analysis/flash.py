"""A model of high-bandwidth flash. Nothing here is measured."""

from collections import defaultdict
from dataclasses import dataclass, fields

import numpy as np

from lowfp_compiler.errors import LowfpError, positive_number, whole_number
from lowfp_compiler.formats.wide import Array

SHOWN_SENSES = 12


@dataclass(frozen=True)
class Reads:
    """`senses` exceeds `pages` by the pages that were evicted and needed again. `bank_order` is how they began."""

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
    """Pages are dealt to the channels in turn, and within one to its banks. All banks work at once.

    A bank senses one page a round, in the order asked, and drops the least recently used when its buffer is full.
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
        """The addresses that are asked for to read these ranges in turn. The host keeps what it has fetched."""
        firsts = starts // self.request_bytes
        counts = np.where(lengths > 0, (starts + lengths - 1) // self.request_bytes - firsts + 1, 0)
        asked = np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        return np.asarray(asked[np.sort(np.unique(asked, return_index=True)[1])] * self.request_bytes)

    def read(self, addresses: Array) -> Reads:
        """From cold buffers, with no overlap of sensing and returning."""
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
