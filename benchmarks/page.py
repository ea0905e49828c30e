"""Writes rows into this CPU's table in docs/benchmarks.md. Rows that were not measured again stay."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
HEADERS = ("Work", "Error", "Fastest peer", "Its error", "Our time, 1 thread", "Ratio, 1 thread", "Ratio, 2 threads")
# A new CPU's table goes before this heading.
AFTER_TABLES = "## GGUF files"


def _time(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds > 1e-4 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def _line(cells):
    return f"| {' | '.join(cells)} |"


def markdown(headers, rows):
    return "\n".join(map(_line, [headers, ["---"] * len(headers), *rows]))


def _split(text, name):
    """The text before, inside and after the generated part of this name."""
    return re.split(f"<!-- {re.escape(name)} -->(.*?)<!-- end -->", text, maxsplit=1, flags=re.DOTALL)


def replace_part(page, name, content):
    before, _, after = _split(page.read_text(encoding="utf-8"), name)
    page.write_text(f"{before}<!-- {name} -->\n\n{content}\n\n<!-- end -->{after}", encoding="utf-8")


def read(cpu):
    """The cells of each row of a CPU's table, by its work."""
    lines = _split(PAGE.read_text(encoding="utf-8"), cpu)[1].strip().splitlines()[2:]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {cells[0]: cells for cells in rows}


def write(rows, cpu):
    if f"<!-- {cpu} -->" not in (text := PAGE.read_text(encoding="utf-8")):
        section = f"## {cpu}\n\n<!-- {cpu} -->\n<!-- end -->\n\n{AFTER_TABLES}"
        PAGE.write_text(text.replace(AFTER_TABLES, section), encoding="utf-8")
    table = read(cpu)
    for row in [row for row in rows if row.threads <= 2]:
        cells = table.setdefault(row.work, [row.work, *[""] * (len(HEADERS) - 1)])
        if row.threads == 1 or not cells[4]:
            cells[1:4] = f"{row.ours.error:.2g}", row.best.name, f"{row.best.error:.2g}"
        if row.threads == 1:
            cells[4] = _time(row.ours.seconds)
        cells[4 + row.threads] = f"**{row.ratio:.2f}**" if row.ratio < 1 else f"{row.ratio:.2f}"
    replace_part(PAGE, cpu, markdown(HEADERS, table.values()))
