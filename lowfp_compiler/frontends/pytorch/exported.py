"""A translated program, which becomes a source once its inputs, weights and layers have their names."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import onnx
from onnx.helper import make_node

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import file_errors
from lowfp_compiler.files.mapping import spill
from lowfp_compiler.formats.arrays import as_array
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.frontends.onnx.source import OnnxSource
from lowfp_compiler.frontends.pytorch.guards import NO_GUARDS, Guards
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program


class Weight(NamedTuple):
    """A parameter or buffer. One that is tied has several names."""

    names: Sequence[str]
    tensor: Any


class Exported(NamedTuple):
    """An ONNX graph whose nodes are named after layers, and whose weights are still inputs.

    Its values are named %0, %1 and so on, which leaves every other name free. `inputs` are the tensors that it takes,
    `stored` the weights that came with the program, and `outputs` has None for a result that is no tensor or size.
    """

    model: onnx.ModelProto
    inputs: list[onnx.ValueInfoProto]
    stored: dict[str, Weight]
    outputs: list[str | None]


class TorchSource(OnnxSource):
    """Adds what ONNX cannot say: which weights are not trained, and the sizes of the inputs for which it is right."""

    def __init__(
        self,
        exported: Exported,
        input_names: Mapping[str, str],
        output_names: Sequence[str],
        weights: Mapping[str, Weight],
        guards: Guards = NO_GUARDS,
        layer_name: Callable[[str], str] = str,
    ) -> None:
        """Names the inputs that are fed, makes the others weights, and renames layers. The weights are copied."""
        model = onnx.ModelProto(opset_import=exported.model.opset_import)
        graph = model.graph
        for fed in exported.inputs:
            if fed.name in input_names:
                graph.input.add(name=input_names[fed.name], type=fed.type)
                graph.node.append(make_node("Identity", [input_names[fed.name]], [fed.name]))

        weights, taken = {**exported.stored, **weights}, set(input_names.values())
        names = {value: unique_names(weight.names, taken) for value, weight in weights.items()}
        graph.node.extend(make_node("Identity", [names[value][0]], [value]) for value in weights)
        # A table is stored once, even if a head is tied to it. Other tied weights take each module's own name.
        tables = {node.input[0] for node in exported.model.graph.node if node.op_type == "Gather"}
        for node in exported.model.graph.node:
            graph.node.append(node)
            graph.node[-1].name = layer = node.name and layer_name(node.name)
            for position, value in enumerate(node.input):
                if value in weights and value not in tables:
                    own = (name for name in names[value] if name.rpartition(".")[0] == layer)
                    graph.node[-1].input[position] = next(own, value)

        results = [(value, name) for value, name in zip(exported.outputs, output_names, strict=True) if value]
        for (value, _), name in zip(results, unique_names((name for _, name in results), set()), strict=True):
            graph.node.append(make_node("Identity", [value], [name]))
            graph.output.add(name=name)
        graph.initializer.extend(exported.model.graph.initializer)
        with file_errors("write", "a temporary file for the weights"):
            arrays = spill((value, _weight_array(weight)) for value, weight in weights.items())
        super().__init__(model, weights={name: arrays[value] for value in weights for name in names[value]})
        self._frozen = {name for value in weights if not weights[value].tensor.requires_grad for name in names[value]}
        self._guards, self._guarded = guards, [input_names.get(fed.name) for fed in exported.inputs]

    def program(self, feeds: Mapping[str, Array] | None = None) -> Program:
        program = super().program(feeds)
        for op in program.main.all(nn.WeightOp):
            op.frozen |= op.named in self._frozen
        builder, inputs = Builder(program.main), self.inputs if feeds is None else feeds
        builder.anchor = program.main.all(nn.OutputOp)[0]
        shapes = [() if name is None else inputs[name].shape for name in self._guarded]
        for constraint in self._guards.constraints(shapes):
            builder.require(constraint)
        return program


def _weight_array(weight: Weight) -> Any:
    tensor = weight.tensor
    return as_array(f"the weight {weight.names[0]!r}", tensor if tensor.is_meta else tensor.cpu())


def unique_names(names: Iterable[str], taken: set[str]) -> list[str]:
    unique = []
    for name in names:
        unique.append(next(new for n in count(1) if (new := f"{name}#{n}" if n > 1 else name) not in taken))
        taken.add(unique[-1])
    return unique
