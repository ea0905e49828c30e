"""What the exports of a checkpoint share: which sources they take, and how they write the folder."""

import json
import re
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from lowfp_compiler.errors import LowfpError, file_errors
from lowfp_compiler.files import hub
from lowfp_compiler.files.mapping import unchanged
from lowfp_compiler.files.reading import beside, parse_json
from lowfp_compiler.files.tensor_file import write_tensors
from lowfp_compiler.files.writing import atomic_write
from lowfp_compiler.formats.catalog import element_of
from lowfp_compiler.formats.wide import Array, Arrays, Wide
from lowfp_compiler.lm.checkpoint.folder import QUANTIZER_TEXTS, TEXTS, WEIGHTS, Checkpoint
from lowfp_compiler.lm.checkpoint.merging import merged
from lowfp_compiler.lm.checkpoint.texts import UNFETCHED, require_fetched
from lowfp_compiler.lm.decoder import HEAD
from lowfp_compiler.lm.families.table import FAMILIES
from lowfp_compiler.lm.sources import open_checkpoint

LINEAR = re.compile(r"(_proj(_\w+|ection)?|\.w[123]|shared_mlp\.\w+_linear|(_input|shared_expert)_gate)$")
# A tokenizer's files that only other tools read.
_COMPANIONS = ("tokenizer.model", "vocab.json", "merges.txt")
# These name files that an export does not have, or say how the source was stored.
_STALE_KEYS = ("transformers_weights", "auto_map", "compression_config")


@dataclass(frozen=True)
class Exportable(Checkpoint):
    """`companions` are the files that an export copies without reading them."""

    companions: dict[str, bytes]


def exportable_checkpoint(source: str | PathLike[str], folder: Path) -> Exportable:
    """Reads the checkpoint, and refuses early what no export can do."""
    _check_empty(folder)
    checkpoint = open_checkpoint(source)
    if checkpoint.config.is_from_gguf:
        raise LowfpError("a GGUF file cannot be exported as a folder; export from the original checkpoint")
    require_fetched(checkpoint.texts, *(name for name in TEXTS if name not in QUANTIZER_TEXTS))
    if checkpoint.config.family.text_keys:
        raise LowfpError("only the text part of this checkpoint is read, so it cannot be exported")
    check_unquantized(checkpoint.tensors)
    for name, array in checkpoint.tensors.items():
        if array.ndim == 3 and "conv" not in name:
            raise LowfpError(f"{name!r} holds several experts, and an export needs a tensor for each")
    return Exportable(**vars(merged(checkpoint)), companions=_companions(source))


def check_unquantized(tensors: Arrays) -> None:
    for name, array in tensors.items():
        if not (isinstance(stored := element_of(array.dtype), Wide) and stored.is_float):
            raise LowfpError(f"{name!r} is quantized already; export from the original checkpoint")


def _companions(source: str | PathLike[str]) -> dict[str, bytes]:
    home = hub.find_folder(source, "config.json")
    hub.fetch_into(home, source, _COMPANIONS)
    names = [name for name in _COMPANIONS if (home / name).exists()]
    with file_errors("read", home):
        return {name: beside(home / "config.json", name).read_bytes() for name in names}


def wide_layers(checkpoint: Checkpoint, quantized: Collection[str]) -> list[str]:
    """A loader takes a layer for quantized unless it is told otherwise. That includes those that lowfp does not run."""
    matrices = [name for name, array in checkpoint.tensors.items() if array.ndim == 2 and name.endswith(".weight")]
    layers = {HEAD, *(name.removesuffix(".weight") for name in matrices)}
    return sorted(layers.difference(quantized))


def write_checkpoint(folder: Path, source: Exportable, tensors: dict[str, Array], keys: dict[str, Any]) -> None:
    """Writes the tensors, the source's tokenizer, and its config with `keys`. A failure leaves nothing."""
    given = parse_json(source.texts["config.json"], "config.json")
    # transformers knows a family by its first name only.
    kind = next(name for name, family in FAMILIES.items() if family is source.config.family)
    config = {key: value for key, value in given.items() if key not in _STALE_KEYS}
    config |= {"model_type": kind} | keys
    stale = "config.json", UNFETCHED, *QUANTIZER_TEXTS
    texts = {name: text for name, text in source.texts.items() if name not in stale}
    # The config comes last, since no tool loads a folder without one.
    texts["config.json"] = json.dumps(config, indent=2)
    files = source.companions | {name: text.encode() for name, text in texts.items()}

    # Fitting takes minutes, in which the folder may have been put to use.
    _check_empty(folder)
    with file_errors("write", folder), ExitStack() as undo:
        for name in (WEIGHTS, *files):
            path = folder.resolve() / name
            for parent in [parent for parent in reversed(path.parents) if not parent.exists()]:
                parent.mkdir()
                undo.callback(parent.rmdir)
            undo.callback(path.unlink, missing_ok=True)
            if name == WEIGHTS:
                with unchanged(source.tensors.values()):
                    write_tensors(path, tensors, {"format": "pt"})
            else:
                with atomic_write(path) as file:
                    file.write(files[name])
        undo.pop_all()


def _check_empty(folder: Path) -> None:
    with file_errors("write", folder):
        if folder.resolve().exists() and any(folder.resolve().iterdir()):
            raise LowfpError(f"{folder} is not empty; export to a new folder")
