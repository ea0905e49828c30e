"""Keeps the results of a fit in the cache. A damaged or unwritable file is only a miss."""

from contextlib import suppress

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files.mapping import hashed
from lowfp_compiler.files.tensor_file import dump_tensors, read_own_tensors
from lowfp_compiler.files.writing import private_write
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.runtime import cache
from lowfp_compiler.runtime.keys import key_of


def _checksum(arrays: dict[str, Array], problem: str) -> str:
    names = sorted(arrays)
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in names]
    return key_of([layout, problem, hashed(arrays[name] for name in names)], [])


def load(key: str) -> tuple[dict[str, Array], str] | None:
    """The arrays, and the warning that came with them, if any."""
    with suppress(OSError, LowfpError):
        if path := cache.place_for(key):
            arrays, notes = read_own_tensors(path)
            if notes.get("checksum") == _checksum(arrays, problem := notes.get("problem", "")):
                with suppress(OSError):
                    path.touch()
                return arrays, problem
    return None


def store(key: str, arrays: dict[str, Array], problem: str) -> None:
    with suppress(OSError, LowfpError):
        if path := cache.place_for(key, sum(array.nbytes for array in arrays.values())):
            with private_write(path) as file:
                dump_tensors(file, arrays, {"checksum": _checksum(arrays, problem), "problem": problem})
