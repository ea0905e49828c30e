"""Starts a model from the cache without the compiler, whose import and graph building take seconds.

A memo maps what the user gave, the source's content and the options, to the cache entry that they led to before.
"""

from typing import NamedTuple

from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.errors import warn
from lowfp_compiler.files.mapping import unchanged
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.frontends.onnx.files import OnnxFile
from lowfp_compiler.model.settings import CompileSettings
from lowfp_compiler.model.source_files import Stored, arrays_of
from lowfp_compiler.recipes.recipe_file import from_json, to_json
from lowfp_compiler.runtime.cache import load, recall, remember
from lowfp_compiler.runtime.executable import Executable
from lowfp_compiler.runtime.keys import key_of
from lowfp_compiler.runtime.signature import Port
from lowfp_compiler.storage.metadata import Metadata
from lowfp_compiler.storage.saved_file import SavedFile


class Start(NamedTuple):
    """What a model needs to run. `entry` is the key of the cache entry that holds the executable.

    There is no `executable` if it is not compiled yet, or if each call must choose among variants.
    """

    metadata: Metadata
    inputs: dict[str, Port]
    executable: Executable | None = None
    entry: str = ""


class QuickStart:
    def __init__(self, stored: Stored, settings: CompileSettings) -> None:
        self._stored, self._expert_memory = stored, settings.expert_memory
        texts, tensors = _content(stored)
        options = to_json(settings.recipe), settings.target, find_target(settings.target).identity, settings.page_bytes
        layout = [(name, x.dtype.name, x.shape) for name, x in tensors.items()], [(k, len(v)) for k, v in texts.items()]
        self._key = key_of([type(stored).__name__, options, settings.sizes, layout, *texts.values()], tensors.values())

    def remember(self, start: Start, warnings: list[str]) -> None:
        if start.executable is None:
            return
        data_files = list(self._stored.data.mapped) if isinstance(self._stored, OnnxFile) else []
        with unchanged(arrays_of(self._stored)):
            digest = self._digest(data_files)
        how = to_json(start.metadata.recipe), bool(start.metadata.state), start.executable.runtime.code.hex()
        remember(self._key, [data_files, digest, start.entry, warnings, *how])

    def recall(self) -> Start | None:
        if (memo := recall(self._key)) is None:
            return None
        data_files, digest, entry, warnings, recipe, has_state, runtime = memo
        if digest != self._digest(data_files) or (compiled := load(entry, self._expert_memory)) is None:
            return None
        for problem in warnings:
            warn(problem)
        stored = self._stored
        own = stored.model_metadata() if isinstance(stored, SavedFile) else Metadata(texts=dict(_content(stored)[0]))
        metadata = Metadata(from_json(recipe), own.state if has_state else {}, own.texts)
        return Start(metadata, compiled.interface.signature.fed, Executable(compiled, bytes.fromhex(runtime)), entry)

    def _digest(self, data_files: list[str]) -> str:
        """Only the parsed model says which data files it has, so they are in the memo rather than in its key."""
        return key_of(data_files, map(self._stored.data, data_files)) if isinstance(self._stored, OnnxFile) else ""


def _content(stored: Stored) -> tuple[dict[str, str], dict[str, Array]]:
    if isinstance(stored, OnnxFile):
        return {}, {"model": stored.content}
    return stored.header if isinstance(stored, SavedFile) else stored.texts, stored.tensors
