"""The ops that move values. They work on any dtype, so they move masks and symbolic sizes too."""

from collections.abc import Mapping

import numpy as np

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.packed import field_starts
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.codings import Coding
from lowfp_compiler.formats.packing import panel_numbers
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.interpreter.layers import patches
from lowfp_compiler.shapes import dims


def view(op: nn.ViewOp | nn.UpdateOp, operands: list[Array], sizes: Mapping[str, int]) -> Array:
    source, shape = operands[0], dims.concrete(op.spec.shape, sizes)
    match op:
        case nn.ReshapeOp():
            return source.reshape(shape)
        case nn.BroadcastOp():
            return np.broadcast_to(source, shape)
        case nn.TransposeOp():
            return source.transpose(op.order)
        case nn.SliceOp():
            return source.take(dims.evaluate(op.start, sizes) + op.step * np.arange(shape[op.axis]), op.axis)
        case nn.RepeatOp():
            return source.take(np.arange(shape[op.axis]) // op.times, op.axis)
        case nn.WindowOp():
            starts = op.step * np.arange(shape[op.axis])
            return source.take(starts[:, None] + op.dilation * np.arange(op.size), op.axis)
        case nn.PatchesOp():
            return patches(op, source, operands[1], sizes)
        case nn.ConcatOp():
            return np.concatenate(operands, op.axis)
        case nn.PadOp():
            return _overlay(np.full(shape, operands[1], source.dtype), source, op.axis, dims.evaluate(op.before, sizes))
        case nn.UpdateOp() if op.tile:
            rows = source.swapaxes(-2, -3)
            updated = _update(op, rows.reshape(dims.concrete(op.untiled.shape, sizes)), operands[1:], sizes)
            return np.ascontiguousarray(updated.reshape(rows.shape).swapaxes(-2, -3))
        case nn.UpdateOp():
            return _update(op, source, operands[1:], sizes)
        case nn.GatherOp():
            return _gather(op, source, operands[1])
        case lowfp.UnpackOp():
            return _unpack(op, source)[..., : shape[-2], : shape[-1]]
        case lowfp.ExpandOp():
            is_stored = np.unpackbits(operands[1], axis=1, bitorder="little").astype(np.int64)
            places = operands[2][:, None] + is_stored.cumsum(1) - is_stored
            stored = np.where(is_stored, source.take(places, mode="clip"), 0)
            return np.asarray(stored ^ np.uint8(op.fill)).reshape(shape)
        case lowfp.FieldOp():
            return np.ascontiguousarray(source[:, op.start : op.stop]).view(op.spec.element.storage).reshape(shape)
        case lowfp.UnpageOp():
            rows = np.arange(shape[-2])
            pages = np.minimum(((rows + op.late) * op.block - op.late) // op.tile, source.shape[-2] - 1)
            starts = op.start + (rows - pages * op.tile // op.block) * op.row_bytes
            found = source[..., pages[:, None], starts[:, None] + np.arange(op.row_bytes)]
            return np.ascontiguousarray(found).view(op.spec.element.storage)
    raise AssertionError(f"no meaning for {op.name}")


def records(op: lowfp.RecordsOp, stacks: list[Array]) -> Array:
    joined = np.zeros(dims.concrete(op.spec.shape, {}), np.uint8)
    for stack, start in zip(stacks, field_starts(op.operand_specs), strict=False):
        field = np.ascontiguousarray(stack).reshape(len(stack), -1).view(np.uint8)
        joined[:, start : start + field.shape[1]] = field
    return joined


def _unpack(op: lowfp.UnpackOp, stored: Array) -> Array:
    """The whole matrix, with its padding."""
    rows = panel_numbers(stored, op.bits)
    if op.coding is not Coding.OWN:
        rows = np.array(op.codes, np.uint8).take(rows, mode="clip")
    *batch, panels, count, _ = rows.shape
    split = rows.reshape(*batch, panels, count, op.width, op.interleave)
    return np.moveaxis(split, (-3, -1), (-4, -3)).reshape(*batch, count * op.interleave, panels * op.width)


def _overlay(canvas: Array, patch: Array, axis: int, start: int) -> Array:
    positions = start + np.arange(patch.shape[axis])
    inside = (positions >= 0) & (positions < canvas.shape[axis])
    np.moveaxis(canvas, axis, 0)[positions[inside]] = np.moveaxis(patch, axis, 0)[inside]
    return canvas


def _update(op: nn.UpdateOp, state: Array, operands: list[Array], sizes: Mapping[str, int]) -> Array:
    updated, size, (values, *offsets) = state.copy(), state.shape[op.axis], operands
    if not offsets:
        return _overlay(updated, values, op.axis, dims.evaluate(op.start, sizes))
    for number, start in enumerate((offsets[0] + dims.evaluate(op.start, sizes)).tolist() if values.size else ()):
        if not 0 <= start <= size - values.shape[op.axis]:
            outside = start if start < 0 else max(start, size)
            raise LowfpError(f"{op.at!r}: index {outside} is out of range for an axis of size {size}")
        _overlay(updated[number], values[number], op.axis - 1, start)
    return updated


def check_indices(op: nn.TensorOp, indices: Array, size: int) -> None:
    least = 0 if isinstance(op, nn.GatherOp) and not op.wraps else -size
    outside = indices[(indices < least) | (indices >= size)]
    if outside.size:
        raise LowfpError(f"{op.at!r}: index {outside[0]} is out of range for an axis of size {size}")


def _gather(op: nn.GatherOp, source: Array, indices: Array) -> Array:
    check_indices(op, indices, source.shape[op.axis])
    if not op.pointwise:
        return np.asarray(source.take(indices, op.axis), source.dtype)
    corner = tuple(slice(None if axis == op.axis else count) for axis, count in enumerate(indices.shape))
    return np.take_along_axis(source[corner], indices, op.axis)
