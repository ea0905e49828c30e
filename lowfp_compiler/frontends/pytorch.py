"""PyTorch modules and exported programs, by way of torch's own ONNX exporter.

The exporter's optimizer is left out, since it folds and renames weights and merges the nodes of different modules.
"""

import ast
import inspect
import io
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx.helper import make_node
from onnx_ir.passes.common import InlinePass, RemoveUnusedNodesPass
from torch.utils import _pytree as pytree

from lowfp_compiler.errors import LowfpError, file_errors
from lowfp_compiler.files import spill
from lowfp_compiler.formats.arrays import as_array
from lowfp_compiler.frontends.onnx.source import OnnxSource
from lowfp_compiler.locks import COMPILING

# The layer of ops outside any submodule. No submodule can have this name.
ROOT_LAYER = "forward"
# The key of `torch.fx.traceback.annotate` that gives ops a layer other than their module's path.
LAYER_ANNOTATION = "lowfp layer"
_RANGE_CHECK = "the model was exported for"


class Weight(NamedTuple):
    """A parameter or buffer. One that is tied has several names."""

    names: Sequence[str]
    tensor: Any


@dataclass(frozen=True)
class Exported:
    """An ONNX graph whose nodes are named after layers, and whose weights are still inputs.

    Its values are named %0, %1 and so on, which leaves every other name free. `inputs` are the tensors that it takes,
    `stored` the weights that came with the program, and `outputs` has None for a result that is no tensor or size.
    """

    model: onnx.ModelProto
    inputs: list[onnx.ValueInfoProto]
    stored: dict[str, Weight]
    outputs: list[str | None]

    @property
    def layers(self) -> set[str]:
        return {node.name for node in self.model.graph.node if node.name and not node.name.startswith(_RANGE_CHECK)}

    def source(
        self,
        input_names: Mapping[str, str],
        output_names: Sequence[str],
        weights: Mapping[str, Weight],
        layer_names: Mapping[str, str],
    ) -> OnnxSource:
        """Names the inputs that are fed, makes the others weights, and renames layers. The weights are copied."""
        model = onnx.ModelProto(opset_import=self.model.opset_import)
        graph = model.graph
        for fed in self.inputs:
            if fed.name in input_names:
                graph.input.add(name=input_names[fed.name], type=fed.type)
                graph.node.append(make_node("Identity", [input_names[fed.name]], [fed.name]))

        weights, taken = {**self.stored, **weights}, set(input_names.values())
        names = {value: _unique(weight.names, taken) for value, weight in weights.items()}
        graph.node.extend(make_node("Identity", [names[value][0]], [value]) for value in weights)
        # A table is stored once, even if a head is tied to it. Other tied weights take each module's own name.
        tables = {node.input[0] for node in self.model.graph.node if node.op_type == "Gather"}
        for node in self.model.graph.node:
            graph.node.append(node)
            graph.node[-1].name = layer = layer_names.get(node.name, node.name)
            for position, value in enumerate(node.input):
                if value in weights and value not in tables:
                    own = (name for name in names[value] if name.rpartition(".")[0] == layer)
                    graph.node[-1].input[position] = next(own, value)

        results = [(value, name) for value, name in zip(self.outputs, output_names, strict=True) if value]
        for (value, _), name in zip(results, _unique((name for _, name in results), set()), strict=True):
            graph.node.append(make_node("Identity", [value], [name]))
            graph.output.add(name=name)
        graph.initializer.extend(self.model.graph.initializer)
        with file_errors("write", "a temporary file for the weights"):
            arrays = spill((value, _weight_array(weight)) for value, weight in weights.items())
        return OnnxSource(model, weights={name: arrays[value] for value in weights for name in names[value]})


def _weight_array(weight: Weight) -> Any:
    tensor = weight.tensor
    return as_array(f"the weight {weight.names[0]!r}", tensor if tensor.is_meta else tensor.cpu())


def _unique(names: Iterable[str], taken: set[str]) -> list[str]:
    unique = []
    for name in names:
        unique.append(next(new for n in count(1) if (new := f"{name}#{n}" if n > 1 else name) not in taken))
        taken.add(unique[-1])
    return unique


def read_module(module: Any, example: Any, dynamic_shapes: Any) -> OnnxSource:
    return _named_source(*export(module, *_arguments(module, example), dynamic_shapes))


def read_program(program: Any) -> OnnxSource:
    return _named_source(*export(program, (), {}, None))


