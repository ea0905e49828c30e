"""PyTorch's recurrent layers, as ONNX's."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from onnxscript import opset20 as op

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.frontends.pytorch.decompositions.table import aten
from lowfp_compiler.frontends.pytorch.lowerings import onnx_node


class LayerKind(NamedTuple):
    """`gates` says where each of ONNX's lies among PyTorch's."""

    op_type: str
    gates: tuple[int, ...]
    settings: dict[str, Any]

    def reordered(self, weights: Any) -> Any:
        size = weights.shape[0] // len(self.gates)
        return op.Concat(*(op.Slice(weights, [gate * size], [(gate + 1) * size]) for gate in self.gates), axis=0)


def _layers(kind: LayerKind, x: Any, initial: Any, params: Sequence[Any], *flags: Any) -> Any:
    has_biases, layers, _dropout, _train, is_bidirectional, is_batch_first = flags
    directions, each = 1 + is_bidirectional, 4 if has_biases else 2
    if len(params) != layers * directions * each:
        raise LowfpError("an LSTM with a proj_size is not supported")
    settings = kind.settings | {"direction": "bidirectional" if is_bidirectional else "forward"}
    if "activations" in settings:
        settings["activations"] = settings["activations"] * directions
    states, last = initial if isinstance(initial, list | tuple) else [initial], []
    x = op.Transpose(x, perm=[1, 0, 2]) if is_batch_first else x
    for layer in range(layers):
        first, stop = layer * directions, (layer + 1) * directions
        inputs, recurrent, *biases = (
            op.Concat(
                *(op.Unsqueeze(kind.reordered(w), [0]) for w in params[first * each + n : stop * each : each]), axis=0
            )
            for n in range(each)
        )
        given = [inputs, recurrent, op.Concat(*biases, axis=1) if biases else None, None]
        given += [op.Slice(state, [first], [stop]) for state in states]
        outputs, *final = onnx_node(kind.op_type, x, *given, outputs=1 + len(states), **settings)
        x = op.Reshape(op.Transpose(outputs, perm=[0, 2, 1, 3]), [0, 0, directions * params[1].shape[1]])
        last.append(final)
    x = op.Transpose(x, perm=[1, 0, 2]) if is_batch_first else x
    return x, *(op.Concat(*finals, axis=0) for finals in zip(*last, strict=True))


RECURRENT = {
    aten.rnn_tanh.input: partial(_layers, LayerKind("RNN", (0,), {})),
    aten.rnn_relu.input: partial(_layers, LayerKind("RNN", (0,), {"activations": ["Relu"]})),
    aten.gru.input: partial(_layers, LayerKind("GRU", (1, 0, 2), {"linear_before_reset": 1})),
    aten.lstm.input: partial(_layers, LayerKind("LSTM", (0, 3, 1, 2), {})),
}


def _shapes_only(thread: int, usual: Any, x: Any, initial: Any, params: Sequence[Any], *flags: Any) -> Any:
    if threading.get_ident() != thread:
        return usual(x, initial, params, *flags)
    states, directions = initial if isinstance(initial, list | tuple) else [initial], 1 + flags[4]
    shapes = [(*x.shape[:2], directions * states[0].shape[2]), *(state.shape for state in states)]
    return tuple(map(x.new_empty, shapes))


@contextmanager
def any_length() -> Iterator[None]:
    """While this thread traces. PyTorch works out a layer's shapes by unrolling it, which fixes the number of steps."""
    with ExitStack() as patches:
        for layer in RECURRENT:
            kernel = partial(_shapes_only, threading.get_ident(), torch._decomp.decomposition_table[layer])
            patches.enter_context(mock.patch.dict(layer.py_kernels, dict.fromkeys(layer.py_kernels, kernel)))
            patches.enter_context(mock.patch.dict(torch._decomp.decomposition_table, {layer: kernel}))
            patches.enter_context(mock.patch.dict(layer._dispatch_cache, clear=True))
        yield
