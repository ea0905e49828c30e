"""What the exports of a checkpoint share: which sources they take, and how they write the folder."""

import json
import re
from os import PathLike
from pathlib import Path
from typing import Any

from lowfp_compiler.errors import LowfpError, file_errors
from lowfp_compiler.files import atomic_write, parse_json
from lowfp_compiler.formats.catalog import element_of
from lowfp_compiler.formats.wide import Array, Wide
from lowfp_compiler.frontends.tensor_file import write_tensors
from lowfp_compiler.lm.checkpoint import WEIGHTS, Checkpoint, read_checkpoint

LINEAR = re.compile(r"(_proj|_proj_with_mqa|\.w[123])$")


def exportable_checkpoint(source: str | PathLike[str], folder: Path) -> Checkpoint:
    """Reads the checkpoint, and refuses early what no export can do."""
    with file_errors("write", folder):
        if folder.exists() and any(folder.iterdir()):
            raise LowfpError(f"{folder} is not empty; export to a new folder")
    checkpoint = read_checkpoint(source)
    if checkpoint.config.family.text_keys:
        raise LowfpError("only the text part of this checkpoint is read, so it cannot be exported")
    for name, array in checkpoint.tensors.items():
        if not (isinstance(stored := element_of(array.dtype), Wide) and stored.is_float):
            raise LowfpError(f"{name!r} is quantized already; export from the original checkpoint")
        if array.ndim == 3:
            raise LowfpError(f"{name!r} holds several experts, and an export needs a tensor for each")
    return checkpoint


def write_checkpoint(folder: Path, source: Checkpoint, tensors: dict[str, Array], quantization: dict[str, Any]) -> None:
    """Writes other tensors with the source's config and tokenizer."""
    config = parse_json(source.texts["config.json"], "config.json") | {"quantization_config": quantization}
    config.pop("transformers_weights", None)
    with file_errors("write", folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_tensors(folder / WEIGHTS, tensors, {"format": "pt"})
        for name, text in (source.texts | {"config.json": json.dumps(config, indent=2)}).items():
            with atomic_write(folder / name) as file:
                file.write(text.encode())
