"""What the tests of the PyTorch front end and backend share."""

import functools
import re
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch._export import utils

import lowfp_compiler as lowfp
from lowfp_compiler import Override, Recipe
from lowfp_compiler.torch import backend

_composite_ops = functools.cache(utils._collect_all_valid_cia_ops)


@contextmanager
def cheap_exports():
    """torch lists its composite ops anew for each export, which takes longer than a small export does."""
    with ExitStack() as stack:
        for module in (torch.export.exported_program, torch.export.decomp_utils):
            stack.enter_context(mock.patch.object(module, "_collect_all_valid_cia_ops", _composite_ops))
        stack.enter_context(mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True))
        yield


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()
    with cheap_exports():
        yield


@pytest.fixture
def compiled(monkeypatch):
    """The models that the backend compiles."""
    models = []
    monkeypatch.setattr(backend, "compile", lambda *given: models.append(lowfp.compile(*given)) or models[-1])
    return models


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = (
        x.detach().double().numpy() if torch.is_tensor(x) else np.float64(x) for x in (actual, expected)
    )
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def quantized(*models):
    """The layers that have something quantized."""
    text = "".join(model.ir("apply-recipe") for model in models)
    return set(re.findall(r'lowfp\.quantize .* at "?([^" ]+)"? :', text))


def only(*patterns):
    return Recipe(layers=[Override(weights="e4m3", match=pattern) for pattern in patterns])


def through_backend(module, dynamic=None, **options):
    return torch.compile(module, backend="lowfp", dynamic=dynamic, options=options)


class Calls(nn.Module):
    """Runs `function(self, x)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)
