"""Compares two traces bit for bit, and finds where they first part."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from lowfp_compiler.errors import LowfpError, file_errors
from lowfp_compiler.files.reading import regular
from lowfp_compiler.files.tensor_file import read_tensors
from lowfp_compiler.formats.arrays import as_array, as_elements
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import U8, Array
from lowfp_compiler.traces.trace import Trace, read_hex, tensor_in

_OPERAND = re.compile(r"\.(weights|activations)\d*(\.(codes|scales|zero-points|global-scale))?$")


@dataclass(frozen=True)
class Difference:
    """`count` of a tensor's `size` elements differ, first at `index`.

    `ulp` is the largest distance, in steps between neighbouring values of its type. It is infinite from NaN.
    Tensors of two shapes or types have no `index`, and `ours` and `theirs` describe the whole of them.
    """

    layer: str
    name: str
    count: int
    size: int
    ulp: float
    index: tuple[int, ...] | None
    ours: str
    theirs: str

    def __str__(self) -> str:
        if self.index is None:
            return f"{self.name}: {self.ours} against {self.theirs}"
        return (
            f"{self.name}: {self.count:,} of {self.size:,} values differ, by up to {self.ulp:,} ULP; "
            f"first at {list(self.index)}: {self.ours} against {self.theirs}"
        )


@dataclass(frozen=True)
class TraceDiff:
    """`differences` are in the order of computation. `skipped` names what the first trace has nothing to compare to."""

    differences: list[Difference]
    compared: int
    skipped: list[str]

    @property
    def first(self) -> Difference | None:
        return self.differences[0] if self.differences else None

    @property
    def ok(self) -> bool:
        return not self.differences

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, "first_layer": self.first and self.first.layer, **asdict(self)}

    def __str__(self) -> str:
        lines = [f"All {self.compared} tensors are equal, bit for bit."]
        if self.first:
            total = f"{len(self.differences)} of {self.compared} tensors differ."
            lines = [f"The first layer that differs is {self.first.layer}.", f"  {self.first}", total]
        if self.skipped:
            names = ", ".join(self.skipped[:3]) + (", ..." if len(self.skipped) > 3 else "")
            lines.append(f"{len(self.skipped)} had no counterpart to compare with: {names}")
        return "\n".join(lines)


def diff(ours: Trace, theirs: Mapping[str, Any] | str | PathLike[str]) -> TraceDiff:
    """Compares a trace with another, or with values made elsewhere under the same names, of which any may be missing.

    Those are a dict of arrays, a safetensors file, or a folder of hex files. Unsigned integers are bit patterns.
    """
    if not (isinstance(ours, Trace) and isinstance(theirs, Mapping | str | PathLike)):
        raise LowfpError("diff takes a trace from `model.trace`, and then another, a dict of arrays or a path")
    given = theirs if isinstance(theirs, Mapping) else _read(Path(theirs).expanduser(), ours)
    names = [name for name in ours if name in given]
    unlike: dict[str, Difference] = {}
    if isinstance(given, Trace):
        unlike = {name: each for name in names if (each := _other_type(ours, given, name))}
        # Two recipes may round an operand to other formats, or in other blocks. Their products show what that does.
        names = [name for name in names if not (name in unlike and _OPERAND.search(name))]
    if not names:
        raise LowfpError(f"the traces have no tensor in common; names are like {', '.join(map(repr, list(ours)[:3]))}")
    found = (unlike.get(name) or _difference(ours, name, _like(ours, name, given[name])) for name in names)
    return TraceDiff([each for each in found if each], len(names), sorted(map(str, given.keys() - set(names))))


def _read(path: Path, ours: Trace) -> Mapping[str, Array | None]:
    if not path.is_dir():
        return read_tensors(path)[0]
    by_file = {file: name for name, file in ours.hex_files().items()}
    with file_errors("read", path):
        files = sorted(regular(file) for file in path.iterdir() if file.name.endswith(".hex"))
        # A file's name can depend on what else was traced, so its own first line counts for more.
        names = {file: tensor_in(file) or by_file.get(file.name, file.name) for file in files}
    # Of two files of one tensor, the one under today's name is the newer.
    places = {names[file]: file for file in sorted(files, key=lambda file: by_file.get(file.name) == names[file])}
    return {name: read_hex(file, ours[name].itemsize) if name in ours else None for name, file in places.items()}


def _other_type(ours: Trace, theirs: Trace, name: str) -> Difference | None:
    mine, other = (f"{trace.elements[name]}{list(trace[name].shape)}" for trace in (ours, theirs))
    size = ours[name].size
    return None if mine == other else Difference(ours.layers[name], name, size, size, math.inf, None, mine, other)


def _like(ours: Trace, name: str, theirs: Any) -> Array:
    """Their array, in the shape and the storage of ours."""
    mine, element, array = ours[name], ours.elements[name], as_array(name, theirs)
    if array.size != mine.size or (array.ndim > 1 and array.squeeze().shape != mine.squeeze().shape):
        raise LowfpError(f"{name} has the shape {list(array.shape)} in the other trace, and {list(mine.shape)} in this")
    if array.dtype.kind in "iu" and array.itemsize == mine.itemsize:
        array = array.view(mine.dtype)
    elif array.dtype.kind in "iu" and isinstance(element, Format):
        array = as_elements(name, array, U8)
    converted = as_elements(name, array, element)
    if converted.dtype.kind == "f" and not np.array_equal(converted, array, equal_nan=True):
        raise LowfpError(f"{name} has values in the other trace that are not {element}; round them first")
    return converted.view(mine.dtype).reshape(mine.shape)


def _difference(ours: Trace, name: str, theirs: Array) -> Difference | None:
    mine, element, bits = ours[name].reshape(-1), ours.elements[name], f"u{theirs.itemsize}"
    places = np.flatnonzero(mine.view(bits) != theirs.reshape(-1).view(bits))
    sides = mine[places], theirs.reshape(-1)[places]
    values = [np.array(element.values)[side] if isinstance(element, Format) else side for side in sides]
    nans = [side != side for side in values]
    # Any two NaNs are equal, whatever their sign and payload.
    if not (differs := ~(nans[0] & nans[1])).any():
        return None
    a, b = (_steps(side[differs], element) for side in sides)
    ulp = math.inf if (nans[0] != nans[1]).any() else int((np.maximum(a, b) - np.minimum(a, b)).max())
    first = int(differs.argmax())
    index = tuple(map(int, np.unravel_index(places[first], theirs.shape)))
    shown = [f"{value[first]} ({side.view(bits)[first]:#x})" for value, side in zip(values, sides, strict=True)]
    return Difference(ours.layers[name], name, int(differs.sum()), mine.size, ulp, index, *shown)


def _steps(stored: Array, element: Element) -> Array:
    """Numbers the values of a type in ascending order."""
    if isinstance(element, Format):
        return np.asarray(np.unique(element.values, return_inverse=True)[1][stored])
    bits, sign = stored.view(f"u{stored.itemsize}").astype(np.uint64), np.uint64(1 << 8 * stored.itemsize - 1)
    if element.is_float:
        return np.where(bits & sign, sign - (bits & ~sign), sign + (bits & ~sign))
    return np.asarray(bits ^ sign) if stored.dtype.kind == "i" else bits
