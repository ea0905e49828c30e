"""`fake_quantize`, against PyTorch's own rounding and autograd."""

import pytest
import torch

import lowfp_compiler as lowfp
from lowfp_compiler.torch import fake_quantize


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_it_rounds_as_pytorch_does_and_the_gradient_passes_through(dtype):
    x = torch.randn(7, 33, generator=torch.Generator().manual_seed(0)).to(dtype).T.requires_grad_()
    y = fake_quantize(x, "e4m3", scale=torch.tensor(0.25))
    assert y.dtype == dtype and torch.equal(y, (x * 4).float().to(torch.float8_e4m3fn).to(dtype) / 4)
    y.backward(x.detach())
    assert torch.equal(x.grad, x.detach())
    integers = torch.fake_quantize_per_tensor_affine(x.float(), 2**-4, 0, -128, 127)
    assert torch.equal(fake_quantize(x, "int8", scale=2**-4).float(), integers)


def test_a_format_of_ones_own_can_be_trained_with():
    torch.manual_seed(0)
    taper, x, ideal = lowfp.TaperedFormat({-3: 1, 0: 3, 2: 2}, bits=6), torch.randn(256, 32), torch.randn(32, 4)
    weights = torch.zeros(32, 4, requires_grad=True)
    optimizer, losses = torch.optim.SGD([weights], lr=0.5), []
    forward = torch.compile(lambda w: x @ fake_quantize(w, taper, (16, 1)), backend="eager")
    for _ in range(60):
        losses.append((forward(weights) - x @ ideal).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 200
    with pytest.raises(lowfp.LowfpError, match="tensor of floats"):
        fake_quantize(torch.arange(3), taper)
