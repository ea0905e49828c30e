"""Sums up the tables of docs/benchmarks.md in docs/performance.md: a short table and a chart for each kind of work."""

import re
import statistics

import matplotlib
import page
from matplotlib import ticker
from matplotlib.figure import Figure

OVERVIEW = page.PAGE.with_name("performance.md")
# The name of each CPU's table, and its title here.
CPUS = {"znver5": "Zen 5", "emeraldrapids with AMX": "Xeon with AMX", "znver3": "Zen 3 (AVX2)"}
COLOURS = ("#0b62a4", "#c4500a", "#4a8f29")
_ONE_ROW, _MANY_ROWS = r"1x\d+x\d+, ", r"\d\d+x\d+x\d+, "
_LANGUAGE_MODEL = r"(Seeded Llama|SmolLM2|Granite)[^,]*, (?!hif8-adaptive)[^,]*, "
# For each kind of work, its groups: a title, the peers, and a pattern for the rows.
GROUPS = {
    "language-models": [
        ("Reading a prompt", "llama.cpp, as many bits", _LANGUAGE_MODEL + r"\d+-token prompt"),
        ("Generating", "The same", _LANGUAGE_MODEL + "decoding.*"),
    ],
    "networks": [
        ("MiniLM in int8", "onnxruntime, int8", r"MiniLM, .*int8.*"),
        ("MiniLM with FP8 weights", "Float32 runtimes", r"MiniLM, .*e4m3"),
        ("Other networks in int8", "The same int8 file", r"[a-z]\w+, int8|ResNet-50.*int8"),
        ("Other networks in float32", "Float32 runtimes", r"\w+, float32"),
        ("Other networks in e4m3+bf16", "OpenVINO, bfloat16", r"\w+, bf16"),
    ],
    "matmuls": [
        ("One row, narrow weights only", "Float32 runtimes", r"1x4096x14336, [\w-]+"),
        ("One row, in integers", "onnxruntime, as many bits", _ONE_ROW + r"(\S+\+int8|int8\+act)"),
        ("Many rows, in integers", "The same", _MANY_ROWS + r"(\S+\+int8|int8\+act)"),
        ("Many rows, FP8 with +bf16", "OpenVINO, FP8", _MANY_ROWS + r"\S+\+bf16"),
        ("Many rows, FP8 with +amx", "The same", _MANY_ROWS + r"\S+\+amx"),
        ("Many rows, narrow weights only", "Float32 runtimes", _MANY_ROWS + "(e4m3|hif8)"),
    ],
}


def ratios(cpu, pattern):
    cells = [
        row[page.HEADERS.index("Ratio, 1 thread")]
        for work, row in page.read(cpu).items()
        if re.fullmatch(pattern, work)
    ]
    return [float(cell.strip("*")) for cell in cells if cell]


def table(kind):
    def cell(found):
        return f"{statistics.geometric_mean(found):.2f} ({min(found):.2f})" if found else ""

    cpus = [cpu for cpu in CPUS if any(ratios(cpu, pattern) for *_, pattern in GROUPS[kind])]
    rows = [[title, peers, *(cell(ratios(cpu, pattern)) for cpu in cpus)] for title, peers, pattern in GROUPS[kind]]
    return page.markdown(["Work", "Against", *map(CPUS.get, cpus)], rows)


def draw(kind, path):
    groups = GROUPS[kind]
    figure = Figure((7.5, 1.1 + 0.5 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for place, (cpu, colour) in enumerate(zip(CPUS, COLOURS, strict=True)):
        points = [
            (x, row + 0.22 * (place - 1)) for row, (*_, pattern) in enumerate(groups) for x in ratios(cpu, pattern)
        ]
        if points:
            axes.scatter(*zip(*points, strict=True), s=18, alpha=0.7, color=colour, label=CPUS[cpu])
    axes.axvline(1, color="#222222", linewidth=1)
    axes.set(xscale="log", xlim=(0.2, 8), ylim=(len(groups) - 0.5, -0.5), xlabel="The peer's time over lowfp's")
    axes.set_yticks(range(len(groups)), [title for title, *_ in groups])
    axes.set_xticks([0.25, 0.5, 1, 2, 4, 8], ["0.25", "0.5", "1", "2", "4", "8"])
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.grid(axis="x", alpha=0.25)
    figure.legend(loc="outside upper right", ncols=len(CPUS), frameon=False)
    # The same tables give the same file.
    with matplotlib.rc_context({"svg.hashsalt": kind, "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def write():
    for kind in GROUPS:
        draw(kind, chart := OVERVIEW.with_name(f"speed-{kind}.svg"))
        image = f'<img src="{chart.name}" alt="The ratio of each benchmark in the table above">'
        page.replace_part(OVERVIEW, kind, f"{table(kind)}\n\n{image}")


if __name__ == "__main__":
    write()
