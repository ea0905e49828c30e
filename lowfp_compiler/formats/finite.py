"""Looks for NaN and infinity in stored weights."""

from collections.abc import Iterable

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import Array, Wide, unsigned


def check_values(what: str, pieces: Iterable[Array], element: Element, finite: bool = False) -> None:
    if isinstance(element, Format):
        bad = [code for code, value in enumerate(element.values) if np.isnan(value)]
        found = bool(bad) and any((piece == code).any() for piece in pieces for code in bad)
    else:
        found = element.is_float and any(_has_specials(piece, element, finite) for piece in pieces)
    if found:
        raise LowfpError(f"{what} holds NaN{' or infinity' if finite else ''}; repair the model, or export it again")


def are_finite(pieces: Iterable[Array], element: Element) -> bool:
    if isinstance(element, Format):
        bad = np.flatnonzero(~np.isfinite(element.values))
        return not any((piece == code).any() for piece in pieces for code in bad.tolist())
    return not (element.is_float and any(_has_specials(piece, element, finite=True) for piece in pieces))


def _has_specials(array: Array, element: Wide, finite: bool) -> bool:
    # Compares bits, so that a large tensor is read in place rather than converted.
    infinity = int(np.array(np.inf, element.storage).view(unsigned(element.bits).storage))
    positive, negative = (array.view(f"{kind}{array.itemsize}").max(initial=0) for kind in "iu")
    return max(int(positive), int(negative) - 2 ** (element.bits - 1)) > infinity - finite
