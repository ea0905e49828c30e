"""`verify` passes sound code, and names the layer of a planted fault."""

import dataclasses

import numpy as np
import pytest
from helpers import matmul_model, mlp, normal, onnx_model

import lowfp_compiler as lowfp
from lowfp_compiler import Quantizer, Recipe, Summation
from lowfp_compiler.formats.wide import F32, I32
from lowfp_compiler.kernels.matmul.sums import BlockSums
from lowfp_compiler.numerics import quantization
from lowfp_compiler.passes.graph import expand_math
from lowfp_compiler.passes.precision import fuse_scales
from lowfp_compiler.passes.schedule import plan_memory
from lowfp_compiler.recipes.presets import PRESETS

FEEDS = {"x": normal(9, 200)}


@pytest.mark.sweep
@pytest.mark.parametrize(
    "recipe",
    [None, "e4m3", "e4m3-block+act", "nvfp4+act", "int8+act"]
    + [Recipe("e4m3", "e5m2", Summation(name, None)) for name in ("hopper", "bf16", "f16")],
    ids=lambda recipe: recipe.summation.accumulator if isinstance(recipe, Recipe) else recipe,
)
def test_sound_code_passes(recipe):
    report = lowfp.compile(mlp(), recipe).verify(FEEDS)
    assert report.ok, str(report)
    assert len(report.code) >= 2 and len(report.rewrites) >= 3
    assert str(report).endswith("\nverified")


@pytest.mark.sweep(2)
@pytest.mark.parametrize("recipe", ["q4_k+int8", "q4_1", "q4_k", "q4_1+int8", "q2_k+int8"])
def test_the_bound_counts_a_weights_offset(recipe):
    """In so short a sum, the codes can all be 0, and the offset is then the whole result."""
    source = matmul_model(normal(2, 40))
    assert (report := lowfp.compile(source, recipe).verify({"x": normal(40, 2, seed=1)})).ok, report


def test_the_ir_states_bounds_that_count_the_offset():
    source = matmul_model(normal(256, 8))
    # 8 spans of two additions each, and 9 other roundings.
    assert f"error at most {25 * 2**-24:.2g} " in lowfp.compile(source, "q4_1+int8").ir("select-accumulator")
    # 128 products of E4M3's largest with 15 of float16's largest scale, plus its largest offset.
    on_operand = lowfp.compile(source, Recipe(PRESETS["q4_1"].weights, Quantizer("e4m3", None)))
    assert f"stay within {128 * 448 * 16 * 65504:.3g}" in on_operand.ir("select-accumulator")


def test_a_statement_with_no_checks_is_not_called_ok():
    report = dataclasses.replace(lowfp.compile(mlp(), "e4m3").verify(FEEDS), rewrites=[])
    code, rewrites = str(report).splitlines()[2:4]
    assert " ok " in code and "nothing to check" in rewrites


def test_the_cost_is_a_figure_and_not_a_verdict():
    reports = {recipe: lowfp.compile(mlp(), recipe).verify(FEEDS) for recipe in (None, "e4m3", "mxfp4")}
    errors = [report.costs[0].relative_error for report in reports.values()]
    assert errors[0] < 1e-6 < 0.01 < errors[1] < errors[2] and all(reports.values())


@pytest.mark.parametrize("scales, setting", [(0.5, ""), (np.full((60, 25), 0.5), "<block_size = 16>")])
def test_a_sample_is_followed_through_a_quantize_in_the_same_kernel(scales, setting):
    graph = f"""(float[60, 600] x) => (float[60, 400] y) {{
        h = MatMul(x, w) q = QuantizeLinear{setting}(h, s) d = DequantizeLinear{setting}(q, s) y = Relu(d)
    }}"""
    report = lowfp.compile(onnx_model(graph, w=normal(600, 400), s=np.float32(scales))).verify()
    assert report.ok and 0 < report.code[0].checked < report.code[0].size


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    "rest",
    [
        "y = MatMul(x, p)",
        "y = MatMul(p, x)",
        "y = GatherElements<axis = 1>(p, i)",
        "q = CumSum(p, zero) y = Add(q, x)",
        "q, places = TopK(p, k) y = Add(q, x)",
        "q = ArgMax<axis = 1>(p) y = GatherElements<axis = 1>(x, q)",
        "y = If(c) <then_branch = t () => (u) { u = Identity(p) }, else_branch = e () => (v) { v = Neg(x) }>",
    ],
)
def test_a_product_of_weights_is_computed_wherever_its_users_read_it(rest):
    """No kernel of the call stores such a product, so its users get the interpreter's own values."""
    source = onnx_model(
        f"(float[200, 200] x, int64[200, 200] i, bool c) => (y) {{ p = MatMul(a, b) {rest} }}",
        a=normal(200, 200),
        b=normal(200, 200, seed=1),
        zero=np.array(0),
        k=np.array([200]),
    )
    feeds = {"x": normal(200, 200, seed=2), "i": np.random.default_rng(0).integers(0, 200, (200, 200)), "c": True}
    assert (report := lowfp.compile(source).verify(feeds)).ok, report


