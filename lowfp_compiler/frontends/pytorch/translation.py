"""Translates a decomposed program to ONNX, op by op, with the machinery of torch's exporter.

The exporter's optimizer is left out, since it folds and renames weights and merges the nodes of different modules.
"""

import ast
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import InlinePass, RemoveUnusedNodesPass
from torch.onnx._internal.exporter import _core, _dynamic_shapes, _fx_passes

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.frontends.onnx.ops.pytorch import DOMAIN
from lowfp_compiler.frontends.pytorch.exported import Exported, Weight
from lowfp_compiler.frontends.pytorch.operators import OPSET, is_translated, registry
from lowfp_compiler.frontends.pytorch.tracing import all_nodes

# The layer of ops outside any submodule. No submodule can have this name.
ROOT_LAYER = "forward"
_LAYER_ANNOTATION = "lowfp layer"


def in_layer(name: str) -> Any:
    """A context that gives the ops traced inside a layer other than their module's path."""
    return torch.fx.traceback.annotate({_LAYER_ANNOTATION: name})


def is_constant(argument: Any) -> bool:
    return isinstance(argument, torch.export.graph_signature.ConstantArgument)


def translate(program: Any, dynamic_shapes: Any = None) -> Exported:
    """`dynamic_shapes` may have names for the free sizes."""
    model = _onnx_model(program, dynamic_shapes)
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

    InlinePass()(model)
    for each in (*graph.subgraphs(), graph):
        _tie_assertions(each)
    _simplify(model)
    _name_layers(graph, program)
    # Each output gets a value of its own, since it may also be an input or another output.
    copies = [ir.node("Identity", [value]) for value in graph.outputs]
    graph.extend(copies)
    values = [*graph.inputs, *(value for each in model.graphs() for value in each.initializers.values())]
    for number, value in enumerate([*values, *(value for node in graph.all_nodes() for value in node.outputs)]):
        value.name = f"%{number}"

    proto, names = ir.to_proto(model), (node.outputs[0].name for node in copies)
    returned = [spec.arg for spec in program.graph_signature.output_specs if spec.kind.name == "USER_OUTPUT"]
    if all(map(is_constant, returned)):
        raise LowfpError("the model returns no tensor")
    return Exported(
        proto,
        list(proto.graph.input[: len(inputs)]),
        {value.name: weight for value, weight in weights.items() if value.uses()},
        [None if is_constant(argument) else next(names) for argument in returned],
    )


def _onnx_model(program: Any, dynamic_shapes: Any) -> Any:
    missing = {str(node.target): _layer(node) for node in reversed(all_nodes(program)) if not is_translated(node)}
    if missing:
        listed = ", ".join(f"{op} (in {layer!r})" for op, layer in sorted(missing.items()))
        raise LowfpError(f"unsupported ops: {listed}. Compute them outside the compiled model")
    for node in all_nodes(program):
        # An assertion has no value.
        node.meta.setdefault("val", None)
    _promote_types(program)
    translated = _core._exported_program_to_onnx_program(program, registry=registry())
    if _dynamic_shapes.convert_str_to_export_dim(dynamic_shapes)[1]:
        translated._rename_dynamic_axes(dynamic_shapes)
    for owner in (translated.model, *translated.model.functions.values()):
        owner.opset_imports.update({"": OPSET, DOMAIN: 1})
    return translated.model


def _promote_types(program: Any) -> None:
    _fx_passes.insert_type_promotion_nodes(program.graph_module)
    # An op that now computes in a wider type is followed by a cast back, which the exporter forgets at an output.
    for spec, result in zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True):
        if isinstance(result, torch.fx.Node):
            spec.arg.name = result.name


def _layer(node: Any) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return node.meta.get("custom", {}).get(_LAYER_ANNOTATION) or (paths[-1] if paths else "") or ROOT_LAYER


def _tie_assertions(graph: Any) -> None:
    """An assertion has no result, and would be dropped as dead code, so the outputs pass through it."""
    for assertion in [node for node in graph if (node.domain, node.op_type) == (DOMAIN, "Assert")]:
        for position, value in enumerate(graph.outputs):
            check = ir.node("Check", [value, assertion.inputs[0]], assertion.attributes, domain=DOMAIN)
            graph.append(check)
            graph.outputs[position] = check.outputs[0]
        graph.remove(assertion)


def _simplify(model: Any) -> None:
    """Turns the sequences that `split` and `unbind` make into plain tensors."""
    if any("Sequence" in node.op_type for node in model.graph.all_nodes()):
        onnxscript.optimizer.fold_constants(model, should_fold=lambda node: None if _is_on_sizes(node) else False)
    RemoveUnusedNodesPass()(model)


def _is_on_sizes(node: Any) -> bool:
    return all(value is None or value.const_value.dtype == ir.DataType.INT64 for value in node.inputs)


def _name_layers(graph: Any, program: Any) -> None:
    annotated = {node.name: node.meta.get("custom", {}).get(_LAYER_ANNOTATION) for node in program.graph.nodes}
    layer = ROOT_LAYER
    for node in graph.all_nodes():
        # These are the paths of the enclosing modules, and then the fx node. A node that has none was added for the
        # one before it.
        if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
            *paths, fx_name = ast.literal_eval(scopes)
            layer = annotated.get(fx_name) or (paths[-1] if paths else "") or ROOT_LAYER
        node.name = layer
        node.metadata_props.clear()
