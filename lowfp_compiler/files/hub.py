"""Paths, and `hf:OWNER/NAME[@REVISION][/path]` names on the Hugging Face hub."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

from lowfp_compiler.errors import LowfpError, needs_extra

PREFIX = "hf:"
NO_SUCH_FILE = "the repository has no such file"
# A slash in any other revision is written %2F, as on the hub.
_NAME = re.compile(r"hf:([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?")


class HubName(NamedTuple):
    repository: str
    revision: str | None
    path: str


def parse(name: object) -> HubName | None:
    """None for anything that is not meant for the hub."""
    if not (isinstance(name, str) and name.startswith(PREFIX)):
        return None
    if not (match := _NAME.fullmatch(name)):
        raise LowfpError(f"{name!r} names no file or model; write hf:OWNER/NAME[@REVISION][/path/in/repo.onnx]")
    return HubName(match[1], match[2] and unquote(match[2]), match[3] or "")


@contextmanager
def _hub(name: HubName) -> Iterator[Any]:
    with needs_extra("hub"):
        import huggingface_hub
    try:
        yield huggingface_hub
    # The hub's errors share no base with those of its HTTP client.
    except Exception as error:
        revision = f"@{name.revision}" if name.revision else ""
        shown = f"{PREFIX}{name.repository}{revision}/{name.path}"
        raise LowfpError(f"cannot fetch {shown}: {_explained(error, huggingface_hub.errors)}") from error


def _is_absent(error: Exception, errors: Any) -> bool:
    """The hub says so in a header. A mirror may give a bare 404, which the client reports as a failed download."""
    is_bare = isinstance(cause := error.__cause__, errors.HfHubHTTPError) and cause.response.status_code == 404
    return is_bare or isinstance(error, errors.RemoteEntryNotFoundError)


def _explained(error: Exception, errors: Any) -> str:
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"the repository is gated; accept its terms on the hub, and {log_in}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"there is no such repository; check the name, and if it is private, {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such revision"
    if _is_absent(error, errors):
        return NO_SUCH_FILE
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    reason = str(cause).strip().partition("\n")[0]
    return f"{reason}; check the name and the connection, or set HF_HUB_OFFLINE=1 to use only what is cached"


def _download(name: HubName) -> Path:
    with _hub(name) as hub:
        return Path(hub.hf_hub_download(name.repository, name.path, revision=name.revision))


def find_file(name: str | PathLike[str]) -> Path:
    """A local path, or a file on the hub."""
    if not (found := parse(name)):
        return Path(name).expanduser()
    if not found.path:
        raise LowfpError(f"{name!r} names no file; write hf:OWNER/NAME/path/in/repo.onnx")
    return _download(found)


def find_folder(name: str | PathLike[str], first_file: str) -> Path:
    """A local folder; or, for a hub name, downloads `first_file` and returns the folder that it is cached in."""
    found = parse(name)
    return _download(_within(found, first_file)).parent if found else Path(name).expanduser()


def _within(folder: HubName, file: str) -> HubName:
    return folder._replace(path=str(PurePosixPath(folder.path, file)))


def _pinned(name: HubName, cached: Path) -> HubName:
    """`name` at the commit that it was fetched from, after which the hub names a folder. A branch can move on."""
    return name._replace(revision=cached.parts[-1 - len(PurePosixPath(name.path).parts)])


def fetch_beside(path: Path, name: str | PathLike[str], file: str) -> None:
    """Downloads a file that the file `name`, which is cached at `path`, refers to."""
    if found := parse(name):
        _download(_within(_pinned(found, path)._replace(path=str(PurePosixPath(found.path).parent)), file))


def fetch_into(folder: Path, name: str | PathLike[str], files: Sequence[str]) -> list[str]:
    """Downloads those of `files` that the repository has. Offline, returns the uncached ones that it may have."""
    if not (found := parse(name)):
        return []
    unfetched = []
    for each in files:
        with _hub(file := _within(_pinned(found, folder), each)) as hub:
            try:
                # The cache also remembers which files a commit lacks.
                if hub.try_to_load_from_cache(file.repository, file.path, revision=file.revision) is None:
                    hub.hf_hub_download(file.repository, file.path, revision=file.revision)
            except hub.errors.EntryNotFoundError as error:
                if _is_absent(error, hub.errors):
                    continue
                if not hub.constants.HF_HUB_OFFLINE:
                    raise
                if _may_exist(hub, file):
                    unfetched.append(each)
    return unfetched


def _may_exist(hub: Any, file: HubName) -> bool:
    """`hf download` leaves a list of the commit's files in the cache."""
    try:
        return any(each.path == file.path for each in hub.get_cached_repo_tree(file.repository, revision=file.revision))
    except hub.errors.CachedRepoTreeNotFoundError:
        return True


def find_near(name: object, file: str) -> Path:
    """A file in a model's folder, or in the one above it."""
    if found := parse(name):
        return _download(found._replace(path=file))
    if isinstance(name, str | PathLike):
        for folder in Path(name).expanduser().absolute().parents[:2]:
            if (folder / file).exists():
                return folder / file
    raise LowfpError(f"there is no {file} beside the model, or in the folder above it")
