"""`nn.loop` and `nn.find_size`: one compile serves every count and every size, in every tool."""

import re
import signal

import numpy as np
import onnx
import pytest
from helpers import assert_exact, assert_same_bits, lowfp_, normal, onnx_model, relative_error, run_onnxruntime

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Quantizer, Recipe, Summation
from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.ir.calls import buffer_of

# A recurrence over the rows that a mask keeps. Its first matmul does not depend on what the loop carries.
SCAN = """(float[n, 4, 32] x, bool[n] keep) => (float[4, 32] y, float[?, 4, 32] all) {
    kept = Compress<axis = 0>(x, keep)
    [scan] last, all = Scan(start, kept) <num_scan_inputs = 1, body = step (h, row) => (next, shown) {
        positive = Relu(row)
        [project] a = MatMul(positive, w)
        [recur] b = MatMul(h, r)
        sum = Add(a, b)
        next = Tanh(sum)
        shown = Neg(next)
    }>
    [head] y = MatMul(last, w)
}"""
CALLS = [{"x": normal(n, 4, 32, seed=n), "keep": np.arange(n) % 3 != 0} for n in (40, 5, 1)]


def source():
    weights = {"w": normal(32, 32, seed=1) / 6, "r": normal(32, 32, seed=2) / 12}
    return onnx_model(SCAN, start=np.zeros((4, 32), np.float32), **weights)


def assert_same_results(model, other):
    for feeds in CALLS:
        for found, wanted in zip(model.run(feeds).values(), other.run(feeds).values(), strict=True):
            assert_same_bits(found, wanted)


