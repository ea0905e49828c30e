"""Quantized checkpoints: each layout's values, what the matmul sees of it, stacks of experts, and refusals."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from checkpoints import _quantize_layer, random_checkpoint, reference_logits, write_checkpoint
from helpers import assert_same_bits, normal, relative_error
from packed_layers import awq, compressed, gptq, modelopt_block, mxfp4, named, schemes, weights_of

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.api.model import Model
from lowfp_compiler.files.tensor_file import read_tensors
from lowfp_compiler.model.settings import CompileSettings

# The last group, the last panel and the last word along each axis are partial.
N, K = 70, 84
COMPRESSED = schemes({"num_bits": 4, "group_size": 32}, {"num_bits": 8}, {"num_bits": 2})
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": {"+:a": {"bits": 8}, "+:b": {"bits": 2}}}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 32}
# Each has a writer, its settings, and the type of the weights that the matmul takes.
LAYERS = {
    "w4a16": (compressed, COMPRESSED, "int4, block = [32, 1], scale = f16"),
    "w4a16-zeros": (partial(compressed, zeros="packed"), COMPRESSED, "int4, block = [32, 1], scale = f16, zero-point"),
    "w4a16-plain-zeros": (
        partial(compressed, zeros="plain", group=None),
        COMPRESSED,
        "int4, block = [*, 1], scale = f16, zero-point",
    ),
    "w4a16-act-order": (partial(compressed, order="shuffled"), COMPRESSED, "int4, block = [32, 1], scale = f16"),
    "w8a16": (
        partial(compressed, bits=8, zeros="packed"),
        COMPRESSED,
        "int8, block = [32, 1], scale = f16, zero-point",
    ),
    "w2a16": (partial(compressed, bits=2), COMPRESSED, "int2, block = [32, 1], scale = f16"),
    "w8a8": (
        partial(compressed, bits=8, group=None, zeros="plain", packed=False),
        COMPRESSED,
        "int8, block = [*, 1], scale = f16, zero-point",
    ),
    "mxfp4": (mxfp4, COMPRESSED, "e2m1, block = [32, 1], scale = e8m0"),
    "gptq": (gptq, GPTQ, "uint4, block = [32, 1], scale = f16, zero-point"),
    "gptq-symmetric": (partial(gptq, symmetric=True), GPTQ, "int4, block = [32, 1], scale = f16"),
    "gptq-act-order": (partial(gptq, order="shuffled"), GPTQ, "uint4, block = [32, 1], scale = f16, zero-point"),
    "gptq-uneven": (partial(gptq, order="uneven"), GPTQ, "uint4, block = [1, 1], scale = f16, zero-point"),
    "gptq-v2-8": (
        partial(gptq, bits=8, group=None, version=2),
        GPTQ | {"checkpoint_format": "gptq_v2"},
        "uint8, block = [*, 1], scale = f16, zero-point",
    ),
    "gptq-2": (partial(gptq, bits=2), GPTQ, "uint2, block = [32, 1], scale = f16, zero-point"),
    "awq": (awq, AWQ, "uint4, block = [32, 1], scale = f16, zero-point"),
    "modelopt-block": (partial(modelopt_block, block=32), MODELOPT, "e4m3, block = [32, 32], scale = f32"),
    "modelopt-mxfp4": (
        partial(mxfp4, names=("weight", "weight_scale")),
        MODELOPT,
        "e2m1, block = [32, 1], scale = e8m0",
    ),
}


def products(names):
    """A graph with a linear layer in each of these layouts, and each one's weights."""
    graph, values = lowfp.Graph(), {}
    x = graph.input("x", [K, K])
    for name in names:
        write, table, _ = LAYERS[name]
        parts, values[name] = write(N, K)
        weights = weights_of(graph, named(name, parts), table)
        with graph.layer(name):
            graph.output(name, weights.linear(name, x, N))
        weights.check_all_taken(())
    return graph, values


def matrix_of(parts, table, texts=None, shape=(N, K)):
    graph = lowfp.Graph()
    weights = weights_of(graph, named("layer", parts), table, texts)
    graph.output("w", weights.matrix("layer", *shape))
    weights.check_all_taken(())
    return lowfp.interpret(graph, {})["w"]


