"""A module that LLVM compiles in several units, which other models share."""

import pytest
from helpers import assert_exact, assert_same_bits, mlp, normal, onnx_model

import lowfp_compiler as lowfp
from lowfp_compiler.codegen import native, units


@pytest.mark.sweep
@pytest.mark.parametrize("most", [1, 3, 96])
def test_units_link_to_the_same_results(empty_cache, monkeypatch, most):
    monkeypatch.setattr(units, "MOST_UNITS", most)
    # The second count of threads reads them from the cache.
    assert_exact(mlp(), {"x": normal(9, 200)}, recipe="e4m3", threads=(1, 2))
    parts = units.split(lowfp.compile(mlp(), "e4m3").compilation.at("lower").module)
    shared = [unit.symbols[name] for unit in parts for name in unit.shared]
    assert len(parts) == min(most, len(shared)) and len(shared) == len(set(shared)) > 4
    assert {unit.symbols[op.sym_name.data] for unit in parts for op in unit.declared} <= {*shared, "sched_yield"}


def test_another_model_compiles_only_the_kernels_that_differ(empty_cache, monkeypatch):
    monkeypatch.setattr(native, "compiled_units", {})
    head = "(float[n, 8] x) => (float[n, 8] y, float[n, 8] z)"
    assert_exact(onnx_model(head + "{ y = Softmax(x) z = Neg(x) }"), {"x": normal(3, 8)})
    before = len(native.compiled_units)
    # The softmax has another number here. Only the new kernel and the graph's own function are new.
    assert_exact(onnx_model(head + "{ z = Abs(x) y = Softmax(x) }"), {"x": normal(3, 8)})
    assert len(native.compiled_units) == before + 2


def test_kernels_that_differ_in_one_constant_are_not_shared(empty_cache):
    for constant in (0.0, -0.0, 1.0):
        graph = lowfp.Graph()
        graph.output("y", graph.input("x", [4]) * constant)
        assert_same_bits(lowfp.compile(graph)(x := normal(4)), x * constant)


def test_the_oldest_units_are_forgotten(empty_cache, monkeypatch):
    monkeypatch.setattr(native, "compiled_units", {})
    monkeypatch.setattr(native, "MOST_KEPT_UNITS", 2)
    assert_exact(mlp(8, 8, 8), {"x": normal(3, 8)})
    assert len(native.compiled_units) == 2


def test_equal_layers_share_a_kernel_wherever_their_constants_stand():
    graph = lowfp.Graph()
    x = graph.input("x", ["rows", 16])
    for number in range(3):
        x = graph.gelu(x @ graph.weight(f"w{number}", normal(16, 16, seed=number)))
    graph.output("y", x)
    assert lowfp.compile(graph).ir("form-kernels").count("nn.graph named matmul") == 1
