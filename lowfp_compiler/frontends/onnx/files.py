"""An ONNX model's bytes, and the data files that it names. A start from the cache reads them without `onnx`."""

import os
import weakref
from os import PathLike
from pathlib import Path

import numpy as np

from lowfp_compiler.errors import LowfpError, file_errors
from lowfp_compiler.files import beside, map_file, regular
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.frontends import hub

# A smaller file is read, so that nothing that happens to it afterwards matters.
LEAST_MAPPED_BYTES = 2**24


class DataFiles:
    """Maps each data file when it is first named. A model in memory has no `path`, and so no data files."""

    def __init__(self, path: Path | None = None, name: str | PathLike[str] = "") -> None:
        self._path, self._name = path and path.absolute(), name
        self.mapped: dict[str, Array] = {}

    def __call__(self, location: str) -> Array:
        if self._path is None:
            raise LowfpError(f"the model keeps data in {location!r}; pass its path, or load it with its external data")
        if location not in self.mapped:
            # The name is checked before it is fetched, and the link that a download makes is checked after.
            beside(self._path, location)
            hub.fetch_beside(self._path, self._name, location)
            path = beside(self._path, location)
            with file_errors("read the model's data in", path), path.open("rb") as file:
                self.mapped[location] = map_file(file)
        return self.mapped[location]


class OnnxFile:
    def __init__(self, source: str | PathLike[str] | bytes) -> None:
        self._descriptor: int | None = None
        if isinstance(source, bytes):
            self.label, self.data, self.content = "what these bytes hold", DataFiles(), np.frombuffer(source, np.uint8)
            return
        path = regular(hub.find_file(source))
        self.label, self.data = str(path), DataFiles(path, source)
        with file_errors("read", path), path.open("rb") as file:
            self._status = os.fstat(file.fileno())
            if self._status.st_size < LEAST_MAPPED_BYTES:
                self.content = np.frombuffer(file.read(), np.uint8)
            else:
                self.content, self._descriptor = map_file(file), os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)

    def check_unchanged(self) -> None:
        """A mapped file survives being removed or replaced, but not being written over."""
        now = None if self._descriptor is None else os.fstat(self._descriptor)
        if now and (now.st_size, now.st_mtime_ns) != (self._status.st_size, self._status.st_mtime_ns):
            raise LowfpError(f"{self.label} was written over after this model was opened; compile it again")
