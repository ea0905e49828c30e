"""PyTorch modules, exported programs and `torch.compile`, against PyTorch's own results: `make test-torch`."""

import copy
import gc
import re
import subprocess
import sys
import weakref
from collections import OrderedDict, namedtuple
from pathlib import Path

import pytest
import torch
import torch_helpers
import transformers
from helpers import assert_same_bits
from torch import nn
from torch_helpers import Calls, assert_close, only, quantized, through_backend

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Override, Recipe
from lowfp_compiler.torch import backend

compiled, fresh_dynamo = torch_helpers.compiled, torch_helpers.fresh_dynamo
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
Pair = namedtuple("Pair", "low high")


def mlp():
    return nn.Sequential(OrderedDict(fc1=nn.Linear(8, 16), act=nn.ReLU(), fc2=nn.Linear(16, 4))).eval()


# Real models


@pytest.fixture(scope="module")
def encoder():
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    texts = ["Eight bits are enough.", "A cat sat.", "Narrow formats save memory and time.", "Yes", "It rains again."]
    batches = [tokenizer(texts[:count], padding=True, return_tensors="pt") for count in (2, 5, 4, 1)]
    return transformers.AutoModel.from_pretrained(ENCODER), batches


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=5)
    module = transformers.ResNetForImageClassification(config)
    module(torch.randn(4, 3, 32, 32))  # Moves batch norm's statistics away from 0 and 1.
    return module.eval(), [torch.randn(batch, 3, 32, 32) for batch in (2, 5, 3)]


def test_an_encoder_from_its_module(encoder, capfd):
    module, batches = encoder
    capfd.readouterr()
    shapes = {name: {0: "batch", 1: "tokens"} for name in batches[0]}
    model = lowfp.compile(module, example=batches[0], dynamic_shapes=shapes)
    assert capfd.readouterr() == ("", "")
    assert [port.name for port in model.inputs] == ["input_ids", "attention_mask", "token_type_ids"]
    for batch in batches:
        outputs, expected = model.run(batch), module(**batch)
        assert list(outputs) == ["last_hidden_state", "pooler_output"]
        for name in outputs:
            assert_close(outputs[name], expected[name])
    assert not model._graph.variants.needs and not model._graph.variants.has_special
    layers = set(re.findall(r'nn\.matmul .* at "?([^" ]+)"? :', model.ir("import")))
    linear = {path for path, each in module.named_modules() if isinstance(each, nn.Linear)}
    assert layers == linear | {f"encoder.layer.{n}.attention.self" for n in range(6)}
    assert model.ir("select-accumulator").count("nn.attention") == 6


def test_an_encoder_through_torch_compile(encoder, compiled):
    module, batches = encoder
    fast = through_backend(module, dynamic=True, recipe=Recipe(layers=[Override(weights="f16", match="*.query")]))
    rounded = copy.deepcopy(module)
    for layer in rounded.encoder.layer:
        layer.attention.self.query.weight.data = layer.attention.self.query.weight.data.half().float()
    for batch in batches[:3]:
        assert_close(fast(**batch).last_hidden_state, rounded(**batch).last_hidden_state)
    assert len(compiled) == 1 and not compiled[0]._graph.variants.needs and not compiled[0]._graph.variants.has_special
    assert [layer.match for layer in compiled[0].recipe.layers] == ["*.query"]


def test_a_cnn_from_its_module(resnet):
    module, images = resnet
    model = lowfp.compile(module, example=images[0], dynamic_shapes=({0: "batch"},))
    for x in (*images, images[0][:1]):
        assert_close(model.run({"pixel_values": x})["logits"], module(x).logits)
    assert model.ir("select-accumulator").count("nn.conv") == sum(isinstance(m, nn.Conv2d) for m in module.modules())
    assert not model._graph.variants.needs and not model._graph.variants.has_special


