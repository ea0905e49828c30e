"""Runs a graph a piece at a time over all the feeds, so that each layer can be fitted before the next one runs.

Weights are inputs of the pieces, so equal layers share their compiled code, and no packed copy of the model is made.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.driver.interface import main_signature
from lowfp_compiler.files.mapping import release_pages
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import backward_slice, constant_values
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.passes.pipeline import PassOptions
from lowfp_compiler.runtime.executable import Executable
from lowfp_compiler.shapes.spec import QuantizedSpec, Role

# An op, and the position of one of its operands.
Use: TypeAlias = tuple[nn.TensorOp, int]


class Pieces:
    """Compiles and runs parts of one program."""

    def __init__(self, program: Program, threads: int) -> None:
        self.program, self.threads, self.signature = program, threads, main_signature(program)
        self.constant = constant_values(program.main)
        self.position = {op: number for number, op in enumerate(program.main.ops)}
        self.outputs = {op.named: op.operands[0] for op in program.main.all(nn.OutputOp) if op.role == Role.DATA}
        self._compiled: dict[str, Executable] = {}

    def executable(self, builder: Builder) -> Executable:
        program = builder.program()
        if (text := str(program)) not in self._compiled:
            self._compiled[text] = Compilation(program, PassOptions(), self.threads).executable
        return self._compiled[text]

    def evaluate(self, value: SSAValue, weights: Mapping[str, Array]) -> Array:
        """The elements of a constant."""
        piece = _Piece(weights)
        for op in sorted(backward_slice(value), key=self.position.__getitem__):
            piece.add(op, [piece.copies[operand] for operand in op.operands])
        piece.builder.output("value", piece.copies[value])
        result = self.executable(piece.builder).run(piece.arrays, self.threads)["value"]
        release_pages(piece.sources)
        return result


class _Piece:
    """A graph under construction. Nothing in it is named after a layer, so that equal pieces have equal text."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.builder, self.weights = Builder(), weights
        self.copies: dict[SSAValue, Tensor] = {}
        self.arrays: dict[str, Array] = {}
        self.sources: list[Array] = []

    def given(self, value: SSAValue, array: Array) -> Tensor:
        spec, name = nn.producer(value).spec, f"weights {len(self.arrays)}"
        self.arrays[name] = np.require(array, requirements=["C", "A"])
        return self.builder.input(name, spec.shape, spec.element)

    def add(self, op: nn.TensorOp, operands: list[Tensor]) -> None:
        if isinstance(op, nn.WeightOp):
            self.sources.append(self.weights[op.named])
            self.copies[op.result] = self.given(op.result, self.sources[-1])
        elif isinstance(op, nn.InputOp):
            role = Role.STATE if op.role == Role.STATE else Role.DATA
            self.copies[op.result] = self.builder.input(
                f"state {len(self.copies)}", op.spec.shape, op.spec.element, role
            )
        else:
            self.copies[op.result] = self.builder.copy(op, *operands)
            self.copies[op.result].op.at = "calibration"


class Stream:
    """One pass through the graph. For each feed, it holds the values that later pieces still need.

    `stand_ins` gives other elements for some of the constant operands, such as their rounded weights.
    """

    def __init__(
        self,
        pieces: Pieces,
        feeds: Sequence[Mapping[str, Array]],
        weights: Mapping[str, Array],
        stand_ins: Mapping[Use, Callable[[], Array]],
    ) -> None:
        self._pieces, self._weights, self._stand_ins = pieces, weights, stand_ins
        self._sizes = [
            {name: np.array(size, np.int64) for name, size in pieces.signature.sizes(feed).items()} for feed in feeds
        ]
        fed = [op for op in pieces.program.main.all(nn.InputOp) if op.role != Role.STATE]
        self._held = {op.result: [feed[op.named] for feed in feeds] for op in fed}
        self._waiting = {op for value in pieces.outputs.values() for op in backward_slice(value)}

    def run(self, values: Sequence[SSAValue]) -> Iterator[list[Array]]:
        """Yields these values for each feed. It must be taken to its end."""
        ops = self._ops_for(values)
        self._waiting -= {op for op in ops if not self._is_recomputed(op)}
        kept = [op.result for op in ops if not self._is_recomputed(op) and self._is_needed(op.result)]
        piece, fed = self._piece(ops, values)
        results = list(dict.fromkeys([*values, *kept]))
        for number, value in enumerate(results):
            piece.builder.output(str(number), piece.copies[value])
        executable = self._pieces.executable(piece.builder)

        before = {name: self._held[value] for name, value in fed.items()}
        self._held = {value: arrays for value, arrays in self._held.items() if self._is_needed(value)}
        self._held |= {value: [] for value in kept}
        for number, sizes in enumerate(self._sizes):
            inputs = piece.arrays | sizes | {name: arrays[number] for name, arrays in before.items()}
            outputs = executable.run(executable.signature.with_state(inputs), self._pieces.threads)
            found = dict(zip(results, outputs.values(), strict=True))
            for value in kept:
                self._held[value].append(found[value])
            yield [found[value] for value in values]
        release_pages(piece.sources)

    def _is_given(self, op: nn.TensorOp, index: int) -> bool:
        """Whether the operand is worked out once, rather than in each call."""
        is_matrix = isinstance(op, nn.MatmulOp) and op.operands[index] in self._pieces.constant
        return is_matrix or (op, index) in self._stand_ins

    def _ops_for(self, values: Sequence[SSAValue]) -> list[nn.TensorOp]:
        found, pending = set[nn.TensorOp](), list(values)
        while pending:
            if (value := pending.pop()) not in self._held and (op := nn.producer(value)) not in found:
                found.add(op)
                pending += [x for index, x in enumerate(op.operands) if not self._is_given(op, index)]
        return sorted(found, key=self._pieces.position.__getitem__)

    def _piece(self, ops: list[nn.TensorOp], values: Sequence[SSAValue]) -> tuple[_Piece, dict[str, SSAValue]]:
        """Also gives the held value that each of its other inputs takes."""
        piece = _Piece(self._weights)
        for symbol in self._pieces.signature.symbols:
            piece.builder.size_input(symbol)
        held = dict.fromkeys(x for x in (*(x for op in ops for x in op.operands), *values) if x in self._held)
        fed = {f"held {number}": value for number, value in enumerate(held)}
        for name, value in fed.items():
            spec = nn.producer(value).spec
            piece.copies[value] = piece.builder.input(name, spec.shape, spec.element)

        def operand(op: nn.TensorOp, index: int, value: SSAValue) -> Tensor:
            if not self._is_given(op, index):
                return piece.copies[value]
            stand_in = self._stand_ins.get((op, index))
            return piece.given(value, stand_in() if stand_in else self._pieces.evaluate(value, self._weights))

        for op in ops:
            piece.add(op, [operand(op, index, value) for index, value in enumerate(op.operands)])
        return piece, fed

    def _is_recomputed(self, op: nn.TensorOp) -> bool:
        """A view can be far larger than what it views, such as a convolution's windows, so it is never held."""
        is_view = isinstance(op, nn.ViewOp | nn.SourceOp) or isinstance(op.spec, QuantizedSpec)
        return is_view or op.result in self._pieces.constant

    def _is_needed(self, value: SSAValue) -> bool:
        users = [user for use in value.uses if isinstance(user := use.operation, nn.TensorOp) and user in self._waiting]
        is_output = value in self._pieces.outputs.values()
        return is_output or any(not self._is_recomputed(user) or self._is_needed(user.result) for user in users)
