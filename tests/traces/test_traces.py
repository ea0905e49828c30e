"""Golden values, their files, and `diff`."""

import json
import math
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_same_bits, figures, lowfp_, mlp, normal, onnx_model

import lowfp_compiler as lowfp

EXAMPLES = Path(__file__).parents[2] / "examples"
DIGITS = EXAMPLES / "digits.onnx"
FEEDS = {"pixels": normal(3, 64)}


@pytest.fixture(scope="module")
def model():
    return lowfp.compile(DIGITS, "nvfp4+act")


@pytest.fixture(scope="module")
def golden(model):
    return model.trace(FEEDS)


@pytest.mark.long
def test_a_trace_holds_the_bits_of_a_run_and_explains_each_product(model, golden):
    assert_same_bits(list(golden.values())[-1], model(**FEEDS))
    assert_same_bits(golden["fc1.input"], FEEDS["pixels"])
    assert_same_bits(golden["fc2.input"], np.maximum(golden["fc1.output"], 0))
    sides = [
        lowfp.QuantizedArray.from_codes(
            golden[f"fc2.{side}.codes"],
            "nvfp4",
            golden[f"fc2.{side}.scales"],
            block,
            global_scale=float(golden[f"fc2.{side}.global-scale"]),
        )
        for side, block in (("activations", (1, 16)), ("weights", (16, 1)))
    ]
    assert sides[0] == lowfp.quantize(golden["fc2.input"], "nvfp4")
    assert_same_bits(lowfp.scaled_matmul(*sides), golden["fc2.product"])


@pytest.mark.long
def test_match_takes_names_of_layers_or_of_weights(model):
    assert set(model.trace(FEEDS, ["w1", "relu*2"]).layers.values()) == {"fc1", "relu2"}
    with pytest.raises(lowfp.LowfpError, match="layer pattern"):
        model.trace(FEEDS, "nothing")


@pytest.mark.parametrize("recipe", ["e4m3+act", "hif8+bf16", None])
def test_layers_that_share_their_rounded_input_each_show_it(recipe):
    text = "(float[n,8] x) => (float[n,8] y) { [a] p = MatMul(x, u) [b] q = MatMul(x, v) [c] y = Add(p, q) }"
    model, x = lowfp.compile(onnx_model(text, u=normal(8, 8), v=normal(8, 8, seed=1)), recipe), normal(2, 8)
    trace = model.trace({"x": x})
    assert [n[1:] for n in trace if n[0] == "a"] == [n[1:] for n in trace if n[0] == "b"]
    assert_same_bits(trace["b.input"], x)
    assert_same_bits(trace["a.output"] + trace["c.input1"], model(x))


def test_the_files_hold_the_same_bits(golden, tmp_path):
    golden.save(tmp_path / "t.safetensors")
    golden.save(tmp_path / "hex")
    for name, array in safetensors.numpy.load_file(tmp_path / "t.safetensors").items():
        assert_same_bits(array, golden[name])
        words = (tmp_path / "hex" / f"{name}.hex").read_text().splitlines()[1:]
        assert [int(word, 16) for word in words] == array.reshape(-1).view(f"u{array.itemsize}").tolist()
        assert {4 * len(word) for word in words} == {golden.elements[name].bits}
    for path in ("t.safetensors", "hex"):
        assert (found := lowfp.diff(golden, tmp_path / path)).ok and found.compared == len(golden)


def test_any_layer_name_stays_text(tmp_path):
    source = onnx_model("(float[2] x) => (float[2] y) { a = Neg(x) b = Abs(a) y = Sqrt(b) }")
    for node, name in zip(source.graph.node, ["../../a\nff", "../../A ff", "x" * 400], strict=True):
        node.name = name
    trace = lowfp.compile(source).trace({"x": normal(2)})
    trace.save(tmp_path / "hex")
    assert len(list(tmp_path.rglob("*.hex"))) == len(trace) == lowfp.diff(trace, tmp_path / "hex").compared


