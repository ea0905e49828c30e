"""What verification found."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from tabulate import tabulate

from lowfp_compiler.formats.wide import Array


@dataclass(frozen=True)
class Mismatch:
    count: int
    first: tuple[int, ...]
    found: str
    expected: str

    @classmethod
    def among(cls, wrong: Array, found: Array, expected: Array) -> "Mismatch | None":
        if not wrong.any():
            return None
        first = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
        return cls(int(wrong.sum()), first, str(found[first]), str(expected[first]))


@dataclass(frozen=True)
class Check:
    """The comparison of one value with its reference. `checked` of its `size` elements were compared."""

    layer: str
    what: str
    checked: int
    size: int
    mismatch: Mismatch | None

    def merged(self, later: "Check") -> "Check":
        """With the check of the same value in a later iteration. The first mismatch stands for all."""
        totals = self.checked + later.checked, self.size + later.size
        return Check(self.layer, self.what, *totals, self.mismatch or later.mismatch)

    def __str__(self) -> str:
        wrong = self.mismatch
        if wrong is None:
            return f"{self.layer} ({self.what}): ok"
        return (
            f"{self.layer} ({self.what}): {wrong.count} of {self.checked} differ; "
            f"first at {list(wrong.first)}: {wrong.found}, expected {wrong.expected}"
        )


@dataclass(frozen=True)
class Cost:
    """How far the recipe moves one output from that of the unquantized graph."""

    output: str
    relative_error: float
    largest_difference: float


@dataclass(frozen=True)
class Report:
    """What `verify` found: the checks of the code and of the rewrites, and the recipe's cost. It prints as a table."""

    code: list[Check]
    rewrites: list[Check]
    costs: list[Cost] = field(default_factory=list)

    @property
    def failures(self) -> list[Check]:
        """The checks that found a mismatch."""
        return [check for check in (*self.code, *self.rewrites) if check.mismatch]

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> dict[str, Any]:
        """The same, as plain dicts and lists."""
        return {"ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        statements = (
            ("1. code against IR, bit for bit", self.code),
            ("2. IR against the source, within bounds", self.rewrites),
        )
        rows = []
        for title, checks in statements:
            failed, size = sum(check.mismatch is not None for check in checks), sum(check.size for check in checks)
            coverage = f"{sum(check.checked for check in checks) / size:.1%} of {size:,} values" if size else "-"
            result = f"{failed} FAILED" if failed else "ok" if checks else "nothing to check"
            rows.append([title, result, len(checks), coverage])
        lines = [tabulate(rows, ["statement", "result", "checks", "coverage"]), ""]
        if self.costs:
            costs = [[cost.output, cost.relative_error, cost.largest_difference] for cost in self.costs]
            headers = ["3. the recipe's cost", "relative error", "largest difference"]
            lines += [tabulate(costs, headers, floatfmt=".3g", disable_numparse=[0]), ""]
        lines += [f"FAILED {check}" for check in self.failures]
        return "\n".join([*lines, "verified" if self.ok else "NOT verified"])
