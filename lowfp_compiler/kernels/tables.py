"""Table lookups, in registers where the target has an instruction for it."""

from collections.abc import Callable, Sequence

import numpy as np

from lowfp_compiler.codegen.code import Pointer, Val, join
from lowfp_compiler.codegen.targets import TableInstruction, Target
from lowfp_compiler.formats.wide import I64, U32, Wide

# With smaller tables in a register, 256 entries take more instructions than one load for each lane.
LEAST_ENTRIES = 64


def lookup(table: Sequence[int], index: Val, element: Wide) -> Val:
    """`table[index]`, for unsigned entries. Up to 128 may sit in registers; the index must then be below 128."""
    code = index.code
    may_fit = index.width > 1 and len(table) <= 128
    instruction = code.target.table_instruction(element.bits, len(table)) if may_fit else None
    if instruction is None:
        return code.table(np.array(table, element.storage).tobytes(), element).at(index.cast(I64)).load()

    def register(start: int) -> Val:
        # An instruction with more lanes than entries wants a copy of the table for each part of the register.
        places = (start + lane % instruction.entries for lane in range(instruction.lanes))
        return code.constant([table[place] if place < len(table) else 0 for place in places], element)

    return _in_registers(register, len(table), index, element, instruction)


def holds_byte_tables(target: Target) -> bool:
    instruction = target.table_instruction(8, 256)
    return instruction is not None and instruction.entries >= LEAST_ENTRIES


def look_up_bytes(table: Pointer, index: Val) -> Val:
    """`table[index]`, for 256 bytes in memory."""
    instruction = index.code.target.table_instruction(8, 256)
    if index.width == 1 or instruction is None or not holds_byte_tables(index.code.target):
        return table.at(index.cast(I64)).load()
    return _in_registers(lambda start: table.at(start).load(instruction.lanes), 256, index, table.element, instruction)


def permuted(values: Val, index: Val) -> Val:
    """`values[index]`, for elements of up to 32 bits. The target must have a table instruction for those."""
    instruction, element = index.code.target.table_instruction(32, values.width), values.element
    assert instruction is not None
    words = (values.bitcast(U32) if element.bits == 32 else values.cast(U32)).split(instruction.lanes)
    found = _in_registers(lambda start: words[start // instruction.lanes], values.width, index, U32, instruction)
    return found.bitcast(element) if element.bits == 32 else found.cast(element)


def _in_registers(
    register: Callable[[int], Val], size: int, index: Val, element: Wide, instruction: TableInstruction
) -> Val:
    """`register` gives the entries from a place in the table on."""
    entries, lanes = instruction.entries, instruction.lanes

    def among(start: int, places: Val) -> Val:
        registers = map(register, range(start, start + entries, lanes))
        within = places & (entries - 1) if instruction.needs_mask else places
        operands = [within if kind == "i" else next(registers) for kind in instruction.operands]
        return index.code.intrinsic(instruction.intrinsic, operands, element, lanes)

    found = []
    for part in index.shuffle([lane % index.width for lane in range(max(index.width, lanes))]).split(lanes):
        values = among(0, places := part.cast(element))
        for start in range(entries, size, entries):
            values = (places >= start).select(among(start, places), values)
        found.append(values)
    return join(found).shuffle(range(index.width))
