"""What a suite measures, and how it is printed."""

from dataclasses import dataclass

from harness import Contender
from tabulate import tabulate


@dataclass
class Row:
    """Ours against the fastest of `peers`. `target` is the least ratio of that peer's time to ours.

    `share` sets our rate beside the machine's limit. `panel` names the chart's panel that shows the row, if one does.
    If it `keeps_target`, that holds on any number of threads.
    """

    HEADERS = ("Work", "Threads", "lowfp", "Error", "Fastest peer", "Its error", "Ratio", "Target", "Our share")

    work: str
    threads: int
    ours: Contender
    peers: list[Contender]
    target: float | None
    share: str = ""
    panel: str | None = None
    keeps_target: bool = False

    @property
    def best(self):
        return min(self.peers, key=lambda peer: peer.seconds)

    @property
    def ratio(self):
        return self.best.seconds / self.ours.seconds

    def cells(self):
        verdict = "" if self.target is None else f"{self.target:g}x {_verdict(self.ratio >= self.target)}"
        ours = str(self.ours), f"{self.ours.error:.2g}"
        peer = f"{self.best.name}, {self.best}", f"{self.best.error:.2g}"
        return [self.work, str(self.threads), *ours, *peer, f"{self.ratio:.2f}x", verdict, self.share]


@dataclass
class Divergence:
    """A quantized model's mean KL divergence from the unquantized one. `target` is the most that it may be."""

    HEADERS = ("Model", "Mean KL divergence", "Target")

    work: str
    nats: float
    target: float | None

    def cells(self):
        verdict = "" if self.target is None else f"at most {self.target:g} {_verdict(self.nats <= self.target)}"
        return [self.work, f"KL {self.nats:.4f}", verdict]


def _verdict(is_met):
    return "met" if is_met else "MISSED"


def line(row):
    return " | ".join(filter(None, row.cells()))


def table(rows):
    """Markdown, for rows of one kind. A column that is empty in all of them is left out."""
    columns = zip(rows[0].HEADERS, zip(*(row.cells() for row in rows), strict=True), strict=True)
    return tabulate({header: cells for header, cells in columns if any(cells)}, "keys", "github", disable_numparse=True)
