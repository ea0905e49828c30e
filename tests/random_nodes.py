"""Seeded single nodes of onnxruntime's own ops and of the integer ops, over their attributes, inputs and shapes."""

from functools import partial

import numpy as np
import onnx
from onnx import helper

f32, f16, u8, i8, i32 = np.float32, np.float16, np.uint8, np.int8, np.int32
STANDARD = ("ConvInteger", "QLinearConv", "MatMulInteger", "QLinearMatMul", "DynamicQuantizeLinear")
WITH_WEIGHTS = ("GatherBlockQuantized", "MatMulNBits", "QLinearConv")
MAKERS = {}


def makes(*ops):
    """A maker gives a node's inputs, its attributes, and its outputs' types. None leaves an input or output out."""

    def register(maker):
        MAKERS.update({op: partial(maker, op=op) for op in ops})

    return register


class Draws:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def maybe(self, value, chance=0.5):
        return value if self.rng.random() < chance else None

    def size(self, least=1, most=5):
        return int(self.rng.integers(least, most + 1))

    def sizes(self, count, least=1, most=5):
        return [self.size(least, most) for _ in range(count)]

    def floats(self, *shape, dtype=f32):
        return np.asarray(self.rng.standard_normal(shape)).astype(dtype)

    def ints(self, stop, *shape, dtype=i32, start=0):
        return np.asarray(self.rng.integers(start, stop, shape)).astype(dtype)

    def codes(self, dtype, *shape):
        return self.ints(np.iinfo(dtype).max + 1, *shape, dtype=dtype, start=np.iinfo(dtype).min)

    def weights(self, dtype, *shape):
        """Without VNNI, onnxruntime's sums saturate on signed weights of more than 7 bits."""
        return self.codes(dtype, *shape) // dtype(2 if dtype == i8 else 1)

    def scales(self, *shape, about=0.05):
        return np.asarray(about * self.rng.uniform(0.5, 2, shape), f32)

    def quantized(self, dtype, *shape, needs_zero=False):
        zero = self.codes(dtype)
        return [self.codes(dtype, *shape), self.scales(), self.maybe(zero, 1 if needs_zero else 0.8)]

    def output(self, dtype, about=0.1, needs_zero=False):
        return [self.scales(about=about), self.maybe(self.codes(dtype), 1 if needs_zero else 0.8)]

    def broadcast(self, shape):
        return [self.one_of(size, size, 1) for size in shape[self.size(0, len(shape)) * self.size(0, 1) :]]

    def matmul_shapes(self):
        batch, (m, k, n) = self.sizes(self.size(0, 2), 1, 3), self.sizes(3)
        left, right = [*self.broadcast(batch), m, k], [*self.broadcast(batch), k, n]
        return self.one_of(left, left, left, [k]), self.one_of(right, right, [k, n], [k])

    def by_column(self, shape):
        """The shape of a right operand's scales or zero points."""
        return self.one_of(
            (), (1,), *[shape[-1:]] * (len(shape) > 1), *[(*shape[:-2], 1, shape[-1])] * (len(shape) > 2)
        )

    def slides(self, kernel):
        auto = self.maybe(self.one_of("VALID", "SAME_UPPER", "SAME_LOWER"), 0.3)
        pads = None if auto else self.maybe([self.size(0, size - 1) for size in kernel * 2], 0.7)
        return {"auto_pad": auto, "pads": pads, "strides": self.maybe(self.sizes(len(kernel), 1, 5), 0.7)}


