"""The cores and the memory that this process may use, which a container may make fewer than the machine's."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from lowfp_compiler.errors import whole_number
from lowfp_compiler.runtime.abi import MAX_THREADS

ROOT = Path("/")


def _read(path: Path) -> str:
    """Empty if the system has no such file."""
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's groups and of those above them, whose limits bind it too; cgroup v1 and v2."""
    entries = re.findall(r"^\d+:([^:]*):(.*)$", _read(ROOT / "proc/self/cgroup"), re.MULTILINE)
    groups = {name: PurePosixPath(group) for names, group in entries for name in names.split(",")}
    mount = r"^\S+ \S+ \S+ (\S+) (\S+) .*- (cgroup2?) \S+ (\S+)$"
    for top, place, kind, options in re.findall(mount, _read(ROOT / "proc/self/mountinfo"), re.MULTILINE):
        group = groups.get("" if kind == "cgroup2" else controller)
        if group and (kind == "cgroup2" or controller in options.split(",")):
            # A container may see only its own part of the tree.
            is_below_top = group.is_relative_to(top) and ".." not in group.parts
            within = group.relative_to(top) if is_below_top else PurePosixPath()
            yield from (ROOT / place.lstrip("/") / folder for folder in (within, *within.parents))


def _numbers(folder: Path, *files: str) -> list[int]:
    """The limits in these files. No limit is spelled "max" or -1."""
    return [int(word) for file in files for word in _read(folder / file).split() if word.isdigit()]


@cache
def _quota() -> float:
    found = (_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _control_groups("cpu"))
    return min((math.ceil(pair[0] / pair[1]) for pair in found if len(pair) == 2), default=math.inf)


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min(allowed, _quota()))


@cache
def memory_bytes() -> int:
    limits = [n for group in _control_groups("memory") for n in _numbers(group, "memory.max", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def thread_count(threads: int | None, processes: int = 1) -> int:
    """Checks `threads`. None means the cores that affinity and container quota allow, divided by `processes`."""
    if threads is not None:
        return whole_number("threads", threads, 1, MAX_THREADS)
    return max(1, cores() // processes)
