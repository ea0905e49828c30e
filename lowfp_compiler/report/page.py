"""The report as one HTML page, which needs no script and no other file."""

import base64
import io
import math
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from lowfp_compiler.errors import needs_extra
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.progress import progress
from lowfp_compiler.report.survey import BINS_PER_BINADE, DOT_CLASSES, LEAST_EXPONENT, RecipeReport
from lowfp_compiler.tuning.subject import ModelUnderTest

with needs_extra("report"):
    import jinja2
    from matplotlib.figure import Figure

DIFF_LINES = 120
COLOURS = {"weights": "#2f6fb0", "activations": "#e08a1e"}


def render(title: str, subject: ModelUnderTest, surveys: Sequence[RecipeReport]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    sections = [
        {
            "survey": each,
            "charts": {format: _chart(each, format) for format in dict.fromkeys(format for format, _ in each.counts)},
            "warnings": Counter(text for tensor in each.tensors for text in tensor.warnings.values()),
            "diffs": _diffs(each),
        }
        for each in progress([each for each in surveys if each.tensors] or surveys[:1], "writing the page")
    ]
    return template.render(title=title, subject=subject, surveys=surveys, sections=sections, dot_classes=DOT_CLASSES)


def _diffs(survey: RecipeReport) -> list[dict[str, Any]]:
    stages = survey.compilation.stages[1:-2]
    diffs = []
    for stage, text in zip(stages, survey.compilation.diffs(stages), strict=True):
        lines = text.splitlines()[2:]
        added, removed = (sum(line.startswith(sign) for line in lines) for sign in "+-")
        more = max(0, len(lines) - DIFF_LINES)
        diffs.append({"stage": stage, "added": added, "removed": removed, "lines": lines[:DIFF_LINES], "more": more})
    return diffs


def _chart(survey: RecipeReport, format: Format) -> str:
    """Plots the format's significant bits over a histogram of the scaled magnitudes. Returns an SVG data URI."""
    figure = Figure(figsize=(6.2, 2.7), layout="constrained")
    shares = figure.subplots()
    binades, places = np.divmod(np.arange(257), BINS_PER_BINADE)
    edges = LEAST_EXPONENT + binades + np.log2(1 + places / BINS_PER_BINADE)
    for (each, role), counts in survey.counts.items():
        if each == format:
            density = 100 * counts.sum(1) / max(counts.sum(), 1) / np.diff(edges)
            shares.stairs(density, edges, fill=True, alpha=0.55, color=COLOURS[role], label=role)
    values = [value for code in format.ladder if (value := format.values[code])]
    steps = np.diff([*values, 2 * format.overflow_threshold - format.largest])
    exponents = np.log2([*values, format.overflow_threshold])
    precision = shares.twinx()
    bits = np.floor(np.log2(values)) - np.log2(steps) + 1
    precision.stairs(bits, exponents, color="#222222", linewidth=1.6, label=f"precision of {format}")
    limits = math.floor(exponents[0]) - 3, math.ceil(exponents[-1]) + 2
    shares.set(xlabel="log2 of the magnitude, after scaling", ylabel="% of values per binade", xlim=limits)
    precision.set(ylabel="significant bits", ylim=(0, 8))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
