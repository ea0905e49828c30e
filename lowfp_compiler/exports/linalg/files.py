"""Writes the .mlir file: a function `main`, with the weights as constants in it."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import file_errors
from lowfp_compiler.exports.linalg.lowering import lower_to_linalg
from lowfp_compiler.exports.linalg.ops import translate
from lowfp_compiler.exports.linalg.text import FunctionText, Value, tensor_type, with_types
from lowfp_compiler.files.mapping import in_pieces, raw_bytes, unchanged
from lowfp_compiler.files.writing import atomic_write, check_suffix
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Role


def export_linalg(frozen: Program, path: Path) -> None:
    check_suffix(path, "a linalg export", ".mlir")
    lower_to_linalg(frozen)
    graph, f = frozen.main, FunctionText()
    inputs, weights, outputs = graph.all(nn.InputOp), graph.all(nn.WeightOp), graph.all(nn.OutputOp)
    values: dict[SSAValue, Value] = {op.result: f.fresh(tensor_type(op.spec)) for op in (*inputs, *weights)}
    for port in sorted(inputs, key=lambda port: port.role != Role.SIZE):
        _bind_sizes(f, port, values[port.result])
    layer = ""
    for op in graph.ops:
        if op.results and op.result not in values:
            if op.at and op.at != layer:
                f.line(f"// {json.dumps(layer := op.at)}")
            values[op.result] = translate(f, op, [values[operand] for operand in op.operands])
    results = [values[op.operands[0]] for op in outputs]
    f.line(f"return {with_types(results)}" if results else "return")

    head = [f"// input {json.dumps(op.named)}: {op.spec}, {op.role}" for op in inputs]
    head += [f"// output {json.dumps(op.named)}: {op.source}, {op.role}" for op in outputs]
    arguments = ", ".join(": ".join(values[op.result]) for op in inputs)
    head.append(f"func.func @main({arguments}) -> ({', '.join(result.type for result in results)}) {{")
    with file_errors("write", path), atomic_write(path) as file, unchanged(frozen.weights.values()):
        file.write("\n".join([*head, ""]).encode())
        for op in weights:
            file.write(
                f"  // {json.dumps(op.named)}: {op.spec}\n  {values[op.result].name} = arith.constant dense<".encode()
            )
            file.writelines(map(str.encode, _elements(frozen.weights[op.named])))
            file.write(f"> : {tensor_type(op.spec)}\n".encode())
        file.write("\n".join([*f.lines, "}", ""]).encode())


def _bind_sizes(f: FunctionText, port: nn.InputOp, x: Value) -> None:
    if port.role == Role.SIZE:
        f.sizes[dims.symbol(port.named)] = f.convert("arith.index_cast", f.extract(x, []), "index")
    for axis, size in enumerate(port.spec.shape):
        if dims.symbols(size) == {str(size)} and size not in f.sizes:
            f.sizes[size] = f.op(f"tensor.dim {x.name}, {f.size(axis).name} : {x.type}", "index")


def _elements(array: Array) -> Iterator[str]:
    """In hexadecimal, except for booleans, which versions of MLIR pack differently."""
    if array.size and array.dtype == np.bool_:
        yield json.dumps(np.asarray(array).tolist())
    elif array.size:
        yield '"0x'
        yield from (bytes(raw_bytes(piece)).hex() for piece in in_pieces(array))
        yield '"'
