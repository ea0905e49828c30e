"""Seeded chains of the layers that CNNs have, in sizes that fill vectors and tiles and leave ragged ends."""

import numpy as np
from onnx import helper, numpy_helper

CHANNELS = (1, 3, 4, 8, 12, 16, 21, 32, 48, 80)
SIDES = {1: (9, 40, 300), 2: (5, 7, 16, 23), 3: (3, 5, 9)}


class RandomCnn:
    def __init__(self, seed):
        self.rng, self.nodes, self.weights = np.random.default_rng(seed), [], []
        self.axes, self.is_quantized = self.pick(1, 2, 2, 2, 3), self.pick(False, True)
        self.has_convolution = self.has_depthwise = False
        self.zero_type = self.pick(np.uint8, np.uint8, np.int8)
        self.sides = [self.pick(*SIDES[self.axes]) for _ in range(self.axes)]
        self.channels = self.pick(*CHANNELS)
        self.x = self.normal(self.pick(1, 2), self.channels, *self.sides)
        declared = self.pick(self.x.shape, ["n", *self.x.shape[1:]], ["n", self.channels, *"dhw"[-self.axes :]])
        layers = self.conv, self.conv, self.transposed, self.pool, self.resize, self.norm, self.gate, self.concat
        layers += self.conv, self.transposed, self.pad, self.shuffle, self.along_channels
        value = self.rounded("x")
        for layer in (
            self.pick(self.conv, self.conv, self.transposed, self.pool),
            *(self.pick(*layers) for _ in range(2)),
        ):
            value = self.activation(self.rounded(layer(value)))
        ports = [[helper.make_tensor_value_info(name, 1, shape)] for name, shape in (("x", declared), ("y", None))]
        graph = helper.make_graph(
            [*self.nodes, helper.make_node("Identity", [value], ["y"])], "cnn", *ports, self.weights
        )
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def node(self, op, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, names, [f"{op}{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def rounded(self, x, is_positive=False):
        if not self.is_quantized:
            return x
        scale, negatives = np.float32(self.rng.uniform(0.02, 0.05)), self.rng.integers(100, 150)
        parts = scale, self.zero_type(np.iinfo(self.zero_type).min + (0 if is_positive else negatives))
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *parts), *parts)

    def filters(self, *shape, axis=0):
        weights = self.normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))
        if not self.is_quantized:
            return weights
        others = self.pick(None, tuple(each for each in range(len(shape)) if each != axis))
        scale = abs(weights).max(others, keepdims=True) / np.float32(127)
        codes = np.round(weights / scale).astype(np.int8)
        return self.node("DequantizeLinear", codes, scale.ravel() if others else scale.reshape(()), axis=axis)

    def activation(self, x):
        if (op := self.pick(None, "Relu", "Gelu", "Sigmoid")) is None:
            return x
        y = self.rounded(self.node(op, x), is_positive=op != "Gelu")
        return self.rounded(self.node("Mul", x, y)) if op == "Sigmoid" else y

    def slide(self, rates=(1, 1, 2)):
        """The attributes of a window that fits, which also sets the new sizes."""
        taps = [self.pick(1, 2, 3, 3, *(5, 7) * (self.axes < 3)) for _ in self.sides]
        strides, dilations = ([self.pick(*each) for _ in self.sides] for each in ((1, 1, 2, 3), rates))
        reaches = [(size - 1) * rate + 1 for size, rate in zip(taps, dilations, strict=True)]
        pads = [
            each // 2 if side < each else self.pick(0, each // 2)
            for side, each in zip(self.sides, reaches, strict=True)
        ]
        self.sides = [(s + 2 * p - r) // n + 1 for s, p, r, n in zip(self.sides, pads, reaches, strides, strict=True)]
        return {"kernel_shape": taps, "strides": strides, "dilations": dilations, "pads": pads * 2}

    def groups(self):
        return self.pick(1, 1, self.channels, *(n for n in (2, 3, 4, 7, 8) if self.channels % n == 0))

    def note(self, inputs, groups):
        self.has_convolution = True
        self.has_depthwise |= 1 < groups == inputs == self.channels

    def conv(self, x):
        inputs, groups, window = self.channels, self.groups(), self.slide()
        self.channels = (
            self.pick(*CHANNELS)
            if groups == 1
            else groups * (self.pick(1, 1, 2) if groups == inputs else self.pick(1, 2, 3, 4, 8, 17))
        )
        self.note(inputs, groups)
        weights = self.filters(self.channels, inputs // groups, *window["kernel_shape"])
        return self.node("Conv", x, weights, self.normal(self.channels), group=groups, **window)

    def transposed(self, x):
        inputs, groups = self.channels, self.groups()
        self.channels = groups * self.pick(1, 1 if groups == inputs else 5, 2 if groups > 1 else 16)
        taps, strides = ([self.pick(*each) for _ in self.sides] for each in ((1, 2, 3, 4, 5), (1, 2, 2, 4 - self.axes)))
        dilations = [self.pick(1, 1, 1, 2) for _ in self.sides]
        before, after = ([int(self.rng.integers((size + 1) // 2)) for size in taps] for _ in range(2))
        extra = [int(self.rng.integers(step)) for step in strides]
        self.sides = [
            (side - 1) * step + (size - 1) * rate + 1 + more - first - last
            for side, step, size, rate, more, first, last in zip(
                self.sides, strides, taps, dilations, extra, before, after, strict=True
            )
        ]
        self.note(inputs, groups)
        weights = self.filters(inputs, self.channels // groups, *taps, axis=1)
        window = {"strides": strides, "dilations": dilations, "pads": before + after, "output_padding": extra}
        return self.node("ConvTranspose", x, weights, group=groups, **window)

    def pad(self, x):
        amounts = [min(self.pick(1, 2), side - 1) for side in self.sides]
        self.sides = [side + 2 * amount for side, amount in zip(self.sides, amounts, strict=True)]
        return self.node("Pad", x, [0, 0, *amounts] * 2, mode=self.pick("constant", "reflect", "edge"))

    def shuffle(self, x):
        groups = self.groups()
        split = self.node("Reshape", x, [-1, groups, self.channels // groups, *self.sides])
        swapped = self.node("Transpose", split, perm=[0, 2, 1, *range(3, 3 + self.axes)])
        return self.node("Reshape", swapped, [-1, self.channels, *self.sides])

    def along_channels(self, x):
        if self.pick(False, True):
            return self.node("Softmax", x, axis=1)
        return self.node("Sub", x, self.node("ReduceMean", x, [1]))

    def pool(self, x):
        return self.node(self.pick("MaxPool", "AveragePool"), x, **self.slide(rates=(1,)))

    def resize(self, x):
        self.sides = [2 * side for side in self.sides]
        mode = self.pick("nearest", *["linear"] * (self.axes > 1), *["cubic"] * (self.axes == 2))
        return self.node("Resize", x, "", np.float32([1, 1, *[2] * self.axes]), mode=mode)

    def norm(self, x):
        parts = self.normal(self.channels), self.normal(self.channels)
        if self.pick(False, True):
            return self.node("InstanceNormalization", x, *parts, epsilon=0.01)
        return self.node("GroupNormalization", x, *parts, num_groups=self.groups(), epsilon=0.01)

    def gate(self, x):
        means = self.rounded(self.node("ReduceMean", x, np.arange(2, 2 + self.axes)))
        return self.node("Mul", x, self.rounded(self.node("Sigmoid", means)))

    def concat(self, x):
        kept = (self.channels + 1) // 2
        self.channels += kept
        return self.node("Concat", x, self.rounded(self.node("Neg", self.node("Slice", x, [0], [kept], [1]))), axis=1)
