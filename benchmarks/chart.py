"""Draws time against error, with a panel for each matmul shape."""

import math

from matplotlib import ticker
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

COLUMNS = 3
STYLES = {"lowfp": {"color": "#0b62a4", "marker": "o"}, "Peers": {"color": "#c4500a", "marker": "s"}}
# Float32's own error is about 1e-7. Smaller errors than this are drawn at it, to leave room for the rest.
LEAST_ERROR = 1e-3
# Where a label may go, in points from its marker, nearest first.
OFFSETS = sorted(
    ((x, y) for x in (7, -7, 25, -25, 50, -50, 80, -80) for y in range(-99, 100, 3)), key=lambda at: math.hypot(*at)
)


def draw(rows, path):
    """Shows the rows that have a panel, at the lowest of their thread counts."""
    threads = min(row.threads for row in rows)
    panels = {}
    for row in rows:
        if row.threads == threads:
            sides = panels.setdefault(row.panel, {side: {} for side in STYLES})
            sides["lowfp"][row.ours.name] = row.ours
            sides["Peers"] |= {peer.name: peer for peer in row.peers}

    columns, lines = min(COLUMNS, len(panels)), math.ceil(len(panels) / COLUMNS)
    figure = Figure((6.5 * columns, 6 * lines), layout="constrained")
    FigureCanvasAgg(figure)
    figure.suptitle(f"Time against error on {threads} thread{'s' if threads > 1 else ''}: down and left is better")
    for number, (shape, sides) in enumerate(panels.items(), 1):
        _plot(figure.add_subplot(lines, columns, number), shape, sides)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(STYLES))
    # Labels are placed by their size on the page, so the layout has to be final first.
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for axes, sides in zip(figure.axes, panels.values(), strict=True):
        _label(axes, sides)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def _point(contender):
    return max(contender.error, LEAST_ERROR), 1e3 * contender.seconds


def _plot(axes, shape, sides):
    axes.set(title=f"M x K x N = {shape}", xscale="log", yscale="log", ylabel="Time (ms)")
    axes.set_xlabel(f"Relative error (float32 is drawn at {LEAST_ERROR:g})")
    axes.margins(0.22, 0.12)
    for side, contenders in sides.items():
        axes.scatter(*zip(*map(_point, contenders.values()), strict=True), s=28, label=side, zorder=3, **STYLES[side])
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(alpha=0.25)


def _label(axes, sides):
    """Gives each label the nearest place in the panel that covers no marker and no earlier label."""
    points = [(name, _point(each), STYLES[side]["color"]) for side in sides for name, each in sides[side].items()]
    taken = [Bbox([axes.transData.transform(point)] * 2).padded(5) for _, point, _ in points]
    for name, point, color in points:
        label = axes.annotate(name, point, OFFSETS[0], textcoords="offset points", va="center", size=9, color=color)
        for offset in OFFSETS:
            label.set(position=offset, ha="left" if offset[0] > 0 else "right")
            box = label.get_window_extent().padded(1)
            if not box.count_overlaps(taken) and all(axes.bbox.contains(*corner) for corner in box.corners()):
                break
        taken.append(box)
        leader = {"arrowstyle": "-", "color": color, "linewidth": 0.5, "alpha": 0.6, "shrinkA": 0}
        axes.annotate("", point, offset, textcoords="offset points", arrowprops=leader)