def test_a_saved_model_runs_any_number_of_steps_with_no_compile(tmp_path, monkeypatch):
    lowfp.compile(source()).save(tmp_path / "m.lowfp")
    model = lowfp.load(tmp_path / "m.lowfp")
    monkeypatch.setattr(Compilation, "__init__", None)
    for feeds in CALLS[:2]:
        for found, wanted in zip(model.run(feeds).values(), run_onnxruntime(source(), feeds), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert model.run(CALLS[2])["all"].shape == (0, 4, 32)


def test_what_is_not_carried_leaves_the_loop_as_one_matmul():
    before, inside = lowfp.compile(source(), "e4m3").ir().split("nn.loop")
    assert re.search(r"scaled_matmul.*scan/project.*found1.x4x32", before)
    assert "lowfp.quantize" not in inside and inside.count("scaled_matmul") == 2


RECIPES = {
    "dynamic": ("mxfp4+int8", None, 0.3),
    "calibrated": ("int8+act", CALLS, 0.05),
    "searched": (Recipe("hif8", Quantizer("hif8", scaling="static", calibration="search")), CALLS[:2], 0.15),
    "smoothed": (Recipe("int8", "int8", smoothing=0.5), CALLS, 0.05),
    "fitted": ("int4+fit", CALLS, 0.3),
}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:fitting did no better")
@pytest.mark.parametrize("name", RECIPES)
def test_recipes_reach_into_loops(name):
    recipe, data, most = RECIPES[name]
    model = lowfp.compile(source(), recipe, calibration=data)
    assert (
        len(re.findall("scaled_matmul.*x(e2m1|int[48]|hif8)|scaled_matmul.*scales .[a-z-]+, (?!none)", model.ir())) == 3
    )
    assert all(model.verify(feeds).ok for feeds in CALLS)
    assert 0 < relative_error(model.run(CALLS[0])["y"], run_onnxruntime(source(), CALLS[0])[0]) < most


def test_calibration_must_reach_the_loop():
    with pytest.raises(LowfpError, match="'scan/recur' never ran during calibration"):
        lowfp.compile(source(), "int8+act", calibration=CALLS[2:])


@pytest.mark.sweep
@pytest.mark.parametrize("stage", ["import", "select-accumulator", "form-kernels", "plan-memory", "lower"])
def test_text_with_loops_compiles_back(stage, tmp_path):
    model = lowfp.compile(source())
    model.save_ir(tmp_path / "m.mlir", stage)
    assert_same_results(lowfp.compile(tmp_path / "m.mlir"), model)


def test_a_trace_and_a_profile_hold_every_iteration():
    model = lowfp.compile(source(), "int8+int8")
    trace, outputs = model.trace(CALLS[0]), model.run(CALLS[0])
    assert trace["scan/recur.activations.codes"].shape == (26, 4, 32)
    assert_same_bits(trace["scan/shown.output"], outputs["all"])
    assert_same_bits(trace["head.output"], outputs["y"])
    work = {row.layer: row.operations for row in model.profile(CALLS[0], 1) if row.operations}
    assert work["scan/recur"] == work["scan/project"] == 26 * work["head"]


def test_verify_finds_a_fault_in_one_iteration(monkeypatch, empty_cache):
    from lowfp_compiler.kernels import arithmetic

    right = arithmetic.apply

    def wrong_if_large(function, operands, *elements):
        result = right(function, operands, *elements)
        return (result < -4).select(0, result) if function == "neg" else result

    monkeypatch.setattr(arithmetic, "apply", wrong_if_large)
    graph = lowfp.Graph()
    x = graph.input("x", ["n", 3])
    graph.output("y", graph.loop(x.shape[0], [], lambda i: [-x.gather(i)])[0])
    model, x = lowfp.compile(graph), np.ones((5, 3), np.float32)
    assert model.verify({"x": x}).ok
    x[2, 1] = 5
    assert not model.verify({"x": x}).ok


@pytest.mark.filterwarnings("ignore:.*overflowed")
def test_overflows_add_up_over_the_iterations():
    recipe = Recipe("int8", "int8", Summation(lowfp.Accumulator(bits=8)))
    model = lowfp.compile(source(), recipe)
    model.run(CALLS[0])
    assert model.overflows["scan/recur"] > 4 * 32 and model.verify(CALLS[0]).ok


def test_a_delayed_scale_records_the_largest_of_all_iterations():
    model = lowfp.compile(source(), Recipe("e4m3", Quantizer("e4m3", scaling="delayed")))
    largest = abs(model.run(CALLS[0])["all"][:-1]).max()
    assert largest in [history[-1] for history in model.state.values()]


def test_ranks_split_the_layers_in_a_loop():
    graph = lowfp.Graph()
    x = graph.input("x", ["n", 32])
    up, down = (graph.weight(name, normal(32, 32, seed=len(name)) / 6) for name in ("up", "down"))
    rows = x.slice(0, 0, graph.find_size(graph.input("rows", [], "i64")))
    graph.output("y", graph.loop(3, [rows], lambda _, h: [graph.relu(h @ up) @ down])[0])
    feeds = {"x": normal(5, 32), "rows": np.array(4)}

    def work(ranks):
        return lowfp.interpret(graph, feeds, ranks=ranks)["y"], ranks.bytes_sent

    for found, sent in lowfp.interpret_ranks(2, work):
        assert sent == 3 * found.nbytes
        np.testing.assert_allclose(found, lowfp.interpret(graph, feeds)["y"], atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("command, file", [("report", "page.html"), ("tune --max-error 0.05", "recipe.toml")])
def test_analyses_take_loops(command, file, tmp_path):
    onnx.save(source(), tmp_path / "m.onnx")
    np.savez(tmp_path / "feeds.npz", **CALLS[0])
    lowfp_(f"{command} {tmp_path}/m.onnx --calibration {tmp_path}/feeds.npz -o {tmp_path / file}")
    assert re.search("scan/recur|weights", (tmp_path / file).read_text())


def collatz():
    graph = lowfp.Graph()
    start = graph.input("start", [], "i64")

    def step(_, goes_on, number):
        following = (number & 1).eq(0).select(number / 2, 3 * number + 1)
        return [following.ne(1), following, following]

    graph.output("path", graph.loop(None, [start.ne(1), start], step)[2])
    return graph


def test_a_loop_ends_when_its_condition_says():
    assert_exact(collatz(), *({"start": np.array(start)} for start in (27, 1)))
    assert lowfp.compile(collatz())(6).tolist() == [3, 10, 5, 16, 8, 4, 2, 1]


@pytest.mark.parametrize("count", [None, 2**39])
def test_ctrl_c_stops_a_loop_that_never_ends(count):
    graph = lowfp.Graph()
    goes_on, x = graph.input("goes_on", [], "bool"), graph.input("x", [4])
    graph.output("y", graph.loop(count, [goes_on, x], lambda _, flag, x: [flag, x + 1])[1])
    model, handler = lowfp.compile(graph), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            model(True, normal(4))
    finally:
        signal.signal(signal.SIGALRM, handler)


def test_carried_values_may_swap_and_grow_in_nested_loops():
    graph = lowfp.Graph()
    x = graph.input("x", ["n"])

    def outer(i, first, second):
        grown = graph.loop(graph.find_size(i), [first], lambda j, held: [graph.concat([held, x + j.cast("f32")], 0)])
        return [second, grown[0]]

    for name, result in zip("ab", graph.loop(4, [x, -x], outer), strict=True):
        graph.output(name, result)
    found = assert_exact(graph, {"x": normal(0)}, {"x": normal(300)}, {"x": np.ones(1, np.float32)})
    assert [each.tolist() for each in found.values()] == [[1, 1, 2], [-1, 1, 1, 2, 3]]
    assert lowfp.compile(graph).verify({"x": normal(3)}).ok


@pytest.mark.parametrize("run", [lambda graph, feeds: lowfp.compile(graph).run(feeds), lowfp.interpret])
@pytest.mark.parametrize(
    "size, problem",
    [(-1, "'fill': a size must be from 0"), (2**39, "memory"), (2**62, "from 0 to 2.40"), (3, "must equal")],
)
def test_a_size_that_cannot_be_is_a_clear_error(size, problem, run):
    graph = lowfp.Graph()
    with graph.layer("fill"):
        numbers = graph.iota(graph.find_size(graph.input("size", [], "i64")))
    graph.output("y", numbers.reshape(-1, 2) + 1)
    with pytest.raises(LowfpError, match=problem):
        run(graph, {"size": np.array(size)})


def test_results_belong_to_the_caller():
    model = lowfp.compile(collatz())
    first = model(6)
    assert model(27).size == 111 and model(5).tolist() == [16, 8, 4, 2, 1] and first[:2].tolist() == [3, 10]


@pytest.mark.parametrize(
    "stage, old, new, problem",
    [
        ("import", r"\n *nn.find_size .*", "", "no input gives the size found1"),
        ("import", r"(\n *nn.find_size .*)", r"\1\1", "gets a value twice"),
        ("import", r"count \(?found1\)?", "count 3", "types that its nn.loop has"),
        ("import", r"number 0", "number 1", "types that its nn.loop has|one nn.carried"),
        ("plan-memory", r"(nn.loop .*slots .)(\d+), \d+", r"\1\2, \2", "still in use"),
    ],
)
def test_edited_loops_are_checked(stage, old, new, problem, tmp_path):
    lowfp.compile(source()).save_ir(path := tmp_path / "m.mlir", stage)
    path.write_text(re.sub(old, new, path.read_text(), count=1))
    with pytest.raises(LowfpError, match=problem):
        lowfp.compile(path)


def test_tools_that_take_no_loop_say_so(tmp_path):
    with pytest.raises(LowfpError, match=r"ONNX.*nn\.(loop|find_size)"):
        lowfp.compile(source()).export(tmp_path / "m.onnx")
    with pytest.raises(LowfpError, match=r"no gradient rule for nn\.loop"):
        lowfp.Trainer(source(), "mse")


def test_an_iteration_stands_only_in_a_loop(tmp_path):
    graph = lowfp.Graph()
    graph.output("y", graph.input("x", [], "i64") + 1)
    text = re.sub(r"nn.constant value 1 ", "nn.iteration ", lowfp.compile(graph).ir("import"))
    (tmp_path / "m.mlir").write_text(text)
    with pytest.raises(LowfpError, match=r"stands only inside nn\.loop"):
        lowfp.compile(tmp_path / "m.mlir")


@pytest.mark.filterwarnings("ignore:the recipe quantizes no layer")
def test_verify_takes_experts_from_disk_in_a_loop():
    graph = lowfp.Graph()
    x, stack = graph.input("x", [8, 1, 64]), graph.weight("experts", normal(8, 64, 64) / 8)
    chosen = graph.input("chosen", [8], "i64")
    graph.output("y", graph.loop(3, [x], lambda _, h: [h @ stack.gather(chosen)])[0])
    model, feeds = lowfp.compile(graph, "int8", expert_memory=20_000), {"x": normal(8, 1, 64), "chosen": np.arange(8)}
    assert model.verify(feeds).ok
    model.run(feeds)
    assert model.expert_stats.requests - model.expert_stats.hits > 8


def test_a_carried_value_is_overwritten_only_where_nothing_reads_it_later():
    graph = lowfp.Graph()
    x = graph.input("x", [37, 37])

    def step(_, alone, turned, read_later, summed):
        return [
            alone * 0.5 + x.transpose(),
            turned.transpose() + turned,
            read_later + 1,
            summed - summed.mean(0),
            read_later.exp(),
        ]

    for number, result in enumerate(graph.loop(3, [x, x + 1, x + 2, x + 3], step)):
        graph.output(f"y{number}", result)
    assert_exact(graph, {"x": normal(37, 37)})
    main = lowfp.compile(graph).compilation.at("plan-memory").main
    (loop,) = main.all(nn.LoopOp)
    pairs = enumerate(zip(loop.yields[0].operands, loop.results, strict=True))
    # The mean is a kernel of its own, which runs first.
    assert [number for number, (new, old) in pairs if buffer_of(new) is old] == [0, 3]


def test_a_step_with_many_paths_to_its_result_compiles():
    graph = lowfp.Graph()

    def step(_, value):
        # Each line doubles the number of paths.
        for _ in range(40):
            value = value * 0.5 + value * 0.51
        return [value]

    graph.output("y", graph.loop(2, [graph.input("x", [5])], step)[0])
    assert_exact(graph, {"x": normal(5)})
