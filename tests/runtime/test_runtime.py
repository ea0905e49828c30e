"""The runtime stands on its own."""

import subprocess
import sys

import numpy as np
from helpers import assert_same_bits, mlp, normal

import lowfp_compiler as lowfp
from lowfp_compiler.codegen.runtime.calls import runtime_code
from lowfp_compiler.runtime.buffers import address

WITHOUT_THE_COMPILER = """
import sys
from pathlib import Path
sys.modules["xdsl"] = sys.modules["onnx"] = None
import numpy as np
from lowfp_compiler.runtime import cache
from lowfp_compiler.runtime.executable import Executable
((entry, _),) = cache.entries()
executable = Executable(cache.load(entry.stem), Path("runtime.o").read_bytes())
np.save("y.npy", executable.run({"x": np.load("x.npy")}, threads=2)["y"])
"""


def test_cached_code_runs_on_two_threads_without_xdsl_or_onnx(empty_cache, tmp_path):
    x = normal(300, 200)
    expected = lowfp.compile(mlp(), "e4m3")(x)
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "runtime.o").write_bytes(runtime_code())
    subprocess.run([sys.executable, "-c", WITHOUT_THE_COMPILER], cwd=tmp_path, check=True)
    assert_same_bits(np.load(tmp_path / "y.npy"), expected)


def test_the_address_of_a_read_only_view():
    whole = np.frombuffer(bytes(64), np.float32)
    assert address(whole[3:]) - address(whole) == 12
