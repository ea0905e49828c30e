"""The standard `onnx.backend` interface: `prepare(model).run(inputs)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from lowfp_compiler.api.model import Model, compile
from lowfp_compiler.errors import LowfpError


def _as_array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


class Prepared(BackendRep):
    def __init__(self, model: Model, output_names: Sequence[str]) -> None:
        self.model, self._output_names = model, output_names

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Takes a list in the graph's order, or a dict by name."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [port.name for port in self.model.inputs]
            if len(listed) > len(names):
                raise LowfpError(f"the model takes {len(names)} inputs ({', '.join(names)}), not {len(listed)}")
            inputs = dict(zip(names, listed, strict=False))
        outputs = self.model.run({name: _as_array(value) for name, value in inputs.items()})
        return namedtupledict("Outputs", self._output_names)(*(outputs[name] for name in self._output_names))


class LowfpBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.upper().partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
        """Takes the options of `compile`."""
        if not cls.supports_device(device):
            raise LowfpError(f"lowfp runs on the CPU, not on {device}")
        known = {name: options[name] for name in ("recipe", "threads", "target", "calibration") if name in options}
        return Prepared(compile(model, **known), [value.name for value in model.graph.output])

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=False))
        feeds = {name: np.asarray(value) for name, value in given.items()}
        graph = helper.make_graph([node], "node", [], [onnx.ValueInfoProto(name=name) for name in node.output if name])
        for name, x in feeds.items():
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape))
        opset = helper.make_opsetid(node.domain, options.get("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **options).run(feeds)


prepare = LowfpBackend.prepare
run_model = LowfpBackend.run_model
run_node = LowfpBackend.run_node
supports_device = LowfpBackend.supports_device
is_compatible = LowfpBackend.is_compatible
