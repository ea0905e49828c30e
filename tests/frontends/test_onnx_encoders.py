"""onnxruntime's fused transformer ops, against onnxruntime. Each model holds many nodes, so that few are compiled."""

import numpy as np
import pytest
from helpers import assert_exact, assert_same_bits, normal, onnx_model, relative_error, run_onnxruntime

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError

WEIGHTS = {
    "w": normal(8, 24) / 2,
    "bias": normal(24),
    "uneven_w": normal(8, 28) / 2,
    "uneven_bias": normal(28),
    "words": normal(11, 8),
    "places": normal(9, 8),
    "segments": normal(2, 8),
    "gamma": normal(8),
    "beta": normal(8, seed=1),
}
# The shape of each input. The batch is b. There are s queries, l keys in cross-attention, and p keys in the past.
FLOATS = {"x": "b s 8", "k": "b l 8", "v": "b l 12", "cached": "b 2 l 4", "past": "2 b 2 p 4", "old": "b 2 p 4"}
FLOATS |= {"added": "1 2 s s", "shared": "b 1 s l", "kv": "b l 2 2 4", "qkv": "b s 2 3 4", "stack": "s b 2 8"}
INTEGERS = {"ends": "b", "spans": "2*b", "offsets": "3*b+2", "raw": "b s", "square": "b s s", "long": "b p+s"}
INTEGERS |= {"dummy": "b 1", "keys": "b l", "row": "1 s"}


def model_of(*nodes):
    """Each node is `outputs = Op<attributes>(inputs)`, where an output is `name:rank`, or `name:i` for int32 [b]."""
    outputs, lines = [], []
    for node in nodes:
        names, call = node.split(" = ", 1)
        for name, kind in (each.split(":") for each in names.split()):
            outputs.append(f"int32[?] {name}" if kind == "i" else f"float[{','.join('?' * int(kind))}] {name}")
        lines.append(f"{', '.join(each.split(':')[0] for each in names.split())} = com.microsoft.{call}")
    used = {word for node in nodes for word in node.rpartition("(")[2].rstrip(")").split(", ")}
    inputs = [
        f"{kind}[{', '.join(size if size.isalnum() else name + '_size' for size in shape.split())}] {name}"
        for kind, shapes in (("float", FLOATS), ("int32", INTEGERS))
        for name, shape in shapes.items()
        if name in used
    ]
    text = f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}"
    return onnx_model(text, 21, ', "com.microsoft": 1', **{name: WEIGHTS[name] for name in used & WEIGHTS.keys()})


def feeds_for(model, **sizes):
    feeds, rng = {}, np.random.default_rng(0)
    for name in (value.name for value in model.graph.input):
        shape = [eval(size, {}, sizes) for size in (FLOATS | INTEGERS)[name].split()]
        limit = sizes["s"] + 1 if len(shape) == 1 else 2
        feeds[name] = rng.standard_normal(shape, "f") if name in FLOATS else rng.integers(0, limit, shape, "i4")
    return feeds


