"""Writes rows into this CPU's table in docs/performance.md. Rows that were not measured again stay."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/performance.md"
HEADERS = ("Work", "Error", "Fastest peer", "Its error", "Our time, 1 thread", "Ratio, 1 thread", "Ratio, 2 threads")
# A new CPU's table goes before this heading.
AFTER_TABLES = "## What limits the close rows"


def _time(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds > 1e-4 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def _line(cells):
    return f"| {' | '.join(cells)} |"


def write(rows, cpu):
    text, opening, closing = PAGE.read_text(encoding="utf-8"), f"<!-- {cpu} -->", "<!-- end -->"
    if opening not in text:
        text = text.replace(AFTER_TABLES, f"## {cpu}\n\n{opening}\n{closing}\n\n{AFTER_TABLES}")
    before, old, after = re.split(f"{re.escape(opening)}(.*?){closing}", text, maxsplit=1, flags=re.DOTALL)
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in old.strip().splitlines()[2:]]
    table = {cells[0]: cells for cells in lines}
    for row in [row for row in rows if row.threads <= 2]:
        cells = table.setdefault(row.work, [row.work, *[""] * (len(HEADERS) - 1)])
        if row.threads == 1 or not cells[4]:
            cells[1:4] = f"{row.ours.error:.2g}", row.best.name, f"{row.best.error:.2g}"
        if row.threads == 1:
            cells[4] = _time(row.ours.seconds)
        cells[4 + row.threads] = f"**{row.ratio:.2f}**" if row.ratio < 1 else f"{row.ratio:.2f}"
    new = "\n".join(map(_line, [HEADERS, ["---"] * len(HEADERS), *table.values()]))
    PAGE.write_text(f"{before}{opening}\n\n{new}\n\n{closing}{after}", encoding="utf-8")
