"""Every op that docs/onnx-ops.md lists runs in each opset that has it: `make test-onnx`.

ONNX's node cases are written for an op's latest version. Each is rewritten for the older opset, and the first that is
valid there is run. Its expected result stands, since the cases that an older version would change are passed over.
"""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import pytest
from helpers import onnx_model
from onnx import helper, numpy_helper
from onnx_cases import PAGE, all_cases, outcome

from lowfp_compiler.frontends.onnx.importer import OLDEST_OPSET, find_schema

OPS = re.findall(r"^\| (\w+) +\| +\d", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
OPSETS = range(OLDEST_OPSET, onnx.defs.onnx_opset_version() + 1)


@cache
def cases_by_op():
    found = defaultdict(list)
    for case in all_cases():
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            found[case.model.graph.node[0].op_type].append(case)
    return found


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def rewritten(case, opset):
    """The case in another opset, with the inputs that were attributes there moved; or None if it is not valid there."""
    model, (inputs, outputs) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    (node,), graph = model.graph.node, model.graph
    own = next(entry for entry in model.opset_import if entry.domain == node.domain)
    old, new = find_schema(node.domain, node.op_type, opset), find_schema(node.domain, node.op_type, own.version)
    if node.domain:
        # An op of another domain has its own versions, and expands into ops of the default one.
        old, own = new, next((e for e in model.opset_import if not e.domain), None) or model.opset_import.add()
    own.version, feeds = opset, dict(zip((value.name for value in graph.input), inputs, strict=True))
    for position, formal in reversed(list(enumerate(new.inputs))):
        if formal.name in old.attributes and position < len(node.input) and (name := node.input.pop(position)):
            value = as_array(feeds.pop(name))
            if not value.size:
                return None
            node.attribute.append(helper.make_attribute(formal.name, value.tolist()))
            graph.input.remove(next(each for each in graph.input if each.name == name))
    for position, name in enumerate(node.input):
        if not name and position < len(old.inputs) and old.inputs[position].option.name == "Single":
            node.input[position] = f"empty{position}"
            graph.initializer.append(numpy_helper.from_array(np.zeros(0, np.float32), node.input[position]))
    if node.op_type == "RoiAlign" and opset < 16:
        # Its first version has only this mode, and no attribute for it.
        for attribute in [each for each in node.attribute if each.s == b"output_half_pixel"]:
            node.attribute.remove(attribute)
    if node.op_type == "Loop" and opset >= 13:
        give_axes_as_inputs(node.attribute[0].g)
    if not is_the_same_op(node, opset, feeds):
        return None
    if node.op_type == "HammingWindow" and old.since_version < new.since_version:
        # Its first version has 25/46 where the later one has 0.54.
        outputs = [np.float32(25 / 46 - 21 / 46 * (0.54 - outputs[0].astype("d")) / 0.46)]
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    return replace(case, model=model, data_sets=[(list(feeds.values()), outputs)])


def give_axes_as_inputs(body):
    for node in [each for each in body.node if each.op_type == "Unsqueeze" and each.attribute]:
        node.input.append(f"{node.output[0]} axes")
        body.initializer.append(numpy_helper.from_array(np.array(node.attribute.pop().ints), node.input[1]))


def is_the_same_op(node, opset, feeds):
    """Before opset 13 a softmax flattened its input."""
    if node.op_type in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        return as_array(feeds[node.input[0]]).ndim == 2 and not node.attribute
    return True


def per_group_norm(case, opset):
    """Before opset 21 a group, not a channel, had the scale. No node case has that, so this one is worked out here."""
    x, scale, bias = np.arange(24, dtype="f").reshape(2, 4, 3) ** 2, np.float32([2, 3]), np.float32([1, -1])
    grouped = x.reshape(2, 2, 6)
    normal = (grouped - grouped.mean(2, keepdims=True)) / np.sqrt(grouped.var(2, keepdims=True) + 1e-5)
    graph = "(float[2,4,3] x, float[2] s, float[2] b) => (float[2,4,3] y) {y = GroupNormalization<num_groups=2>(x,s,b)}"
    expected = (normal * scale[:, None] + bias[:, None]).reshape(x.shape)
    return replace(case, model=onnx_model(graph, opset), data_sets=[([x, scale, bias], [expected])])


@pytest.mark.parametrize("op", OPS)
def test_an_op_runs_in_every_opset_that_has_it(op):
    supported = (case for case in cases_by_op()[op] if outcome(case) == "passed")
    tried, domain = [], cases_by_op()[op][0].model.graph.node[0].domain

    def candidates():
        yield from list(tried)
        for case in supported:
            tried.append(case)
            yield case

    own_opset = max(entry.version for entry in cases_by_op()[op][0].model.opset_import)
    opsets = [opset for opset in OPSETS if (opset >= own_opset if domain else find_schema("", op, opset))]
    # A deprecated op, such as Upsample, is valid only in the older opset of its own cases, which are run here.
    if not domain and find_schema("", op, opsets[0]).deprecated:
        opsets = [own_opset]
    assert opsets
    for opset in opsets:
        if op == "GroupNormalization" and opset < 21:
            case = per_group_norm(next(candidates()), opset)
        else:
            case = next(filter(None, (rewritten(each, opset) for each in candidates())), None)
        assert case, f"no case of {op} is valid in opset {opset}"
        assert (case.name, opset, outcome(case)) == (case.name, opset, "passed")
