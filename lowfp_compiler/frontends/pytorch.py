"""PyTorch modules and exported programs, by way of torch's own ONNX exporter."""

from typing import Any

import onnx_ir
import torch

from lowfp_compiler.files import spill
from lowfp_compiler.frontends.onnx.source import OnnxSource


def read_module(module: Any, example: Any, dynamic_shapes: Any) -> OnnxSource:
    return _source(torch.onnx.export(module, example, dynamic_shapes=dynamic_shapes, verbose=False).model)


def read_program(program: Any) -> OnnxSource:
    return _source(torch.onnx.export(program, verbose=False).model)


def _source(model: Any) -> OnnxSource:
    weights = spill((name, value.const_value.numpy()) for name, value in model.graph.initializers.items())
    model.graph.initializers.clear()
    return OnnxSource(onnx_ir.to_proto(model), weights=weights)