def described(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def random_node(op, seed):
    """A model and its feeds. Each input but the first is fed or is a constant, by chance."""
    draws = Draws([seed, *op.encode()])
    inputs, attributes, outputs = MAKERS[op](draws)
    while inputs[-1] is None:
        inputs.pop()
    while outputs[-1] is None:
        outputs.pop()
    arrays = {f"x{number}": np.asarray(x) for number, x in enumerate(inputs) if x is not None}
    # onnxruntime crashes on a QLinearWhere that has only some of its scales and zero points as constants.
    chance = draws.one_of(0, 1) if op == "QLinearWhere" else draws.one_of(0, 0.5, 1)
    feeds = {name: x for name, x in arrays.items() if name == "x0" or draws.maybe(True, chance)}
    # onnxruntime cannot be fed 4-bit arrays.
    feeds = {name: x for name, x in feeds.items() if x.dtype.kind != "V"}
    shapes = {name: list(x.shape) for name, x in feeds.items()}
    if draws.maybe(True, 0.3):
        # Sizes that the activations share, such as the batch, become symbols. Weights keep theirs.
        leading = [] if op in WITH_WEIGHTS else [n for n in arrays["x0"].shape[:2] if n > 1]
        shapes = {name: [f"size{n}" if n in leading else n for n in shape] for name, shape in shapes.items()}
    results = {f"y{number}": np.dtype(kind) for number, kind in enumerate(outputs) if kind}
    node = helper.make_node(
        op,
        ["" if x is None else f"x{number}" for number, x in enumerate(inputs)],
        [f"y{number}" if kind else "" for number, kind in enumerate(outputs)],
        domain="" if op in STANDARD else "com.microsoft",
        **attributes,
    )
    graph = helper.make_graph(
        [node],
        op,
        [described(n, x.dtype, shapes[n]) for n, x in feeds.items()],
        [described(n, kind, None) for n, kind in results.items()],
        [onnx.numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


# Attention


@makes("GroupQueryAttention")
def _(r, op):
    dtype, shared, size = r.one_of(f32, f32, f32, f16), r.size(1, 2), r.one_of(16, 32)
    heads, batch, tokens, past = shared * r.size(1, 2), r.size(1, 3), r.size(1, 7), r.one_of(0, r.size())
    if past and tokens > 1:
        batch = 1
    total = past + tokens
    lengths = r.ints(total + 1, batch, start=tokens if past else 1)
    lengths[r.size(0, batch - 1)] = r.one_of(total, total, lengths[0])
    qkv = [r.floats(batch, tokens, count * size, dtype=dtype) for count in (heads, shared, shared)]
    qkv = r.one_of(qkv, [np.concatenate(qkv, 2), None, None])
    room = r.one_of(past, past, total + r.size(0, 3))
    caches = [r.floats(batch, shared, room, size, dtype=dtype) for _ in range(2)]
    caches = caches if past else r.one_of(caches, [None, None])
    angles, rotates = r.floats(20, r.one_of(8, size // 2)), r.size(0, 1)
    tables = [f(angles).astype(dtype) if rotates else None for f in (np.cos, np.sin)]
    ids = r.maybe(r.ints(10, batch, tokens, dtype=np.int64), 0.3)
    bias = r.maybe(r.floats(*r.one_of((batch, heads), (1, heads), (batch, 1), (1, 1)), tokens, total, dtype=dtype), 0.3)
    if bias is not None and r.maybe(True, 0.3):
        bias[bias < 0] = -np.inf
    attributes = {"num_heads": heads, "kv_num_heads": shared, "scale": r.maybe(0.3), "softcap": r.maybe(1.5, 0.3)}
    attributes |= {"local_window_size": r.maybe(r.one_of(-1, 1, 2, 3, 4), 0.7), "smooth_softmax": r.maybe(1, 0.03)}
    attributes |= {"do_rotary": rotates, "rotary_interleaved": r.maybe(1)}
    sinks = r.maybe(r.floats(heads, dtype=dtype), 0.03)
    return [*qkv, *caches, lengths - 1, i32(total), *tables, ids, bias, sinks], attributes, [dtype] * 3


def _attention_parts(r, batch, heads, tokens, total):
    """A mask, a bias and attributes."""
    ends, starts = r.ints(total + 1, batch), r.ints(total, batch)
    masks = [ends, np.concatenate([ends, starts]), r.ints(2, batch, total), r.ints(2, batch, tokens, total)]
    masks += [np.concatenate([ends, r.ints(total, 2 * batch + 2)]), r.ints(2, r.one_of(1, batch), 1)]
    bias = r.maybe(r.floats(r.one_of(1, batch), r.one_of(1, heads), tokens, total), 0.3)
    if bias is not None and r.maybe(True, 0.3):
        bias[bias < 0] = -np.inf
    attributes = {"num_heads": heads, "scale": r.maybe(0.3), "unidirectional": r.maybe(1)}
    attributes["mask_filter_value"] = r.maybe(r.one_of(-3.0, float(np.finfo(f32).min)), 0.3)
    return r.maybe(r.one_of(*masks), 0.7), bias, attributes


@makes("Attention")
def _(r, op):
    (batch, heads), (tokens, width), size = r.sizes(2, 1, 3), r.sizes(2), r.one_of(2, 4)
    past, widths = r.maybe(r.size(0, 3)), [heads * size] * 3
    if uneven := past is None and r.maybe(True):
        widths[2] = heads * r.size()
    mask, bias, attributes = _attention_parts(r, batch, heads, tokens, tokens + (past or 0))
    attributes["qkv_hidden_sizes"] = widths if uneven else None
    cache = None if past is None else r.floats(2, batch, heads, past, size)
    inputs = [r.floats(batch, tokens, width), r.floats(width, sum(widths)) / 2, r.floats(sum(widths))]
    return [*inputs, mask, cache, bias], attributes, [f32, None if past is None else f32]


@makes("MultiHeadAttention")
def _(r, op):
    (batch, heads), tokens, size = r.sizes(2, 1, 3), r.size(), r.one_of(2, 4)
    keys, value_size, as_heads = r.one_of(tokens, r.size()), r.one_of(size, size, 3), r.maybe(True, 0.25)
    past = None if as_heads else r.maybe(r.size(0, 3))
    mask, added, attributes = _attention_parts(r, batch, heads, tokens, keys + (past or 0))
    kv = [r.floats(*((batch, heads, keys, n) if as_heads else (batch, keys, heads * n))) for n in (size, value_size)]
    caches = [None if past is None else r.floats(batch, heads, past, n) for n in (size, value_size)]
    bias, present = r.maybe(r.floats(heads * (2 * size + value_size))), r.maybe(f32, 0.5 if past is None else 1)
    inputs = [r.floats(batch, tokens, heads * size), *kv, bias, mask, added, *caches]
    return inputs, attributes, [f32, present, present, present and r.maybe(f32, 0.3)]


@makes("RotaryEmbedding")
def _(r, op):
    (batch, heads), tokens, size = r.sizes(2, 1, 3), r.size(), r.one_of(4, 8)
    rotated, dtype = r.maybe(r.one_of(2, 4)), r.one_of(f32, f32, f16)
    x = r.floats(*r.one_of((batch, heads, tokens, size), (batch, tokens, heads * size)), dtype=dtype)
    ids = r.ints(6, *r.one_of((), (1,), (batch, tokens), (batch, tokens)), dtype=np.int64)
    angles = r.floats(12, r.one_of(rotated or size, rotated or size, size) // 2)
    attributes = {"rotary_embedding_dim": rotated, "num_heads": r.maybe(heads, 1 if rotated else 0.5)}
    inputs = [x, ids, np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)]
    return inputs, attributes | {"interleaved": r.maybe(1)}, [dtype]


# Other fused ops


@makes("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _(r, op):
    shape, dtype = [*r.sizes(r.size(1, 2)), r.size(3, 20)], r.one_of(f32, f32, f16)
    skip = r.floats(*r.one_of(shape, shape, shape[-2:], [1, *shape[-2:]][-len(shape) :]), dtype=dtype)
    gain, *rest = (r.floats(shape[-1], dtype=dtype) for _ in range(2 if "Simplified" in op else 3))
    outputs = [dtype, r.maybe(f32, 0.03), r.maybe(f32, 0.03), r.maybe(dtype)]
    return [r.floats(*shape, dtype=dtype), skip, gain, *map(r.maybe, rest)], {"epsilon": r.maybe(0.1)}, outputs


@makes("EmbedLayerNormalization")
def _(r, op):
    (batch, tokens), width = r.sizes(2), r.size(3, 9)
    segments, table = r.maybe((r.ints(2, batch, tokens), r.floats(2, width))) or (None, None)
    mask, places = r.maybe(r.ints(2, batch, tokens)), r.maybe(r.ints(7, r.one_of(1, batch), tokens))
    inputs = [r.ints(9, batch, tokens), segments, r.floats(9, width), r.floats(7, width), table]
    attributes = {"epsilon": r.maybe(0.1), "mask_index_type": r.maybe(r.size(0, 1))}
    return [*inputs, r.floats(width), r.floats(width), mask, places], attributes, [f32, i32, r.maybe(f32)]


@makes("Gelu", "BiasGelu", "FastGelu")
def _(r, op):
    x = r.floats(*r.sizes(r.size(1, 3))) * r.one_of(1, 4, 1000)
    return [x, r.maybe(r.floats(x.shape[-1]), {"Gelu": 0, "FastGelu": 0.5, "BiasGelu": 1}[op])], {}, [f32]


@makes("FusedMatMul")
def _(r, op):
    operands, attributes = [r.floats(*shape) for shape in r.matmul_shapes()], {"alpha": r.maybe(0.5)}
    for number, side in enumerate("AB"):
        x = operands[number]
        if r.maybe(True):
            x, attributes[f"trans{side}"] = x.swapaxes(-1, -2) if x.ndim > 1 else x, 1
        if operands[0].ndim == operands[1].ndim > 2 and r.maybe(True):
            x, attributes[f"transBatch{side}"] = np.moveaxis(x, -2, 0), 1
        operands[number] = x.copy()
    return operands, attributes, [f32]


# Integer products


@makes("MatMulInteger", "QLinearMatMul", "MatMulIntegerToFloat", "DynamicQuantizeMatMul")
def _(r, op):
    (left, right), (a_type, b_type) = r.matmul_shapes(), r.one_of((u8, u8), (u8, i8), (i8, i8))
    (a, a_scale, a_zero), grid = r.quantized(a_type, *left, needs_zero=op == "QLinearMatMul"), r.by_column(right)
    b, b_scale, b_zero = r.weights(b_type, *right), r.scales(*grid), r.weights(b_type, *grid)
    if op == "QLinearMatMul":
        return [a, a_scale, a_zero, b, b_scale, b_zero, *r.output(a_type, 0.5, needs_zero=True)], {}, [a_type]
    b_zero, bias = r.maybe(b_zero, 0.7), r.maybe(r.floats(right[-1] if right[1:] else 1))
    if op == "MatMulInteger":
        return [a, b, a_zero, b_zero], {}, [i32]
    if op == "DynamicQuantizeMatMul":
        return [r.floats(*left), b, b_scale, b_zero, bias], {}, [f32]
    a_scale = r.one_of(a_scale, a_scale, a_scale, r.scales(*left[:-1], 1))
    return [a, b, a_scale, b_scale, a_zero, b_zero, bias], {}, [f32]


@makes("QGemm")
def _(r, op):
    (m, k, n), (a_type, b_type), turns = r.sizes(3), r.one_of((u8, u8), (u8, i8), (i8, i8)), r.sizes(2, 0, 1)
    a, grid = r.quantized(a_type, *[(m, k), (k, m)][turns[0]], needs_zero=True), r.one_of((), (1,), (n,))
    b = [r.weights(b_type, *[(k, n), (n, k)][turns[1]]), r.scales(*grid), r.weights(b_type, *grid)]
    bias, output = r.ints(9999, *r.broadcast([m, n]), start=-9999), r.maybe(r.output(a_type, 0.5, needs_zero=True))
    attributes = {"transA": turns[0], "transB": turns[1], "alpha": r.maybe(0.5)}
    return [*a, *b, r.maybe(bias), *(output or ())], attributes, [a_type if output else f32]


@makes("ConvInteger", "QLinearConv")
def _(r, op):
    (x_type, w_type), groups = r.one_of((u8, u8), (u8, i8), (i8, i8)), r.size(1, 3)
    kernel, (inputs, outputs) = r.sizes(r.size(1, 3), 1, 3), r.sizes(2, 1, 2)
    x = r.quantized(x_type, r.size(1, 2), inputs * groups, *r.sizes(len(kernel), 5, 7), needs_zero=op == "QLinearConv")
    weights, zero = r.weights(w_type, outputs * groups, inputs, *kernel), r.weights(w_type)
    attributes = r.slides(kernel) | {"group": groups, "kernel_shape": r.maybe(kernel)}
    if attributes["auto_pad"] and attributes["strides"]:
        # With longer strides onnxruntime departs from ONNX's reference, which defines these ops.
        attributes["strides"] = [min(step, size + 1) for step, size in zip(attributes["strides"], kernel, strict=True)]
    attributes["dilations"] = None if attributes["auto_pad"] else r.maybe(r.sizes(len(kernel), 1, 2))
    if op == "ConvInteger":
        return [x[0], weights, x[2], r.maybe(zero)], attributes, [i32]
    grid, bias = r.one_of((), (1,), (outputs * groups,)), r.maybe(r.ints(9999, outputs * groups, start=-9999))
    inputs = [*x, weights, r.scales(*grid), np.full(grid, zero), *r.output(x_type, 1, needs_zero=True), bias]
    return inputs, attributes, [x_type]


@makes("MatMulNBits")
def _(r, op):
    bits, size, depth, columns = r.one_of(2, 4, 8), r.one_of(16, 32, 64), r.size(1, 100), r.size()
    blocks, dtype = -(-depth // size), r.one_of(f32, f32, f16)
    floats = r.one_of(r.ints(2**bits, columns, blocks), r.floats(columns, blocks) + 2).astype(dtype)
    zeros = r.one_of(None, r.codes(u8, columns, -(-blocks * bits // 8)), floats)
    scales = r.floats(columns, blocks) / 2**bits
    x = r.floats(*r.sizes(r.size(0, 2), 1, 3), depth, dtype=dtype)
    order = r.maybe(r.one_of(np.arange(depth) // size, r.ints(blocks, depth)).astype(i32), 0.1)
    inputs = [x, r.codes(u8, columns, blocks, size * bits // 8), r.one_of(scales, scales.ravel()).astype(dtype), zeros]
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": size, "accuracy_level": r.maybe(r.size(0, 1))}
    return [*inputs, order, r.maybe(r.floats(columns, dtype=dtype))], attributes, [dtype]


@makes("GatherBlockQuantized")
def _(r, op):
    kind = r.one_of(
        u8, *(helper.tensor_dtype_to_np_dtype(each) for each in (onnx.TensorProto.INT4, onnx.TensorProto.UINT4))
    )
    rank, size, dtype = r.size(2, 3), r.one_of(16, 32), r.one_of(f32, f16)
    bits, axis, along = (
        (r.one_of(2, 4, 8), rank - 1, 0) if kind is u8 else (4, r.size(0, rank - 1), r.size(0, rank - 1))
    )
    shape = r.sizes(rank, 1, 3)
    shape[axis] = 4 * r.size(1, 20)
    grid = [-(-length // size) if number == axis else length for number, length in enumerate(shape)]
    if kind is u8:
        table, zeros = (r.codes(u8, *each[:-1], -(-each[-1] * bits // 8)) for each in (shape, grid))
    else:
        table, zeros = (r.ints(16, *each, dtype=u8).astype(kind) for each in (shape, grid))
    indices = r.ints(shape[along], *r.sizes(r.size(0, 2)), start=-shape[along], dtype=r.one_of(i32, np.int64))
    attributes = {"bits": bits, "block_size": size, "gather_axis": along, "quantize_axis": r.one_of(axis, axis - rank)}
    return [table, indices, r.floats(*grid, dtype=dtype), r.maybe(zeros)], attributes, [dtype]


# Other quantized ops


@makes("QuantizeLinear", "DequantizeLinear")
def _(r, op):
    shape, kind = r.sizes(r.size(1, 4)), r.one_of(u8, i8, np.uint16, np.int16)
    axis = r.maybe(r.size(-len(shape), len(shape) - 1))
    grid = r.one_of((), (1,), (shape[(1 if axis is None else axis) % len(shape)],))
    scale, zero = r.scales(*grid), r.maybe(r.codes(kind, *grid), 0.8)
    if op == "DequantizeLinear":
        return [r.codes(kind, *shape), scale, zero], {"axis": axis}, [f32]
    return [r.floats(*shape) * 4, scale, zero], {"axis": axis}, [u8 if zero is None else kind]


@makes("DynamicQuantizeLinear")
def _(r, op):
    x = r.floats(*r.sizes(r.size(0, 3)))
    return [r.one_of(x, x, abs(x), -abs(x), x * 0, x * f32(1e-20))], {}, [u8, f32, u8]


@makes("QLinearAdd", "QLinearMul", "QLinearWhere")
def _(r, op):
    shape, kind, is_where = r.sizes(r.size(0, 3)), r.one_of(u8, i8), op == "QLinearWhere"
    a, b = (r.quantized(kind, *r.broadcast(shape), needs_zero=True) for _ in range(2))
    condition = [r.ints(2, *r.broadcast(shape), dtype=bool)] * is_where
    return [*condition, *a, *b, *r.output(kind, 0.2, needs_zero=True)], {}, [kind]


@makes("QLinearConcat")
def _(r, op):
    shape, kind = r.sizes(r.size(1, 3)), r.one_of(u8, i8)
    inputs, axis = r.output(kind, needs_zero=True), r.size(-len(shape), len(shape) - 1)
    for _ in range(r.size(1, 3)):
        shape[axis] = r.size()
        part = r.quantized(kind, *shape, needs_zero=True)
        inputs += r.one_of(part, [part[0], *inputs[:2]])
    return inputs, {"axis": axis}, [kind]


@makes("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax")
def _(r, op):
    shape, kind = r.sizes(r.size(1, 3)), r.one_of(u8, i8)
    x = r.quantized(kind, *shape)
    if op == "QLinearLeakyRelu":
        return [*x, *r.output(kind, needs_zero=True)], {"alpha": r.maybe(r.one_of(0.2, -0.5, 2.0))}, [kind]
    output = r.one_of([f32(1 / 256), kind(np.iinfo(kind).min)], r.output(kind, 0.01, needs_zero=True))
    attributes = {"axis": r.maybe(r.size(-len(shape), len(shape) - 1)), "opset": r.one_of(11, 13)}
    return [*x, *output], attributes if op == "QLinearSoftmax" else {}, [kind]


@makes("QLinearAveragePool", "QLinearGlobalAveragePool")
def _(r, op):
    kernel, kind, is_last = r.sizes(r.size(1, 3), 1, 4), r.one_of(u8, i8), r.size(0, 1)
    shape, is_global = [r.size(size, size + 4 * r.size(0, 1)) for size in kernel], "Global" in op
    shape.insert(len(shape) * is_last, r.size(1, 3))
    inputs = [*r.quantized(kind, r.size(1, 2), *shape, needs_zero=True), *r.output(kind, needs_zero=is_global)]
    attributes = {"kernel_shape": kernel, "ceil_mode": r.maybe(1), "count_include_pad": r.maybe(1)} | r.slides(kernel)
    return inputs, {"channels_last": is_last} | ({} if is_global else attributes), [kind]
