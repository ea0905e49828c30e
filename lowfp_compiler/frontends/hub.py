"""Paths, and `hf:` names on the Hugging Face hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from lowfp_compiler.errors import LowfpError, needs_extra

PREFIX = "hf:"


@contextmanager
def _hub(name: str) -> Iterator[Any]:
    with needs_extra("hub"):
        import huggingface_hub
    try:
        yield huggingface_hub
    # The hub's errors share no base with those of its HTTP client.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise LowfpError(f"cannot fetch {name}: {reason}; check the name and the connection") from error


def find_file(name: str | PathLike[str]) -> Path:
    """A local path, or hf:OWNER/NAME/path/in/repo."""
    if not (isinstance(name, str) and name.startswith(PREFIX)):
        return Path(name).expanduser()
    parts = name.removeprefix(PREFIX).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise LowfpError(f"{name!r} names no file; write hf:OWNER/NAME/path/in/repo.onnx")
    with _hub(name) as hub:
        return Path(hub.hf_hub_download("/".join(parts[:2]), parts[2]))


def find_folder(name: str | PathLike[str], required: Sequence[str], optional: Sequence[str] = ()) -> Path:
    """A local folder, or hf:OWNER/NAME with these files fetched."""
    if not (isinstance(name, str) and name.startswith(PREFIX)):
        return Path(name).expanduser()
    with _hub(name) as hub:
        paths = [Path(hub.hf_hub_download(name.removeprefix(PREFIX), file)) for file in required]
        for file in optional:
            with suppress(hub.errors.EntryNotFoundError):
                hub.hf_hub_download(name.removeprefix(PREFIX), file)
    return paths[0].parents[len(Path(required[0]).parts) - 1]
