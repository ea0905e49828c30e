"""Traces the order in which a model's kernels read its weights, by instrumenting every load.

before each load from the weights:
    for piece in the pieces of `request_bytes` that it touches:
        if turn[piece] == 0: count += 1; turn[piece] = count
"""

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from lowfp_compiler.codegen import native
from lowfp_compiler.codegen.code import Library, Pointer
from lowfp_compiler.codegen.runtime.calls import runtime_code
from lowfp_compiler.dialects import simd
from lowfp_compiler.dialects.simd import POINTER, Lanes, lanes_of, type_of
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.driver.probe import run
from lowfp_compiler.formats.wide import I64, Array, Arrays
from lowfp_compiler.runtime.buffers import address
from lowfp_compiler.runtime.executable import CompiledGraph, Executable

NOTE = "lowfp_note_load"


def first_reads(compilation: Compilation, inputs: Arrays, request_bytes: int) -> Array:
    """The offset of each piece of the weights that one call on one thread reads, in the order first read."""
    plain = compilation.executable
    # turns[0] counts the pieces read so far. turns[1 + i] is piece i's place in that order, or 0 if it is unread.
    turns = np.zeros(2 + plain.weights.size // request_bytes, np.int64)
    module, library = compilation.at("lower").module, Library(compilation.target)
    _note_loads(module)
    _define_note(library, plain.weights, turns, request_bytes)
    module.body.block.add_ops(library.functions.values())
    objects = native.emit_objects(module, compilation.target)
    run(Executable(CompiledGraph(plain.interface, objects, plain.weights), runtime_code()), inputs, threads=1)
    touched = np.flatnonzero(turns[1:])
    return touched[np.argsort(turns[1:][touched])] * request_bytes


def _note_loads(module: ModuleOp) -> None:
    """Inserts a call to `NOTE` before each load in a kernel's body; no other function reads weights.

    A masked load counts as a full one.
    """
    bodies = [op for op in module.ops if isinstance(op, func.FuncOp) and "inline" in op.attributes]
    for load in [op for body in bodies for op in body.walk() if isinstance(op, simd.LoadOp)]:
        pointer, loaded = load.operands[0], lanes_of(load.results[0].type)
        if isinstance(pointer.owner, simd.StackOp):
            continue
        gathered = lanes_of(pointer.type).width
        size = simd.ConstantOp.create(result_types=[type_of(Lanes(I64))])
        size.configure({"value": loaded.width // gathered * loaded.element.storage.itemsize})
        lanes = [
            simd.ShuffleOp.create(operands=[pointer], result_types=[type_of(Lanes(POINTER))]).configure({"lanes": (n,)})
            for n in range(gathered if gathered > 1 else 0)
        ]
        addresses: list[SSAValue] = [lane.results[0] for lane in lanes]
        calls = [func.CallOp(NOTE, [each, size.results[0]], []) for each in addresses or [pointer]]
        Rewriter.insert_op([size, *lanes, *calls], InsertPoint.before(load))


def _define_note(library: Library, weights: Array, turns: Array, request_bytes: int) -> None:
    with library.function(NOTE, [POINTER, I64]) as code:
        pointer, size = code.parameters
        word = code.stack(POINTER, 1)
        word.store(pointer)
        offset = word.of(I64).load() - address(weights)
        count = Pointer(code.table(address(turns).to_bytes(8, "little"), POINTER).load(), I64)
        with code.when((offset >= 0) & (offset < weights.size)):
            first, last = code.name(offset), code.name((offset + size).minimum(weights.size) - 1)
            with code.loop(first // request_bytes, last // request_bytes + 1) as piece:
                turn = count.at(1 + piece)
                with code.when(turn.load().eq(0)):
                    count.store(count.load() + 1)
                    turn.store(count.load())
