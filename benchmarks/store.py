"""Keeps large generated files between runs. Deleting the folder is safe: they are made again."""

import hashlib
import sys
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

FOLDER = user_cache_path("lowfp-benchmarks")


def kept(name, write, *depends_on):
    """The path of a file or folder, which `write(path)` makes if it is missing.

    A digest of `depends_on` is part of the path, so that a change to them makes a new file.
    `write` works in a temporary folder, where it may leave other files. Only a finished result is moved out of it.
    """
    path = FOLDER / f"{hashlib.sha256(repr(depends_on).encode()).hexdigest()[:8]}-{name}"
    if not path.exists():
        print(f"Making {path}, once", file=sys.stderr, flush=True)
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="partial-", dir=FOLDER) as drafts:
            write(draft := Path(drafts, name))
            draft.replace(path)
    return path