def _arguments(module: Any, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, torch.Tensor):
        example = (example,)
    if not isinstance(example, tuple | list | Mapping):
        raise LowfpError(
            f"example is a tensor, a tuple of arguments or a dict of keyword arguments, not {type(example).__name__}"
        )
    args, kwargs = ((), dict(example)) if isinstance(example, Mapping) else (tuple(example), {})
    # The compiled model takes its inputs in forward's order, whatever the dict's is.
    order = [name for name in inspect.signature(module.forward).parameters if name in kwargs]
    kwargs = {name: kwargs[name] for name in (*order, *kwargs)}
    # The exporter would take a tensor that is given twice for one input. Each `detach` is a tensor of its own.
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))  # type: ignore[no-any-return]


def _named_source(exported: Exported, program: Any) -> OnnxSource:
    """Inputs take the names of forward's arguments, and outputs the keys and fields of its result."""
    signature = program.module_call_graph[0].signature
    positional, keywords = signature.in_spec.children()
    arguments = [*positional.children(), *keywords.children()]
    names = signature.forward_arg_names or [*(f"input_{n}" for n in range(positional.num_children)), *keywords.context]
    leaves = [leaf for name, tree in zip(names, arguments, strict=True) for leaf in _leaf_names(tree, name)]
    given = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    fed = _unique((name for name, arg in zip(leaves, given, strict=True) if not _is_constant(arg)), set())
    input_names = dict(zip((value.name for value in exported.inputs), fed, strict=True))
    for name, value in zip(fed, exported.inputs, strict=True):
        _name_sizes(exported, name, value)
    return exported.source(input_names, list(_leaf_names(signature.out_spec, "")), {}, {})


def _name_sizes(exported: Exported, name: str, value: onnx.ValueInfoProto) -> None:
    """A size that torch only numbered, such as s77, is named after the first axis that has it."""
    for axis, symbol in enumerate(dim.dim_param for dim in value.type.tensor_type.shape.dim):
        if re.fullmatch(r"s\d+", symbol):
            for dim in (dim for other in exported.inputs for dim in other.type.tensor_type.shape.dim):
                if dim.dim_param == symbol:
                    dim.dim_param = f"{name}_{axis}"


def _leaf_names(tree: Any, name: str) -> Iterator[str]:
    """Such as `logits` or `hidden_states_0`; `output` or `output_0` where nothing has a name."""
    if tree.is_leaf():
        yield name or "output"
        return
    keys = getattr(tree.context, "_fields", tree.context)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass lists its fields, and then those that are None.
    if not (isinstance(keys, list | tuple) and len(keys) == tree.num_children):
        keys, name = range(tree.num_children), name or "output"
    for key, child in zip(keys, tree.children(), strict=True):
        yield from _leaf_names(child, f"{name}_{key}" if name else str(key))


def _is_constant(argument: Any) -> bool:
    return isinstance(argument, torch.export.graph_signature.ConstantArgument)


