"""Puts a random graph inside branches and loops, and behind ops whose sizes data decides."""

from dataclasses import replace

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx import TensorProto, helper
from random_graphs import cases


class Wrapper:
    """Each method wraps the graph once more. `expected` has, for each set of feeds, what the outputs must be."""

    def __init__(self, draw, case, expected):
        self.draw, self.rng = draw, np.random.default_rng(draw(st.integers(0, 2**16)))
        self.nodes, self.inputs = list(case.model.graph.node), list(case.model.graph.input)
        self.outputs, self.weights = [x.name for x in case.model.graph.output], list(case.model.graph.initializer)
        self.feeds, self.expected = [dict(each) for each in case.feeds], [list(each.values()) for each in expected]
        self.count = 0

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def name(self):
        self.count += 1
        return f"c{self.count}"

    def node(self, op, *inputs, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, names[0], **attributes))
        return names[0] if op not in ("If", "Loop") else names

    def constant(self, value):
        self.weights.append(onnx.numpy_helper.from_array(np.array(value), name := self.name()))
        return name

    def fed(self, arrays, shape=()):
        name, kind = self.name(), helper.np_dtype_to_tensor_dtype(np.asarray(arrays[0]).dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        for feeds, array in zip(self.feeds, arrays, strict=True):
            feeds[name] = np.asarray(array)
        return name

    def graph(self, inputs, outputs):
        """Of the nodes so far."""
        inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in (inputs, outputs))
        nodes, self.nodes = self.nodes, []
        return helper.make_graph(nodes, self.name(), inputs, outputs)

    def branch(self):
        """The other branch gives each result twice over, along its first axis."""
        flags = [self.pick(True, False) for _ in self.feeds]
        then = self.graph([], self.outputs)
        self.nodes = list(then.node)
        doubled = [
            self.node("Concat", x, x, axis=0) if y.ndim else x
            for x, y in zip(self.outputs, self.expected[0], strict=True)
        ]
        otherwise = self.graph([], doubled)
        self.outputs = self.node("If", self.fed(flags), outputs=len(doubled), then_branch=then, else_branch=otherwise)
        self.expected = [
            [y if flag or not y.ndim else np.concatenate([y, y]) for y in results]
            for flag, results in zip(flags, self.expected, strict=True)
        ]

    def renamed(self, x):
        """Gives an input a new name, so that a node can take its old one."""
        old, x.name = x.name, self.name()
        for feeds in self.feeds:
            feeds[x.name] = feeds.pop(old)
        return old

    def loop(self):
        """One input is carried, or is a row of a stack. The results are stacked, and one goes into a growing vector."""
        counts, ends_itself, x = [self.pick(2, 1, 3) for _ in self.feeds], self.pick(False, True), self.inputs[0]
        count, old, inner = self.fed(counts), self.renamed(x), self.nodes
        iteration, goes_on, given, held, older = (self.name() for _ in range(5))
        self.nodes, ones = [], self.constant(np.ones(len(x.type.tensor_type.shape.dim), np.int64))
        shape = self.node("Concat", self.node("Reshape", count, self.constant([1])), ones, axis=0)
        stack, before = self.node("Expand", x.name, shape), self.nodes
        row = self.pick(("Gather", [stack, iteration]), ("Identity", [given]))
        self.nodes = [helper.make_node(*row, [old]), *inner]
        more = self.node("Less", self.node("Add", iteration, self.constant(1)), count) if ends_itself else goes_on
        longer = self.node("Concat", held, self.node("Reshape", self.outputs[0], self.constant([-1])), axis=0)
        body = self.graph([iteration, goes_on, given, held, older], [more, given, longer, held, *self.outputs])
        limit = self.pick("", self.constant(2**63 - 1)) if ends_itself else count
        self.nodes, nothing = before, self.constant(np.zeros(0, self.expected[0][0].dtype))
        initial = self.constant(True), x.name, nothing, nothing
        self.outputs = self.node("Loop", limit, *initial, outputs=3 + len(self.outputs), body=body)[1:]
        self.expected = [
            [*(np.tile(results[0].reshape(-1), times) for times in (n, n - 1)), *(np.stack([y] * n) for y in results)]
            for n, results in zip(counts, self.expected, strict=True)
        ]

    def found_sizes(self):
        """One symbolic axis is fed longer, and cut back by Compress or Slice."""
        axes = [(x, axis, dim.dim_param) for x in self.inputs for axis, dim in enumerate(x.type.tensor_type.shape.dim)]
        if not (symbols := sorted({symbol for _, _, symbol in axes if symbol.startswith("n")})):
            return
        symbol, inner, compresses = self.pick(*symbols), self.nodes, self.pick(True, False)
        chosen, self.nodes = [(x, axis) for x, axis, own in axes if own == symbol], []
        lengths = [feeds[chosen[0][0].name].shape[chosen[0][1]] for feeds in self.feeds]
        masks = [self.rng.permutation(n + 2) < n if compresses else np.arange(n + 2) >= 2 for n in lengths]
        given = self.fed(masks, [f"longer_{symbol}"]) if compresses else self.fed([[2]] * len(masks), [1])
        for x, axis in chosen:
            old = self.renamed(x)
            x.type.tensor_type.shape.dim[axis].dim_param = f"longer_{symbol}"
            if compresses:
                cut = helper.make_node("Compress", [x.name, given], [old], axis=axis)
            else:
                cut = helper.make_node("Slice", [x.name, given, self.constant([2**62]), self.constant([axis])], [old])
            self.nodes.insert(0, cut)
            for feeds, mask in zip(self.feeds, masks, strict=True):
                short = feeds[x.name]
                feeds[x.name] = np.ones((*short.shape[:axis], len(mask), *short.shape[axis + 1 :]), short.dtype)
                np.moveaxis(feeds[x.name], axis, 0)[mask] = np.moveaxis(short, axis, 0)
        self.nodes += inner


@st.composite
def wrapped_cases(draw, run):
    """A case, and its outputs with no recipe. Those follow from what `run` gives for the graph inside."""
    case = draw(cases())
    expected = [run(case.model, feeds) for feeds in case.feeds]
    wrapper = Wrapper(draw, replace(case, model=onnx.ModelProto.FromString(case.model.SerializeToString())), expected)
    for _ in range(wrapper.pick(2, 1, 3)):
        wrapper.pick(wrapper.loop, wrapper.found_sizes, wrapper.branch)()
    outputs = [
        helper.make_tensor_value_info(wrapper.node("Identity", x), TensorProto.UNDEFINED, None) for x in wrapper.outputs
    ]
    graph = helper.make_graph(wrapper.nodes, "wrapped", wrapper.inputs, outputs, wrapper.weights)
    model = helper.make_model(graph, opset_imports=case.model.opset_import)
    return replace(case, model=model, feeds=wrapper.feeds, is_saved=True), wrapper.expected
