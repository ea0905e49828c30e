import io
import json
import sys
from contextlib import redirect_stdout
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
from click.testing import CliRunner

import lowfp_compiler as lowfp
from lowfp_compiler.cli.main import main
from lowfp_compiler.codegen.targets import TARGETS, find_target
from lowfp_compiler.recipes.presets import PRESETS

DOT_SUFFIXES = "vnni", "bf16", "amx", "dotprod", "i8mm"
ALL_RUNNABLE_TARGETS = [name for name in TARGETS if find_target(name).runs_here]
# The others only add a dot-product instruction to one of these.
RUNNABLE_TARGETS = [name for name in ALL_RUNNABLE_TARGETS if not name.endswith(DOT_SUFFIXES)]

# Other presets take the same paths as these. `test_block_formats.py` and `test_gguf_export.py` test them.
_ALIKE = ("int2", "int5", "int6", "int7", "iq4_", "q2_k", "q4_0", "q4_1", "q5_", "q6_k", "q8_0")
DISTINCT_PRESETS = [name for name in PRESETS if not (name.startswith(_ALIKE) or PRESETS[name].needs_data)]


def lowfp_(line, exit_code=0, stream="output"):
    """Runs a command, given as a line or as its words. Gives all that it printed, or only its "stdout"."""
    words = line.split() if isinstance(line, str) else list(map(str, line))
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return getattr(result, stream)


def lowfp_opt(*arguments):
    """Runs `lowfp-opt`, and gives what it printed. An error is a `SystemExit` with the message."""
    from lowfp_compiler.cli import opt

    with patch.object(sys, "argv", ["lowfp-opt", *map(str, arguments)]), redirect_stdout(io.StringIO()) as printed:
        opt.main()
    return printed.getvalue()


def figures(line):
    return json.loads(lowfp_(f"{line} --json" if isinstance(line, str) else [*line, "--json"], stream="stdout"))


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def log_softmax(logits):
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def onnx_model(graph, opset=21, domains="", **weights):
    """A model from ONNX's text syntax, with keyword arguments as its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]> graph {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    return model


def mlp(k=200, hidden=70, n=10):
    return onnx_model(
        f"""(float[rows, {k}] x) => (float[rows, {n}] y) {{
            [fc1] h = MatMul(x, w1)
            [bias1] biased = Add(h, b1)
            [act] active = Gelu(biased)
            [fc2] y = Gemm<transB = 1>(active, w2, b2)
        }}""",
        w1=normal(k, hidden) / 8,
        b1=normal(hidden),
        w2=normal(n, hidden) / 8,
        b2=normal(n),
    )


def matmul_model(weights):
    k, n = weights.shape
    return onnx_model(f"(float[rows, {k}] x) => (float[rows, {n}] y) {{ [fc] y = MatMul(x, w) }}", w=weights)


def assert_same_bits(found, expected):
    """A NaN's sign and payload aside."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        wrong = found.view(f"u{found.itemsize}") != expected.view(f"u{found.itemsize}")
        wrong = wrong & ~((found != found) & (expected != expected))
    assert not wrong.any(), (
        f"{wrong.sum()} differ, first at {np.argwhere(wrong)[0]}: {found[wrong][0]} {expected[wrong][0]}"
    )


def assert_exact(source, *feeds, recipe=None, targets=("host",), threads=(1, 2)):
    """Compiled code equals the interpreter. Gives the outputs for the last feeds."""
    expected = [lowfp.interpret(source, each, recipe) for each in feeds]
    for target in targets:
        for count in threads:
            model = lowfp.compile(source, recipe, threads=count, target=target)
            for each, wanted in zip(feeds, expected, strict=True):
                found = model.run(each)
                assert list(found) == list(wanted)
                for name in wanted:
                    assert_same_bits(found[name], wanted[name])
    return found


def run_onnxruntime(model, feeds):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source).run(None, feeds)