def export(traced: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> tuple[Exported, Any]:
    """Exports a module or a program. Also gives the ExportedProgram that the graph was translated from."""
    with COMPILING, _quiet(), torch.inference_mode(False), torch.no_grad():
        try:
            # The exporter reads a last dict among `args` as keywords, unless there are others.
            result = torch.onnx.export(
                traced,
                args if kwargs else (*args, {}),
                kwargs=kwargs,
                dynamic_shapes=dynamic_shapes,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
        except Exception as error:
            raise LowfpError(f"PyTorch cannot export the model: {_summary(error)}") from error
        _check_inference(result.exported_program)
        return _translated(result.model, result.exported_program), result.exported_program


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns, logs and prints, even when all goes well."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _summary(error: BaseException) -> str:
    """The start of the first cause. The exporter wraps that in pages of general advice."""
    while error.__cause__:
        error = error.__cause__
    paragraph = str(error).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {paragraph[:600]}"


def _check_inference(program: Any) -> None:
    """The exporter drops updates of buffers and inputs, and some dropout, without a word."""
    remedy = "if the module is in training mode, call its eval() first"
    signature = program.graph_signature
    if updated := [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]:
        raise LowfpError(f"the model updates {updated[0]!r}, and a compiled model's weights are fixed; {remedy}")
    if updated := list(signature.user_inputs_to_mutate.values()):
        raise LowfpError(f"the model changes its input {updated[0]!r} in place; use an op that gives a new tensor")
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if _is_random(node):
            raise LowfpError(f"the model draws random numbers in {node.target}, and lowfp is for inference; {remedy}")
        if node.name in (*signature.user_inputs, *signature.user_outputs) and _is_complex(node.meta.get("val")):
            raise LowfpError("complex inputs and outputs are not supported; use torch.view_as_real")


def _is_complex(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and bool(value.is_complex())


def _is_random(node: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    declared = node.target._schema.arguments
    given = {each.name: each.default_value for each in declared}
    given |= dict(zip(given, node.args, strict=False)) | node.kwargs
    return not any(given.get(name) in (0, False) for name in ("train", "training", "p", "dropout_p", "dropout"))


def _translated(model: Any, program: Any) -> Exported:
    graph = model.graph
    inputs = list(graph.inputs)
    stored = {value: value.const_value.raw for value in graph.initializers.values()}
    aliases: dict[int, list[str]] = {}
    for name, tensor in (*program.state_dict.items(), *program.constants.items()):
        aliases.setdefault(id(tensor), []).append(name)
    weights = {value: Weight(aliases.get(id(tensor), [value.name]), tensor) for value, tensor in stored.items()}
    graph.initializers.clear()
    for value in weights:
        value.const_value = None
        graph.inputs.append(value)

    _simplify(model)
    _name_layers(graph, program)
    # Each output gets a value of its own, since it may also be an input or another output.
    copies = [ir.node("Identity", [value]) for value in graph.outputs]
    graph.extend(copies)
    # The exporter may have renamed the symbols, so they are read from the program.
    traced = {node.name: node.meta.get("val") for node in program.graph.nodes}
    for value in inputs:
        graph.extend(
            list(_range_checks(value, getattr(traced.get(value.name), "shape", ()), program.range_constraints))
        )
    values = [*graph.inputs, *(value for each in model.graphs() for value in each.initializers.values())]
    for number, value in enumerate([*values, *(value for node in graph.all_nodes() for value in node.outputs)]):
        value.name = f"%{number}"

    proto, names = ir.to_proto(model), (node.outputs[0].name for node in copies)
    returned = [spec.arg for spec in program.graph_signature.output_specs if spec.kind.name == "USER_OUTPUT"]
    if all(map(_is_constant, returned)):
        raise LowfpError("the model returns no tensor")
    return Exported(
        proto,
        list(proto.graph.input[: len(inputs)]),
        {value.name: weight for value, weight in weights.items() if value.uses()},
        [None if _is_constant(argument) else next(names) for argument in returned],
    )


def _simplify(model: Any) -> None:
    """Inlines functions, and turns the sequences that `split` and `unbind` make into plain tensors."""
    InlinePass()(model)
    if any("Sequence" in node.op_type for node in model.graph.all_nodes()):
        onnxscript.optimizer.fold_constants(model, should_fold=lambda node: None if _is_on_sizes(node) else False)
    RemoveUnusedNodesPass()(model)


def _is_on_sizes(node: Any) -> bool:
    return all(value is None or value.const_value.dtype == ir.DataType.INT64 for value in node.inputs)


def _name_layers(graph: Any, program: Any) -> None:
    annotated = {node.name: node.meta.get("custom", {}).get(LAYER_ANNOTATION) for node in program.graph.nodes}
    layer = ROOT_LAYER
    for node in graph.all_nodes():
        # These are the paths of the enclosing modules, and then the fx node. A node that has none was added for the
        # one before it.
        if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
            *paths, fx_name = ast.literal_eval(scopes)
            layer = annotated.get(fx_name) or (paths[-1] if paths else "") or ROOT_LAYER
        node.name = layer
        node.metadata_props.clear()


def _range_checks(value: Any, shape: Sequence[Any], ranges: Mapping[Any, Any]) -> Iterator[Any]:
    """Nodes that refuse a size outside the range that it was traced for, where forward might take another branch.

    Each check makes an unused tensor, whose size would then be negative. torch's least size of 2 is only a convention.
    """
    for axis, dim in enumerate(shape):
        allowed = next((bounds for symbol, bounds in ranges.items() if str(symbol) == str(dim)), None)
        if isinstance(dim, int) or allowed is None:
            continue
        for word, bound, is_set in (
            ("least", allowed.lower, allowed.lower > 2),
            ("most", allowed.upper, allowed.upper < 2**31),
        ):
            if is_set:
                name = f"{_RANGE_CHECK} at {word} {bound} on axis {axis} of {value.name}"
                size = ir.node("Shape", [value], {"start": axis, "end": axis + 1}, name=name)
                limit = ir.node("Constant", [], {"value_ints": [int(bound)]}, name=name)
                operands = [*size.outputs, *limit.outputs]
                room = ir.node("Sub", operands if word == "least" else operands[::-1], name=name)
                yield from (size, limit, room, ir.node("ConstantOfShape", room.outputs, name=name))
