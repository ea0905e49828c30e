"""A Hypothesis strategy for valid ONNX graphs, with feeds and a way to compile them."""

import math
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import onnx
from helpers import ALL_RUNNABLE_TARGETS
from hypothesis import strategies as st
from onnx import helper
from onnx.reference import ReferenceEvaluator
from random_formats import random_accumulator, random_format

from lowfp_compiler import Quantizer, Recipe, Summation
from lowfp_compiler.recipes.presets import PRESETS

OPSET = 21
SIZES = (3, 1, 2, 5, 7, 16, 17, 33, 64, 65, 130, 200, 0, 263, 530)
MOST_ELEMENTS = 120_000
SPECIAL = (0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, -1e-45, 3e38, 448, 464, 65520, 0.5, 2.5)
FLOATS, INTEGERS = ("float32", "float16"), ("int32", "int64", "uint8", "int8")
FP8 = (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
# The reference lets these pass with sizes that ONNX forbids, and does not clamp a backward slice as ONNX does.
LAX = ("Gather", "GatherElements", "QuantizeLinear", "Conv", "AveragePool", "LayerNormalization", "Slice")
UNARY = "Relu Neg Abs Sqrt Floor Ceil Round Exp Log Tanh Erf Sigmoid Sin Cos Softplus Gelu Reciprocal Sign LeakyRelu"


@dataclass(repr=False)
class Case:
    model: onnx.ModelProto
    feeds: list
    recipe: object
    target: str
    threads: int
    page_bytes: int | None
    guard_at_end: bool
    verifies: bool
    is_saved: bool

    @property
    def calibration(self):
        return self.feeds[:1] if str(self.recipe).endswith(("+fit", "-static")) else None

    def __repr__(self):
        shapes = [{name: array.shape for name, array in feeds.items()} for feeds in self.feeds]
        nodes = "\n".join(helper.printable_node(node) for node in self.model.graph.node)
        return f"{nodes}\n{shapes} {self.recipe} {self.target} threads={self.threads} page_bytes={self.page_bytes}"


def check_size(*shape):
    """An empty axis counts as 1, since other feeds may fill it."""
    if math.prod(max(size, 1) for size in shape) > MOST_ELEMENTS:
        raise ValueError("too large")


def reference(node, values):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        feeds = {name: values[name] for name in node.input if name}
        # The reference calls np.dot, which skips a factor that is one zero, and so loses the other's NaNs.
        if node.op_type == "MatMul" and any(x.size == 1 for x in feeds.values()):
            return np.asarray(np.matmul(*(feeds[name] for name in node.input)))
        # Given one exponent of 0.5, NumPy takes a square root. That is NaN for -inf, where C's pow gives inf.
        if node.op_type == "Pow":
            feeds = {name: x.copy() for name, x in zip(feeds, np.broadcast_arrays(*feeds.values()), strict=True)}
        evaluator = ReferenceEvaluator(node, opsets={"": OPSET})
        result = np.asarray(evaluator.run(None, feeds)[0])
        # The reference marks padding with NaN, and so leaves the input's own NaNs out of an average.
        if node.op_type == "AveragePool":
            share_of_nans = evaluator.run(None, {name: np.isnan(x).astype(x.dtype) for name, x in feeds.items()})[0]
            result = np.where(share_of_nans > 0, np.nan, result)
        return result


class Grower:
    """Adds nodes one at a time, and runs each in onnx.reference to learn its shape."""

    def __init__(self, draw):
        self.draw, self.rng = draw, np.random.default_rng(draw(st.integers(0, 2**16)))
        self.nodes, self.values, self.inputs, self.weights, self.live = [], {}, {}, [], []
        self.has_specials = self.pick(False, False, True)

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def between(self, low, high):
        return self.draw(st.integers(low, high))

    def data(self, shape, dtype, specials=False):
        if np.dtype(dtype).name in (*INTEGERS, "bool"):
            return self.rng.integers(0 if dtype == "bool" else -9, 2 if dtype == "bool" else 9, shape).astype(dtype)
        x = np.asarray(self.rng.standard_normal(shape))
        if specials:
            x = np.where(self.rng.random(shape) < 0.05, self.rng.choice(SPECIAL, shape), x)
        with np.errstate(all="ignore"):
            return x.astype(dtype)

    def name(self, array):
        self.values[name := f"v{len(self.values)}"] = np.asarray(array)
        return name

    def constant(self, array):
        self.weights.append(name := self.name(array))
        return name

    def input(self, shape, dtype):
        name = self.name(self.data(shape, dtype, self.has_specials))
        self.inputs[name] = [f"n{size}" if self.pick(False, False, True) else size for size in shape]
        return name

    def operand(self, shape, dtype):
        fitting = [x for x in self.live if (self.values[x].shape, self.values[x].dtype) == (tuple(shape), dtype)]
        source = self.pick("constant", "input", *fitting)
        if source == "constant":
            return self.constant(self.data(shape, dtype))
        return self.input(shape, dtype) if source == "input" else source

    def node(self, op, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(np.array(x, np.int64)) for x in inputs]
        node = helper.make_node(op, names, [f"n{len(self.nodes)}_{op}"], f"{op}{len(self.nodes)}", **attributes)
        result = reference(node, self.values)
        check_size(*result.shape)
        self.nodes.append(node)
        self.values[node.output[0]] = result
        return node.output[0]

    def axis(self, x):
        return self.between(-x.ndim, x.ndim - 1)

    def as_float(self, name):
        return name if self.values[name].dtype.name in FLOATS else self.cast(name, "float32")

    def cast(self, name, dtype):
        return self.node("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def stretched(self, x):
        return [self.pick(size, 1) for size in x.shape[self.between(0, x.ndim) :]]

    # Each of these takes a value's name and array, and gives the name of a new value.

    def unary(self, name, x):
        return self.node(self.pick(*UNARY.split()), self.as_float(name))

    def binary(self, name, x):
        op = self.pick("Add", "Sub", "Mul", "Max", "Min", *["Div"] * (x.dtype.name in FLOATS))
        pair = [name, self.operand(self.stretched(x), x.dtype)]
        return self.node(op, *pair[:: self.pick(1, -1)])

    def where(self, name, x):
        mask = self.node(self.pick("Less", "Equal", "GreaterOrEqual"), name, self.operand(self.stretched(x), x.dtype))
        return self.node("Where", mask, name, self.operand(self.stretched(x), x.dtype))

    def convert(self, name, x):
        to = self.pick(*FLOATS, "int32", "int64", "bool", ml_dtypes.bfloat16, *FP8)
        cast = self.cast(name if to in ("int32", "int64") else self.as_float(name), to)
        return cast if to in (*FLOATS, *INTEGERS) else self.cast(cast, "float32")

    def matmul(self, name, x):
        name, batch = self.as_float(name), self.pick((), (), x.shape[:-2])
        right = self.operand((*batch, x.shape[-1], self.pick(*SIZES)), self.values[name].dtype)
        return self.node("MatMul", name, right)

    def layer(self, name, x):
        name, columns = self.cast(name, "float32"), self.pick(*SIZES)
        if x.ndim == 2 and self.pick(True, False):
            weights, bias = (self.constant(self.data(shape, "f4")) for shape in ((columns, x.shape[1]), (columns,)))
            return self.node("Gemm", name, weights, bias, transB=1, alpha=self.pick(1.0, 0.5))
        weights = self.data((x.shape[-1], columns), "f4")
        pruned = weights * (self.rng.random(weights.shape) >= self.pick(0, 0.7))
        return self.node("MatMul", name, self.constant(pruned))

    def attention(self, name, x):
        check_size(*x.shape[:-1], x.shape[-2])
        name = self.as_float(name)
        keys = self.node("Transpose", name, perm=[*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])
        return self.node("MatMul", self.node("Softmax", self.node("MatMul", name, keys)), name)

    def reduce(self, name, x):
        op = self.pick("ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceL2", "ArgMax")
        name, axes = self.as_float(name), list({self.axis(x) % x.ndim for _ in range(self.pick(1, 2))})
        if op == "ArgMax":
            return self.node(op, name, axis=axes[0], keepdims=self.pick(0, 1))
        return self.node(op, name, axes, keepdims=self.pick(0, 1))

    def normalize(self, name, x):
        name, op = self.cast(name, "float32"), self.pick("Softmax", "LayerNormalization")
        if op == "Softmax":
            return self.node(op, name, axis=self.axis(x))
        return self.node(op, name, *(self.constant(self.data(x.shape[-1:], "f4")) for _ in range(2)))

    def transpose(self, name, x):
        return self.node("Transpose", name, perm=self.draw(st.permutations(range(max(x.ndim, 1)))))

    def reshape(self, name, x):
        match self.pick("flatten", "unsqueeze", "swap", "own shape"):
            case "flatten":
                return self.node("Flatten", name, axis=self.between(0, x.ndim))
            case "unsqueeze":
                return self.node("Unsqueeze", name, [self.between(0, x.ndim)])
            case "swap":
                return self.node("Reshape", name, self.draw(st.permutations(x.shape)), allowzero=1)
        backwards = self.node("Slice", self.node("Shape", name), [-1], [-9], [0], [-1])
        return self.node("Reshape", name, backwards, allowzero=1)

    def slice(self, name, x):
        axis = self.axis(x)
        size, step = x.shape[axis], self.pick(1, 1, 2, 3, -1, -2)
        start, stop = self.between(-size, size), self.pick(self.between(-size - 1, size + 1), step * 2**61)
        return self.node("Slice", name, [start], [stop], [axis], [step])

    def concat(self, name, x):
        axis = self.axis(x) % x.ndim
        other = self.operand((*x.shape[:axis], self.pick(x.shape[axis], *SIZES), *x.shape[axis + 1 :]), x.dtype)
        return self.node("Concat", *self.draw(st.permutations([name, other, *[name] * self.pick(0, 1)])), axis=axis)

    def pad(self, name, x):
        mode = self.pick("constant", "edge", "reflect", "wrap") if x.size else "constant"
        most = 18 if mode == "constant" else min(x.shape) - 1
        return self.node("Pad", name, [self.pick(0, self.between(0, most)) for _ in range(2 * x.ndim)], mode=mode)

    def gather(self, name, x):
        axis = self.axis(x)
        if self.pick(False, True):
            return self.node("GatherElements", name, self.rng.integers(0, x.shape[axis], x.shape), axis=axis % x.ndim)
        shape = self.pick((), (4,), (2, 19))
        return self.node("Gather", name, self.rng.integers(-x.shape[axis], x.shape[axis], shape), axis=axis)

    def expand(self, name, x):
        if self.pick(False, True):
            return self.node("Tile", name, [self.pick(1, 2) for _ in range(max(x.ndim, 1))][: x.ndim or 1])
        sizes = [self.pick(1, 2), *(self.pick(*SIZES) if n == 1 else 1 for n in x.shape)]
        check_size(*sizes, *x.shape)
        return self.node("Expand", name, sizes)

    def window(self, name, x):
        if x.ndim < 3 or not 0 < x.size < 3000:
            raise ValueError("onnx.reference has no such windows, or takes too long")
        name, spatial = self.cast(name, "float32"), x.shape[2:]
        kernel = [self.between(1, min(3, size)) for size in spatial]
        settings = {"strides": [self.pick(1, 2) for _ in spatial], "pads": [self.between(0, k - 1) for k in kernel] * 2}
        if self.pick(True, True, False):
            groups = self.pick(1, x.shape[1])
            weights = self.data((groups * self.pick(1, 2, 17), x.shape[1] // groups, *kernel), "f4")
            return self.node("Conv", name, self.constant(weights), group=groups, **settings)
        return self.node("AveragePool", name, kernel_shape=kernel, **settings)

    def quantize(self, name, x):
        axis, dtype = self.axis(x) % x.ndim, self.pick(*FP8, np.int8, np.uint8)
        block = self.pick(0, 0, 2, 16)
        blocked = (*x.shape[:axis], math.ceil(x.shape[axis] / (block or 1)), *x.shape[axis + 1 :])
        grid = blocked if block else self.pick((), x.shape[axis : axis + 1])
        scales = self.constant(abs(self.data(grid, "f4")) / 8 + np.float32(0.01))
        zeros = self.constant(self.data(grid, dtype) if dtype is np.uint8 else np.zeros(grid, dtype))
        codes = self.node("QuantizeLinear", self.cast(name, "float32"), scales, zeros, axis=axis, block_size=block)
        return self.node("DequantizeLinear", codes, scales, zeros, axis=axis, block_size=block)

    def along_an_axis(self, name, x):
        axis = self.axis(x)
        match self.pick("Trilu", "Clip", "Pow", "ReduceMax", *["CumSum"] * (x.shape[axis] < 70)):
            case "Trilu" if x.ndim > 1:
                return self.node("Trilu", name, self.between(-3, 3), upper=self.pick(0, 1))
            case "Clip":
                return self.node("Clip", name, *(self.constant(np.array(end, x.dtype)) for end in (-1, 2)))
            case "Pow":
                return self.node("Pow", self.cast(name, "float32"), self.constant(np.float32(self.pick(2, 3, 0.5, -1))))
            case "CumSum":
                how = {"reverse": self.pick(0, 1), "exclusive": self.pick(0, 1)}
                return self.node("CumSum", self.cast(name, "float32"), axis, **how)
        return self.node("ReduceMax", name, [axis])

    def einsum(self, name, x):
        left = "abcdef"[: x.ndim]
        right = self.draw(st.permutations([*left, "z"]))[: self.between(1, 3)]
        kept = [label for label in self.draw(st.permutations(sorted({*left, *right}))) if self.pick(True, False)]
        other = self.operand([dict(zip(left, x.shape, strict=True)).get(label, 5) for label in right], "float32")
        return self.node(
            "Einsum", self.cast(name, "float32"), other, equation=f"{left},{''.join(right)}->{''.join(kept)}"
        )

    def quantized_layer(self, name, x):
        weights = self.constant(self.data((x.shape[-1], self.pick(*SIZES)), "f4"))
        left = self.quantize(name, x) if self.pick(False, True) else self.cast(name, "float32")
        return self.node("MatMul", left, self.quantize(weights, self.values[weights]))

    def experts(self, name, x):
        count, columns = self.pick(3, 1, 6), self.pick(*SIZES)
        check_size(*x.shape, columns)
        stack = self.constant(self.data((count, x.shape[-1], columns), "f4"))
        stack = self.quantize(stack, self.values[stack]) if self.pick(False, True) else stack
        indices = self.name(self.rng.integers(-count, count, shape := x.shape[:-1]))
        self.inputs[indices] = list(shape)
        rows = self.node("Unsqueeze", self.cast(name, "float32"), [-2])
        return self.node("MatMul", rows, self.node("Gather", stack, indices))

    def computed_size(self, name, x):
        """Uses the length of an axis after some arithmetic, as exporters do."""
        axis = self.axis(x) % x.ndim
        size = self.node("Shape", name, start=axis, end=axis + 1)
        for _ in range(self.between(0, 3)):
            if (op := self.pick("Add", "Div", "Mul", "Min", "Max", "Mod", "Floor", "Ceil")) in ("Floor", "Ceil"):
                scaled = self.node("Mul", self.cast(size, "float32"), self.constant(np.float32(self.pick(0.7, 1.5))))
                size = self.cast(self.node(op, scaled), "int64")
            else:
                size = self.node(op, size, [self.between(1, 3)])
        match self.pick("crop", "crop the start", "pad", "range", "divide", "broadcast one"):
            case "crop":
                return self.node("Slice", name, [self.pick(0, 1)], size, [axis], [1])
            case "crop the start":
                return self.node("Slice", name, size, [self.pick(-1, 2**62)], [axis], [1])
            case "pad":
                return self.node(
                    "Pad", name, self.node("Concat", [0] * (x.ndim + axis), size, [0] * (x.ndim - axis - 1), axis=0)
                )
            case "range":
                numbers = self.node("Range", 0, self.node("Squeeze", size, [0]), self.pick(1, 2))
                check_size(*x.shape, *self.values[numbers].shape)
                return self.node("Add", self.node("Unsqueeze", name, [-1]), self.cast(numbers, x.dtype))
            case "divide":
                return self.node("Div", self.cast(name, "float32"), self.node("Sqrt", self.cast(size, "float32")))
        return self.node("Sub", name, self.node("Slice", name, [0], [1], [axis], [1]))

    def grow(self):
        steps = [self.layer, self.binary, self.unary, self.matmul, self.attention, self.reduce, self.normalize]
        steps += [self.where, self.convert, self.transpose, self.reshape, self.slice, self.concat, self.pad]
        steps += [self.gather, self.expand, self.window, self.quantize, self.layer]
        steps += [self.along_an_axis, self.einsum, self.quantized_layer, self.experts, *[self.computed_size] * 2]
        name, step = self.pick(self.live[-1], *reversed(self.live)), self.pick(*steps)
        x = self.values[name]
        # The reference refuses what makes no sense for this value.
        with suppress(ValueError, TypeError, IndexError, RuntimeError, ArithmeticError):
            if x.ndim or step in (self.binary, self.unary, self.where, self.convert):
                self.live.append(step(name, x))

    def recipe(self):
        def quantizer():
            how = {
                "rounding": self.pick(None, "toward-zero", "stochastic"),
                "seed": 1,
                "saturate": self.pick(True, False),
            }
            block = self.pick(None, (None, None), (16, 3), (5, None), (1, 1), (32, 64))
            format = self.pick("e4m3", "e5m2", "hif8", "int8", "e2m1", "e3m2", "e4m3fnuz", "int4")
            return Quantizer(format, block, self.pick("f32", "bf16", "e8m0", "e4m3"), **how)

        match self.pick("none", "preset", "preset", "own", "hardware", "integer", "designed", "pruned", "fitted"):
            case "pruned":
                return replace(
                    PRESETS[self.pick("hif8", "e4m3+bf16", "e5m2+amx", "int8+int8", "mxfp8")], compress_zeros=True
                )
            case "fitted":
                return self.pick("nvfp4+fit", "int4+int8+fit", "mxfp4+act+fit", "e4m3-block+fit")
            case "preset":
                return self.pick(*PRESETS)
            case "own":
                summation = Summation(self.pick(None, "f32", "f64", "f16", "bf16"), self.pick("auto", None, 7, 64))
                return Recipe(quantizer(), quantizer() if self.pick(False, True) else None, summation)
            case "integer":
                format = self.pick("int8", "uint8", "int4", "e2m1", "e2m3", "int2")
                block, scale = self.pick(None, (32, 1), (16, 3), (6, None)), self.pick("f32", "f16", "e8m0", "e4m3")
                rows = Quantizer(self.pick("int8", "uint8", "e2m1"), self.pick("weights", None, (1, 64)))
                return Recipe(Quantizer(format, block, scale), rows, Summation("i32", self.pick("auto", 7, 64)))
            case "designed":
                seed = self.draw(st.integers(0, 2**16))
                weights = Quantizer(random_format(seed), self.pick(None, (32, 1), (5, None)), scale_target=1)
                if self.pick(False, True):
                    return Recipe(weights, compress_zeros=True)
                return Recipe(
                    weights, self.pick("hif8", "int4"), Summation(random_accumulator(seed), self.pick(40, None))
                )
            case "hardware":
                return Recipe(
                    "e4m3",
                    "e5m2",
                    Summation(self.pick("hopper", "ada", "bf16-dot", "bf16-amx"), self.pick(128, None, 40)),
                )
        return None

    def other_feeds(self):
        """For other values of the symbols, if the graph takes them."""
        sizes = {
            size: self.pick(1, 4, 19, 0) for shape in self.inputs.values() for size in shape if isinstance(size, str)
        }
        shapes = {name: [sizes.get(size, size) for size in shape] for name, shape in self.inputs.items()}
        with suppress(ValueError, TypeError, IndexError, RuntimeError, ArithmeticError):
            for shape in shapes.values():
                check_size(*shape)
            feeds = {name: self.data(shape, self.values[name].dtype) for name, shape in shapes.items()}
            values = self.values | feeds
            for node in self.nodes:
                values[node.output[0]] = reference(node, values)
                check_size(*values[node.output[0]].shape)
                is_resized = values[node.input[0]].shape != self.values[node.input[0]].shape
                if is_resized and node.op_type in LAX and (node.op_type != "Slice" or values[node.input[4]] < 0):
                    return []
            return [feeds] if sizes else []
        return []


@st.composite
def cases(draw):
    grower = Grower(draw)
    shape = []
    for _ in range(grower.pick(2, 3, 4, 1, 0)):
        shape.append(
            grower.pick(*(size for size in SIZES if size * math.prod(filter(None, shape)) <= MOST_ELEMENTS // 4))
        )
    grower.live.append(grower.input(shape, grower.pick("float32", "float32", "float32", "float16", "int32", "int64")))
    for _ in range(grower.pick(5, 2, 3, 7, 10, 14)):
        grower.grow()
    last = grower.node("Identity", grower.live[-1])
    values = grower.values

    def declared(name, shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(values[name].dtype), shape)

    graph = helper.make_graph(
        grower.nodes,
        "random",
        [declared(name, shape) for name, shape in grower.inputs.items()],
        [declared(name, None) for name in dict.fromkeys([last, grower.pick(last, *grower.live)])],
        [onnx.numpy_helper.from_array(values[name], name) for name in grower.weights],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    feeds = [{name: values[name] for name in grower.inputs}, *grower.other_feeds()]
    how = grower.pick(*ALL_RUNNABLE_TARGETS), grower.pick(1, 2, 3), grower.pick(None, None, None, 1024)
    checks = grower.pick(True, False), grower.pick(False, False, False, True), grower.pick(False, True)
    return Case(model, feeds, grower.recipe(), *how, *checks)