def test_a_cnn_through_torch_compile(resnet, compiled):
    module, images = resnet
    for x in images:
        assert_close(through_backend(module, dynamic=True)(x).logits, module(x).logits)
    assert len(compiled) == 1 and not compiled[0]._graph.variants.needs and not compiled[0]._graph.variants.has_special


# lowfp.compile


def test_an_exported_program_gives_the_same_bits_everywhere(tmp_path):
    module, x = mlp(), torch.randn(3, 8)
    program = torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    model = lowfp.compile(program, "e4m3+act", calibration=[{"input": x}, {"input": 2 * x[:2]}])
    assert quantized(model) == {"fc1", "fc2"} and model.verify().ok
    assert_close(model(x), module(x), 0.1)
    model.save(tmp_path / "m.lowfp")
    assert_same_bits(lowfp.load(tmp_path / "m.lowfp")(x[:2]), model(x[:2]))
    expected = through_backend(module, recipe="hif8", threads=1)(x).detach().numpy()
    assert_same_bits(lowfp.interpret(program, {"input": x}, "hif8")["output"], expected)


def tangle():
    def forward(self, x):
        x = self.fc10(self.tied(self.fc1(self.conv(x))))
        return self.again(self.block(x))

    module = Calls(forward, conv=nn.Conv1d(4, 4, 1), **{name: nn.Linear(8, 8) for name in ("fc1", "fc10", "tied")})
    module.block = nn.Sequential(nn.Linear(8, 8))
    module.tied.weight, module.again = module.fc1.weight, module.block[0]
    return module.eval()


@pytest.mark.parametrize(
    "patterns, layers",
    [(["fc1"], {"fc1"}), (["conv", "tied*"], {"conv", "tied"}), (["fc1.weight", "fc10"], {"fc1", "fc10"})],
)
def test_patterns_match_module_paths(patterns, layers, compiled):
    module, x = tangle(), torch.randn(2, 4, 8)
    model = lowfp.compile(module, only(*patterns), example=x)
    assert_same_bits(through_backend(module, recipe=only(*patterns))(x).detach().numpy(), model(x))
    assert quantized(model) == quantized(*compiled) == layers


def test_each_path_of_a_shared_module_names_it(compiled):
    module, x = tangle(), torch.randn(2, 4, 8)
    assert quantized(lowfp.compile(module, only("again"), example=x)) == {"again"}
    through_backend(module, recipe=only("again"))(x)
    assert quantized(*compiled) == {"block.0"}


def test_a_tied_head_is_stored_once():
    module = nn.Sequential(nn.Embedding(512, 64), nn.Linear(64, 512, bias=False))
    module[1].weight, ids = module[0].weight, torch.tensor([3, 500])
    model = lowfp.compile(module, example=ids)
    assert_close(model(ids), module(ids))
    assert model.weight_bytes < 1.1 * module[0].weight.nbytes


def test_inputs_and_outputs_have_forwards_names():
    class Nested(nn.Module):
        def __init__(self):
            super().__init__()
            self.X = nn.Parameter(torch.randn(6))

        def forward(self, X, times, more):
            low, high = (X * self.X).split(3, -1)
            return {"X": X * times - more["bias"], "none": None, "pair": Pair(low, high), "same": [X, X.unbind()[1]]}

    module, x, bias = Nested(), torch.randn(2, 6), torch.randn(2, 6)
    model = lowfp.compile(module, example=(x, 3, {"bias": x}))
    outputs, expected = model.run({"X": x, "more_bias": bias}), module(x, 3, {"bias": bias})
    assert list(outputs) == ["X", "pair_low", "pair_high", "same_0", "same_1"]
    for actual, wanted in zip(outputs.values(), [expected["X"], *expected["pair"], *expected["same"]], strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)])
def test_half_precision(dtype, tolerance):
    module = mlp().to(dtype)
    x = nn.Parameter(torch.randn(8, 3, dtype=dtype).T)
    assert_close(lowfp.compile(module, example=x)(x), module(x), tolerance)
    y = through_backend(module)(x)
    assert y.dtype == dtype
    assert_close(y, module(x), tolerance)


