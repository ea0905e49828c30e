"""The sections of a `.lowfp` file, which a start from the cache reads without the compiler."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from lowfp_compiler.files import hub
from lowfp_compiler.files.tensor_file import read_tensors
from lowfp_compiler.formats.wide import Array

WEIGHT, STATE, NOTE = "weight ", "state ", "note "


@dataclass(frozen=True)
class SavedFile:
    """Nothing in it is checked yet."""

    path: Path
    tensors: dict[str, Array]
    metadata: dict[str, str]

    @property
    def weights(self) -> dict[str, Array]:
        return {name.removeprefix(WEIGHT): x for name, x in self.tensors.items() if name.startswith(WEIGHT)}

    @property
    def state(self) -> dict[str, Array]:
        return {name.removeprefix(STATE): x.copy() for name, x in self.tensors.items() if name.startswith(STATE)}

    @property
    def notes(self) -> dict[str, str]:
        return {name.removeprefix(NOTE): text for name, text in self.metadata.items() if name.startswith(NOTE)}


def read_saved_file(name: str | PathLike[str]) -> SavedFile:
    path = hub.find_file(name)
    return SavedFile(path, *read_tensors(path))
