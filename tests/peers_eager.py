"""A module means what it means in eager PyTorch, through both entry points: `make test-torch`.

Dynamo has to see plain `assert` statements, hence: PYTEST_DONT_REWRITE
"""

import io
import math

import pytest
import torch
import torch_helpers
from torch import nn
from torch.nn import functional
from torch_helpers import Calls, assert_close, only, quantized, through_backend

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.torch.tensors import as_tensor

compiled, fresh_dynamo = torch_helpers.compiled, torch_helpers.fresh_dynamo
graph_break = torch._dynamo.graph_break


def of_function(function):
    return Calls(lambda self, x: function(x))


def through_module(module, x, **options):
    model = lowfp.compile(module, example=(x,), **options)

    def call(x):
        given = dict(zip((port.name for port in model.inputs), x if isinstance(x, list) else [x], strict=True))
        outputs = tuple(map(as_tensor, model.run(given).values()))
        return outputs if outputs[1:] else outputs[0]

    return call


@pytest.fixture(params=["module", "backend"])
def entry(request):
    """Compiles a module for an example."""
    return through_module if request.param == "module" else lambda module, x: through_backend(module)


def test_ops_that_the_exporter_gets_wrong(entry):
    def function(x):
        groups, zeros = torch.tensor([0, 0, 0, 1, 1]), x.new_zeros(2)
        return (
            zeros.scatter_reduce(0, groups, x, "mean", include_self=False),
            x[1:].as_strided((2, 2), (1, 1)),
            x[1:].as_strided((2,), (2,), 2),
            (x.long() + 2**40).div(3, rounding_mode="floor"),
            (x * 1e-9).log1p() * 1e9,
            (x * 1e-9).expm1() * 1e9,
            functional.logsigmoid(-20 * x),
            torch.logaddexp(20 * x, -x),
            x.half() / 2**16,
            x.half().sum(dtype=torch.float32),
            x.half().sum(),
            x.half().abs(),
            x.roll(7),
            (-x).byte(),
            (x.double() * 0.1).clamp_min(0.3) - x.double().clamp_min(3) / 10 + 1e-9,
            x.view(torch.int32),
            (x / 4).erfc(),
        )

    x = torch.tensor([2.0, 4, 9, 10, 20])
    results = entry(of_function(function), x)(x)
    assert results[0].tolist() == [5, 15]
    torch.testing.assert_close(results, function(x), rtol=1e-5, atol=0)


def test_as_strided_beyond_a_view_is_refused(entry):
    x = torch.arange(6.0)
    with pytest.raises(LowfpError, match=r"aten.as_strided is not supported"):
        entry(of_function(lambda x: x[2:].as_strided((2,), (1,), 0) + 1), x)(x)


def test_a_query_that_sees_no_key_gives_zeros(entry):
    seen = torch.ones(4, 4, dtype=torch.bool).tril() & torch.tensor([False, False, True, True])
    masks = seen, torch.where(seen, 0, -math.inf)

    def attend(x):
        return tuple(functional.scaled_dot_product_attention(x, x, x, mask) for mask in masks)

    x = torch.randn(1, 2, 4, 8)
    results = entry(of_function(attend), x)(x)
    assert all(result[:, :, :2].eq(0).all() for result in results)
    torch.testing.assert_close(results, attend(x))


def test_attention_is_still_one_kernel():
    x, seen = torch.randn(1, 2, 4, 8), torch.ones(4, 4, dtype=torch.bool).tril()
    model = lowfp.compile(of_function(lambda x: functional.scaled_dot_product_attention(x, x, x, seen)), example=x)
    assert any(kernel.count("scaled_matmul") == 2 for kernel in model.ir("form-kernels").split("nn.graph"))


