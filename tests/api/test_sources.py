"""What `compile` takes as a model, apart from PyTorch's objects."""

import pytest
from helpers import assert_same_bits, mlp

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_onnx_as_bytes(kind):
    content, model = kind(mlp().SerializeToString()), lowfp.compile(mlp(), "e4m3")
    feeds = model.sample_inputs()
    assert_same_bits(lowfp.compile(content, "e4m3")(**feeds), model(**feeds))
    assert_same_bits(*lowfp.interpret(content, feeds, "e4m3").values(), model(**feeds))


@pytest.mark.parametrize(
    "source, given, problem",
    [
        (b"", {}, "no graph"),
        (b"examples/digits.onnx", {}, "not an ONNX model"),
        (mlp().SerializeToString()[:-100], {}, "cut short"),
        ("model.pt2", {}, "torch.export.load"),
        (mlp(), {"example": (1,)}, "for tracing a torch.nn.Module, not ModelProto"),
        ("model.onnx", {"dynamic_shapes": {}}, "for tracing a torch.nn.Module, not str"),
    ],
    ids=["empty", "a path as bytes", "cut short", "pt2", "example", "dynamic_shapes"],
)
def test_bad_sources_are_refused(source, given, problem):
    with pytest.raises(LowfpError, match=problem):
        lowfp.compile(source, **given)
