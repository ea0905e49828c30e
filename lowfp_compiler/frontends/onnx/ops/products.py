"""Matrix products."""

import re
from collections import Counter

from lowfp_compiler.formats.wide import F64, I64
from lowfp_compiler.frontends.onnx.broadcasting import common_size, common_sizes, stretched
from lowfp_compiler.frontends.onnx.node import Node, decomposes
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import broadcast_constraints, broadcast_shape, equal
from lowfp_compiler.shapes.dims import Shape


@decomposes("MatMul")
def matmul(node: Node) -> Tensor:
    common = common_sizes(node.static, [node[0].shape, node[1].shape], skipped=2)
    return stretched(node[0], common) @ stretched(node[1], common)


@decomposes("Gemm")
def gemm(node: Node) -> Tensor:
    def scaled(x: Tensor, name: str) -> Tensor:
        factor = node.attr(name, 1.0)
        return x if factor == 1 else x * factor if x.is_float else (x.cast(F64) * factor).cast(x.element)

    left, right = node[0].widened(), node[1].widened()
    if right.rank != 2:
        raise node.error(f"needs a matrix on the right, not {node[1].spec}")
    left = left.move_axis(-1, -2) if node.attr("transA", 0) and left.rank > 1 else left
    right = right.transpose() if node.attr("transB", 0) else right
    result, bias = scaled(left @ right, "alpha"), node.optional(2)
    if node.attr("beta", 1.0) != 0 and bias is not None:
        node.require(*broadcast_constraints(bias.shape, result.shape))
        result = result + scaled(bias.widened(), "beta")
    return result.cast(node[0].element)


Labelled = tuple[Tensor, list[str]]


@decomposes("Einsum")
def einsum(node: Node) -> Tensor:
    inputs, arrow, output = node.attr("equation").replace(" ", "").partition("->")
    operands = [(x.widened(), _labels(term, x.rank)) for term, x in zip(inputs.split(","), node.tensors, strict=True)]
    counts = Counter(label for _, labels in operands for label in labels)
    common = {
        label: common_size(node.static, (n for each in operands for n in _sizes(each, [label]))) for label in counts
    }
    operands = [(stretched(x, dict(enumerate(map(common.get, labels), -x.rank))), labels) for x, labels in operands]
    batch = sorted((label for label in counts if label.startswith(".")), key=len, reverse=True)
    implicit = ["...", *sorted(label for label, count in counts.items() if count == 1 and label not in batch)]
    letters = re.findall(r"\.\.\.|\w", output) if arrow else implicit
    wanted = [label for letter in letters for label in (batch if letter == "..." else [letter])]

    result = _diagonal(operands[0])
    for position, operand in enumerate(operands[1:], 2):
        needed = {*wanted, *(label for _, later in operands[position:] for label in later)}
        result = _contract(result, _diagonal(operand), needed)
    total = _arranged(_summed(result, set(wanted)), wanted)
    # An axis of only one operand is summed first. If it is empty there are no terms, yet 0 times a NaN would be NaN.
    lone = [label for label, count in counts.items() if count == 1 and label not in wanted]
    terms = dims.product(size for operand in operands for size in _sizes(operand, lone))
    if operands[1:] and not dims.at_least(terms, 1):
        total = node.builder.constant(terms, I64).eq(0).select(0, total)
    return total.cast(node[0].element)


def _labels(term: str, rank: int) -> list[str]:
    """The axes under an ellipsis are labelled with dots, counted from its right."""
    before, dots, after = term.partition("...")
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not dots):
        raise ValueError(f"{term!r} does not fit rank {rank}")
    return [*before, *("." * count for count in range(hidden, 0, -1)), *after]


def _sizes(operand: Labelled, chosen: list[str]) -> Shape:
    """The sizes of those `chosen` axes that the operand has."""
    x, labels = operand
    return tuple(x.shape[labels.index(label)] for label in chosen if label in labels)


def _arranged(operand: Labelled, order: list[str]) -> Tensor:
    return operand[0].transpose(*map(operand[1].index, order))


def _summed(operand: Labelled, kept: set[str]) -> Labelled:
    x, labels = operand
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return x.sum(axes, keepdims=False), [label for label in labels if label in kept]


def _diagonal(operand: Labelled) -> Labelled:
    x, labels = operand
    for label, count in Counter(labels).items():
        if count > 1:
            first, second = [axis for axis, other in enumerate(labels) if other == label][:2]
            others = [axis for axis in range(x.rank) if axis not in (first, second)]
            size = x.shape[first]
            square = x.transpose(*others, first, second)
            x.builder.require(equal(size, x.shape[second], "a diagonal needs a square"))
            flat = square.reshape(*square.shape[:-2], size * x.shape[second])
            diagonal = flat.gather(x.builder.iota(size) * (size + 1), -1)
            return _diagonal((diagonal, [*(labels[axis] for axis in others), label]))
    return operand


def _as_matrices(x: Tensor, rows: Shape, columns: Shape) -> Tensor:
    """Broadcasts the last axes to these sizes, and merges them into two."""
    batch = x.shape[: x.rank - len(rows) - len(columns)]
    return x.broadcast_to((*batch, *rows, *columns)).reshape(*batch, dims.product(rows), dims.product(columns))


def _contract(left: Labelled, right: Labelled, kept: set[str]) -> Labelled:
    left, right = _summed(left, kept | set(right[1])), _summed(right, kept | set(left[1]))
    shared = [label for label in left[1] if label in right[1]]
    batch, summed = [label for label in shared if label in kept], [label for label in shared if label not in kept]
    rows, columns = ([label for label in side[1] if label not in shared] for side in (left, right))
    a, b = _arranged(left, batch + rows + summed), _arranged(right, batch + summed + columns)
    row_sizes, column_sizes = _sizes(left, rows), _sizes(right, columns)
    depth = broadcast_shape(_sizes(left, summed), _sizes(right, summed))
    product = _as_matrices(a, row_sizes, depth) @ _as_matrices(b, depth, column_sizes)
    return product.reshape(*product.shape[:-2], *row_sizes, *column_sizes), batch + rows + columns
