"""An ONNX model's bytes, and the data files that it names. A start from the cache reads them without `onnx`."""

import os
from os import PathLike
from pathlib import Path

import numpy as np

from lowfp_compiler.errors import LowfpError, file_errors
from lowfp_compiler.files import hub
from lowfp_compiler.files.mapping import map_file
from lowfp_compiler.files.reading import beside, regular
from lowfp_compiler.formats.wide import Array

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
        if isinstance(source, bytes):
            self.label, self.data, self.content = "what these bytes hold", DataFiles(), np.frombuffer(source, np.uint8)
            return
        path = regular(hub.find_file(source))
        self.label, self.data = str(path), DataFiles(path, source)
        with file_errors("read", path), path.open("rb") as file:
            is_small = os.fstat(file.fileno()).st_size < LEAST_MAPPED_BYTES
            self.content = np.frombuffer(file.read(), np.uint8) if is_small else map_file(file)
