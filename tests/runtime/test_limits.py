"""A container's limits, read from a made-up file system, and a platform that lowfp does not support."""

import os
import subprocess
import sys

import numpy as np
import pytest

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.runtime import limits
from lowfp_compiler.runtime.limits import thread_count

V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "31 24 0:27 {0} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 24 0:28 {0} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "33 24 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)
V1_GROUPS = "4:cpu,cpuacct:/docker/a\n3:cpuset:/\n2:memory:/docker/a\n0::/\n"
LIMIT = str(2**28)


def v1(folder):
    quota = {f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": "200000", f"cpu,cpuacct/{folder}/cpu.cfs_period_us": "100000"}
    return quota | {f"memory/{folder}/memory.limit_in_bytes": LIMIT}


NO_V1_LIMITS = {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
NESTED = {"a/cpu.max": "150000 100000", "a/memory.max": LIMIT, "a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}


@pytest.fixture
def container(tmp_path, monkeypatch):
    def enter(mounts, groups, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | {"proc/self/mountinfo": mounts, "proc/self/cgroup": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(limits, "ROOT", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)))
        forget()

    def forget():
        limits._quota.cache_clear()
        limits.memory_bytes.cache_clear()

    yield enter
    forget()


@pytest.mark.parametrize(
    "mounts, groups, files",
    [
        (V2, "0::/", {"cpu.max": "200000 100000", "memory.max": LIMIT}),
        (V2, "0::/a/b", NESTED),
        (V1.format("/"), V1_GROUPS, v1("docker/a") | NO_V1_LIMITS),
        (V1.format("/docker/a"), V1_GROUPS, v1(".")),
    ],
    ids=["v2", "nested v2", "v1 on the host", "v1 in a container"],
)
def test_a_containers_limits(container, mounts, groups, files):
    container(mounts, groups, files)
    assert (thread_count(None), limits.memory_bytes()) == (2, 2**28)


def test_no_limit(container):
    container(V1.format("/"), V1_GROUPS, NO_V1_LIMITS)
    assert thread_count(None) == 64 and limits.memory_bytes() > 2**28


def test_a_call_larger_than_the_container_is_refused(container):
    graph = lowfp.Graph()
    x = graph.input("x", ["n"])
    graph.output("y", x.unsqueeze(1) + x)
    model = lowfp.compile(graph, threads=1)
    container(V2, "0::/a/b", NESTED)
    with pytest.raises(LowfpError, match=r"needs 0\.40 GB.*container has 0\.27"):
        model(np.zeros(10000, np.float32))
    assert model([1]).tolist() == [[2]]


@pytest.mark.parametrize("use", ["lowfp.compile", "from lowfp_compiler.cli.main import main; main(['formats'])"])
def test_a_platform_without_posix_gets_one_clear_message(use):
    script = f"""import ctypes, os, sys
del os.fork, os.register_at_fork, os.sysconf, os.sched_getaffinity
sys.modules["resource"] = ctypes.PyDLL = None
import lowfp_compiler as lowfp
try: {use}
except lowfp.LowfpError as error: sys.exit(f"Error: {{error}}")"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert said.startswith("Error: lowfp needs Linux") and said.count("\n") == 1
