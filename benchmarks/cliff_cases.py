"""The seeded graphs of `cliffs.py`. Each function gives the ONNX text that makes `b` of the feature map `a`."""

import math
import zlib

import numpy as np
import onnx
from onnx import numpy_helper

CHANNELS = (3, 8, 12, 16, 24, 32, 58, 64, 96, 128, 256)
ELEMENTS = (2**16, 2**18, 2**19)
OPS = {}


class Case:
    """One op on [batch, channels, sides...]. If it is `between` two convolutions, the compiler chooses its layout."""

    def __init__(self, name, seed, between):
        self.name, self.seed, self.between, self.weights = name, seed, between, {}
        self.rng = np.random.default_rng([seed, between, zlib.crc32(name.encode())])
        self.batch, self.channels = self.pick(1, 1, 2), self.pick(*CHANNELS)
        self.axes = self.pick(*OPS[name].axes)
        side = (self.pick(*ELEMENTS) / self.batch / self.channels) ** (1 / self.axes)
        self.sides = [2 * max(2, round(side * self.rng.uniform(0.35, 0.65))) for _ in range(self.axes)]
        self.shape = (self.batch, self.channels, *self.sides)
        self.text = OPS[name](self)
        self.x = self.rng.standard_normal(self.shape, np.float32)

    def __str__(self):
        where = ", between convolutions" if self.between else ""
        return f"{self.name} {self.seed}{where}: {list(self.shape)} {self.text}"

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def constant(self, array):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(array)
        return name

    def normal(self, *shape):
        return self.constant(self.rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:])))

    def each_side(self, value):
        return [value] * self.axes

    def model(self):
        if not self.between:
            return self._parsed(f"a = Identity(x) {self.text} y = Identity(b)")
        first = f"a = Conv(x, {self.normal(self.channels, self.channels, *self.each_side(1))}) {self.text}"
        inferred = self._parsed(f"{first} y = Identity(b)").graph.output[0].type.tensor_type.shape.dim
        return self._parsed(f"{first} y = Conv(b, {self.normal(16, inferred[1].dim_value, *self.each_side(1))})")

    def _parsed(self, body):
        header = f'<ir_version: 10, opset_import: ["": 21]> case (float{list(self.shape)} x) => (y)'
        model = onnx.parser.parse_model(f"{header} {{ {body} }}")
        model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in self.weights.items())
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def op(axes=(1, 2, 2, 2, 3), chains=True):
    """`chains` says that the result is a feature map again."""

    def register(function):
        function.axes, function.chains = axes, chains
        OPS[function.__name__] = function
        return function

    return register


def cases(names, seeds):
    """Each op alone in float32, and if it can be, between convolutions in float32 and as onnxruntime quantizes that."""
    for seed in seeds:
        for name in names:
            yield Case(name, seed, False), "float32"
            if OPS[name].chains:
                yield from ((Case(name, seed, True), kind) for kind in ("float32", "int8"))


