"""Table lookups, in registers where the target has an instruction for it."""

from collections.abc import Sequence

import numpy as np

from lowfp_compiler.codegen.code import Val, join
from lowfp_compiler.codegen.targets import TableInstruction
from lowfp_compiler.dialects import simd
from lowfp_compiler.formats.wide import I64, U8, U16, Wide


def lookup(table: Sequence[int], index: Val, element: Wide) -> Val:
    """`table[index]`, for up to 128 unsigned entries and an index in bytes."""
    code = index.code
    instruction = code.target.table_instruction(element.bits) if index.width > 1 else None
    by_bytes = code.target.table_instruction(8) if index.width > 1 else None
    if element is U16 and by_bytes and (instruction is None or by_bytes.entries >= len(table)):
        low, high = (lookup([entry >> shift & 255 for entry in table], index, U8) for shift in (0, 8))
        return low.shuffle([lane // 2 + lane % 2 * index.width for lane in range(2 * index.width)], high).bitcast(U16)
    if instruction is None:
        return code.table(np.array(table, element.storage).tobytes(), element).at(index.cast(I64)).load()
    filled = index.shuffle([lane % index.width for lane in range(max(index.width, instruction.lanes))])
    found = [_look_up_vector(table, part.cast(element), instruction) for part in filled.split(instruction.lanes)]
    return join(found).shuffle(range(index.width))


def _look_up_vector(table: Sequence[int], index: Val, instruction: TableInstruction) -> Val:
    code, entries, lanes = index.code, instruction.entries, instruction.lanes
    found = None
    for start in range(0, len(table), entries):
        piece = [*table[start : start + entries], *[0] * entries][:entries] * max(1, lanes // entries)
        registers = (code.constant(piece[at : at + lanes], index.element) for at in range(0, len(piece), lanes))
        operands = [index & (entries - 1) if kind == "i" else next(registers) for kind in instruction.operands]
        values = code.pure(simd.IntrinsicOp, operands, index.element, lanes, named=instruction.intrinsic)
        found = values if found is None else (index >= start).select(values, found)
    assert found is not None
    return found
