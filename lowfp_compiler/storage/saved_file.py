"""The sections of a `.lowfp` file, which a start from the cache reads without the compiler."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from lowfp_compiler.files import hub
from lowfp_compiler.files.tensor_file import read_tensors
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.recipes.recipe_file import from_json
from lowfp_compiler.storage.metadata import Metadata

WEIGHT, STATE, TEXT, TRAINING = "weight ", "state ", "note ", "training"


@dataclass(frozen=True)
class SavedFile:
    """Nothing in it is checked yet."""

    path: Path
    tensors: dict[str, Array]
    header: dict[str, str]

    @property
    def weights(self) -> dict[str, Array]:
        return {name.removeprefix(WEIGHT): x for name, x in self.tensors.items() if name.startswith(WEIGHT)}

    def model_metadata(self) -> Metadata:
        state = {name.removeprefix(STATE): x.copy() for name, x in self.tensors.items() if name.startswith(STATE)}
        texts = {name.removeprefix(TEXT): text for name, text in self.header.items() if name.startswith(TEXT)}
        return Metadata(from_json(self.header["recipe"]), state, texts, texts.pop(TRAINING, None))


def read_saved_file(name: str | PathLike[str]) -> SavedFile:
    path = hub.find_file(name)
    return SavedFile(path, *read_tensors(path))
