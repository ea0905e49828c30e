"""Looks for NaN and infinity in stored weights."""

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import Array, unsigned


def check_values(what: str, array: Array, element: Element, finite: bool = False) -> None:
    array = np.asarray(array)
    if isinstance(element, Format):
        bad = [code for code, value in enumerate(element.values) if np.isnan(value)]
        found = any((array == code).any() for code in bad)
    elif element.is_float:
        # Compares bits, so that a large tensor is read in place rather than converted.
        infinity = int(np.array(np.inf, element.storage).view(unsigned(element.bits).storage))
        positive, negative = (array.view(f"{kind}{array.itemsize}").max(initial=0) for kind in "iu")
        found = max(int(positive), int(negative) - 2 ** (element.bits - 1)) > infinity - finite
    else:
        found = False
    if found:
        raise LowfpError(f"{what} holds NaN{' or infinity' * finite}; repair the model, or export it again")