def test_what_eager_raises_for_is_an_error(entry):
    def forward(self, inputs):
        x, ids, places, classes, divisor = inputs
        assert (x > 0).all(), "x must be positive"
        return self.table(ids), x.gather(0, places), functional.one_hot(classes, 3), classes // divisor

    module, good = (
        Calls(forward, table=nn.Embedding(4, 2)),
        [torch.ones(2), *(torch.tensor([1, 2]) - 1 for _ in range(3)), torch.tensor(2)],
    )
    fast = entry(module, good)
    torch.testing.assert_close(fast(good), module(good))
    problems = "x must be positive", "table.*negative", "negative", "index 3 is out of range", "divided by zero"
    for position, (value, problem) in enumerate(zip((-1, -1, -1, 3, 0), problems, strict=True)):
        bad = [torch.full_like(x, value) if at == position else x for at, x in enumerate(good)]
        with pytest.raises((AssertionError, IndexError, RuntimeError)):
            module(bad)
        with pytest.raises(LowfpError, match=problem):
            fast(bad)


def test_an_assertion_fires_in_a_piece_that_computes_nothing():
    def function(x):
        assert (x > 0).all()
        graph_break()
        return x + 1

    with pytest.raises(LowfpError, match="assertion failed"):
        through_backend(function)(-torch.ones(2))


@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast(entry, is_inside):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.layers(x)

    layers, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)), torch.randn(3, 8)
    module = Calls(forward, layers=layers) if is_inside else layers
    with torch.autocast("cpu", torch.bfloat16, enabled=not is_inside):
        y, expected = entry(module, x)(x), module(x)
    assert y.dtype == expected.dtype == torch.bfloat16
    assert_close(y, expected, 2**-6)


# Guards on sizes


def branching(holds):
    return of_function(lambda x: x * 2 if holds(x.shape[0]) else x + 100)


@pytest.mark.parametrize(
    "holds, good, bad",
    [
        (lambda n: n > 1, (2, 9), (1,)),
        (lambda n: n % 2 == 0, (2, 10), (1, 7)),
        (lambda n: n != 7, (1, 8), (7,)),
        (lambda n: 4 < n <= 9, (5, 9), (4, 10)),
    ],
)
def test_sizes_that_take_another_branch_are_refused(holds, good, bad, tmp_path):
    module = branching(holds)
    model = lowfp.compile(module, example=torch.zeros(6, 2), dynamic_shapes=({0: "rows"},))
    model.save(tmp_path / "m.lowfp")
    for each in (model, lowfp.load(tmp_path / "m.lowfp")):
        for rows in good:
            assert_close(each(torch.ones(rows, 2)), module(torch.ones(rows, 2)))
        for rows in bad:
            with pytest.raises(LowfpError, match=r"traced for .*rows"):
                each(torch.ones(rows, 2))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_program_keeps_its_guards_in_a_file():
    shapes, file = ({0: torch.export.Dim.DYNAMIC},), io.BytesIO()
    program = torch.export.export(branching(lambda n: n % 2 == 0), (torch.ones(6, 2),), dynamic_shapes=shapes)
    torch.export.save(program, file)
    for model in map(lowfp.compile, (program, torch.export.load(io.BytesIO(file.getvalue())))):
        assert model(torch.ones(4, 2)).tolist() == [[2, 2]] * 4
        with pytest.raises(LowfpError, match="traced for"):
            model(torch.ones(5, 2))


def test_a_shortcut_for_a_size_of_one_does_not_refuse_it():
    module = of_function(lambda x: x.softmax(0) if x.shape[0] > 1 else torch.ones_like(x))
    assert lowfp.compile(module, example=torch.zeros(3), dynamic_shapes=({0: "n"},))([5.0]).tolist() == [1]


def test_a_decomposition_holds_for_every_size():
    module = of_function(
        lambda x: (
            functional.adaptive_avg_pool1d(x, 2),
            x.roll(5, 1),
            functional.interpolate(x[None], scale_factor=0.7),
        )
    )
    model = through_module(module, torch.ones(2, 6), dynamic_shapes=({1: "n"},))
    fast = through_backend(module, dynamic=True)
    for x in (torch.randn(2, n) for n in (6, 7, 3, 90)):
        torch.testing.assert_close((model(x), fast(x)), (module(x), module(x)))


# Graph breaks


@torch.compiler.disable
def zero_two(y):
    y[:2] = 0


def written_outside(x):
    y = x + 1
    zero_two(y[:3])
    return y * 2


def written_after_a_break(x):
    y = x + 1
    graph_break()
    y += x
    x[0].mul_(2)
    return y


