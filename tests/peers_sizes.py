"""What PyTorch's default exporter writes for free sizes, against onnxruntime: `make test-torch`."""

import pytest
import torch
import transformers
from helpers import normal
from sizes import assert_general
from torch.nn import functional


class Function(torch.nn.Module):
    def __init__(self, function, model=None):
        super().__init__()
        self.function, self.model = function, model

    def forward(self, x):
        return self.function(x)


def exported(module, shape, free_axes, path):
    shapes = (dict.fromkeys(free_axes, torch.export.Dim.DYNAMIC),)
    torch.onnx.export(module.eval(), (torch.randn(shape),), path, dynamic_shapes=shapes, verbose=False)
    return str(path)


def small_forms(x):
    pooled, cropped, column = functional.avg_pool1d(x, 3, 2), x, x[..., :1]
    for _ in range(8):
        cropped = cropped[..., 1:-1]
    counted, resized = pooled + torch.arange(pooled.shape[-1]), functional.interpolate(x, size=pooled.shape[-1])
    return x - column, functional.pad(column, (1, 2)) - column, counted, resized, cropped


def test_small_forms(tmp_path):
    path = exported(Function(small_forms), (2, 3, 40), [2], tmp_path / "m.onnx")
    assert_general(path, [{"x": normal(2, 3, n)} for n in (3, 4, 16, 17, 18, 19, 40, 101)], tmp_path)


def test_wav2vec2(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes, conv_dim=[8] * 7))
    path = exported(Function(lambda x: model(x).logits, model), (2, 4000), [0, 1], tmp_path / "m.onnx")
    shapes = (1, 400), (1, 1601), (2, 4000), (3, 7777), (1, 16000)
    assert_general(path, [{"x": normal(*shape)} for shape in shapes], tmp_path, 1e-4)


@pytest.mark.filterwarnings("ignore")
def test_detr(tmp_path):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, **sizes))
    path = exported(Function(lambda x: model(x).logits, model), (2, 3, 128, 160), [0, 2, 3], tmp_path / "m.onnx")
    shapes = (1, 65, 65), (2, 128, 160), (1, 97, 201), (1, 224, 66), (3, 100, 100)
    assert_general(path, [{"x": normal(batch, 3, *size)} for batch, *size in shapes], tmp_path, 1e-4)
