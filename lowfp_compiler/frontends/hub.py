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
    if not _is_on_hub(name):
        return Path(name).expanduser()
    parts = str(name).removeprefix(PREFIX).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise LowfpError(f"{name!r} names no file; write hf:OWNER/NAME/path/in/repo.onnx")
    with _hub(str(name)) as hub:
        return Path(hub.hf_hub_download("/".join(parts[:2]), parts[2]))


def find_folder(name: str | PathLike[str], first_file: str) -> Path:
    """A local folder; or, for hf:OWNER/NAME, downloads `first_file` and returns the folder that it is cached in."""
    return find_file(f"{name}/{first_file}").parent if _is_on_hub(name) else Path(name).expanduser()


def fetch_into(folder: Path, name: str | PathLike[str], files: Sequence[str]) -> None:
    """Downloads those of `files` that exist. The hub names a cached folder after its commit, so all match it."""
    if _is_on_hub(name):
        with _hub(str(name)) as hub:
            for file in files:
                with suppress(hub.errors.EntryNotFoundError):
                    hub.hf_hub_download(str(name).removeprefix(PREFIX), file, revision=folder.name)


def find_near(name: object, file: str) -> Path:
    """A file in a model's folder, or in the one above it."""
    if isinstance(name, str | PathLike):
        if _is_on_hub(name):
            return find_file("/".join([*str(name).split("/")[:2], file]))
        for folder in Path(name).expanduser().absolute().parents[:2]:
            if (folder / file).exists():
                return folder / file
    raise LowfpError(f"there is no {file} beside the model, or in the folder above it")


def _is_on_hub(name: str | PathLike[str]) -> bool:
    return isinstance(name, str) and name.startswith(PREFIX)
