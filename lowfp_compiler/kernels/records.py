"""Copies stacks into one record for each expert.

for each expert, which is a task:
    for each stack: copy the expert's bytes into its field, and clear what follows them
"""

from itertools import pairwise

from lowfp_compiler.codegen.code import Pointer, Val
from lowfp_compiler.dialects.packed import RecordsOp, field_starts
from lowfp_compiler.formats.wide import U8
from lowfp_compiler.kernels.loops import CACHE_LINE, LoopNest, Scratch, strips
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes.dims import Dim


def copy_bytes(destination: Pointer, source: Pointer | None, count: Dim) -> None:
    """With no `source`, writes zeros."""
    code = destination.address.code
    for at, strip in strips(code, 0, count, CACHE_LINE):
        line = code.constant(0, U8, CACHE_LINE) if source is None else source.at(at).load(CACHE_LINE, strip.mask)
        destination.at(at).store(line, strip.mask)


class RecordLoops(LoopNest):
    def __init__(self, root: RecordsOp) -> None:
        self.root, self.scratch = root, Scratch()
        self.tasks, self.size = root.spec.shape
        self.summary = f"records of {self.size} bytes"

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        root, record = self.root, Pointer(output, U8).at(task * self.size)
        fields = pairwise([*field_starts(root.operand_specs)[:-1], self.size])
        for stack, spec, (start, stop) in zip(root.operands, root.operand_specs, fields, strict=True):
            size = spec.resized(0).nbytes
            copy_bytes(record.at(start), Pointer(emitter.pointers[stack], U8).at(task * size), size)
            copy_bytes(record.at(start + size), None, stop - start - size)
