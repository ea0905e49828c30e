"""A model that is in the cache starts without the compiler, and is still the model that the user named."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from helpers import assert_same_bits, matmul_model, mlp, normal

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError

WITHOUT_THE_COMPILER = """
import pathlib, sys
sys.modules["xdsl"] = sys.modules["onnx"] = None
import numpy as np, lowfp_compiler as lowfp
folder = pathlib.Path(sys.argv[1])
sources = folder / "m.onnx", (folder / "m.onnx").read_bytes(), folder / "split.onnx"
for model in (*(lowfp.compile(source, "e4m3") for source in sources), lowfp.load(folder / "m.lowfp")):
    assert [port.name for port in model.inputs + model.outputs] == ["x", "y"]
    sys.stdout.buffer.write(model(np.ones((3, 200), "f")).tobytes())
"""


def save_split(model, path):
    path.with_suffix(".data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=path.with_suffix(".data").name)


def test_each_kind_of_file_starts_without_the_compiler(empty_cache, tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx")
    save_split(mlp(), tmp_path / "split.onnx")
    lowfp.compile(tmp_path / "split.onnx", "e4m3")
    (model := lowfp.compile(tmp_path / "m.onnx", "e4m3")).save(tmp_path / "m.lowfp")
    lowfp.load(tmp_path / "m.lowfp")
    done = subprocess.run([sys.executable, "-c", WITHOUT_THE_COMPILER, tmp_path], capture_output=True, check=True)
    assert done.stdout == 4 * model(np.ones((3, 200), "f")).tobytes()

    again = lowfp.compile(tmp_path / "m.onnx", "e4m3", threads=1)
    assert again.threads == 1
    assert again.ir() == model.ir() and again.verify().ok and again.compilation.executable is again.executable
    with pytest.raises(LowfpError, match="must have shape"):
        again(normal(3, 7))


def test_a_start_sees_other_options_and_other_external_data(empty_cache, tmp_path):
    path, x = tmp_path / "m.onnx", normal(2, 64)
    for seed, recipe, sizes in [(0, None, None), (1, None, None), (1, "int8", None), (1, "int8", {"rows": 2})] * 2:
        save_split(matmul_model(normal(64, 32, seed=seed)), path)
        model = lowfp.compile(path, recipe, sizes=sizes)
        assert_same_bits(model(x), lowfp.interpret(path, {"x": x}, recipe)["y"])
        assert (model.inputs[0].spec.shape[0] == 2) == bool(sizes)


def test_a_start_repeats_its_warnings_once(empty_cache):
    content = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y) { y = Abs(x) }'
    )
    for _ in range(2):
        with pytest.warns(UserWarning, match="quantizes no layer") as caught:
            lowfp.compile(content.SerializeToString(), "e4m3").ir()
        assert len(caught) == 1
