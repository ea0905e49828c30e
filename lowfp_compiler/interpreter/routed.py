"""The routed matmul: for each expert, an ordinary matmul of the rows that chose it."""

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

import numpy as np

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.interpreter import matmul
from lowfp_compiler.interpreter.quantized import Quantized


def _groups(experts: Array, count: int) -> Iterator[tuple[int, Array]]:
    """Each expert that was chosen, with the mask of its rows."""
    for expert in np.unique(experts[(experts >= 0) & (experts < count)]):
        yield int(expert), experts == expert


def ideal_matmul(left: Array, right: Array, experts: Array | None = None) -> Array:
    """`nn.matmul` fixes no order of summation, so it means the ideal product."""
    wide = left.astype(np.float64) if left.dtype.kind == "f" else left
    if experts is None:
        return np.asarray(wide @ right)
    rows = np.broadcast_shapes(left.shape[:-1], experts.shape)
    result = np.zeros((*rows, right.shape[-1]), wide.dtype)
    for expert, chosen in _groups(np.broadcast_to(experts, rows), len(right)):
        result[chosen] = np.broadcast_to(wide, (*rows, left.shape[-1]))[chosen] @ right[expert]
    return result


def _matrix_of(stack: Array | Quantized, expert: int) -> Array | Quantized:
    if not isinstance(stack, Quantized):
        return np.asarray(stack[expert])
    spec = stack.spec
    block = expert // spec.block[0] if spec.block[0] else 0
    parts = stack.parts.mapped(itemgetter(expert), itemgetter(block))
    return Quantized(replace(spec, shape=spec.shape[1:], block=spec.block[1:]), parts)


def _rows_of(left: matmul.SteppedOperand, chosen: Array) -> matmul.SteppedOperand:
    def take(array: Array) -> Array:
        steps = array.shape[: -chosen.ndim - 1]
        return np.broadcast_to(array, (*steps, *chosen.shape, 1))[..., chosen, :] if array.ndim else array

    scales = None if left.block_scales is None else take(left.block_scales)
    return replace(left, values=take(left.values), block_scales=scales, last_scale=take(left.last_scale))


def scaled_matmul(
    op: lowfp.ScaledMatmulOp,
    rows: Array | Quantized,
    stack: Array | Quantized,
    experts: Array,
    columns: Array | None = None,
) -> Array:
    """Gives only the `columns` of the result, if there are any."""
    columns = np.arange(stack.shape[-1]) if columns is None else columns
    left, shape = matmul.stepped_operand(op, 0, rows), np.broadcast_shapes(rows.shape[:-1], experts.shape)
    stack = stack.as_summed() if isinstance(stack, Quantized) else stack
    result = np.zeros((*shape, len(columns)), op.spec.element.storage)
    for expert, chosen in _groups(np.broadcast_to(experts, shape), stack.shape[0]):
        right = matmul.stepped_operand(op, 1, _matrix_of(stack, expert)).keep(columns, -1)
        result[chosen] = matmul.scaled_matmul(op, _rows_of(left, chosen), right, None)
    return result
