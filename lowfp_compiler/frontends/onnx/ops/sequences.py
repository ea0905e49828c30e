"""Sequences, as far as exporters use them: to split a tensor, and to collect the results of a loop."""

from dataclasses import replace

from lowfp_compiler.formats.wide import I64
from lowfp_compiler.frontends.onnx.node import Node, Value, decomposes
from lowfp_compiler.frontends.onnx.ops.shapes import MOST_PARTS, split_into
from lowfp_compiler.frontends.onnx.sequence import TensorSequence
from lowfp_compiler.ir.control_flow import Ragged, stacked
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims


def _whole(node: Node) -> TensorSequence:
    if (sequence := node.sequence(0)).continues:
        raise node.unsupported("a sequence that a loop carries")
    return sequence


def _singles(node: Node) -> list[Tensor]:
    """The elements, each as a stack of one."""
    stacks = _whole(node).stacks
    if (count := sum(node.fixed(stack.shape[0]) for stack in stacks)) > MOST_PARTS:
        raise node.unsupported(f"a sequence of {count} elements")
    return [stack.slice(0, number, 1) for stack in stacks for number in range(node.fixed(stack.shape[0]))]


@decomposes("Identity")
def identity(node: Node) -> Value:
    return value if isinstance(value := node.inputs[0], TensorSequence) else node[0]


@decomposes("SequenceEmpty", "SequenceConstruct")
def construct(node: Node) -> TensorSequence:
    node.attr("dtype", None)
    return TensorSequence.of(*(node.tensors if node.inputs else []))


@decomposes("SequenceInsert")
def insert(node: Node) -> TensorSequence:
    sequence, element = node.sequence(0), node[1].unsqueeze(0)
    if node.optional(2) is None:
        return replace(sequence, runs=(*sequence.runs, element))
    singles = _singles(node)
    position = range(-len(singles), len(singles) + 1).index(node.numbers(2).item()) - len(singles)
    return TensorSequence((*singles[:position], element, *singles[position:]))


@decomposes("SequenceErase")
def erase(node: Node) -> TensorSequence:
    singles = _singles(node)
    del singles[-1 if node.optional(1) is None else node.numbers(1).item()]
    return TensorSequence(tuple(singles))


@decomposes("SequenceLength")
def length(node: Node) -> Tensor:
    return node.builder.constant(sum(_whole(node).lengths), I64)


@decomposes("SequenceAt")
def element_at(node: Node) -> Tensor:
    sequence = _whole(node)
    if set(sequence.lengths) == {1} and not node.is_computed(1):
        single = sequence.stacks[int(node.numbers(1).item())]
        return single.reshape(*single.shape[1:])
    return node.builder.concat(sequence.stacks, 0).gather(node[1].reshape())


@decomposes("SplitToSequence")
def split_to_sequence(node: Node) -> TensorSequence:
    x, keeps_axis = node[0], node.attr("keepdims", 1)
    axis = x.axis(node.attr("axis", 0))
    if node.optional(1) is None:
        return TensorSequence(((x.unsqueeze(axis + 1) if keeps_axis else x).move_axis(axis, 0),))
    if node[1].rank:
        return TensorSequence.of(*split_into(node, x, axis, node.sizes(1)))
    each = node.fixed(node.sizes(1)[0])
    whole = x.shape[axis] // each
    stack = x.slice(axis, 0, whole * each).reshape(*x.spec.resized(axis, whole, each).shape).move_axis(axis, 0)
    rest = 0 if dims.multiple(x.shape[axis]) % each == 0 else node.fixed(x.shape[axis]) % each
    return TensorSequence((stack, x.slice(axis, whole * each, rest).unsqueeze(0)) if rest else (stack,))


@decomposes("ConcatFromSequence")
def concat_from_sequence(node: Node) -> Tensor:
    sequence, axis = _whole(node), node.attr("axis")
    if node.attr("new_axis", 0):
        return node.builder.concat(sequence.stacks, 0).move_axis(0, axis)

    def joined(run: Tensor | Ragged) -> Tensor:
        if isinstance(run, Ragged) and axis in (0, -len(run.steady)):
            return run.joined()
        count, *shape = (stack := stacked(run)).shape
        shape[axis] *= count
        return stack.move_axis(0, axis % len(shape)).reshape(*shape)

    return node.builder.concat(list(map(joined, sequence.runs)), axis)
