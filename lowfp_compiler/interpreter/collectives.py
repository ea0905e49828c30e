"""Collectives, from every rank's values as they were before any rounding."""

from collections.abc import Mapping
from functools import reduce

import numpy as np

from lowfp_compiler.dialects import collectives
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats import codec
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.interpreter.elementwise import FUNCTIONS
from lowfp_compiler.interpreter.quantized import Quantized, block_amax, scales_for, spread, widen
from lowfp_compiler.ranks.group import RankGroup
from lowfp_compiler.recipes.wire import Wire
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import BlockShape, Part, Parts, QuantizedSpec


def _quantized(x: Array, wire: Wire, block: BlockShape, amax: Array) -> Quantized:
    how = wire.quantizer
    scales = scales_for(amax, how.rule, how.scale_element)
    codes = codec.encode(x / spread(widen(scales, how.scale_element), block, x.shape), how.element, how.round)
    return Quantized(QuantizedSpec(x.shape, how.element, block, how.scale_element), Parts(codes=codes, scales=scales))


def _along_rows(x: Array, wire: Wire) -> BlockShape:
    return (*(1,) * (x.ndim - 1), wire.block)


def _with_own_scales(x: Array, wire: Wire) -> Quantized:
    return _quantized(x, wire, _along_rows(x, wire), block_amax(x, _along_rows(x, wire)))


def to_wire(op: collectives.ToWireOp, x: Array) -> Array:
    parts = _with_own_scales(x, op.wire).parts
    return np.concatenate([parts.codes, np.ascontiguousarray(parts.scales).view(np.uint8)], -1)


def _parts_for(op: collectives.CollectiveOp, x: Array, sizes: Mapping[str, int], group: RankGroup) -> list[Array]:
    """What each rank has for this one."""
    outgoing = np.split(x, np.cumsum(dims.concrete(op.cuts, sizes))[:-1]) if op.cuts else [x] * op.ranks
    parts = [theirs[op.rank] for theirs in group.gather(outgoing)]
    specs = [op.source.resized(0, count) for count in op.arrivals] or [op.spec] * op.ranks
    if [part.shape for part in parts] != [dims.concrete(spec.shape, sizes) for spec in specs]:
        raise LowfpError(f"{op.at!r}: the ranks disagree on the sizes of {op.name}")
    return parts


def arrived_rows(rank: int, everyones: list[Array], sources: Array, destinations: Array) -> Array:
    rows = np.zeros_like(everyones[0])
    for source, theirs in enumerate(everyones):
        arrives = (sources == source) & (destinations == rank).any(1)
        rows[arrives] = theirs[arrives]
    return rows


def routed_bytes(op: collectives.AllToAllRowsOp, rows: Array, sources: Array, destinations: Array) -> int:
    """What compiled code sends for this op. Unlike that of other collectives, it does not follow from shapes."""
    sent: int = sum(
        int(((sources == op.rank) & (destinations == peer).any(1)).sum()) for peer in range(op.ranks) if peer != op.rank
    )
    wire, columns = op.wire, int(rows.shape[1])
    if wire.is_scaled:
        return sent * (dims.evaluate(collectives.message_width(columns, wire), {}) if wire.scales == "own" else columns)
    return sent * columns * (wire.half or op.spec.element).storage.itemsize


def collective(
    op: collectives.CollectiveOp, wire: Wire, operands: list[Array], sizes: Mapping[str, int], group: RankGroup
) -> Array:
    x, *routes = operands
    parts = _parts_for(op, x, sizes, group)

    def combined(values: list[Array]) -> Array:
        if routes:
            return arrived_rows(op.rank, values, *routes)
        return reduce(FUNCTIONS[op.by], values) if isinstance(op, collectives.ReductionOp) else np.concatenate(values)

    if wire.half:
        return combined([part.astype(wire.half.storage).astype(np.float32) for part in parts])
    if not wire.is_scaled:
        return np.asarray(combined(parts))
    if wire.scales == "own":
        return combined([_with_own_scales(part, wire).dequantize() for part in parts])
    if isinstance(op, collectives.ReductionOp):
        block = _along_rows(x, wire)
        amax = np.max([block_amax(part, block) for part in parts], 0)
    else:
        block = (None,) * x.ndim
        amax = np.max(group.gather(block_amax(x, block)), 0)
    quantized = [_quantized(part, wire, block, amax) for part in parts]
    total = combined([q.unscaled() for q in quantized])
    return np.asarray(total * quantized[0].per_element(Part.SCALES, total.shape))


def exchange(op: collectives.ExchangeOp, outgoing: list[Array], group: RankGroup) -> Array:
    everyones = group.gather(dict(zip(group.peers, outgoing, strict=True)))
    return np.concatenate([everyones[peer][op.rank].reshape(-1) for peer in group.peers])
