"""Exported models, tensors and gradients against PyTorch: `make test-torch`."""

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from helpers import assert_same_bits, normal, relative_error

import lowfp_compiler as lowfp

MODELS = ["microsoft/resnet-50", "google/vit-base-patch16-224", "distilbert/distilgpt2"]


class Logits(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        kind = transformers.AutoModelForCausalLM if "gpt" in name else transformers.AutoModelForImageClassification
        self.model = kind.from_pretrained(name)

    def forward(self, x):
        options = {"attention_mask": torch.ones_like(x), "use_cache": False} if x.ndim == 2 else {}
        return self.model(x, **options).logits


class Hidden(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, x):
        return self.encoder(x).last_hidden_state


def example(name, batch):
    return (
        np.random.default_rng(0).integers(0, 50000, (batch, 9 + batch)) if "gpt" in name else normal(batch, 3, 224, 224)
    )


def export(name, path, dynamo):
    module, axes = Logits(name).eval(), {0: "batch", 1: "tokens"} if "gpt" in name else {0: "batch"}
    dynamic = {"dynamic_shapes": {"x": axes}} if dynamo else {"dynamic_axes": {"x": axes}}
    torch.onnx.export(module, (torch.from_numpy(example(name, 2)),), path, input_names=["x"], dynamo=dynamo, **dynamic)
    return module


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_exported_models(name, dynamo, tmp_path):
    module = export(name, tmp_path / "m.onnx", dynamo)
    model = lowfp.compile(tmp_path / "m.onnx")
    general = model.compilation
    for batch in (1, 3):
        x = example(name, batch)
        expected = module(torch.from_numpy(x)).detach().numpy()
        error = np.abs(model(x) - expected).max() / np.abs(expected).max()
        print(f"{name}, batch {batch}: {error:.1e} of the output's scale")
        assert error < 1e-3
    assert model.compilation is general
    # The interpreter takes most of the time, and both files have the same layers.
    if dynamo:
        assert lowfp.compile(tmp_path / "m.onnx", "e4m3").verify({"x": example(name, 1)}).ok


@pytest.mark.filterwarnings("error:.attn has no effect")
@pytest.mark.parametrize("format, error", [("int8", 0.02), ("bf16", 0.005)])
def test_narrow_attention_in_a_pytorch_encoder(format, error):
    torch.manual_seed(0)
    config = transformers.BertConfig(hidden_size=96, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.1)
    hidden, x = Hidden(transformers.BertModel(config).encoder).eval(), torch.randn(2, 70, 96)
    expected, recipe = hidden(x).detach().numpy(), lowfp.Recipe(attention=format)
    model = lowfp.compile(torch.export.export(hidden, (x,)), recipe)
    assert model.ir("form-kernels").count("kernel attention") == 2 and model.verify().ok
    assert 1e-5 < relative_error(model(x.numpy()), expected) < error
    with torch.no_grad():
        found = torch.compile(hidden, backend="lowfp", options={"recipe": recipe})(x).numpy()
    assert 1e-5 < relative_error(found, expected) < error


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float32"])
def test_torch_tensors_come_through_dlpack(name):
    x = normal(4, 6).astype(getattr(ml_dtypes, name, name))
    tensor = torch.from_numpy(x.astype("f")).to(getattr(torch, name))
    assert_same_bits(lowfp.encode(tensor.T, "hif8"), lowfp.encode(x.T, "hif8"))


def test_torch_views_keep_their_values():
    graph = lowfp.Graph()
    graph.output("y", graph.input("x", ["n"]) + 0)
    model = lowfp.compile(graph)
    assert model(torch.tensor([1 + 2j]).conj().imag).tolist() == [-2]
    assert model(torch.nn.Parameter(torch.arange(4.0))[1::2]).tolist() == [1, 3]
    assert model(torch.tensor(3.0).expand(2)).tolist() == [3, 3]
    assert lowfp.decode(lowfp.encode(torch.tensor([1 + 2j]).conj().imag, "e4m3"), "e4m3").tolist() == [-2]


def test_gradients_and_adamw_steps_match_pytorch(tmp_path):
    torch.manual_seed(0)
    block = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, activation="gelu", batch_first=True)
    module = torch.nn.Sequential(torch.nn.Embedding(50, 32), block, torch.nn.Linear(32, 50))
    ids, labels = torch.randint(0, 50, (2, 3, 7))
    torch.onnx.export(module, (ids,), tmp_path / "m.onnx", input_names=["ids"], dynamo=True, optimize=False)
    trainer = lowfp.Trainer(tmp_path / "m.onnx", optimizer=lowfp.AdamW(0.01, epsilon=1e-4), clip_norm=0.5)
    optimizer, feeds = torch.optim.AdamW(module.parameters(), 0.01, eps=1e-4), {"ids": ids, "labels": labels}
    for _ in range(5):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(ids).flatten(0, 1), labels.flatten())
        loss.backward()
        gradients = trainer.gradients(feeds)
        assert gradients.keys() == dict(module.named_parameters()).keys()
        for name, parameter in module.named_parameters():
            assert relative_error(gradients[name], parameter.grad.numpy()) < 2e-5
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        optimizer.step()
        assert trainer.step(feeds).loss == pytest.approx(loss.item(), rel=1e-5)


def test_only_parameters_that_require_a_gradient_are_trained():
    class Shifted(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x + self.positions)

    module = Shifted(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
    module.register_buffer("positions", torch.arange(4.0))
    module[0].bias.requires_grad_(False)
    x = torch.ones(3, 4)
    trainer = lowfp.Trainer(torch.export.export(module, (x,)), "mse")
    assert trainer.gradients({"x": x, "targets": torch.zeros(3, 2)}).keys() == {"0.weight", "1.weight", "1.bias"}
