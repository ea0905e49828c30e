"""Checkpoints that compressed-tensors wrote, and gpt-oss's MXFP4 as transformers reads it: `make test-torch`."""

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from packed_layers import mxfp4, weights_of
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import lowfp_compiler as lowfp
from lowfp_compiler.lm.checkpoint.folder import read_checkpoint
from lowfp_compiler.lm.weights import CheckpointWeights

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
# Presets, with changes to their weights' settings. Each list has one for each projection.
INTEGERS = [
    ("W4A16", {}),
    ("W4A16_ASYM", {"group_size": 32}),
    ("W4A16_ASYM", {"strategy": "channel", "group_size": None}),
    ("W8A16", {}),
    ("W8A8", {}),
    ("W4A16", {"num_bits": 2}),
    ("W4A8", {}),
]
OTHERS = [
    ("MXFP4A16", {}),
    ("NVFP4A16", {}),
    ("MXFP8A16", {}),
    ("FP8_BLOCK", {}),
    ("FP8_DYNAMIC", {}),
    ("W8A8", {"symmetric": False}),
    ("W8A16", {"symmetric": False, "strategy": "tensor", "group_size": None}),
]


def calibrate(module):
    """Sets the scales from each block's extremes. The library leaves that step to its callers."""
    args, weight = module.quantization_scheme.weights, module.weight.data
    rows, groups = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.reshape(rows, len(weight) // rows, groups, -1)
    whole = None
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.data = whole = generate_gparam(weight.min(), weight.max())
    found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale=whole)
    for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
        if hasattr(module, name):
            getattr(module, name).data.copy_(values.reshape(getattr(module, name).shape))


def write(folder, presets):
    """Saves a one-layer Llama with a scheme for each projection, and returns it decompressed again."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, initializer_range=0.05, **sizes)
    model, groups = transformers.LlamaForCausalLM(config).eval(), {}
    for name, (preset, changes) in zip(PROJECTIONS, presets, strict=True):
        groups[name] = preset_name_to_scheme(preset, [f"re:.*{name}"]).model_dump()
        groups[name]["weights"] |= changes
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model


@pytest.mark.parametrize("presets", [INTEGERS, OTHERS], ids=["integers", "others"])
def test_folders_that_compressed_tensors_wrote(presets, tmp_path):
    model, graph = write(tmp_path, presets), lowfp.Graph()
    checkpoint = read_checkpoint(tmp_path)
    weights = CheckpointWeights(graph, checkpoint)
    expected = {name: module.weight.detach() for name, module in model.named_modules() if name.endswith(PROJECTIONS)}
    for name, values in expected.items():
        assert f"{name}.weight_scale" in weights
        graph.output(name, weights.matrix(name, *values.shape))
    for name in checkpoint.tensors:
        if "_proj." not in name:
            weights.take(name)
    weights.check_all_taken(())
    for name, found in lowfp.interpret(graph, {}).items():
        # The library gives some formats' values in bfloat16.
        tolerance = 2**-7 if expected[name].dtype == torch.bfloat16 else 0
        np.testing.assert_allclose(found, expected[name].float(), tolerance, err_msg=name)


def test_gpt_oss_experts_mean_what_they_do_to_transformers():
    parts = mxfp4(3 * 10, 96, names=("experts.w_blocks", "experts.w_scales"))[0]
    tensors, graph = {name: array.reshape(3, 10, *array.shape[1:]) for name, array in parts.items()}, lowfp.Graph()
    graph.output("w", weights_of(graph, tensors, {}).fused_stack("experts.w", 3, 10, 96, transposed=True).values)
    expected = convert_moe_packed_tensors(*map(torch.from_numpy, tensors.values()), dtype=torch.float32)
    np.testing.assert_array_equal(lowfp.interpret(graph, {})["w"], expected.transpose(1, 2))
