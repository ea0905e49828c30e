"""Table lookups, in registers where the target has an instruction for it."""

from collections.abc import Sequence

import numpy as np

from lowfp_compiler.codegen.code import Val, join
from lowfp_compiler.codegen.targets import TableInstruction
from lowfp_compiler.formats.wide import I64, Wide


def lookup(table: Sequence[int], index: Val, element: Wide) -> Val:
    """`table[index]`, for unsigned entries. Up to 128 may sit in registers; the index must then be below 128."""
    code = index.code
    may_fit = index.width > 1 and len(table) <= 128
    instruction = code.target.table_instruction(element.bits, len(table)) if may_fit else None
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
        within = index & (entries - 1) if instruction.needs_mask else index
        operands = [within if kind == "i" else next(registers) for kind in instruction.operands]
        values = code.intrinsic(instruction.intrinsic, operands, index.element, lanes)
        found = values if found is None else (index >= start).select(values, found)
    assert found is not None
    return found
