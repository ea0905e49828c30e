"""Computes values from inside a graph, by compiling the subgraph that leads to them."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.driver.interface import main_signature
from lowfp_compiler.files.mapping import release_pages, unchanged
from lowfp_compiler.formats.wide import Array, Arrays
from lowfp_compiler.ir.attention import raise_attention
from lowfp_compiler.ir.program import Program, set_module_attribute
from lowfp_compiler.ir.rewriting import constant_values, remove_dead
from lowfp_compiler.ir.subgraph import ITSELF, Place, Subgraph, Summary, Use, cut_out
from lowfp_compiler.passes.pipeline import PassOptions
from lowfp_compiler.runtime.executable import Executable
from lowfp_compiler.runtime.signature import Signature


def run(executable: Executable, inputs: Arrays, threads: int) -> dict[str, Array]:
    """Calls the executable once, with any state set to zeros."""
    return executable.run(executable.signature.with_state(inputs), threads)


def is_weight(place: Place) -> bool:
    return not isinstance(place, tuple) and isinstance(place.owner, nn.WeightOp)


def size_feeds(signature: Signature, feeds: Arrays) -> dict[str, Array]:
    """The value of each symbol, which a subgraph takes as inputs, since its own may not show them all."""
    return {name: np.array(size, np.int64) for name, size in signature.sizes(feeds).items()}


class Runner:
    """Runs subgraphs that take their weights as inputs. Equal layers share code, and the cache stores no weights."""

    def __init__(self, threads: int) -> None:
        self.threads, self._compiled = threads, dict[str, Executable]()

    def compile(self, subgraph: Subgraph, symbols: Sequence[str] = ()) -> Executable:
        for op in subgraph.builder.graph.ops:
            op.at = op.at and "calibration"
        for number, result in enumerate(subgraph.results):
            subgraph.builder.output(str(number), result)
        for symbol in symbols:
            subgraph.builder.size_input(symbol)
        if (text := str(program := subgraph.builder.program())) not in self._compiled:
            self._compiled[text] = Compilation(program, PassOptions(), self.threads).executable
        return self._compiled[text]

    def constants(self, values: Sequence[SSAValue], weights: Arrays) -> list[Array]:
        """Evaluates values that depend only on weights."""
        subgraph = cut_out(values, is_weight)
        sources = {name: weight_at(place, weights) for name, place in subgraph.inputs.items()}
        executable = self.compile(subgraph)
        with unchanged(sources.values()):
            found = executable.run(executable.signature.accept(sources), self.threads)
        release_pages(sources.values())
        return list(found.values())


def weight_at(place: Place, weights: Arrays) -> Array:
    assert not isinstance(place, tuple) and isinstance(place.owner, nn.WeightOp)
    return weights[place.owner.named]


class Probe:
    """A callable that takes the graph's inputs, and gives `values`, or a `summary` of each that is computed natively.

    Those that depend on no input are computed once, into `constants`. Each call also brings the operands `replaced`.
    """

    def __init__(
        self,
        program: Program,
        values: Sequence[SSAValue],
        threads: int,
        summary: Summary = ITSELF,
        options: PassOptions | None = None,
        replaced: Collection[Use] = (),
    ) -> None:
        self._threads, self._signature = threads, main_signature(program)
        builder, results, self._inputs, _ = cut_out(values, replaced.__contains__, summary)
        wanted = dict(zip(values, results, strict=True))
        constant = constant_values(builder.graph)
        fixed = {value: tensor.value for value, tensor in wanted.items() if tensor.value in constant}
        arrays = Runner(threads).constants(list(fixed.values()), program.weights) if fixed else []
        self.constants = dict(zip(fixed, arrays, strict=True))
        self._varying = [value for value in wanted if value not in fixed]
        for number, value in enumerate(self._varying):
            builder.output(str(number), wanted[value])
        for symbol in self._signature.symbols:
            builder.size_input(symbol)
        remove_dead(builder.graph)
        raise_attention(builder.graph)
        copy = Program(builder.program().module, program.weights, program.user_pass)
        set_module_attribute(copy.module, "stage", program.stage)
        self._executable = Compilation(copy, options or PassOptions(), threads).executable

    def __call__(self, feeds: Arrays, replaced: Mapping[Use, Array] | None = None) -> dict[SSAValue, Array]:
        inputs, given = size_feeds(self._signature, feeds), replaced or {}
        for name, place in self._inputs.items():
            if isinstance(place, tuple):
                inputs[name] = given[place]
            elif isinstance(place.owner, nn.InputOp) and place.owner.named in feeds:
                inputs[name] = feeds[place.owner.named]
        outputs = run(self._executable, inputs, self._threads).values()
        return self.constants | dict(zip(self._varying, outputs, strict=True))
