"""Real models against PyTorch and transformers. Slow, so `make test` leaves it to `make test-torch`."""

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from helpers import assert_same_bits, normal, relative_error

import lowfp_compiler as lowfp

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = ["microsoft/resnet-50", "google/vit-base-patch16-224", "distilbert/distilgpt2"]


class Logits(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        kind = transformers.AutoModelForCausalLM if "gpt" in name else transformers.AutoModelForImageClassification
        self.model = kind.from_pretrained(name)

    def forward(self, x):
        options = {"attention_mask": torch.ones_like(x), "use_cache": False} if x.ndim == 2 else {}
        return self.model(x, **options).logits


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
    assert lowfp.compile(tmp_path / "m.onnx", "e4m3").verify({"x": example(name, 1)}).ok


def test_smollm_gives_the_same_greedy_tokens():
    lm, tokenizer = lowfp.compile_lm(f"hf:{SMOLLM}"), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    for question in ("Explain FP8 in one sentence.", "Write a short story about a lighthouse."):
        messages = [{"role": "user", "content": question}]
        ids = lm.text.chat(messages)
        assert ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected = reference.generate(torch.tensor([ids]), max_new_tokens=64, do_sample=False)[0, len(ids) :].tolist()
        assert list(lm.generate(ids)) == [token for token in expected if token not in lm.end_tokens]


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    "kind, changes",
    [
        ("Qwen2", {}),
        ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
        ("Llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_theta": 500.0, **LLAMA3}}),
        ("Llama", {"rope_parameters": {"rope_theta": 500.0, "rope_type": "linear", "factor": 2.0}}),
    ],
)
def test_small_random_models_give_the_same_logits(kind, changes, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 200, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(vocab_size=500, num_hidden_layers=2, **sizes, **changes)
    reference, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(500, (1, 50))
    for parameter in reference.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    reference.save_pretrained(tmp_path, max_shard_size="300KB")
    np.testing.assert_allclose(lowfp.compile_lm(tmp_path).logits(ids[0]), reference(ids).logits[0].detach(), atol=1e-4)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float32"])
def test_torch_tensors_come_through_dlpack(name):
    x = normal(4, 6).astype(getattr(ml_dtypes, name, name))
    tensor = torch.from_numpy(x.astype("f")).to(getattr(torch, name))
    assert_same_bits(lowfp.encode(tensor.T, "hif8"), lowfp.encode(x.T, "hif8"))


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