def viewed_after_a_break(x):
    y, z = (x + 1).T, x.T.sin()
    graph_break()
    return y.T.view(-1), z, x[1:, ::2], x.sum(0).expand(2, -1)


def written_through_an_alias(x):
    y = x + 1
    row = y[1]
    graph_break()
    row += y[0]
    return y * 2, row


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function", [written_outside, written_after_a_break, viewed_after_a_break, written_through_an_alias]
)
def test_aliases_and_strides_hold_across_graph_breaks(function, dynamic):
    fast = through_backend(function, dynamic)
    for rows in (4, 5) if dynamic else (4,):
        whole = torch.randn(rows + 1, 3)
        twin = whole.clone()
        torch.testing.assert_close(fast(whole[1:]), function(twin[1:]), check_stride=True)
        torch.testing.assert_close(whole, twin)


def test_a_write_in_grad_mode_still_has_no_backward():
    y = through_backend(written_after_a_break)(nn.Linear(3, 3)(torch.ones(2, 3)))
    with pytest.raises(LowfpError, match="for inference"):
        y.sum().backward()


# torch.compile


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_transformer_encoder_in_eval_mode(norm_first, compiled):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first, activation="gelu")
    module, x = nn.TransformerEncoder(layer, 1, enable_nested_tensor=not norm_first).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False] * 3, [False, False, True]])
    with torch.no_grad():
        through_backend(module, recipe=only("*.linear1", "layers.0.self_attn"))(x)
        assert quantized(*compiled) == {"layers.0.linear1", "layers.0.self_attn"}
        for masks in ({}, {"src_key_padding_mask": padding}, {"mask": torch.ones(3, 3, dtype=torch.bool).triu(1)}):
            assert_close(through_backend(module)(x, **masks)[~padding], module(x, **masks)[~padding])


def test_multi_head_attention_in_eval_mode():
    module, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False] * 3, [False, False, True]])
    with torch.no_grad():
        torch.testing.assert_close(through_backend(module)(x, x, x, padding), module(x, x, x, padding))


def test_no_recipe_is_left_to_pytorch(compiled):
    module, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(3, 8)
    for count in range(1, 11):
        y = through_backend(module, recipe=only("0" + "*" * count))(x)
        assert len(compiled) == count and not torch.equal(y, module(x))


def test_going_over_a_users_own_limit_is_an_error(monkeypatch):
    monkeypatch.setattr(torch._dynamo.config._config["fail_on_recompile_limit_hit"], "default", False)
    fast = through_backend(lambda x: x + 1, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1), pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        fast(torch.ones(1)), fast(torch.ones(2))


def test_each_compile_reads_its_options(compiled):
    module, options = nn.Sequential(nn.Linear(8, 8)), {}
    for options["recipe"] in ("e4m3", "e5m2"):
        torch.compile(module, backend="lowfp", options=options)(torch.ones(1, 8))
    assert [model.recipe.weights.element.name for model in compiled] == ["e4m3", "e5m2"]


def test_each_compile_reads_its_recipe_file(tmp_path):
    module, x, path, fast = nn.Sequential(nn.Linear(8, 8)), torch.randn(3, 8), tmp_path / "r.toml", {}
    for format in ("e4m3", "e5m2"):
        path.write_text(f'weights = "{format}"')
        fast[format] = through_backend(module, recipe=str(path))
        fast[format](x)
    for format, each in fast.items():
        assert torch.equal(each(x), through_backend(module, recipe=lowfp.Recipe(weights=format))(x))


def test_a_graph_with_no_inputs():
    assert through_backend(lambda: torch.arange(3.0) + 1)().tolist() == [1, 2, 3]


@pytest.mark.filterwarnings("error:.*compiled anew")
def test_torch_cond_is_compiled_once():
    module = of_function(lambda x: torch.cond(x.sum() > 0, lambda x: x.cos(), lambda x: x @ x, (x,)))
    model = through_module(module, torch.ones(3, 3))
    for x in (torch.ones(3, 3), -torch.ones(3, 3)):
        torch.testing.assert_close(model(x), module(x))