def test_each_layout_gives_its_values_exactly():
    graph, values = products(LAYERS)
    for name, found in lowfp.interpret(graph, {"x": np.eye(K, dtype="f")}).items():
        np.testing.assert_array_equal(found.T, values[name], name)


def test_the_matmul_takes_the_codes():
    text = Model(products(LAYERS)[0], CompileSettings(None), 1, lazy=True).ir("fuse-scales")
    types = dict(re.findall(r"(%\d+) = .* : !lowfp.tensor<\d+x\d+x(.*)>", text))
    operands = re.findall(r"lowfp.scaled_matmul %\d+, (%\d+)", text)
    assert [types[operand] for operand in operands] == [layer[2] for layer in LAYERS.values()]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:the recipe quantizes")
def test_integer_kernels_run_on_the_stored_codes():
    graph, values = products(["w4a16-zeros", "w8a8", "mxfp4", "gptq-act-order", "awq"])
    model, feeds = lowfp.compile(graph, "int4+int8"), {"x": normal(K, K)}
    assert model.ir().count("accumulate i32") == len(values)
    expected = lowfp.interpret(graph, feeds, "int4+int8")
    for name, found in model.run(feeds).items():
        assert_same_bits(found, expected[name])
        assert relative_error(found, feeds["x"] @ values[name].T) < 0.01


def test_layers_that_the_libraries_wrote():
    """The fixture has each layer's tensors, its library's own dequantization as `values`, and its settings.

    They come from AutoGPTQ 0.7.1, GPTQModel 7.7.0, AutoAWQ 0.2.9, compressed-tensors 0.12.2 and ModelOpt 0.49.0.
    """
    tensors, tables = read_tensors(Path(__file__).parents[1] / "fixtures/layouts.safetensors")
    assert len(tables) == 10
    for layer, table in tables.items():
        parts = {name.partition(".")[2]: array for name, array in tensors.items() if name.startswith(f"{layer}.")}
        values = parts.pop("values").astype("f")
        np.testing.assert_array_equal(matrix_of(parts, json.loads(table), shape=values.shape), values, layer)


@pytest.mark.long
def test_a_checkpoint_that_mixes_layouts(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 96, "num_attention_heads": 2, "head_dim": 48}
    config, plain = random_checkpoint(num_hidden_layers=1, **sizes)
    writers = [partial(gptq, order="shuffled"), awq, compressed, mxfp4, partial(compressed, bits=8, packed=False)]
    layers = [name.removesuffix(".weight") for name in plain if name.endswith("proj.weight")]
    stored = dict(plain)
    for layer, write in [*zip(layers, writers, strict=False), ("model.embed_tokens", compressed), ("lm_head", gptq)]:
        parts, plain[f"{layer}.weight"] = write(*stored.pop(f"{layer}.weight").shape)
        stored |= named(layer, parts)
    stored[f"{layers[0]}.bias"] = np.zeros(96, np.float16)
    lm, ids = lowfp.compile_lm(write_checkpoint(tmp_path, config | {"quantization_config": GPTQ}, stored)), range(9)
    np.testing.assert_allclose(lm.logits(ids), reference_logits(config, plain, ids), atol=1e-4)


def test_stacks_of_experts():
    graph, expected = lowfp.Graph(), {}
    for name, (write, table, _) in LAYERS.items():
        layers, experts = [f"{name}.{n}.up" for n in range(3)], [write(N, K, seed=n) for n in range(3)]
        tensors = {
            key: array
            for layer, (parts, _) in zip(layers, experts, strict=True)
            for key, array in named(layer, parts).items()
        }
        weights = weights_of(graph, tensors, table)
        graph.output(name, weights.stack(layers, N, K).values)
        weights.check_all_taken(())
        expected[name] = np.stack([values for _, values in experts])
    assert [name for name in graph.weights if name.startswith("awq")] == [
        f"awq.*.up.{part}" for part in ("qweight", "scales", "qzeros")
    ]
    for name, found in lowfp.interpret(graph, {}).items():
        np.testing.assert_array_equal(found, expected[name], name)


