"""Reductions that are computed where they are read, with one result in each lane."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING

from lowfp_compiler.codegen.code import Val, Variable
from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.wide import U8
from lowfp_compiler.kernels.arithmetic import carrier
from lowfp_compiler.kernels.indices import gathered_reads, put
from lowfp_compiler.kernels.loops import WIDTH, Strip, first_lanes
from lowfp_compiler.kernels.squares import transpose_square
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape

if TYPE_CHECKING:
    from lowfp_compiler.kernels.values import ValueEmitter

# A reduction up to this length, such as a pool's, does not look for Ctrl-C.
SHORT_REDUCTION = 256
# Fewer terms than this are gathered sooner than a square of them is transposed.
LEAST_TRANSPOSED = 6


def _terms(emitter: "ValueEmitter", op: nn.ReduceOp, index: Shape, strip: Strip) -> Iterator[tuple[Dim, Val]]:
    """Each term of a reduction, with its position."""
    length = op.source.shape[op.axis]
    if op in emitter.unrolled:
        for number in range(dims.evaluate(length, {})):
            yield number, emitter.read(op.operands[0], put(index, op.axis, number), strip)
        return
    is_short = dims.at_least(SHORT_REDUCTION, length)
    with nullcontext() if is_short else emitter.unless_stopped():
        if (axes := _axes_to_transpose(emitter, op, index)) is not None:
            yield from _transposed_terms(emitter, op, index, strip, axes)
            return
        with emitter.code.loop(0, length) as position:
            yield position, emitter.read(op.operands[0], put(index, op.axis, position), strip)


def _axes_to_transpose(emitter: "ValueEmitter", op: nn.ReduceOp, index: Shape) -> range | None:
    """The lanes' axes, if they would gather whereas the terms of each lie side by side."""
    axes = [axis for axis, at in enumerate(index) if emitter.code.varies(at)]
    if not axes or dims.at_least(LEAST_TRANSPOSED - 1, op.source.shape[op.axis]) or emitter.suppliers:
        return None
    lanes, terms = range(axes[0], axes[-1] + 1), range(op.axis, op.axis + 1)
    flat = dims.flat_index(index[lanes.start : lanes.stop], op.spec.shape[lanes.start : lanes.stop])
    if op.axis in lanes or emitter.code.varying_part(flat) != emitter.code.lane(WIDTH):
        return None
    return lanes if gathered_reads(op.operands[0], lanes) and not gathered_reads(op.operands[0], terms) else None


def _transposed_terms(
    emitter: "ValueEmitter", op: nn.ReduceOp, index: Shape, strip: Strip, axes: range
) -> Iterator[tuple[Dim, Val]]:
    """Reads a square of terms along the reduced axis, one lane's at a time, and transposes it."""
    code, length, shape = emitter.code, op.source.shape[op.axis], op.spec.shape[axes.start : axes.stop]
    first = dims.flat_index(index[axes.start : axes.stop], shape) - code.lane(WIDTH)
    square, is_used = code.stack(carrier(op.spec.element), WIDTH * WIDTH), code.stack(U8, WIDTH)
    is_used.store(code.constant(1, U8, WIDTH) if strip.mask is None else strip.mask.cast(U8))
    with code.chunks(0, length, WIDTH) as (start, stop):
        terms = Strip(WIDTH) if stop - start == WIDTH else first_lanes(code, stop - start, WIDTH)
        with code.loop(0, WIDTH) as lane, code.when(is_used.at(lane).load().ne(0)):
            at = *index[: axes.start], *dims.split_index(first + lane, shape), *index[axes.stop :]
            row = emitter.read(op.operands[0], put(at, op.axis, start + code.lane(WIDTH)), terms)
            square.at(lane * WIDTH).store(row.splat(WIDTH))
        transpose_square(square, square)
        with code.loop(start, stop) as position:
            yield position, square.at((position - start) * WIDTH).load(WIDTH)


def reduce_across_rows(emitter: "ValueEmitter", op: nn.ReduceOp, index: Shape, strip: Strip) -> Val:
    running = Variable(emitter.code.constant(op.identity, carrier(op.spec.element), strip.width))
    for _, term in _terms(emitter, op, index, strip):
        running.set(emitter.code.apply(op.by, running.get(), term))
    return running.get()


def reduce_along_rows(emitter: "ValueEmitter", op: nn.ReduceOp, index: Shape, strip: Strip) -> Val:
    """Each lane reduces a row of its own, so each of a row's 16 running values is a whole vector."""
    code, width, element = emitter.code, strip.width, carrier(op.spec.element)
    running = code.stack(element, WIDTH * width)
    for number in range(WIDTH):
        running.at(number * width).store(code.constant(op.identity, element, width))
    for position, term in _terms(emitter, op, index, strip):
        place = running.at(position % WIDTH * width)
        place.store(code.apply(op.by, place.load(width), term))
    totals = [running.at(number * width).load(width) for number in range(WIDTH)]
    while half := len(totals) // 2:
        totals = [code.apply(op.by, low, high) for low, high in zip(totals[:half], totals[half:], strict=True)]
    return totals[0]
