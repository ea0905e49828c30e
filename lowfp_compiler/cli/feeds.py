"""Inputs and outputs as .npy and .npz files."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from lowfp_compiler.api.model import Model
from lowfp_compiler.errors import LowfpError, file_errors
from lowfp_compiler.files import atomic_write
from lowfp_compiler.formats.catalog import dtype_of
from lowfp_compiler.formats.wide import Array


def _read(path: str) -> Array | dict[str, Array]:
    damaged = (ValueError, EOFError, MemoryError, TokenError, zipfile.BadZipFile, zlib.error)
    with file_errors("read", path):
        try:
            content = np.load(path, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return content
            with content:
                return dict(content)
        except damaged as error:
            raise LowfpError(f"{path} is not a whole .npy or .npz file of numbers; write it with numpy.save") from error


def read_archive(path: str) -> dict[str, Array]:
    content = _read(path)
    if not isinstance(content, dict):
        raise LowfpError(f"{path} must be an .npz file with an array for each input")
    return content


def read_feeds(model: Model, files: Sequence[str]) -> dict[str, Array]:
    """An .npz names its arrays. An .npy is NAME=FILE, or is named after its input, or fills the next one."""
    ports = {port.name: port for port in model.inputs}
    named: list[tuple[str, Array]] = []
    for text in files:
        name, _, path = text.partition("=") if "=" in text and not Path(text).exists() else (Path(text).stem, "", text)
        content = _read(path)
        if isinstance(content, dict):
            named += [
                ("" if key.startswith("arr_") and key not in ports else key, array) for key, array in content.items()
            ]
        else:
            named.append((name if name in ports or path != text else "", content))

    spare = [name for name in ports if name not in dict(named)]
    feeds: dict[str, Array] = {}
    for name, array in named:
        name = name or (spare.pop(0) if spare else "")
        if not name or name in feeds:
            raise LowfpError(f"give each input once; the model takes {', '.join(ports) or 'none'}")
        # NumPy saves bfloat16 and FP8 as bare bytes.
        wanted = dtype_of(ports[name].spec.element) if name in ports else array.dtype
        feeds[name] = array.view(wanted) if array.dtype == f"V{wanted.itemsize}" else array
    return feeds


def feeds_or_sample(model: Model, files: Sequence[str], sizes: Sequence[str]) -> dict[str, Array]:
    if files and sizes:
        raise LowfpError("--size is for seeded inputs; the files have sizes of their own")
    if files:
        return read_feeds(model, files)
    pairs = [text.partition("=") for text in sizes]
    if not all(value.isdecimal() for _, _, value in pairs):
        raise LowfpError("write --size as NAME=N, such as --size batch=8")
    return model.sample_inputs({name: int(value) for name, _, value in pairs})


def write_outputs(outputs: dict[str, Array], path: Path) -> None:
    """Types that .npy has no name for are written as float32, which holds them exactly."""
    arrays = {
        name: array if array.dtype.isbuiltin == 1 else array.astype(np.float32) for name, array in outputs.items()
    }
    if path.suffix.lower() == ".npy" and len(arrays) != 1:
        raise LowfpError(f"the model has {len(arrays)} outputs, so write them to an .npz file")
    with file_errors("write", path), atomic_write(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(arrays.values())))
            return
        # numpy.savez would take an output named `file` for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
