"""Runs a graph a piece at a time over all the feeds, so that each layer can be fitted before the next one runs.

Weights are inputs of the pieces, so equal layers share their compiled code, and no packed copy of the model is made.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.interface import main_signature
from lowfp_compiler.driver.probe import Runner, is_weight, run, size_feeds, weight_at
from lowfp_compiler.files.mapping import release_pages
from lowfp_compiler.fitting.products import in_bfloat16, make_rough
from lowfp_compiler.formats.wide import BF16, Array, Arrays
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import backward_slice, constant_values, erase
from lowfp_compiler.ir.subgraph import Place, Use, cut_out, runs_whole, value_at
from lowfp_compiler.shapes.spec import QuantizedSpec


class Pieces(Runner):
    """Runs the parts of one program."""

    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(threads)
        self.program, self.signature, self.constant = program, main_signature(program), constant_values(program.main)
        self.position = {op: number for number, op in enumerate(program.main.ops)}
        self.has_whole_ops = any(map(runs_whole, self.position))
        self.outputs = program.main.data_outputs

    def evaluate(self, value: SSAValue, weights: Arrays) -> Array:
        return self.constants([value], weights)[0]


class Stream:
    """One pass through the graph. For each feed, it holds the values that later pieces still need.

    `stand_ins` gives other elements for some of the constant operands, such as their rounded weights.
    The matmuls of the `rough` weights run in bfloat16, whose error is small beside that of their format.
    """

    def __init__(
        self,
        pieces: Pieces,
        feeds: Sequence[Arrays],
        weights: Arrays,
        stand_ins: Mapping[Use, Callable[[], Array]],
        rough: set[Use],
    ) -> None:
        self._pieces, self._weights, self._stand_ins, self._rough = pieces, weights, stand_ins, rough
        self._sizes = [size_feeds(pieces.signature, feed) for feed in feeds]
        fed = [op for op in pieces.program.main.all(nn.InputOp) if op.named in pieces.signature.fed]
        self._held = {op.result: [feed[op.named] for feed in feeds] for op in fed}
        self._waiting = {op for value in pieces.outputs.values() for op in backward_slice(value)}

    def run(self, values: Sequence[SSAValue]) -> Iterator[list[Array]]:
        """Yields these values for each feed. It must be taken to its end."""
        # What is held cannot carry the sizes that data decides, so such a graph runs from its inputs each time.
        ops = [] if self._pieces.has_whole_ops else cut_out(values, self._is_given).ops
        done = [op for op in ops if not self._is_recomputed(op)]
        self._waiting.difference_update(done)
        kept = [op.result for op in done if self._is_needed(op.result)]
        results = list(dict.fromkeys([*values, *kept]))
        piece = cut_out(results, self._is_given)
        for op in piece.builder.graph.all(nn.InputOp):
            if piece.inputs[op.named] in self._rough:
                _take_in_bfloat16(op)
        executable = self._pieces.compile(piece, self._pieces.signature.symbols)

        held = {name: self._held[x] for name, x in piece.inputs.items() if not isinstance(x, tuple) and x in self._held}
        sources = {name: weight_at(place, self._weights) for name, place in piece.inputs.items() if is_weight(place)}
        given = {name: np.require(array, requirements=["C", "A"]) for name, array in sources.items()}
        given |= {name: self._operand(use) for name, use in piece.inputs.items() if isinstance(use, tuple)}
        if not self._pieces.has_whole_ops:
            self._held = {value: arrays for value, arrays in self._held.items() if self._is_needed(value)}
        self._held |= {value: [] for value in kept}
        for number, sizes in enumerate(self._sizes):
            inputs = given | sizes | {name: arrays[number] for name, arrays in held.items()}
            found = dict(zip(results, run(executable, inputs, self._pieces.threads).values(), strict=True))
            for value in kept:
                self._held[value].append(found[value])
            yield [found[value] for value in values]
        release_pages(sources.values())

    def thin_out(self, stride: int) -> None:
        """Goes on with only some of the feeds."""
        self._sizes, self._held = self._sizes[::stride], {x: arrays[::stride] for x, arrays in self._held.items()}

    def _is_given(self, place: Place) -> bool:
        """Whether it is at hand, or is worked out once rather than in each call."""
        if not isinstance(place, tuple):
            return place in self._held or is_weight(place)
        return place in self._stand_ins or (
            isinstance(place[0], nn.MatmulOp) and value_at(place) in self._pieces.constant
        )

    def _operand(self, use: Use) -> Array:
        array = (
            self._stand_ins[use]() if use in self._stand_ins else self._pieces.evaluate(value_at(use), self._weights)
        )
        array = np.require(array, requirements=["C", "A"])
        return in_bfloat16(array, self._pieces.threads) if use in self._rough else array

    def _is_recomputed(self, op: nn.TensorOp) -> bool:
        """A view can be far larger than what it views, such as a convolution's windows, so it is never held."""
        is_cheap = isinstance(op, nn.ViewOp | nn.SourceOp | nn.RegionOp) or isinstance(op.spec, QuantizedSpec)
        return is_cheap or op.result in self._pieces.constant

    def _is_needed(self, value: SSAValue) -> bool:
        users = [use.operation.holder if isinstance(use.operation, nn.YieldOp) else use.operation for use in value.uses]
        return value in self._pieces.outputs.values() or any(
            not self._is_recomputed(user) or any(map(self._is_needed, user.results))
            for user in users
            if isinstance(user, nn.TensorOp) and user in self._waiting
        )


def _take_in_bfloat16(weights: nn.InputOp) -> None:
    """Makes the input bfloat16, and the one matmul that reads it a rough one."""
    builder, matmul = Builder(nn.graph_of(weights)), weights.result.get_user_of_unique_use()
    assert isinstance(matmul, nn.MatmulOp)
    matmul.operands[1] = builder.input(weights.named, weights.spec.shape, BF16).widened().value
    make_rough(builder, matmul)
    erase(weights)
