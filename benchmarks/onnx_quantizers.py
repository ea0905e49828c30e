"""Quantizes ONNX models with onnxruntime's own tools, so that it runs the files that its users have."""

import copy
import tempfile
from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer


def dynamic_int8(model):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantization.quantize_dynamic(copy.deepcopy(model), path, per_channel=True, weight_type=QuantType.QInt8)
        return onnx.load(path)


def matmul_nbits(model, bits):
    """Symmetric blocks of 32, like ours. Accuracy level 4 multiplies them by int8 activations."""
    config = DefaultWeightOnlyQuantConfig(block_size=32, is_symmetric=True, accuracy_level=4, bits=bits)
    quantizer = MatMulNBitsQuantizer(copy.deepcopy(model), bits, algo_config=config)
    quantizer.process()
    return quantizer.model.model


class _Samples(CalibrationDataReader):
    def __init__(self, samples):
        self._samples = iter(samples)

    def get_next(self):
        return next(self._samples, None)


def write_static_qdq(model, samples, path, float_ops=(), **preparation):
    """Calibrates on `samples`, a list of feeds. x86 multiplies unsigned by signed bytes, so activations are uint8."""
    with tempfile.TemporaryDirectory() as folder:
        quantization.quant_pre_process(model, prepared := Path(folder, "prepared.onnx"), **preparation)
        quantization.quantize_static(
            prepared,
            path,
            _Samples(samples),
            quant_format=QuantFormat.QDQ,
            nodes_to_exclude=[node.name for node in onnx.load(prepared).graph.node if node.op_type in float_ops],
            per_channel=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
        )
