"""Writes integer weights in blocks as onnxruntime's MatMulNBits and GatherBlockQuantized, which keep them narrow."""

import numpy as np
import onnx
from onnx import helper
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.driver.probe import Runner
from lowfp_compiler.exports.onnx.graph import Exporter
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.catalog import INT8
from lowfp_compiler.formats.narrow import IntFormat
from lowfp_compiler.formats.packing import pack
from lowfp_compiler.formats.wide import F32, U8, Array, Wide
from lowfp_compiler.frontends.onnx.importer import all_nodes
from lowfp_compiler.frontends.onnx.node import CONTRIB
from lowfp_compiler.frontends.onnx.ops.block_weights import INT8_ACTIVATIONS
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Part, Parts, QuantizedSpec, Spec

# The block sizes that onnxruntime has kernels for.
BLOCKS = (16, 32, 64, 128, 256)


def is_nbits(spec: Spec, summed_axis: int) -> bool:
    """Whether these ops can hold a matrix of this type."""
    if not isinstance(spec, QuantizedSpec):
        return False
    is_integer = isinstance(spec.element, IntFormat) and spec.element.bits in (4, 8) and isinstance(spec.scale, Wide)
    has_blocks = spec.rank == 2 and spec.block[summed_axis] in BLOCKS and spec.block[1 - summed_axis] == 1
    return is_integer and has_blocks and not spec.global_scale


class NBitsExporter(Exporter):
    """What those ops cannot hold is written as Q/DQ."""

    def __init__(self, program: Program, self_scaled: set[SSAValue], threads: int) -> None:
        """`self_scaled` are the values that are only ever quantized by the plain rule: amax to 127, and to nearest."""
        super().__init__(program)
        self._self_scaled, self._constant = self_scaled, constant_values(program.main)
        self._runner = Runner(threads)

    def _array(self, value: SSAValue) -> Array:
        op = nn.producer(value)
        if isinstance(op, nn.WeightOp):
            return np.asarray(self.program.weights[op.named])
        return self._runner.constants([value], self.program.weights)[0]

    def model(self) -> onnx.ModelProto:
        model = super().model()
        if any(node.domain == CONTRIB for node in all_nodes(model.graph.node)):
            model.opset_import.append(helper.make_opsetid(CONTRIB, 1))
        return model

    def _translate(self, op: nn.TensorOp, operands: list[str]) -> str:
        if isinstance(op, lowfp.ScaledMatmulOp) and not op.accumulator.is_modelled:
            is_plain = len(op.operands) == 2 and op.spec.element is F32
            if is_plain and (parts := self._block_parts(op.operands[1], summed_axis=0)):
                return self._matmul(op, parts)
        table = nn.producer(op.operands[0]) if isinstance(op, nn.GatherOp) and not (op.axis or op.pointwise) else None
        if isinstance(table, lowfp.DequantizeOp) and (parts := self._block_parts(table.operands[0], summed_axis=1)):
            spec = lowfp.quantized(table, table.source)
            if spec.shape[1] % 2 == 0 or spec.element.bits == 8:
                codes, *others = self._constants(spec, parts, (len(parts.codes), -1))
                settings = {"bits": spec.element.bits, "block_size": spec.block[1], "quantize_axis": 1}
                return self.node("GatherBlockQuantized", codes, operands[1], *others, domain=CONTRIB, **settings)
        return super()._translate(op, operands)

    def _block_parts(self, value: SSAValue, summed_axis: int) -> Parts[Array]:
        """The parts of constant weights, with K last. Empty if these ops cannot hold them."""
        op = nn.producer(value)
        if not (isinstance(op, lowfp.AssembleOp) and is_nbits(lowfp.quantized(op, op.spec), summed_axis)):
            return Parts()
        if not self._constant.issuperset(op.operands) or op.spec.size == 0:
            return Parts()
        arrays = {name: self._array(part) for name, part in op.parts.items()}
        return Parts({name: array if summed_axis else array.T for name, array in arrays.items()})

    def _constants(self, spec: QuantizedSpec, parts: Parts[Array], shape: tuple[int, ...]) -> list[str]:
        """The packed codes in `shape`, the scales, and any zero points. With none, the middle code stands for 0."""
        bits, offset = spec.element.bits, spec.element.sign_bit if spec.element.lowest < 0 else 0
        names = [self.constant(pack(parts.codes ^ offset, bits).reshape(shape), U8), self.constant(parts.scales, F32)]
        if spec.zero_point or spec.element.lowest == 0:
            zeros = parts.get(Part.ZERO_POINTS, np.zeros(parts.scales.shape, np.uint8))
            names.append(self.constant(pack(zeros ^ offset, bits), U8))
        return names

    def _matmul(self, op: lowfp.ScaledMatmulOp, parts: Parts[Array]) -> str:
        spec, rows = lowfp.quantized(op, op.operand_specs[1]), nn.producer(op.operands[0])
        (depth, columns), block = dims.concrete(spec.shape, {}), spec.block[0] or 0
        padded = np.pad(parts.codes, ((0, 0), (0, -depth % block)))
        constants = self._constants(spec, Parts(parts, codes=padded), (columns, padded.shape[1] // block, -1))
        settings = {"K": depth, "N": columns, "bits": spec.element.bits, "block_size": block}
        # At this accuracy level the op itself quantizes its activations, as `+int8` does.
        like_ours = QuantizedSpec(rows.spec.shape, INT8, (*(1,) * (rows.spec.rank - 1), block))
        is_self_scaled = isinstance(rows, lowfp.QuantizeOp) and rows.operands[0] in self._self_scaled
        if op.accumulate == Accumulator.I32 and rows.spec == like_ours and is_self_scaled:
            x, settings["accuracy_level"] = self.names[rows.operands[0]], INT8_ACTIVATIONS
        else:
            x = self._values(rows.result, F32)
        return self.node("MatMulNBits", x, *constants, domain=CONTRIB, **settings)
