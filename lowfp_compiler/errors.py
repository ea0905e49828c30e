"""The errors that a user can cause, and the checks that raise them."""

import difflib
import math
import numbers
import operator
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from os import PathLike
from typing import Any, TypeVar

T = TypeVar("T")


class LowfpError(Exception):
    """Base of every error that a user can cause. The message names the cause and the remedy."""


class ShapeError(LowfpError):
    """The sizes of a call's inputs break something that the compiled graph relies on."""

    REMEDY = "; use inputs of another size"


_collected: ContextVar[list[str]] = ContextVar("collected")
_is_quiet = ContextVar("is_quiet", default=False)


def warn(problem: str) -> None:
    _collected.get([]).append(problem)
    if not _is_quiet.get():
        warnings.warn(problem, stacklevel=3)


@contextmanager
def assigned(variable: ContextVar[T], value: T) -> Iterator[T]:
    """Gives the variable this value for as long as the block runs."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def without_warnings() -> AbstractContextManager[bool]:
    """Silences `warn` in this thread alone, which `warnings.catch_warnings` cannot."""
    return assigned(_is_quiet, True)


def collected_warnings() -> AbstractContextManager[list[str]]:
    """Lists what `warn` says meanwhile, so that a start from the cache can repeat the warnings of a compile."""
    return assigned(_collected, [])


def check_platform() -> None:
    """The runtime and the generated code call the C library of a POSIX system."""
    if sys.platform == "win32" or not all(hasattr(os, name) for name in ("register_at_fork", "sysconf")):
        raise LowfpError(f"lowfp needs Linux or another POSIX system, and this is {sys.platform}; on Windows, use WSL")


def unknown(what: str, name: object, choices: Iterable[str], advice: str = "") -> LowfpError:
    """The error for a name that is not among `choices`. It lists them, unless there is other `advice`."""
    known = list(map(str, choices))
    close = difflib.get_close_matches(str(name), known, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    advice = advice or f"choose from: {', '.join(known) or 'nothing'}"
    return LowfpError(f"unknown {what} {name!r}{hint}; {advice}")


def unknown_pattern(pattern: str, layers: Sequence[str]) -> LowfpError:
    """The error for a pattern that fits no layer. It lists the first few."""
    return unknown("layer pattern", pattern, layers if len(layers) <= 12 else [*layers[:12], "..."])


def unstorable_nan(layer: str) -> LowfpError:
    return LowfpError(
        f"{layer!r}: its input holds NaN, which its format cannot store under a static scale; check the inputs, or set "
        "nan_to_zero in the recipe"
    )


def choose(what: str, name: object, choices: Iterable[str], advice: str = "") -> str:
    """The choice that `name` spells, in any letter case and with `_` for `-`."""
    known = {str(choice).replace("_", "-"): str(choice) for choice in choices}
    if (spelling := str(name).strip().lower().replace("_", "-")) not in known:
        raise unknown(what, name, list(known.values()), advice)
    return known[spelling]


def whole_number(what: str, value: Any, least: int, most: int = 2**31) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise LowfpError(f"{what} must be a whole number from {least} to {most}, not {value!r}")
    return operator.index(value)


def positive_number(what: str, value: Any) -> float:
    with suppress(OverflowError):
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) < math.inf:
            return float(value)
    raise LowfpError(f"{what} must be a positive number, not {value!r}")


def byte_count(what: str, value: Any) -> int:
    """A number of bytes, or a text such as "128MB" or "1.5 GiB"."""
    if not isinstance(value, str):
        return whole_number(what, value, 1, 2**62)
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?\s*", value.lower())
    if not match:
        raise LowfpError(f'{what} is a number of bytes, or a size such as "128MB" or "2GiB"; not {value!r}')
    unit: int = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    return whole_number(what, int(float(match[1]) * unit), 1, 2**62)


@contextmanager
def file_errors(action: str, path: str | PathLike[str], *kinds: type[Exception]) -> Iterator[None]:
    """Turns the system's errors, and a library's `kinds`, into one that names the file."""
    try:
        yield
    except OSError as error:
        raise LowfpError(f"cannot {action} {path}: {error.strerror or error}") from error
    except kinds as error:
        raise LowfpError(f"cannot {action} {path}: {error}") from error


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the import of an optional dependency."""
    try:
        yield
    except ImportError as error:
        raise LowfpError(
            f"{error.name} is not installed; in a clone of lowfp, run: pip install '.[{extra}]'"
        ) from error
