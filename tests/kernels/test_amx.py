"""AMX's tiles at their edges, and the accumulator `bf16-amx` on any CPU."""

import struct
import subprocess
import sys

import integer_cases
import numpy as np
import pytest
from guards import guard_pages
from helpers import ALL_RUNNABLE_TARGETS, RUNNABLE_TARGETS, assert_exact, assert_same_bits, matmul_model, normal

import lowfp_compiler as lowfp
from lowfp_compiler import Quantizer, Recipe, Summation
from lowfp_compiler.codegen.code import Library
from lowfp_compiler.codegen.native import emit_library
from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.dialects import simd
from lowfp_compiler.runtime import jit

AMX = "x86-64-v4-amx"
needs_amx = pytest.mark.skipif(AMX not in ALL_RUNNABLE_TARGETS, reason="needs AMX")


def test_bf16_amx_sums_the_even_and_the_odd_k_apart():
    """In float32, 2^24 + 1 is 2^24. So a 1 survives only if it meets neither of the large products on its own."""
    x = np.zeros((4, 40), np.float32)
    for row, places in zip(x, [(0, 1, 3), (0, 2, 4), (0, 32, 34), (0, 30, 33)], strict=True):
        row[list(places)] = 2**24, 1, 1
    recipe = Recipe("bf16", "bf16", Summation("bf16-amx"))
    source, feeds = matmul_model(np.ones((40, 1), np.float32)), [{"x": x[:1]}, {"x": x}]
    found = assert_exact(source, *feeds, recipe=recipe, targets=RUNNABLE_TARGETS[:2], threads=[1])
    assert (found["y"].ravel() - 2**24).tolist() == [2, 0, 2, 0]


@needs_amx
@pytest.mark.sweep
@pytest.mark.parametrize(
    "recipe",
    [
        "int8+act",
        "e4m3+amx",
        "mxfp8+amx",
        Recipe(Quantizer("int4", (128, 1)), Quantizer("uint8", "weights"), Summation("i32")),
        Recipe("hif8", "bf16", Summation("bf16-amx", None)),
        Recipe("hif8", "e4m3", Summation("bf16-amx", 75)),
    ],
    ids=range(6),
)
def test_rows_and_steps_that_do_not_fill_a_matrix(recipe):
    source = matmul_model(normal(555, 70))
    with guard_pages(at_end=True):
        feeds = [{"x": normal(rows, 555)} for rows in (1, 2, 8, 9, 16, 17, 25, 261)]
        assert_exact(source, *feeds, recipe=recipe, targets=[AMX], threads=[1, 2])
    assert " dot amx-" in lowfp.compile(source, recipe, target=AMX).ir("select-tiles")


@needs_amx
def test_a_ragged_span_does_not_see_the_next_ones_infinity():
    """Zeros in the weights' padding would turn it into NaN."""
    recipe, x = Recipe("e4m3", "bf16", Summation("bf16-amx", 40)), normal(5, 100)
    x[0, 45] = np.inf
    found = assert_exact(matmul_model(normal(100, 20)), {"x": x}, recipe=recipe, targets=[AMX], threads=[1])["y"]
    assert np.isinf(found[0]).all() and np.isfinite(found[1:]).all()


@needs_amx
@pytest.mark.sweep
@pytest.mark.parametrize("case", [case for case in integer_cases.CASES if case.block in (6, 16, 32)], ids=str)
def test_short_spans_if_the_ir_asks_for_amx(case, tmp_path):
    graph, feeds, expected = integer_cases.build(case)
    lowfp.compile(graph, target=AMX).save_ir(path := tmp_path / "m.mlir", "select-tiles")
    assert "dot vpdpbusd tile [6, 64]" in path.read_text()
    path.write_text(path.read_text().replace("dot vpdpbusd tile [6, 64]", "dot amx-int8 tile [16, 32]"))
    assert_same_bits(lowfp.compile(path).run(feeds[-1])["y"], expected[-1])


@needs_amx
def test_a_call_leaves_the_threads_register_shapes_as_it_found_them():
    def instruction(name):
        library = Library(find_target(AMX))
        with library.function("run", [simd.POINTER], export=True) as code:
            code.statement(simd.IntrinsicOp, code.parameters, named=f"llvm.x86.{name}")
        return jit.load([emit_library(library)], "run", parameters=1)

    set_shapes, get_shapes = instruction("ldtilecfg"), instruction("sttilecfg")
    model, found = lowfp.compile(matmul_model(normal(64, 64)), "e4m3+amx", threads=1), np.ones(64, np.uint8)
    for shapes in (struct.pack("<B15xH30xB15x", 1, 32, 8), bytes(64)):
        given = np.frombuffer(shapes, np.uint8)
        set_shapes(given.ctypes.data)
        model(normal(16, 64))
        get_shapes(found.ctypes.data)
        assert found.tobytes() == shapes


@needs_amx
def test_a_process_that_linux_refuses_amx_runs_without_it():
    """It does so if a signal stack is too small for the registers."""
    program = """
import ctypes, numpy as np, lowfp_compiler as lowfp
stack = ctypes.create_string_buffer(8192)
assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
graph = lowfp.Graph()
graph.output("y", graph.input("x", [16, 64]) @ graph.weight("w", np.ones((64, 64), np.float32)))
model = lowfp.compile(graph, "e4m3+amx")
assert "dot fma-chains" in model.ir("select-tiles") and np.allclose(model(np.ones((16, 64))), 64)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
