"""Runs a graph op by op."""

from collections.abc import Mapping
from itertools import chain, repeat
from typing import Any, TypeAlias

import numpy as np
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.collectives import AllToAllRowsOp, CollectiveOp, ExchangeOp, ExchangeRowsOp, ToWireOp
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.interpreter import collectives, elementwise, layers, lines, matmul, quantized, routed, views
from lowfp_compiler.interpreter.control_flow import Walk
from lowfp_compiler.interpreter.quantized import Quantized
from lowfp_compiler.interpreter.routed import ideal_matmul
from lowfp_compiler.ir.program import PREPARE
from lowfp_compiler.progress import progress
from lowfp_compiler.ranks.group import RankGroup
from lowfp_compiler.shapes import dims

Value: TypeAlias = Array | Quantized


class Interpreter:
    """Arrays hold each element in its `storage` dtype. `sizes` gives the value of each symbol."""

    def __init__(
        self,
        graphs: Mapping[str, nn.GraphOp],
        weights: dict[str, Array],
        sizes: Mapping[str, int],
        group: RankGroup | None = None,
    ) -> None:
        self.graphs, self.weights, self.sizes, self.group = graphs, weights, dict(sizes), group or RankGroup()
        # Each collective or exchange that ran, with the sizes at the time.
        self.transfers: list[tuple[nn.TensorOp, dict[str, int]]] = []
        self.routed_bytes = 0

    def run(self, graph: nn.GraphOp, inputs: Mapping[str, Array]) -> dict[str, Array]:
        values: dict[SSAValue, Any] = {}
        outputs = {}
        last_use = {operand: op for op in graph.ops for operand in op.operands}
        # A loop reads the values from around it again in each iteration.
        last_use |= {value: loop for loop in graph.all(nn.LoopOp) for value in nn.outer_values(loop)}
        ticks = chain(progress(graph.ops, "interpreting"), repeat(None))
        for _, op in zip(ticks, Walk(graph, values, self.sizes).ops(graph.block), strict=False):
            if isinstance(op, nn.YieldOp):
                self.yielded(op)
            elif isinstance(op, nn.InputOp):
                values[op.result] = inputs[op.named]
            elif isinstance(op, nn.OutputOp):
                outputs[op.named] = values[op.operands[0]]
            elif op.results:
                values[op.result] = self.evaluate(op, [values[operand] for operand in op.operands])
            for operand in op.operands:
                if last_use[operand] is op:
                    values.pop(operand, None)
        return outputs

    def yielded(self, end: nn.YieldOp) -> None:
        """Its operands have become the results of the op that holds it."""

    def weight(self, name: str) -> Array:
        if name not in self.weights and PREPARE in self.graphs:
            self.weights = self.weights | self.run(self.graphs[PREPARE], self.weights)
        return np.asarray(self.weights[name])

    @np.errstate(all="ignore")
    def evaluate(self, op: nn.TensorOp, operands: list[Any]) -> Value:
        if isinstance(op, CollectiveOp | ExchangeOp):
            self.transfers.append((op, dict(self.sizes)))
        match op:
            case nn.FunctionOp():
                return elementwise.function(op, *operands)
            case nn.ViewOp() | nn.UpdateOp():
                return views.view(op, operands, self.sizes)
            case nn.WeightOp():
                return self.weight(op.named)
            case nn.ConstantOp():
                return np.array(op.value, op.spec.element.storage)
            case nn.SizeOp():
                return np.array(dims.evaluate(op.value, self.sizes), np.int64)
            case nn.IotaOp():
                return np.arange(dims.evaluate(op.spec.size, self.sizes), dtype=np.int64)
            case nn.ReduceOp():
                return elementwise.fold(op.by, operands[0], op.axis, op.identity)
            case nn.SoftmaxOp():
                return layers.softmax(op, *operands)
            case nn.MaskOp():
                return layers.masked(operands[0], operands[1], operands[2], op.window)
            case nn.ScanOp():
                return lines.scan(op, *operands)
            case nn.ScatterOp():
                return lines.scatter(op, *operands)
            case nn.LookupOp():
                return np.asarray(operands[0][operands[1]])
            case nn.TopKOp():
                return elementwise.top_k(operands[0], dims.evaluate(op.spec.shape[-1], self.sizes))
            case lowfp.RecordsOp():
                return views.records(op, operands)
            case lowfp.ScaledMatmulOp(routed=True):
                return routed.scaled_matmul(op, *operands)
            case nn.MatmulOp():
                return ideal_matmul(*operands).astype(op.spec.element.storage)
            case nn.CallOp():
                kernel = self.graphs[op.kernel]
                inputs = dict(zip((port.named for port in kernel.all(nn.InputOp)), operands, strict=True))
                return next(iter(self.run(kernel, inputs).values()))
            case lowfp.EncodeOp() | lowfp.ArithmeticOp():
                return quantized.encode(op, operands)
            case lowfp.DecodeOp():
                return quantized.widen(operands[0], op.source.element)
            case lowfp.QuantizeOp():
                return quantized.quantize(op, operands)
            case lowfp.AssembleOp():
                return quantized.assembled(lowfp.quantized(op, op.spec), dict(zip(op.parts, operands, strict=True)))
            case lowfp.PartOp():
                return Quantized.part(operands[0], op.named)
            case lowfp.DequantizeOp():
                return np.asarray(operands[0].dequantize())
            case lowfp.ScaledMatmulOp():
                left, right = (matmul.stepped_operand(op, side, operands[side]) for side in (0, 1))
                return matmul.scaled_matmul(op, left, right, operands[2] if len(operands) > 2 else None)
            case CollectiveOp():
                if isinstance(op, AllToAllRowsOp):
                    self.routed_bytes += collectives.routed_bytes(op, *operands)
                return collectives.collective(op, op.wire, operands, self.sizes, self.group)
            case ToWireOp():
                return collectives.to_wire(op, operands[0])
            case ExchangeRowsOp():
                return collectives.arrived_rows(op.rank, self.group.gather(operands[0]), *operands[1:])
            case ExchangeOp():
                return collectives.exchange(op, operands, self.group)
        raise LowfpError(f"the interpreter cannot run {op.name}")