def test_a_compiled_model_keeps_its_own_weights():
    module, x = nn.Sequential(nn.Linear(8, 2**14), nn.Linear(2**14, 2)), torch.randn(2, 8)
    model, expected = lowfp.compile(module, example=x), module(x)
    for parameter in module.parameters():
        parameter.data.fill_(torch.nan)
    assert_close(model(x), expected)
    assert model.verify().ok


def attend(self, x):
    return nn.functional.scaled_dot_product_attention(x[None, None], x[None, None], x[None, None], dropout_p=0.5)


@pytest.mark.parametrize(
    "make, problem",
    [
        (lambda: nn.Sequential(nn.Dropout()), "random numbers.*eval"),
        (lambda: Calls(attend), "random numbers.*eval"),
        (lambda: nn.Sequential(nn.BatchNorm1d(8)), "(running_mean|num_batches_tracked).*eval"),
        (lambda: nn.Sequential(nn.InstanceNorm1d(3, track_running_stats=True)), "running_mean.*eval"),
    ],
)
def test_training_and_mutation_are_refused(make, problem):
    module, x = make(), torch.ones(3, 8)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(LowfpError, match=problem):
        lowfp.compile(module, example=x)
    with pytest.raises(LowfpError, match=problem):
        through_backend(module)(x)
    assert module.training and x.eq(1).all()
    assert all(torch.equal(before[name], tensor) for name, tensor in module.state_dict().items())


def test_bad_sources_are_refused(capfd):
    x = torch.ones(2, 8)
    for source, given, problem in [
        (mlp(), {}, "needs arguments"),
        (mlp(), {"dynamic_shapes": ({0: "n"},)}, "needs arguments"),
        (mlp(), {"example": x.numpy()}, "example is a tensor, .* not ndarray"),
        (mlp(), {"example": (x, x)}, "cannot export.*argument"),
        (mlp(), {"example": x, "dynamic_shapes": {"y": {0: "n"}}}, "cannot export.*dynamic_shapes"),
        (mlp().to("meta"), {"example": x.to("meta")}, "the weight 'fc1.weight' cannot be read"),
        (Calls(lambda self, x: x if x.sum() > 0 else -x), {"example": x}, "cannot export.*data-dependent"),
        (Calls(lambda self, x: x.add_(1) * 2), {"example": x}, "changes its input 'x' in place"),
        (Calls(lambda self, x: x.lgamma().cummax(0)[0]), {"example": x}, "unsupported ops: aten.cummax.*lgamma"),
        (torch.export.export(mlp(), (x,)), {"example": x}, "not ExportedProgram"),
    ]:
        with pytest.raises(LowfpError, match=problem):
            lowfp.compile(source, **given)
    assert capfd.readouterr() == ("", "")


def test_a_missing_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("lowfp_compiler.frontends.pytorch")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    with pytest.raises(LowfpError, match=r"onnx_ir is not installed.*\[torch\]"):
        lowfp.compile(mlp(), example=torch.ones(1, 8))


def test_other_models_do_not_import_torch():
    path = Path(__file__).parents[1] / "examples/digits.onnx"
    script = f"import sys, lowfp_compiler as l; l.compile({str(path)!r}); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


# torch.compile


