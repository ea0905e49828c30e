"""Traces a module, and decomposes the program until it has only the ops that `operators.py` translates."""

import copy
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch.onnx._internal.exporter import _capture_strategies, _dynamic_shapes, _flags

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.frontends.pytorch.decompositions.indexing import LAYOUTS, layout_of
from lowfp_compiler.frontends.pytorch.guards import Guards, guards_of
from lowfp_compiler.frontends.pytorch.operators import run_decompositions
from lowfp_compiler.frontends.pytorch.recurrent import any_length
from lowfp_compiler.locks import COMPILING

_EVAL = "if the module is in training mode, call its eval() first"


@contextmanager
def exporting() -> Iterator[None]:
    """Whatever torch raises becomes a LowfpError. It warns, logs and prints even when all goes well."""
    with (
        COMPILING,
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        torch.inference_mode(False),
        torch.no_grad(),
        any_length(),
        # Otherwise torch assumes that no size is 0 or 1, and keeps no guard that says so.
        torch.fx.experimental._config.patch(backed_size_oblivious=True),
    ):
        disabled = logging.root.manager.disable
        logging.disable()
        try:
            yield
        except Exception as error:
            # torch wraps the first cause in pages of general advice.
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            if isinstance(cause, LowfpError):
                # torch adds the node that it was running.
                raise LowfpError(str(cause).partition("\n\n")[0]) from None
            paragraph = str(cause).strip().partition("\n\n")[0]
            raise LowfpError(f"PyTorch cannot export the model: {type(cause).__name__}: {paragraph[:600]}") from error
        finally:
            logging.disable(disabled)


@_flags.set_onnx_exporting_flag  # type: ignore[untyped-decorator]
def trace(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> Any:
    """As `torch.onnx.export` does: by running forward, or else through Dynamo, which also reads `assert`."""
    shapes, _ = _dynamic_shapes.convert_str_to_export_dim(dynamic_shapes)
    errors = []
    for strategy in _capture_strategies.CAPTURE_STRATEGIES:
        result = strategy()(module, args, kwargs, dynamic_shapes=shapes)
        if result.success:
            return result.exported_program
        errors.append(result.exception)
    raise errors[0]


def decompose(
    program: Any, least_size: int = 0, may_write_inputs: bool = False, trains: bool = False
) -> tuple[Any, Guards]:
    """Also gives the guards, to which a decomposition that branches on a size adds its own.

    `least_size` is 2 for a program that a user traced, since by default torch assumes that no size is smaller. One
    that `trains` may have active dropout, and batch norms that update their statistics.
    """
    _check_nothing_is_random(program, ["dropout"] if trains else [])
    # torch would evaluate the text of the guards, which adds stricter ones: `min(n, 512)` gives `n < 512`.
    unguarded = copy.copy(program)
    unguarded._guards_code = []
    LAYOUTS.clear()
    decomposed = run_decompositions(unguarded, trains)
    for node in all_nodes(program):
        if "as_strided" in str(node.target) and node.users and layout_of(node.args[0].meta["val"]) not in LAYOUTS:
            raise LowfpError(f"{node.target} is not supported on the result of {node.args[0].target}; copy that first")
    _check_nothing_is_random(decomposed, ["dropout", "bernoulli"] if trains else [])
    _drop_assertions_on_layouts(decomposed.graph)
    decomposed.graph_module.recompile()

    signature = decomposed.graph_signature
    written = signature.buffers_to_mutate | signature.parameters_to_mutate
    makers = {node.name: node for node in decomposed.graph.nodes}
    if updated := [name for maker, name in written.items() if not (trains and _is_statistic(name, makers[maker]))]:
        raise weight_is_written(repr(updated[0]))
    if not may_write_inputs and (updated := list(signature.user_inputs_to_mutate.values())):
        raise LowfpError(f"the model changes its input {updated[0]!r} in place; use an op that gives a new tensor")
    for node in decomposed.graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and value.layout != torch.strided:
            raise LowfpError("sparse tensors are not supported; use to_dense() outside the model")
        is_port = node.name in (*signature.user_inputs, *signature.user_outputs)
        if is_port and isinstance(value, torch.Tensor) and value.is_complex():
            raise LowfpError("complex inputs and outputs are not supported; use torch.view_as_real")
    return decomposed, guards_of(decomposed, program._guards_code, least_size)


def _drop_assertions_on_layouts(graph: Any) -> None:
    """torch asserts where a slice at a computed position lies in memory. That means nothing in a compiled model."""
    derived: set[Any] = set()
    for node in graph.nodes:
        is_number = not isinstance(node.meta.get("val"), torch.Tensor) and node.op == "call_function"
        is_offset = node.target is torch.ops.aten.sym_storage_offset.default
        if is_offset or (is_number and derived & {*node.all_input_nodes}):
            derived.add(node)
    for node in reversed(graph.nodes):
        if node in derived and not node.users:
            graph.erase_node(node)


def _is_statistic(name: str, maker: Any) -> bool:
    """Whether a batch norm writes this buffer."""
    sources = [source.target for source in maker.all_input_nodes]
    return name.endswith("num_batches_tracked") or sources == [
        torch.ops.aten._native_batch_norm_legit_functional.default
    ]


def weight_is_written(name: str) -> LowfpError:
    return LowfpError(f"the model updates {name}, and a compiled model's weights are fixed; {_EVAL}")


def all_nodes(program: Any) -> list[Any]:
    """Those in the branches of a `torch.cond` too."""
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


def _check_nothing_is_random(program: Any, allowed: list[str]) -> None:
    for node in filter(_is_random, all_nodes(program)):
        if not any(name in str(node.target) for name in allowed):
            raise LowfpError(f"the model draws random numbers in {node.target}, and lowfp is for inference; {_EVAL}")


def _is_random(node: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    declared = node.target._schema.arguments
    given = {each.name: each.default_value for each in declared}
    given |= dict(zip(given, node.args, strict=False)) | node.kwargs
    if "dropout" in str(node.target) and given.get("p") == 1:
        return False
    return not any(given.get(name) in (0, False) for name in ("train", "training", "p", "dropout_p", "dropout"))
