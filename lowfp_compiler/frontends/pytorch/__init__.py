"""PyTorch modules and exported programs, as ONNX graphs whose inputs and outputs have the names that forward gives."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import torch
from torch.utils import _pytree as pytree

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.frontends.pytorch.exported import Exported, TorchSource, unique_names
from lowfp_compiler.frontends.pytorch.guards import Guards, excusing_small_sizes
from lowfp_compiler.frontends.pytorch.tracing import decompose, exporting, trace
from lowfp_compiler.frontends.pytorch.translation import is_constant, translate


def read_module(module: Any, example: Any, dynamic_shapes: Any) -> TorchSource:
    args, kwargs = _arguments(module, example)
    with exporting():
        program, guards = decompose(trace(module, args, kwargs, dynamic_shapes))
        exported = translate(program, dynamic_shapes)
        guards = excusing_small_sizes(guards, module, program, args, kwargs)
    return _named_source(exported, guards, program)


def read_program(program: Any, trains: bool = False) -> TorchSource:
    with exporting():
        program, guards = decompose(program, least_size=2, trains=trains)
        return _named_source(translate(program), guards, program)


def _arguments(module: Any, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, torch.Tensor):
        example = (example,)
    if not isinstance(example, tuple | list | Mapping):
        given = type(example).__name__
        raise LowfpError(f"example is a tensor, a tuple of arguments or a dict of keyword arguments, not {given}")
    args, kwargs = ((), dict(example)) if isinstance(example, Mapping) else (tuple(example), {})
    # The compiled model takes its inputs in forward's order, whatever the dict's is.
    order = [name for name in inspect.signature(module.forward).parameters if name in kwargs]
    kwargs = {name: kwargs[name] for name in (*order, *kwargs)}
    # The exporter would take a tensor that is given twice for one input. Each `detach` is a tensor of its own.
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))  # type: ignore[no-any-return]


def _named_source(exported: Exported, guards: Guards, program: Any) -> TorchSource:
    """Inputs take the names of forward's arguments, and outputs the keys and fields of its result."""
    signature = program.module_call_graph[0].signature
    positional, keywords = signature.in_spec.children()
    arguments = [*positional.children(), *keywords.children()]
    names = signature.forward_arg_names or [*(f"input_{n}" for n in range(positional.num_children)), *keywords.context]
    leaves = [leaf for name, tree in zip(names, arguments, strict=True) for leaf in _leaf_names(tree, name)]
    given = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    fed = unique_names((name for name, arg in zip(leaves, given, strict=True) if not is_constant(arg)), set())
    input_names = dict(zip((value.name for value in exported.inputs), fed, strict=True))
    _name_sizes(fed, exported.inputs)
    return TorchSource(exported, input_names, list(_leaf_names(signature.out_spec, "")), {}, guards)


def _name_sizes(names: list[str], inputs: list[onnx.ValueInfoProto]) -> None:
    """A size that torch only numbered, such as s77, is named after the first axis that has it."""
    renamed: dict[str, str] = {}
    for name, value in zip(names, inputs, strict=True):
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if re.fullmatch(r"s\d+", dim.dim_param):
                dim.dim_param = renamed.setdefault(dim.dim_param, f"{name}_{axis}")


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
