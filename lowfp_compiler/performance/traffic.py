"""Predicts the bytes that one rank sends to the others, from shapes and the wire's settings alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.collectives import AllReduceOp
from lowfp_compiler.dialects.nn.compute import Reduction
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import BF16, F32
from lowfp_compiler.ir.rewriting import constant_values
from lowfp_compiler.passes.pipeline import advance
from lowfp_compiler.recipes.wire import Wire
from lowfp_compiler.shapes import dims


@dataclass(frozen=True)
class Traffic:
    ranks: int
    wire: str
    all_reduces: int
    bytes_sent: int
    bfloat16_bytes: int


def message_bytes(shape: Sequence[int], wire: Wire) -> int:
    """The bytes of one message. With shared scales, each block costs a float32 amax in place of its scale."""
    if not wire.is_scaled:
        return math.prod(shape) * (wire.half or F32).storage.itemsize
    blocks = math.prod(shape[:-1]) * math.ceil(shape[-1] / wire.block)
    return math.prod(shape) + blocks * (wire.scale_bytes if wire.scales == "own" else F32.storage.itemsize)


def of_all_reduces(shapes: Sequence[Sequence[int]], ranks: int, wire: Wire, amaxes: int = 0) -> Traffic:
    """The traffic of all-reduces of these shapes, plus that many `amaxes`, which are always sent as float32."""
    narrow, wide = (
        (ranks - 1) * (sum(message_bytes(shape, each) for shape in shapes) + message_bytes([amaxes], Wire()))
        for each in (wire, Wire(BF16.name))
    )
    return Traffic(ranks, str(wire), len(shapes), narrow, wide)


def of_model(compilation: Compilation, sizes: Mapping[str, int], ranks: int, wire: Wire) -> Traffic:
    """The traffic of one call of the model, sharded over `ranks`."""
    graph = advance(compilation.program.copy(), replace(compilation.options, ranks=ranks), "shard").main
    constant = constant_values(graph)
    ops = [op for op in graph.all(AllReduceOp) if op.result not in constant]
    if any(nn.loops_around(op) or op.symbols - sizes.keys() for op in ops):
        raise LowfpError("data decides how much this model's ranks send, so its traffic cannot be modelled")
    sums = [dims.concrete(op.spec.shape, sizes) for op in ops if op.by == Reduction.ADD]
    amaxes = sum(dims.evaluate(op.spec.size, sizes) for op in ops if op.by == Reduction.MAX)
    return of_all_reduces(sums, ranks, wire, amaxes)