@pytest.mark.long
def test_diff_counts_values_and_steps(golden):
    output, codes = golden["fc2.output"].copy(), golden["fc3.weights.codes"].astype(np.int64)
    output.view(np.int32)[1, [5, 9]] += [3, -70]
    codes[codes == 1] = 9  # 0.5 becomes -0.5, two steps away.
    found = lowfp.diff(golden, {"fc3.weights.codes": codes, "fc2.output": output.view(np.uint32).ravel(), "typo": 1})
    first, second = found.differences
    assert (first.layer, first.count, first.ulp, first.index, found.skipped) == ("fc2", 2, 70, (1, 5), ["typo"])
    assert (second.count, second.ulp) == ((golden["fc3.weights.codes"] == 1).sum(), 2)
    output[0, 0] = np.nan
    assert lowfp.diff(golden, {"fc2.output": output}).first.ulp == math.inf


def test_a_dump_as_simulators_write_it(golden, tmp_path):
    words = [f"{word:08X}" for word in golden["fc1.input"].view(np.uint32).ravel()]
    file = tmp_path / "fc1.input.hex"
    file.write_text(f"\ufeff// 0x00000000\r\n@0 {words[0]} /* one\n*/ @1\r\n" + "\r\n".join(words[1:]))
    assert lowfp.diff(golden, tmp_path).ok
    for text, cause in [("xxxxxxxx", "no hexadecimal"), ("@8 0", "jumps"), ("0 0", "shape"), ("1" * 9, "32 bits")]:
        file.write_text(text)
        with pytest.raises(lowfp.LowfpError, match=cause):
            lowfp.diff(golden, tmp_path)
    for theirs, cause in [({"x": 1}, "in common"), ({"fc1.input": np.full((3, 64), 0.1)}, "round them"), (3, "takes")]:
        with pytest.raises(lowfp.LowfpError, match=cause):
            lowfp.diff(golden, theirs)


@pytest.mark.long
def test_the_commands(tmp_path):
    out = tmp_path / "t.safetensors"
    lowfp_(["trace", DIGITS, "--recipe", "e4m3", "--match", "fc*", "-o", out])
    assert "are equal" in lowfp_(["diff", DIGITS, "--recipe", "e4m3", "--trace", out])
    other = '{"preset": "e4m3", "layers": [{"match": "fc2", "preset": "hif8"}]}'
    assert "differs is fc2" in lowfp_(["diff", DIGITS, "--recipe", "e4m3", "--recipe", other], exit_code=1)
    assert "two recipes" in lowfp_(["diff", DIGITS, "--recipe", "e4m3"], exit_code=1)
    assert {"name": "fc1.weights.codes", "type": "hif8", "shape": [64, 256]} in figures(
        ["trace", DIGITS, "--recipe", "hif8"]
    )


@pytest.mark.long
def test_the_example_finds_its_planted_fault(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["workbench.py"])
    runpy.run_path(str(EXAMPLES / "workbench.py"), run_name="__main__")
    assert "The first layer that differs is fc2.\n  fc2.product" in capsys.readouterr().out


@pytest.mark.long
def test_traces_of_other_inputs_differ_whatever_their_shapes():
    model = lowfp.compile(mlp(), "e4m3+act")
    found = lowfp.diff(model.trace({"x": normal(3, 200)}), model.trace({"x": normal(5, 200, seed=1)}))
    assert not found.ok and "fc1.input: f32[3, 200] against f32[5, 200]" in str(found)
    assert json.loads(json.dumps(found.to_json()))["first_layer"] == "fc1"


@pytest.mark.parametrize("layers", [("层一", "层二", "层三"), ("a/b", "a:b", "A/B"), ("é", "è", "e")])
def test_a_folder_is_read_alike_whichever_layers_are_matched(layers, tmp_path):
    graph = lowfp.Graph()
    x = graph.input("x", [2, 8])
    for seed, layer in enumerate(layers):
        with graph.layer(layer):
            x = x @ graph.weight(f"w{seed}", normal(8, 8, seed=seed))
    graph.output("y", x)
    model, feeds = lowfp.compile(graph, "e4m3"), {"x": normal(2, 8)}
    whole, last = model.trace(feeds), model.trace(feeds, match=layers[-1])
    whole.save(tmp_path / "whole")
    last.save(tmp_path / "last")
    for trace, folder in [(last, "whole"), (whole, "last"), (last, "last")]:
        found = lowfp.diff(trace, tmp_path / folder)
        assert found.ok and found.compared == len(last)
    # A testbench's files have no first line to name them.
    if not layers[0].isascii():
        for file in (tmp_path / "whole").iterdir():
            file.write_text(file.read_text().partition("\n")[2])
        assert lowfp.diff(last, tmp_path / "whole").compared == len(last)
        assert lowfp.diff(last, tmp_path / "whole").ok