def test_results_follow_the_weights(compiled):
    module, x = mlp(), torch.randn(3, 8)
    fast = through_backend(module)
    changes = [
        lambda: None,
        lambda: nn.init.normal_(module.fc1.weight),
        lambda: module.fc2.weight.data[1, :].add_(1),
        lambda: setattr(module.fc2, "bias", nn.Parameter(torch.randn(4))),
        lambda: module.load_state_dict(mlp().state_dict()),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert_close(fast(x), module(x))
        assert_close(fast(2 * x), module(2 * x))
        assert len(compiled) == count


def test_frozen_weights_are_followed_as_far_as_torch_counts_writes():
    module, x = mlp(), torch.randn(3, 8)
    fast = through_backend(module, frozen_weights=True)
    with torch.inference_mode():
        assert_close(fast(x), module(x))
        module.load_state_dict(mlp().state_dict())
        assert_close(fast(x), module(x))


def test_instances_share_a_graph_and_few_models_are_kept(compiled, monkeypatch):
    monkeypatch.setattr(backend, "MOST_MODELS", 2)
    modules, x = [mlp() for _ in range(3)], torch.randn(3, 8)
    for module in (*modules[:2], *modules):
        assert_close(through_backend(module)(x), module(x))
    models = list(map(weakref.ref, compiled))
    compiled.clear()
    gc.collect()
    assert [model() is not None for model in models] == [False, True, True]


def test_new_sizes_compile_nothing_once_they_are_dynamic(compiled):
    norm = nn.LayerNorm(8)

    def function(x, count):
        return norm(x).reshape(x.shape[0] * 2, 4)[:count] + count, x.shape[0] + count, x.argmax(-1), x > 0

    fast = through_backend(function)
    for rows, count in ((3, 2), (4, 3), (7, 5), (9, 4)):
        x = torch.randn(rows, 8)
        (y, total, best, signs), expected = fast(x, count), function(x, count)
        assert_close(y, expected[0])
        assert type(total) is int and total == expected[1]
        torch.testing.assert_close((best, signs), expected[2:])
    assert len(compiled) == 2 and not compiled[1]._graph.variants.needs and not compiled[1]._graph.variants.has_special


def test_numbers_that_change_give_the_right_result():
    fast, x = through_backend(lambda x, scale, shift: x * scale + shift, dynamic=True), torch.randn(3, 2)
    for scale, shift in ((0.5, 4), (0.25, 4), (0.25, -3)):
        assert_close(fast(x, scale, shift), x * scale + shift)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.up(x)
        torch._dynamo.graph_break()
        return self.down(x.relu())


@pytest.mark.filterwarnings("error:the recipe")
def test_patterns_keep_their_paths_across_graph_breaks(compiled):
    block, x = Block(), torch.randn(3, 8)
    module = Calls(lambda self, x: self.blocks(x).tanh(), blocks=nn.Sequential(block, copy.deepcopy(block)))
    with torch.no_grad():
        y = through_backend(module, recipe=only("blocks.1.up", "blocks.0.down.weight"))(x)
    assert len(compiled) > 3 and quantized(*compiled) == {"blocks.1.up", "blocks.0.down"}
    for layer in (module.blocks[1].up, module.blocks[0].down):
        weights = lowfp.quantize(layer.weight, "e4m3", block=(1, None))
        layer.weight.data = torch.from_numpy(weights.dequantize())
    assert_close(y, module(x))


def test_a_parameter_that_is_passed_in_is_an_input(compiled):
    module = mlp()
    for x in (nn.Parameter(torch.randn(3, 8)) for _ in range(2)):
        assert_close(through_backend(module)(x), module(x))
    assert len(compiled) == 1


def test_backward_fails():
    y = through_backend(mlp())(torch.randn(3, 8))
    with pytest.raises(LowfpError, match="for inference"):
        y.mul_(2).sum().backward()


@pytest.mark.parametrize(
    "given, problem",
    [
        ({"options": {"recipes": "e4m3"}}, "unknown option 'recipes'"),
        ({"options": {"recipe": "e4m9"}}, "e4m9"),
        ({"options": {"frozen_weights": "no"}}, "True or False"),
        ({"options": {"recipe": only("fc3")}}, "unknown layer pattern 'fc3'"),
        ({"mode": "max-autotune"}, "no mode"),
    ],
)
def test_bad_options_are_refused(given, problem):
    with torch._dynamo.config.patch(suppress_errors=True), pytest.raises(LowfpError, match=problem):
        torch.compile(mlp(), backend="lowfp", **given)(torch.ones(1, 8))


def test_the_manuals_examples(capsys):
    page = (Path(__file__).parents[1] / "docs/pytorch.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert "\nverified" in capsys.readouterr().out