@pytest.mark.long
def test_large_matmuls_are_sampled_unless_full():
    model, feeds = lowfp.compile(mlp(600, 400, 10), "e4m3"), {"x": normal(60, 600)}
    sampled, full = (model.verify(feeds, full=full).code[0] for full in (False, True))
    assert 0 < sampled.checked < sampled.size == full.checked


@pytest.mark.parametrize("summation", [Summation(), Summation("f32"), Summation("f64", 64)], ids=["auto", "f32", "f64"])
def test_a_wrong_scale_in_a_pass_is_named(monkeypatch, empty_cache, summation):
    narrowest = fuse_scales.narrowest

    def wrong(x):
        q = narrowest(x)
        if q is x or x.builder.layer_name != "fc2":
            return q
        return q.with_parts(q.parts() | {"scales": q.parts()["scales"] * 1.001})

    monkeypatch.setattr(fuse_scales, "narrowest", wrong)
    report = lowfp.compile(mlp(), Recipe("e4m3", summation=summation)).verify(FEEDS)
    assert not report.ok
    assert [check.layer for check in report.failures] == ["fc2"] and report.failures[0] in report.rewrites
    assert "FAILED fc2" in str(report) and "first at [0, " in str(report)


def test_a_wrong_offset_in_a_pass_is_named(monkeypatch, empty_cache):
    codes_behind_views = fuse_scales.codes_behind_views

    def wrong(x):
        q = codes_behind_views(x)
        if x.builder.layer_name != "fc2" or "offsets" not in q.parts():
            return q
        return q.with_parts(q.parts() | {"offsets": q.parts()["offsets"] * 1.001})

    monkeypatch.setattr(fuse_scales, "codes_behind_views", wrong)
    failures = lowfp.compile(mlp(), "q4_1+int8").verify(FEEDS).failures
    assert [check.layer for check in failures] == ["fc2"] and "after fuse-scales" in failures[0].what


def test_a_one_ulp_fault_in_a_matmul_under_gelu_is_named(monkeypatch, empty_cache):
    result = BlockSums.result

    def one_ulp_off(self, *arguments):
        sums = result(self, *arguments)
        return (sums.bitcast(I32) + 1).bitcast(F32) if self.op.depth == 200 else sums

    monkeypatch.setattr(BlockSums, "result", one_ulp_off)
    report = lowfp.compile(mlp(), "e4m3").verify(FEEDS)
    assert [check.layer for check in report.failures] == ["fc1"] and report.failures[0] in report.code
    wrong = report.failures[0].mismatch
    assert wrong.found != wrong.expected and float(wrong.found) == pytest.approx(float(wrong.expected), rel=1e-4)


def test_a_wrong_polynomial_is_named(monkeypatch, empty_cache):
    monkeypatch.setattr(expand_math, "_ERF_NUMERATOR", (1.1284, *expand_math._ERF_NUMERATOR[1:]))
    assert [check.layer for check in lowfp.compile(mlp()).verify(FEEDS).failures] == ["act"]


def test_a_wrong_quantization_of_weights_is_named(monkeypatch, empty_cache):
    scales = quantization.scales_for
    monkeypatch.setattr(
        quantization,
        "scales_for",
        lambda amax, rule, *rest: scales(amax, dataclasses.replace(rule, target=440), *rest),
    )
    assert [check.layer for check in lowfp.compile(mlp(), Recipe(Quantizer("e4m3"))).verify(FEEDS).failures] == [
        "fc1",
        "fc2",
    ]


def test_buffers_that_overlap_are_caught(monkeypatch, empty_cache):
    plan = plan_memory._plan_arena

    def one_slot(graph):
        plan(graph)
        for op in graph.ops:
            if getattr(op, "slot", None):
                op.slot = 0

    monkeypatch.setattr(plan_memory, "_plan_arena", one_slot)
    graph = lowfp.Graph()
    x = graph.input("x", [8, 8])
    graph.output("y", (x @ x) @ (x.transpose() @ x))
    assert not lowfp.compile(graph).verify({"x": normal(8, 8)}).ok


def test_seeded_inputs_are_valid_indices():
    graph = lowfp.Graph()
    graph.output("y", graph.weight("table", normal(5, 3)).gather(graph.input("ids", ["batch", "n"], np.int32)))
    model = lowfp.compile(graph)
    ids = model.sample_inputs({"n": 100})["ids"]
    assert ids.shape == (2, 100) and set(ids.flat) == set(range(5))
    assert model.verify().ok
