"""A wide concat, as a kernel of its own. Pieces that are computed alike share a loop nest.

A task has a range of units. A unit is one piece at one index of the axes before the joined one.

fill the tables of what differs among alike pieces: places, sizes, buffers, constants and the starts of slices
for each index of the outer axes that the task has units of:
    for each family of alike pieces:  # unrolled
        for each of its pieces that is the task's:
            for each row of the piece, for each strip: store it at its place
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from lowfp_compiler.codegen.code import Code, Pointer, Val
from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.wide import BOOL, I64
from lowfp_compiler.ir.calls import behind_reshapes
from lowfp_compiler.ir.rewriting import backward_slice, signature
from lowfp_compiler.kernels.indices import put
from lowfp_compiler.kernels.loops import WIDTH, Scratch, Strip, UnitLoops, strips
from lowfp_compiler.kernels.memory import memory, store
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape


@dataclass(frozen=True)
class ConcatPiece:
    """`ops` compute the piece, its own op first. `start` and `size` place it along the joined axis."""

    ops: list[nn.TensorOp]
    start: Dim
    size: Dim

    @property
    def structure(self) -> Hashable:
        """Equal for two pieces whose code differs only in what a table can hold."""
        number = {op.result: position for position, op in enumerate(self.ops)}
        return tuple((_fixed_traits(op), *map(number.__getitem__, op.operands)) for op in self.ops)


def _fixed_traits(op: nn.TensorOp) -> Hashable:
    """What an op's code depends on, apart from a buffer's address, a constant's value and a slice's start."""
    outline = op.name, op.spec.element, tuple(size == 1 for size in op.spec.shape)
    match op:
        case nn.InputOp():
            return outline, op.spec.shape[1:]
        case nn.SliceOp():
            return outline, op.axis, op.step
        case _ if isinstance(op, nn.FunctionOp) or _is_number(op):
            return outline
    # A check reports its own layer, so no other piece can stand in for it.
    return op if op.can_fail else (signature(op), *op.operand_specs)


def _is_number(op: nn.TensorOp) -> bool:
    return isinstance(op, nn.ConstantOp) and op.spec.element is not BOOL


def _table(values: Sequence[Val]) -> Callable[[Dim], Val]:
    """Stores the values, and gives the way to load one by its number."""
    table = values[0].code.stack(values[0].element, len(values))
    for number, value in enumerate(values):
        table.at(number).store(value)
    return lambda number: table.at(number).load()


def _dim_table(code: Code, values: Sequence[Dim]) -> Callable[[Dim], Dim]:
    """As `_table`, but a dim that all share stays as it is, so that loops can be built on what is known of it."""
    if len(set(values)) == 1:
        return lambda number: values[0]
    if not dims.symbols(*values):
        known = code.table(struct.pack(f"<{len(values)}q", *values), I64)
        return lambda number: code.name(known.at(number).load())
    load = _table([code.dim(value) for value in values])
    return lambda number: code.name(load(number))


class AlikePieces:
    """Alike pieces. The first one's ops stand for all, with tables in place of what differs."""

    def __init__(self, emitter: ValueEmitter, pieces: Sequence[ConcatPiece]) -> None:
        code, self.emitter, self.count, self.op = emitter.code, emitter, len(pieces), pieces[0].ops[0]
        self.start = _dim_table(code, [piece.start for piece in pieces])
        self.size = _dim_table(code, [piece.size for piece in pieces])
        self.slice_starts: dict[nn.SliceOp, Callable[[Dim], Dim]] = {}
        self.sources: dict[nn.TensorOp, Callable[[Dim], Val]] = {}
        for peers in zip(*(piece.ops for piece in pieces), strict=True):
            op = peers[0]
            if len(set(peers)) == 1:
                continue
            if isinstance(op, nn.SliceOp):
                self.slice_starts[op] = _dim_table(code, [peer.settings["start"] for peer in peers])
            elif isinstance(op, nn.InputOp):
                self.sources[op] = _table([emitter.pointers[peer.result] for peer in peers])
            elif _is_number(op):
                self.sources[op] = _table([emitter.read(peer.result, ()) for peer in peers])

    def emitter_of(self, number: Dim) -> ValueEmitter:
        """An emitter for which the first piece's ops compute the piece with this number."""
        emitter = self.emitter.fork()
        for op, source in self.sources.items():
            if isinstance(op, nn.InputOp):
                emitter.pointers[op.result] = source(number)
            else:
                emitter.supply(op.result, source(number))
        for view, start in self.slice_starts.items():
            emitter.suppliers[view.result] = partial(_read_slice, emitter, view, start(number))
        return emitter


def _read_slice(emitter: ValueEmitter, op: nn.SliceOp, start: Dim, index: Shape, strip: Strip) -> Val:
    return emitter.read(op.operands[0], put(index, op.axis, start + index[op.axis] * op.step), strip)


class ConcatLoops(UnitLoops):
    def __init__(self, root: nn.ConcatOp) -> None:
        self.root, self.scratch, self.outer = root, Scratch(), root.spec.shape[: root.axis]
        alike = defaultdict(list)
        for value, spec, start in zip(root.operands, root.operand_specs, root.starts, strict=True):
            if spec.shape[root.axis] != 0:
                piece = ConcatPiece(backward_slice(value), start, spec.shape[root.axis])
                alike[piece.structure].append(piece)
        self.families = list(alike.values())
        self.count = sum(map(len, self.families))
        self.divide(dims.product(self.outer) * self.count, root.work)
        self.summary = f"{self.count} pieces in {len(self.families)} loops"

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code, families = emitter.code, [AlikePieces(emitter, pieces) for pieces in self.families]
        first, stop = map(code.materialize, self.units_of(code, task))
        with code.loop(first // self.count, dims.ceil_div(stop, self.count)) as position:
            outer, before = dims.split_index(position, self.outer), position * self.count
            for family in families:
                with code.loop(dims.maximum(first - before, 0), dims.minimum(stop - before, family.count)) as number:
                    self._copy(family, number, outer, memory(output, self.root.spec.element))
                before += family.count

    def _copy(self, family: AlikePieces, number: Dim, outer: Shape, result: Pointer) -> None:
        emitter, start, whole = family.emitter_of(number), family.start(number), self.root.spec.shape
        code, value, shape = emitter.code, family.op.result, (family.size(number), *whole[len(outer) + 1 :])
        # A stored piece is one run of memory, however short its last axis is.
        cut = 0 if behind_reshapes(value) in emitter.pointers else len(shape) - 1
        columns = dims.product(shape[cut:])
        width = 1 if columns == 1 else WIDTH
        with code.loop(0, dims.product(shape[:cut])) as row:
            for column, strip in strips(code, 0, columns, width):
                inner = (*dims.split_index(row, shape[:cut]), *dims.split_index(column + code.lane(width), shape[cut:]))
                place = dims.flat_index((*outer, start + inner[0], *inner[1:]), whole)
                store(result, place, emitter.read(value, (*outer, *inner), strip), strip)
