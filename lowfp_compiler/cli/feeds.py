"""Inputs and outputs as .npy and .npz files."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lowfp_compiler.api.model import Model
from lowfp_compiler.errors import LowfpError, file_errors
from lowfp_compiler.files.writing import atomic_write, check_suffix
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.model.data import as_saved, read_arrays


def read_feeds(model: Model, files: Sequence[str]) -> dict[str, Array]:
    """An .npz names its arrays. An .npy is NAME=FILE, or is named after its input, or fills the next one."""
    ports = {port.name: port for port in model.inputs}
    named: list[tuple[str, Array]] = []
    for text in files:
        is_named = "=" in text and not Path(text).expanduser().exists()
        name, _, path = text.partition("=") if is_named else (Path(text).stem, "", text)
        content = read_arrays(Path(path).expanduser())
        if isinstance(content, dict):
            for key, array in content.items():
                named.append(("" if key.startswith("arr_") and key not in ports else key, array))
        else:
            named.append((name if name in ports or path != text else "", content))

    spare = [name for name in ports if name not in dict(named)]
    feeds: dict[str, Array] = {}
    for name, array in named:
        name = name or (spare.pop(0) if spare else "")
        if not name or name in feeds:
            raise LowfpError(f"give each input once; the model takes {', '.join(ports) or 'none'}")
        feeds[name] = as_saved(ports[name], array) if name in ports else array
    return feeds


def write_outputs(outputs: dict[str, Array], path: Path) -> None:
    """Types that .npy has no name for are written as float32, which holds them exactly."""
    arrays = {name: x if x.dtype.isbuiltin == 1 else x.astype(np.float32) for name, x in outputs.items()}
    check_suffix(path, "a run's output", ".npz", ".npy")
    if path.suffix.lower() == ".npy" and len(arrays) != 1:
        raise LowfpError(f"the model has {len(arrays)} outputs, so write them to an .npz file")
    with file_errors("write", path), atomic_write(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(arrays.values())))
            return
        # Not numpy.savez, which would mistake an output named `file` for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
