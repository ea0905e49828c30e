"""`.ci/run` passes only if every suite does. Here `make` is a stand-in, which fails or hangs on one target."""

import os
import platform
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SUITES = re.findall(r"^(test[\w-]*|lint):", (ROOT / "Makefile").read_text(), re.MULTILINE)
if platform.machine() != "x86_64":
    SUITES.remove("test-emulated")


def run_ci(folder, target="", fault="true", limit=600):
    (folder / ".ci").mkdir()
    script, count = re.subn(r"(?m)^limit=.*", f"limit={limit}", (ROOT / ".ci/run").read_text())
    assert count == 1
    programs = {".ci/run": script, "dpkg": "", "make": f'echo "$@" >> ran; [ "$1" != "{target}" ] || {fault}'}
    for name, text in programs.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (folder / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
    return subprocess.run([folder / ".ci/run"], env=environment, capture_output=True, text=True)


def test_it_runs_every_suite(tmp_path):
    assert run_ci(tmp_path).returncode == 0
    assert set(SUITES) <= set((tmp_path / "ran").read_text().split())


@pytest.mark.parametrize("suite", SUITES)
def test_it_fails_with_any_suite(suite, tmp_path):
    assert run_ci(tmp_path, suite, "exit 2").returncode != 0


def test_a_hang_is_a_failure(tmp_path):
    done = run_ci(tmp_path, "test-onnx", "sleep 600", limit=1)
    assert done.returncode != 0 and "had not finished" in done.stdout