def _window(case, size, stride, dilation=1):
    pads = case.each_side(size // 2 * dilation) * 2
    return f"kernel_shape = {case.each_side(size)}, strides = {case.each_side(stride)}, pads = {pads}"


def _conv(case, groups, outputs):
    size = case.pick(1, 3, 3, *(5, 7) * (case.axes < 3))
    stride, rate = case.pick((1, 1), (1, 1), (2, 1), (1, 2))
    weights = case.normal(outputs, case.channels // groups, *case.each_side(size))
    settings = f"{_window(case, size, stride, rate)}, dilations = {case.each_side(rate)}, group = {groups}"
    return f"b = Conv<{settings}>(a, {weights}, {case.normal(outputs)})"


@op()
def dense(case):
    return _conv(case, 1, case.pick(1, *CHANNELS[:8]))


@op()
def grouped(case):
    groups = case.pick(*(n for n in (2, 3, 4, 8, 16, 32) if case.channels % n == 0))
    return _conv(case, groups, case.channels * case.pick(1, 1, 2))


@op()
def depthwise(case):
    return _conv(case, case.channels, case.channels)


@op()
def transposed(case):
    (size, stride), groups = case.pick((2, 2), (3, 2), (4, 2), (3, 1)), case.pick(1, 1, case.channels)
    weights = case.normal(case.channels, case.pick(3, 16, 32) if groups == 1 else 1, *case.each_side(size))
    return f"b = ConvTranspose<strides = {case.each_side(stride)}, group = {groups}>(a, {weights})"


@op()
def pool(case):
    size, stride = case.pick((2, 2), (3, 2), (3, 1), (5, 1))
    return f"b = {case.pick('MaxPool', 'AveragePool')}<{_window(case, size, stride)}>(a)"


@op()
def gate(case):
    return f"m = {case.pick('GlobalAveragePool', 'GlobalMaxPool')}(a) s = Sigmoid(m) b = Mul(a, s)"


@op(axes=(2,))
def resize(case):
    mode, factor = case.pick("nearest", "linear", "linear", "cubic"), case.pick(2, 2, 0.5, 1.5)
    return f'b = Resize<mode = "{mode}">(a, "", {case.constant(np.float32([1, 1, factor, factor]))})'


@op()
def concat(case):
    return f"n = Neg(a) b = Concat<axis = {case.pick(1, 1, -1, 2)}>({case.pick('a, n', 'a, n, a')})"


@op()
def pad(case):
    pads = case.constant([0, 0, *case.each_side(case.pick(1, 3))] * 2)
    return f'b = Pad<mode = "{case.pick("constant", "reflect", "edge")}">(a, {pads})'


@op()
def slices(case):
    axis, step = case.pick(1, 2, -1), case.pick(1, 2, 3, -1)
    parts = (1, 2**31) if step > 0 else (-1, -(2**31))
    return f"b = Slice(a, {', '.join(case.constant([each]) for each in (*parts, axis, step))})"


@op(axes=(2,))
def depth_and_space(case):
    if case.channels % 4 or case.pick(False, True):
        return "b = SpaceToDepth<blocksize = 2>(a)"
    return f'b = DepthToSpace<blocksize = 2, mode = "{case.pick("CRD", "DCR")}">(a)'


@op()
def shuffle(case):
    split = case.constant([case.batch, 3 if case.channels == 3 else 2, -1, *case.sides])
    order = [0, 2, 1, *range(3, 3 + case.axes)]
    return f"g = Reshape(a, {split}) t = Transpose<perm = {order}>(g) b = Reshape(t, {case.constant(case.shape)})"


@op()
def norm(case):
    groups = case.pick(*(n for n in (1, 4, 8, case.channels) if case.channels % n == 0))
    return (
        f"b = GroupNormalization<num_groups = {groups}>(a, {case.normal(case.channels)}, {case.normal(case.channels)})"
    )


@op()
def norm_of_channels(case):
    axes, epsilon = case.constant([1]), case.constant(np.float32(1e-5))
    centered = f"m = ReduceMean(a, {axes}) d = Sub(a, m) s = Mul(d, d) v = ReduceMean(s, {axes})"
    return f"{centered} e = Add(v, {epsilon}) r = Sqrt(e) b = Div(d, r)"


@op()
def softmax(case):
    return f"b = {case.pick('Softmax', 'LogSoftmax')}<axis = {case.pick(1, 1, 2, -1)}>(a)"


@op()
def reduce(case):
    axes = case.constant(case.pick([1], [2], [-1], [*range(2, 2 + case.axes)], [0, -1]))
    return f"b = Reduce{case.pick('Sum', 'Mean', 'Max', 'L2')}(a, {axes})"


@op()
def activation(case):
    if (name := case.pick("PRelu", "Tanh", "Gelu", "HardSwish", "Mish", "Elu", "Softplus")) == "PRelu":
        return f"b = PRelu(a, {case.normal(case.channels, *case.each_side(1))})"
    return f"b = {name}(a)"


@op()
def broadcast(case):
    shape = [size if case.pick(False, True) else 1 for size in case.shape]
    return f"b = {case.pick('Add', 'Mul', 'Max')}(a, {case.normal(*shape)})"


@op(axes=(2,))
def response_norm(case):
    return "b = LRN<size = 5>(a)"


def _short_rows(case):
    length = case.pick(2, 3, 4, 5, 8, 10)
    case.shape = (math.prod(case.shape) // length, length)


@op(chains=False)
def short_rows(case):
    _short_rows(case)
    last, length = case.constant([-1]), case.shape[-1]
    norm = f"b = LayerNormalization(a, {case.normal(length)})"
    return case.pick(f"b = ReduceSum(a, {last})", f"b = ReduceMax(a, {last})", "b = Softmax(a)", norm)


@op(chains=False)
def short_concat(case):
    _short_rows(case)
    return "n = Neg(a) b = Concat<axis = -1>(a, n)"


@op(chains=False)
def short_broadcast(case):
    _short_rows(case)
    return f"b = Mul(a, {case.pick(case.normal(case.shape[0], 1), case.normal(case.shape[1]))})"


@op(chains=False)
def transpose(case):
    return f"b = Transpose<perm = {case.rng.permutation(len(case.shape)).tolist()}>(a)"


@op(chains=False)
def gather(case):
    axis = case.pick(1, 2, -1)
    return f"b = Gather<axis = {axis}>(a, {case.constant(case.rng.permutation(case.shape[axis]))})"


@op(chains=False)
def arg_max(case):
    return f"b = ArgMax<axis = {case.pick(1, 2, -1)}>(a)"


@op(chains=False)
def running_sum(case):
    return f"b = CumSum(a, {case.constant(case.pick(1, 2, -1))})"


@op(chains=False)
def tile(case):
    return f"b = Tile(a, {case.constant([case.pick(1, 1, 2) for _ in case.shape[1:]] + [2])})"


@op(axes=(1,), chains=False)
def linear(case):
    depth = case.pick(3, 17, 100, 512)
    case.shape = (case.pick(1, 3, 50, 2000), depth)
    return f"b = MatMul(a, {case.normal(depth, case.pick(1, 2, 10, 70, 1000))})"


@op(axes=(1,), chains=False)
def small_matmuls(case):
    rows, depth = case.pick(1, 3, 4, 16, 49), case.pick(3, 4, 8, 32)
    case.shape = (2**17 // rows // depth, rows, depth)
    return "t = Transpose<perm = [0, 2, 1]>(a) b = MatMul(a, t)"
