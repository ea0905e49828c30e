"""Panels: the columns of a right operand that are stored and summed side by side."""

from typing import NamedTuple

from lowfp_compiler.formats.codings import Coding
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

PANEL_WIDTHS = (16, 32, 64)


class PanelLayout(NamedTuple):
    """The settings of `lowfp.unpack` that a dot kernel can ask for."""

    interleave: int = 1
    coding: Coding = Coding.OWN


def panel_width(columns: Dim) -> int:
    """64 one-byte columns are a cache line for each k. A narrower matrix takes a narrower panel."""
    return next((width for width in PANEL_WIDTHS if dims.at_least(width, columns)), PANEL_WIDTHS[-1])
