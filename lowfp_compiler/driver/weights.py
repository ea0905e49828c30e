"""Lays a lowered program's weights out in one block of memory."""

from collections.abc import Callable

import numpy as np

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.driver.interface import call_interface
from lowfp_compiler.formats.codings import Coding
from lowfp_compiler.formats.finite import check_values
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.calls import weight_readers
from lowfp_compiler.ir.program import PREPARE, Program
from lowfp_compiler.runtime.buffers import zeros
from lowfp_compiler.runtime.executable import CallInterface, Executable
from lowfp_compiler.shapes import dims


def lay_out_weights(program: Program, load: Callable[[CallInterface, Array], Executable], threads: int) -> Array:
    """Builds the block of weights that `main` reads.

    The graph `prepare`, which `load` makes callable, writes the packed weights into it. The others are copied.
    """
    graphs, placed = nn.graphs(program.module), program.main.all(nn.WeightOp)
    ends = [(op.offset or 0) + dims.evaluate(op.spec.nbytes, {}) for op in placed]
    block = zeros((max(ends, default=0),), np.dtype(np.uint8))
    views = {
        op.named: block[op.offset : end].view(op.spec.element.storage).reshape(dims.concrete(op.spec.shape, {}))
        for op, end in zip(placed, ends, strict=True)
    }
    prepared: dict[str, Array] = {}
    if PREPARE in graphs:
        prepare = load(call_interface(graphs[PREPARE], graphs), block)
        sources = {
            p.name: np.require(program.weights[p.name], requirements=["C", "A"]) for p in prepare.signature.inputs
        }
        prepared = prepare.run(sources, threads, into=views)
    for name in views.keys() - prepared.keys():
        views[name][...] = program.weights[name]
    _check_panels(program, views)
    return block


def _check_panels(program: Program, weights: dict[str, Array]) -> None:
    """Checks the codes of packed weights once, here, because kernels decode them without testing for NaN."""
    for weight, op, call in weight_readers(nn.graphs(program.module)):
        if isinstance(op, lowfp.FieldOp):
            continue
        stored, element = weights[weight.named], weight.spec.element
        if isinstance(op, lowfp.UnpageOp):
            stored, element = stored[..., op.start : op.stop], op.spec.element
        if isinstance(op, lowfp.UnpackOp) and op.coding is Coding.RANKED:
            stored, element = np.array(op.codes, np.uint8)[stored], op.spec.element
        if isinstance(op, lowfp.UnpackOp | lowfp.UnpageOp) and isinstance(element, Format):
            check_values(f"{call.at!r}: the quantized weight", stored, element)