@pytest.mark.filterwarnings("ignore:the recipe quantizes")
def test_sorted_experts_stay_in_blocks():
    graph, experts = lowfp.Graph(), [gptq(N, K, order="shuffled", seed=n) for n in range(2)]
    weights = weights_of(graph, named("0", experts[0][0]) | named("1", experts[1][0]), GPTQ)
    stack, chosen = weights.stack(["0", "1"], N, K, sort=True), graph.input("chosen", ["rows", 2], np.int64)
    graph.output("y", stack.product(graph.input("x", ["rows", 1, K]), chosen))
    feeds = {"x": normal(3, 1, K), "chosen": np.array([[0, 1], [1, 0], [1, 1]])}
    expected = (np.stack([values for _, values in experts])[feeds["chosen"]] @ feeds["x"][..., None])[..., 0]
    assert relative_error(lowfp.compile(graph, "int4+int8").run(feeds)["y"], expected) < 0.01


@pytest.mark.parametrize("layout, use", [("ct-nvfp4", "divide"), ("modelopt-nvfp4", "multiply")])
def test_each_expert_keeps_its_global_scale(layout, use):
    graph, experts = lowfp.Graph(), [_quantize_layer(normal(8, 32, seed=n), layout) for n in range(2)]
    stack = weights_of(graph, named("0", experts[0][0]) | named("1", experts[1][0]), {}).stack(["0", "1"], 8, 32)
    assert stack.global_use == use
    whole = stack.global_scale.reshape(2, 1, 1)
    graph.output("w", stack.values / whole if use == "divide" else stack.values * whole)
    np.testing.assert_array_equal(lowfp.interpret(graph, {})["w"], [values for _, values in experts])


def test_experts_in_one_tensor():
    parts, values = mxfp4(3 * 10, 64, names=("packed_blocks", "packed_scales"))
    values = values.reshape(3, 10, 64)
    tensors = {name: array.reshape(3, 10, *array.shape[1:]) for name, array in parts.items()}
    tensors |= {"transposed": values.transpose(0, 2, 1), "plain.weight": values}
    graph = lowfp.Graph()
    weights = weights_of(graph, named("experts", tensors), {"quant_method": "mxfp4"})
    for name in ("packed", "transposed", "plain.weight"):
        graph.output(name, weights.fused_stack(f"experts.{name}", 3, 10, 64, name != "plain.weight").values)
    weights.check_all_taken(())
    for found in lowfp.interpret(graph, {}).values():
        np.testing.assert_array_equal(found, values)


@pytest.mark.parametrize(
    "other, message",
    [
        (compressed(N, K, bits=8), "differ: 'e.1.weight_packed' is int32"),
        (compressed(N, K, zeros="packed"), "there is a 'e.1.weight_zero_point', but no 'e.0.weight_zero_point'"),
        (compressed(N, K, packed=False), "differ in layout"),
    ],
)
def test_experts_that_differ_are_refused(other, message):
    weights = weights_of(lowfp.Graph(), named("e.0", compressed(N, K)[0]) | named("e.1", other[0]), COMPRESSED)
    with pytest.raises(LowfpError, match=message):
        weights.stack(["e.0", "e.1"], N, K)


