"""Whatever is passed to a public class, it is taken or refused with a `LowfpError`."""

import inspect
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import lowfp_compiler as lowfp

ODD = [5, -1, 0, 10**400, 1e300, float("nan"), True, None, "", "x", b"x", [], [10**400, 1], [[1], 2], {}, {1: 10**400}]
ODD += [object(), np.float32(2), 1j, ("a", "b")]
SOUND = [
    (lowfp.Codebook, {"values": [-1, 1]}),
    (lowfp.TaperedFormat, {"runs": {-4: 3}}),
    (lowfp.FloatFormat, {"exponent_bits": 3, "mantissa_bits": 4}),
    (lowfp.Accumulator, {"bits": 24}),
    (lowfp.Accumulator, {"group": 8, "fraction_bits": 10}),
    (lowfp.Quantizer, {"format": "e4m3"}),
    (lowfp.Quantizer, {"format": "bf16"}),
    (lowfp.Override, {"match": "*"}),
    *((kind, {}) for kind in (lowfp.Summation, lowfp.Recipe, lowfp.Training, lowfp.Wire, lowfp.SGD, lowfp.AdamW)),
]


@pytest.mark.parametrize("kind, sound", SOUND, ids=[kind.__name__ for kind, _ in SOUND])
def test_no_argument_gives_a_raw_exception(kind, sound):
    kind(**sound)
    raw = []
    for name in inspect.signature(kind).parameters:
        for value in ODD:
            try:
                with suppress(lowfp.LowfpError):
                    hash(kind(**sound | {name: value}))
            except Exception as error:
                raw.append(f"{name}={value!r:.20}: {error!r:.80}")
    assert not raw, "\n".join(raw)


@pytest.mark.parametrize("make", [lambda: lowfp.Codebook([10**400, 1]), lambda: lowfp.Override(match=5)])
def test_an_argument_that_makes_no_sense_is_refused(make):
    with pytest.raises(lowfp.LowfpError):
        make()


MANY_THREADS = """
import resource, numpy as np, lowfp_compiler as lowfp
from helpers import mlp, normal
expected = lowfp.compile(mlp(), threads=2)(x := normal(300, 200))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, -1))
try:
    lowfp.compile(mlp(), threads=1024)(x)
except lowfp.LowfpError as error:
    print(error)
assert (lowfp.compile(mlp(), threads=3)(x) == expected).all()
"""


@pytest.mark.long
def test_more_threads_than_the_system_gives():
    command = [sys.executable, "-c", MANY_THREADS]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "of 1024 threads; ask for fewer" in done.stdout, done.stderr


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda graph, x: graph.layer_norm(x, x, None), "expected a number or a tensor, not None"),
        (lambda graph, x: x.clamp(0, None), "expected a number or a tensor, not None"),
        (lambda graph, x: x + [1, 2, 3], "expected a number or a tensor, not \\[1, 2, 3\\]"),  # noqa: RUF005
        (lambda graph, x: x.unsqueeze(3), "cannot get a new axis 3"),
        (lambda graph, x: x.unsqueeze(-4), "cannot get a new axis -4"),
        (lambda graph, x: x.repeat(2, 2), "there is no axis 2"),
        (lambda graph, x: x.sum(0.5), "there is no axis 0.5"),
        (lambda graph, x: x.pad(1, 0, 1.5), "a size is a whole number"),
        (lambda graph, x: x.reshape(6 / 2, 2), "a size is a whole number"),
        (lambda graph, x: graph.concat([], 0), "at least one tensor"),
        (lambda graph, x: graph.apply("sinn", x), "sinn.*sin"),
    ],
)
def test_a_graph_refuses_an_op_that_makes_no_sense(build, message):
    graph = lowfp.Graph()
    with pytest.raises(lowfp.LowfpError, match=message):
        build(graph, graph.input("x", [2, 3]))


def test_a_graph_takes_numpys_integers_and_arrays():
    graph, x, w = lowfp.Graph(), np.arange(6, dtype="f4").reshape(2, 3), np.arange(12.0).reshape(3, 4)
    graph.output("y", (graph.input("x", [2, 3]) @ w).mean(np.int64(1), keepdims=False))
    np.testing.assert_array_equal(lowfp.compile(graph)(x), (x @ w).mean(1))
