"""Packs a block of a convolution's rows one tap at a time.

    for each tap of the block's part of K:
        for each line of the image that the block has rows of:
            for each of those rows: copy the tap's channels

Along a line the addresses grow by a constant, and only the padding at its two ends needs a test.
"""

import math
from collections.abc import Iterator

from lowfp_compiler.kernels.loops import WIDTH, Strip, strips
from lowfp_compiler.kernels.matmul.sums import BlockSums
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

LEAST_WIDTH = 4


def pack_windows(sums: BlockSums, start: Dim, stop: Dim) -> bool:
    """Says whether it could: K must be runs of a view, and the rows whole lines of it."""
    plan, code, block, emitter, left = sums.plan, sums.code, sums.block, sums.emitter, sums.plan.left
    if (runs := left.runs) is None or block.order is not None:
        return False
    shape, depth = runs.source.shape, sums.op.depth
    axis = next((axis for axis in range(len(shape)) if dims.product(shape[axis + 1 :]) == depth), None)
    if axis is None or plan.rows % shape[axis] != 0:
        return False
    line, length = shape[axis], dims.evaluate(shape[-1], {})
    earlier_lines = (sums.first_row_of_all - block.first_row) // line
    end = block.first_row + block.rows
    # What a last vector writes past a short row is overwritten or never read. Past a long one lies the next row.
    may_overrun = dims.at_least(plan.block_depth - plan.pack_width, depth)
    with code.loop(start // length, dims.ceil_div(stop, length)) as run:
        taps = [code.materialize(tap) for tap in dims.split_index(run, shape[axis + 1 : -1])]
        with code.loop(block.first_row // line, dims.ceil_div(end, line)) as number:
            outer = list(map(code.materialize, dims.split_index(earlier_lines + number, shape[:axis])))
            places = dims.maximum(block.first_row - number * line, 0), dims.minimum(end - number * line, line)
            with code.loop(*places) as place:
                row = number * line + place - block.first_row
                for at, strip in _run_strips(sums, length, start - run * length, stop - run * length):
                    lanes, k = at + code.lane(strip.width), run * length + at
                    emitter.supply(runs.result, emitter.read(runs.operands[0], (*outer, place, *taps, lanes), strip))
                    packed = plan.dot.pack(left, emitter, (*sums.row_index(row), run * length + lanes), strip)
                    into = sums.memory["left"].at(row * plan.block_depth + k - start)
                    into.store(packed, None if may_overrun else strip.mask)
                    del emitter.suppliers[runs.result]
    return True


def _run_strips(sums: BlockSums, length: int, start: Dim, stop: Dim) -> Iterator[tuple[Dim, Strip]]:
    """Walks the part of a run that lies from `start` to `stop`, with no masks if the loops cut K between vectors."""
    plan, code = sums.plan, sums.code
    aligned = math.gcd(length, *sums.op.depth_cuts)
    first, last = (0, length) if aligned == length else (dims.maximum(start, 0), dims.minimum(stop, length))
    width = math.gcd(aligned, plan.pack_width)
    if width >= min(max(LEAST_WIDTH, length // 2), WIDTH):
        with code.loop(first // width, last // width) as vector:
            yield vector * width, Strip(width)
    else:
        yield from strips(code, first, last, WIDTH if length <= WIDTH else plan.pack_width)
