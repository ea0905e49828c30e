"""Integer matmuls on extreme codes, with their exact results. Native and emulated targets share them."""

from typing import NamedTuple

import numpy as np

import lowfp_compiler as lowfp
from lowfp_compiler.formats.catalog import find_format

ROWS, COLUMNS = 13, 70


class Case(NamedTuple):
    """`zero_points` names the sides that have them. A `layout` other than "packed" makes the weights an input."""

    left: str
    right: str
    depth: int
    block: int | None = None
    zero_points: str = ""
    layout: str = "packed"

    def __str__(self):
        return "-".join(map(str, filter(None, self)))


CASES = [
    Case("int8", "int8", 1027),
    Case("uint8", "int8", 603, zero_points="left"),
    Case("uint8", "int8", 300, 64, zero_points="right"),
    Case("uint8", "uint8", 530, zero_points="left right"),
    Case("int8", "int8", 600, 32),
    Case("int8", "e2m1", 600, 32),
    Case("int8", "e2m1", 103, 16),
    Case("int8", "e2m3", 90, 32),
    Case("int8", "int4", 700, 128),
    Case("uint8", "uint4", 99, 16, zero_points="left right"),
    Case("int8", "uint8", 1400, 600, zero_points="right"),
    Case("e2m1", "int8", 50, 6),
    Case("uint8", "int8", 77, zero_points="left right", layout="input"),
    Case("uint8", "int8", 77, zero_points="left", layout="transposed"),
]


def extreme_codes(format, shape, summed_axis, rng):
    """Random codes, but the first two rows or columns are all lowest and all largest, and the next mixes those."""
    ends = [format.values.index(format.lowest), format.values.index(format.largest)]
    codes = np.moveaxis(rng.integers(0, 2**format.bits, shape, np.uint8), summed_axis, -1)
    codes[0], codes[1], codes[2] = *ends, rng.choice(ends, codes.shape[-1])
    return np.ascontiguousarray(np.moveaxis(codes, -1, summed_axis))


def build(case):
    """The graph, its feeds for one row and for many, and the result for the many, worked out in float64."""
    graph, rng, feeds = lowfp.Graph(), np.random.default_rng(case.depth), {}
    blocks = -(-case.depth // (case.block or case.depth))

    def operand(side, name, shape, summed_axis):
        format, grid = find_format(name), [blocks if axis == summed_axis else size for axis, size in enumerate(shape)]
        parts = {"codes": extreme_codes(format, shape, summed_axis, rng), "scales": np.ones(grid, np.float32)}
        values = np.array(format.values)[parts["codes"]]
        if side in case.zero_points:
            # The other end of the range from the extreme rows, which makes the largest differences.
            parts["zeros"] = extreme_codes(format, grid, summed_axis, rng)
            first_two = np.moveaxis(parts["zeros"], summed_axis, -1)[:2]
            first_two[:] = first_two[::-1].copy()
            zeros = np.array(format.values)[parts["zeros"]].repeat(case.block or case.depth, summed_axis)
            values = values - zeros.take(range(case.depth), summed_axis)

        def tensor(part):
            array, element, key = parts[part], "f32" if part == "scales" else format, f"{side} {part}"
            if side == "right" and case.layout == "packed":
                return graph.weight(key, array, element)
            is_transposed = side == "right" and case.layout == "transposed"
            feeds[key] = np.ascontiguousarray(array.T if is_transposed else array)
            given = graph.input(key, ["rows", array.shape[1]] if side == "left" else feeds[key].shape, element)
            return given.transpose() if is_transposed else given

        block = tuple(case.block if axis == summed_axis else 1 for axis in range(2))
        zeros = tensor("zeros") if "zeros" in parts else None
        return graph.assemble(tensor("codes"), tensor("scales"), block, zeros).dequantize(), values

    left, a = operand("left", case.left, (ROWS, case.depth), 1)
    right, b = operand("right", case.right, (case.depth, COLUMNS), 0)
    graph.output("y", left @ right)
    expected = np.zeros((ROWS, COLUMNS), np.float32)
    for start in range(0, case.depth, case.block or case.depth):
        span = slice(start, start + (case.block or case.depth))
        expected += (a[:, span] @ b[span]).astype(np.float32)
    rows = [{key: x[row : row + 1] if "left" in key else x for key, x in feeds.items()} for row in (0, 1)]
    return graph, [*rows, feeds], [expected[:1], expected[1:2], expected]