@pytest.mark.parametrize(
    "layer, file, table",
    [
        (gptq(N, K, version=2), "quantize_config.json", {"bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}),
        (modelopt_block(N, 200), "hf_quant_config.json", {"quantization": {"quant_algo": "FP8_PB_WO"}}),
    ],
)
def test_settings_in_a_file_of_their_own(layer, file, table):
    parts, values = layer
    np.testing.assert_array_equal(matrix_of(parts, {}, {file: json.dumps(table)}, values.shape), values)


@pytest.mark.filterwarnings("error")
def test_parts_that_change_nothing():
    parts, values = compressed(N, K)
    parts |= {"weight_g_idx": np.full(K, -1), "weight_zero_point": np.zeros((N, 3), "i1")}
    parts |= {"input_scale": np.ones(1, "f"), "input_zero_point": np.ones(1, "i1")}
    others = "activation_scale", "input_scale_ub", "output_scale", "k_scale", "k_bias", "input_quantizer._amax"
    parts |= dict.fromkeys(others, np.ones(1, "f"))
    np.testing.assert_array_equal(matrix_of(parts, COMPRESSED), values)


@pytest.mark.parametrize("name", ["scale", "qscale_weight"])
def test_other_names_for_the_scales_of_block_fp8(name):
    parts, values = _quantize_layer(normal(N, 200), "deepseek")
    table = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    renamed = {"weight": parts["weight"], name: parts["weight_scale_inv"]}
    np.testing.assert_array_equal(matrix_of(renamed, table, shape=values.shape), values)


def test_a_block_size_as_text():
    parts, values = modelopt_block(N, K, block=32)
    np.testing.assert_array_equal(matrix_of(parts, schemes({"block_structure": "32x32"})), values)


@pytest.mark.parametrize(
    "write, changes, table, message",
    [
        (gptq, {}, {}, "no quant_method"),
        (gptq, {}, {"quant_method": "auto-round"}, "quant_method 'auto-round'"),
        (gptq, {}, GPTQ | {"bits": 3}, "of 3 bits"),
        (gptq, {}, {"quant_method": "gptq", "bits": 8}, r"qweight is int32 \[11, 70\]"),
        (gptq, {}, GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (gptq, {}, GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "but its format is 'gptq_v2'"),
        (gptq, {}, GPTQ | {"rotation": "hadamard"}, "rotation 'hadamard'"),
        (gptq, {}, GPTQ | {"group_size": 64}, "fits no block size"),
        (gptq, {}, GPTQ | {"dynamic": {"a": {"group_size": 40}}}, r"\[1, 32\] and \[1, 40\]"),
        (gptq, {"g_idx": np.zeros(K, "i4")}, GPTQ, "each group's number from 0 to 2"),
        (gptq, {"g_idx": np.arange(K)}, GPTQ, "each group's number from 0 to 2"),
        (gptq, {"qzeros": None}, GPTQ, "no tensor 'layer.qzeros'"),
        (gptq, {"qzeros": np.zeros((3, 9), "f")}, GPTQ, "qzeros is float32"),
        (gptq, {"scales": np.ones((3, N), "i4")}, GPTQ, "scales must be floats"),
        (gptq, {"scales": np.ones((), "f")}, GPTQ, "scales is float32"),
        (awq, {}, AWQ | {"version": "gemv"}, "version 'gemv'"),
        (awq, {}, AWQ | {"backend": "llm-awq"}, "backend 'llm-awq'"),
        (awq, {}, AWQ | {"bits": 8}, "of 8 bits"),
        (compressed, {}, schemes({"num_bits": 3}), "of 3 bits"),
        (compressed, {}, COMPRESSED | {"format": "marlin-24"}, "format 'marlin-24'"),
        (compressed, {}, schemes({"num_bits": 4, "group_size": 32, "symmetric": False}), "zero_point.*asymmetric"),
        (compressed, {"weight_shape": np.array([N, K + 1])}, COMPRESSED, r"is \[70, 85\], but config.json implies"),
        (compressed, {"weight_zero_point": np.full((N, 3), 8, "i1")}, COMPRESSED, "must hold an int4 for each scale"),
        (compressed, {"weight_codebook": np.ones(8, "f")}, COMPRESSED, "no use for, such as 'layer.weight_codebook'"),
        (
            compressed,
            {"weight_packed": None},
            COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "no tensor 'layer.weight'.*sparse-24-bitmask",
        ),
        (compressed, {"input_quantizer._pre_quant_scale": np.ones(K, "f")}, COMPRESSED, "such as .*_pre_quant_scale"),
        (compressed, {"lora_A.weight": np.ones((2, K), "f")}, COMPRESSED, "such as 'layer.lora_A.weight'"),
        (mxfp4, {"weight_scale": np.ones((N, 3), "f")}, COMPRESSED, "whose scales are E8M0"),
        (
            modelopt_block,
            {"weight": np.zeros((N // 2, K), "B")},
            {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"},
            "no quantized layout.*'W4A16_AWQ'",
        ),
    ],
)
def test_what_is_not_understood_is_refused_by_name(write, changes, table, message):
    parts = {part: array for part, array in (write(N, K)[0] | changes).items() if array is not None}
    with pytest.raises(LowfpError, match=message):
        matrix_of(parts, table)
