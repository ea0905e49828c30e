"""PyTorch's recurrent layers, its ops whose sizes data decides, and CNNs in training mode: `make test-torch`."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import lowfp_compiler as lowfp
from lowfp_compiler.driver.compilation import Compilation


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assert_as_eager(model, module, *inputs):
    expected = torch.utils._pytree.tree_leaves(module(*inputs))
    found = model.run(dict(zip((port.name for port in model.inputs), inputs, strict=True))).values()
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs.detach(), atol=2e-5)


LAYERS = {
    "lstm": lambda: nn.LSTM(12, 20, 2, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(12, 20, 2, bias=False),
    "rnn": lambda: nn.RNN(12, 20, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_takes_any_length(name):
    torch.manual_seed(0)
    module = LAYERS[name]().eval()
    model = lowfp.compile(module, example=(torch.randn(5, 3, 12),), dynamic_shapes=({0: "first", 1: "second"},))
    assert "nn.loop" in model.ir()
    for shape in ((5, 3), (2, 17)):
        assert_as_eager(model, module, torch.randn(*shape, 12))


def with_doubled_positives(x):
    y = x.clone()
    y[x > 0] = x[x > 0] * 2
    return y


FUNCTIONS = {
    "mask": lambda x: x[x > 0],
    "rows": lambda x: x[x[:, 0] > 0].softmax(1).sum(0),
    "nonzero": lambda x: (x > 1).nonzero(),
    "unique": lambda x: torch.unique(x.round(), return_inverse=True, return_counts=True),
    "written": with_doubled_positives,
    "counted": lambda x: torch.arange((x > 0).sum().item()),
    "warped": lambda x: functional.grid_sample(x[None, None], x.reshape(1, 3, 5, 2), align_corners=False),
    "spectrum": lambda x: torch.view_as_real(torch.fft.rfft(x)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_compile_serves_all_values(name, monkeypatch):
    torch.manual_seed(0)
    module = Function(FUNCTIONS[name])
    model = lowfp.compile(module, example=(torch.randn(6, 5),))
    monkeypatch.setattr(Compilation, "__init__", None)
    for x in (torch.randn(6, 5), torch.randn(6, 5) + 1, -torch.ones(6, 5)):
        assert_as_eager(model, module, x)


def test_the_backend_runs_a_recurrent_layer_and_a_mask():
    layer, x = nn.GRU(4, 8).eval(), torch.randn(5, 2, 4)
    module = Function(lambda x: (y := layer(x)[0])[y > 0])
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(module, backend="lowfp")(x), module(x))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_an_embedding_bag(mode):
    module = nn.EmbeddingBag(30, 8, mode=mode, padding_idx=2)
    inputs = torch.tensor([1, 2, 4, 5, 4, 3, 2, 29]), torch.tensor([0, 3, 3, 6])
    assert_as_eager(lowfp.compile(module, example=inputs), module, *inputs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(8, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=4), nn.BatchNorm2d(16, affine=False)),
        )
        self.shortcut = nn.Conv2d(8, 16, 1, 2)

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def resnet(*extra):
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.ConvTranspose2d(16, 4, 3, 2), nn.AvgPool2d(2), *extra, nn.Flatten(), nn.Linear(36, 5)
    return nn.Sequential(*stem, Block(), *head)


def batch_of(seed):
    generator = torch.Generator().manual_seed(seed)
    return {"input": torch.randn(6, 3, 11, 12, generator=generator), "labels": torch.arange(6) % 5}


def test_a_resnet_trains_as_in_pytorch():
    module = resnet()
    program = torch.export.export(copy.deepcopy(module), (batch_of(0)["input"],))
    trainer = lowfp.Trainer(program, optimizer=lowfp.SGD(0.1))
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    for batch in map(batch_of, range(3)):
        optimizer.zero_grad()
        functional.cross_entropy(module(batch["input"]), batch["labels"]).backward()
        gradients = trainer.gradients(batch)
        for name, parameter in module.named_parameters():
            np.testing.assert_allclose(gradients[name], parameter.grad, atol=3e-6, err_msg=name)
        optimizer.step()
        trainer.step(batch)
    # The running statistics show in evaluation mode.
    assert_as_eager(lowfp.compile(trainer.graph()), module.eval(), batch_of(9)["input"])


def test_logcumsumexp_is_a_loop_and_still_trains():
    class Running(nn.Linear):
        def forward(self, input):
            return super().forward(input).logcumsumexp(-1)

    module, x, labels = Running(4, 5), torch.randn(6, 4) * 20, torch.arange(6) % 5
    program = torch.export.export(module, (x,))
    model = lowfp.compile(program)
    assert "nn.loop" in model.ir("import")
    assert_as_eager(model, module, x)
    gradients = lowfp.Trainer(program).gradients({"input": x, "labels": labels})
    functional.cross_entropy(module(x), labels).backward()
    np.testing.assert_allclose(gradients["weight"], module.weight.grad, atol=1e-5)


def test_dropout_draws_in_each_step_and_not_after_training(tmp_path):
    module, batch = resnet(nn.Dropout(0.5), nn.Dropout2d(0.2)), batch_of(0)
    trainer = lowfp.Trainer(torch.export.export(copy.deepcopy(module), (batch["input"],)), recipe="hif8")
    trainer.save(tmp_path / "start.lowfp")
    losses = [trainer.step(batch, learning_rate=0).loss for _ in range(3)]
    resumed = lowfp.Trainer.resume(tmp_path / "start.lowfp")
    assert len(set(losses)) == 3 and losses == [resumed.step(batch, learning_rate=0).loss for _ in range(3)]
    assert trainer.verify(batch).ok
    assert_as_eager(lowfp.compile(tmp_path / "start.lowfp"), module.eval(), batch["input"])