# A small penalty shows that a mask is added, and not applied.
SOFT = "num_heads = 2, mask_filter_value = -2.0"
MODELS = {
    "Attention": [
        "plain:3 first:5 = Attention<num_heads = 2>(x, w, bias)",
        *(f"{mask}_y:3 = Attention<{SOFT}>(x, w, bias, {mask})" for mask in ("ends", "raw", "square", "dummy")),
        'biased:3 = Attention<num_heads = 2, scale = 0.3>(x, w, bias, "", "", added)',
        "uneven:3 = Attention<num_heads = 2, qkv_hidden_sizes = [8, 8, 12]>(x, uneven_w, uneven_bias)",
        f"later:3 present:5 = Attention<{SOFT}, unidirectional = 1>(x, w, bias, long, past)",
        "padded:3 = Attention<num_heads = 2, unidirectional = 1, mask_filter_value = -3.4028235e38>(x, w, bias, raw)",
    ],
    "masks whose length gives their form": [
        *(f"{mask}_y:3 = Attention<{SOFT}>(x, w, bias, {mask})" for mask in ("spans", "offsets")),
    ],
    "MultiHeadAttention": [
        f"cross:3 = MultiHeadAttention<{SOFT}>(x, k, v, uneven_bias, keys, shared)",
        "reused:3 = MultiHeadAttention<num_heads = 2, scale = 0.3>(x, cached, cached, bias)",
        f'causal:3 = MultiHeadAttention<{SOFT}, unidirectional = 1>(x, k, k, "", ends)',
        f'later:3 ks:4 vs:4 qk:4 = MultiHeadAttention<{SOFT}, unidirectional = 1>(x, x, x, bias, long, "", old, old)',
    ],
    "EmbedLayerNormalization": [
        "y:3 count:i sum:3 = EmbedLayerNormalization(raw, raw, words, places, segments, gamma, beta, raw)",
        'z:3 none:i = EmbedLayerNormalization<epsilon = 0.1>(raw, "", words, places, "", gamma, beta, "", row)',
    ],
    "FusedMatMul": [
        "scaled:3 = FusedMatMul<alpha = 0.3, transB = 1>(x, k)",
        "gram:3 = FusedMatMul<transA = 1>(k, v)",
        "vector:1 = FusedMatMul<transA = 1>(gamma, w)",
        "moved:4 = FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(stack, stack)",
        "turned:4 = FusedMatMul<transBatchA = 1, transBatchB = 1, transA = 1>(stack, stack)",
    ],
}


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_against_onnxruntime(name):
    source = model_of(*MODELS[name])
    feeds = feeds_for(source, b=3, s=5, l=7, p=2)
    found = assert_exact(source, feeds, threads=(1,))
    for (output, ours), theirs in zip(found.items(), run_onnxruntime(source, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, err_msg=output, strict=True)


def test_packed_inputs_equal_separate_ones():
    """onnxruntime has these forms only on a GPU."""
    packed = model_of(
        'all:3 = MultiHeadAttention<num_heads = 2>(qkv, "", "", bias)',
        "two:3 = MultiHeadAttention<num_heads = 2>(x, kv)",
    )
    feeds = feeds_for(packed, b=2, s=3, l=4)
    found = lowfp.interpret(packed, feeds)
    parts = [feeds[name][:, :, :, n].reshape(2, -1, 8) for name, count in (("qkv", 3), ("kv", 2)) for n in range(count)]
    for output, bias, operands in (("all", "bias", parts[:3]), ("two", '""', [feeds["x"], *parts[3:]])):
        separate = model_of(f"y:3 = MultiHeadAttention<num_heads = 2>(x, k, v, {bias})")
        separate.graph.input[2].type.tensor_type.shape.dim[2].dim_value = 8
        assert_same_bits(found[output], lowfp.interpret(separate, dict(zip("xkv", operands, strict=True)))["y"])


def test_a_recipe_quantizes_the_projection_and_sizes_stay_symbolic():
    source = model_of("y:3 = Attention<num_heads = 2>(x, w, bias, ends)")
    model, feeds = lowfp.compile(source, "int8"), feeds_for(source, b=2, s=6)
    assert "8x24xint8" in model.ir("apply-recipe") and str(model.outputs[0].spec) == "[b]x[s]x8xf32"
    assert 0 < relative_error(model.run(feeds)["y"], run_onnxruntime(source, feeds)[0]) < 0.05


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Attention<num_heads = 2, do_rotary = 1>(x, w, bias)", "do_rotary = 1 is not supported"),
        ("Attention<num_heads = 2, past_present_share_buffer = 1>(x, w, bias)", "past_present_share_buffer = 1"),
        ("Attention<num_heads = 2>(x, w, bias, added)", "a mask of rank 1 or 2 or 3"),
        ("Attention<num_heads = 2>(x, uneven_w)", "must cover the weights"),
        ("Attention<num_heads = 3>(x, w)", "must keep the size"),
        ('MultiHeadAttention<num_heads = 2>(x, k, k, "", "", "", old, old, ends)', "past_sequence_length"),
        ("MultiHeadAttention<num_heads = 2>(x, k, cached)", r"ranks \[3, 3, 4\]"),
        ('EmbedLayerNormalization(raw, raw, words, places, "", gamma, beta)', "missing its input number 5"),
        ("FusedMatMul<transBatchA = 1>(x, w)", "operands of one rank"),
    ],
)
def test_refusals(node, message):
    source = model_of(f"y:3 = {node}")
    with pytest.raises(LowfpError, match=message):
        lowfp.interpret(source, feeds_for(source, b=2, s=3, l=4, p=1))
