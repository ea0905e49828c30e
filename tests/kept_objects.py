"""LLVM takes half of a test's time, and most models have kernels that another process has compiled already."""

import hashlib
import os
from contextlib import suppress
from functools import wraps
from pathlib import Path

from lowfp_compiler.files.writing import draft_of


def kept(compile_object):
    """Keeps each result of `native._object` in a folder beside the present cache."""
    folder = Path(os.environ["LOWFP_CACHE_DIR"]).with_name("objects")
    folder.mkdir(parents=True, exist_ok=True)

    @wraps(compile_object)
    def read_or_compile(text, target):
        path = folder / hashlib.sha256(f"{target.identity} {text}".encode()).hexdigest()
        if path.exists():
            return path.read_bytes()
        code = compile_object(text, target)
        # Some tests make every write fail.
        with suppress(OSError), draft_of(path, 0o600) as file:
            file.write(code)
        return code

    return read_or_compile
