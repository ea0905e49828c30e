"""Writes a graph as standard ONNX, its quantization as QuantizeLinear and DequantizeLinear.

It takes graphs whose quantize ops are all given their scales, and which `raising.py` has rewritten.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, cast

import numpy as np
import onnx
from onnx import helper
from xdsl.ir import Block, SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.exports.foreign import ForeignOp
from lowfp_compiler.formats.catalog import E8M0, INT8, UINT8, Element, dtype_of
from lowfp_compiler.formats.custom import Codebook
from lowfp_compiler.formats.narrow import Format, IntFormat
from lowfp_compiler.formats.rounding import RoundingMode
from lowfp_compiler.formats.wide import BOOL, F32, F64, I64, Array
from lowfp_compiler.frontends.onnx import types
from lowfp_compiler.frontends.onnx.importer import all_nodes
from lowfp_compiler.frontends.onnx.ops.casts import ROUND_MODES
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.subgraph import runs_whole
from lowfp_compiler.shapes import dims, reals
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Part, Parts, QuantizedSpec, Role, Spec

BASE_OPSET = 21
_FIRST_OPSET = {"e2m1": 23, "e8m0": 24, "e4m3fnuz": 24, "e5m2fnuz": 24, "int2": 25, "uint2": 25, "e2m3": 28, "e3m2": 28}
_FIRST_OPSET |= {"Attention": 23, "RMSNormalization": 23, "BitCast": 26, "CumProd": 26}
# A broadcast to more elements than this is not written out.
MOST_FOLDED_ELEMENTS = 2**16
_SAME_NAME = "Add Sub Mul Div Min Max Neg Abs Sqrt Floor Ceil Round And Or Xor Exp Log Erf Tanh Sin Cos Atan Pow"
_FUNCTIONS = {name.lower(): name for name in _SAME_NAME.split()}
_FUNCTIONS |= {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "select": "Where", "copy": "Identity"}
_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "min": "ReduceMin", "max": "ReduceMax"}
_ROUND_MODES = {mode: name for name, mode in ROUND_MODES.items()}


class Exporter:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.opset = BASE_OPSET
        self.nodes: list[onnx.NodeProto] = []
        self.arrays: dict[str, Array] = {}
        self.names: dict[SSAValue, str] = {}
        self.parts: dict[SSAValue, Parts[str]] = {}
        self.layer = ""
        self._dequantized: dict[SSAValue, str] = {}
        self._dims: dict[Dim, str] = {}
        self._taken = {op.named for op in program.main.ops if isinstance(op, nn.InputOp | nn.OutputOp)}

    def model(self) -> onnx.ModelProto:
        graph = self.program.main
        for each in graph.ops:
            if runs_whole(each) or (isinstance(each, nn.InputOp) and each.role == Role.SEED):
                what = "random numbers" if isinstance(each, nn.InputOp) else f"{each.name} at {each.at!r}"
                raise LowfpError(f"an ONNX export cannot hold {what}; save a .lowfp file")
        self._add_nodes(graph.block)
        outputs = graph.all(nn.OutputOp)
        for op in outputs:
            if self.names[op.operands[0]] != op.named:
                self.nodes.append(helper.make_node("Identity", [self.names[op.operands[0]]], [op.named]))
        inputs = [self._declared(op.named, op.spec) for op in graph.all(nn.InputOp)]
        nodes, used = _needed(self.nodes, {op.named for op in outputs})
        initializers = [onnx.numpy_helper.from_array(x, name) for name, x in self.arrays.items() if name in used]
        declared = [self._declared(op.named, op.source) for op in outputs]
        proto = helper.make_graph(nodes, "lowfp", inputs, declared, initializers)
        return helper.make_model_gen_version(
            proto,
            opset_imports=[helper.make_opsetid("", self.opset)],
            producer_name="lowfp",
        )

    def _add_nodes(self, block: Block) -> None:
        for op in cast(Iterable[nn.TensorOp], block.ops):
            if isinstance(op, nn.IfOp):
                then, otherwise = map(self._branch, op.yields)
                names = [self._fresh(f"{op.at}/If") for _ in op.results]
                condition = self.names[op.condition]
                self.nodes.append(helper.make_node("If", [condition], names, then_branch=then, else_branch=otherwise))
                self.names |= dict(zip(op.results, names, strict=True))
            elif op.results:
                self.layer = op.at
                self.data_type(op.spec.element)
                self.names[op.result] = self._translate(op, [self.names[operand] for operand in op.operands])

    def _branch(self, end: nn.YieldOp) -> onnx.GraphProto:
        """What its nodes compute, sizes included, cannot be used outside it."""
        outer, self.nodes, self._dims = (self.nodes, self._dims), [], dict(self._dims)
        self._add_nodes(cast(Block, end.parent))
        results = [self._declared(self.node("Identity", self.names[x]), spec_of(x)) for x in end.operands]
        nodes, (self.nodes, self._dims) = self.nodes, outer
        return helper.make_graph(nodes, self._fresh("branch"), [], results)

    def refuse(self, what: str) -> LowfpError:
        where = f"{self.layer!r}: " if self.layer else ""
        return LowfpError(f"{where}ONNX cannot express {what}; change the recipe, or save a .lowfp file")

    def data_type(self, element: Element) -> int:
        data_type = types.data_type(element)
        if data_type is None:
            raise self.refuse("a codebook" if isinstance(element, Codebook) else f"the format {element}")
        self.opset = max(self.opset, _FIRST_OPSET.get(element.name, BASE_OPSET))
        return data_type

    def _declared(self, name: str, spec: Spec) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(
            name, self.data_type(spec.element), [d if isinstance(d, int) else str(d) for d in spec.shape]
        )

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}_{len(self._taken)}" if name == stem else f"{name}_"
        self._taken.add(name)
        return name

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self.opset = max(self.opset, _FIRST_OPSET.get(op_type, BASE_OPSET))
        is_layer = op_type.startswith(("MatMul", "Gemm", "Conv")) and self.layer
        name = self._fresh(self.layer if is_layer else f"{self.layer}/{op_type}")
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any, element: Element, name: str = "constant") -> str:
        return self._initializer(np.asarray(value, element.storage).view(dtype_of(element)), name)

    def _initializer(self, array: Array, name: str) -> str:
        self.arrays[name := self._fresh(name)] = array
        return name

    # Sizes

    def sizes(self, sizes: Sequence[Dim]) -> str:
        if not dims.symbols(*sizes):
            return self.constant(sizes, I64)
        return self.node("Concat", *map(self.size, sizes), axis=0)

    def size(self, dim: Dim) -> str:
        """A tensor of shape [1]."""
        if dim in self._dims:
            return self._dims[dim]
        name = self.constant([dim], I64) if isinstance(dim, int) else dims.fold(dim, self._atom, self.size, self._join)
        return self._dims.setdefault(dim, name)

    def _join(self, function: str, names: list[str]) -> str:
        return reduce(partial(self.node, function.title()), names)

    def _atom(self, atom: dims.Atom) -> str:
        if not atom.function:
            symbol = dims.symbol(atom.text)
            port = next(op for op in self.program.main.all(nn.InputOp) if symbol in op.spec.shape)
            axis = port.spec.shape.index(symbol)
            return self.node("Shape", port.named, start=axis, end=axis + 1)
        if atom.formula:
            return self._cast(reals.fold(atom.formula, self._real, self._on_reals), I64)
        left, right = map(self.size, atom.arguments)
        if atom.function != "div":
            return self.node(atom.function.title(), left, right)
        divisor = right if isinstance(atom.arguments[1], int) else self.node("Max", right, self.size(1))
        return self.node(
            "Div", left if atom.low >= 0 else self.node("Sub", left, self.node("Mod", left, divisor)), divisor
        )

    def _real(self, leaf: float | Dim) -> str:
        return self.constant([leaf], F64) if isinstance(leaf, float) else self._cast(self.size(leaf), F64)

    def _on_reals(self, function: str, *operands: str) -> str:
        if function == "f32":
            return self._cast(self._cast(operands[0], F32), F64)
        return self.node(function.title(), *operands)

    def _cast(self, x: str, to: Element) -> str:
        return self.node("Cast", x, to=self.data_type(to))

    def _reshape(self, x: str, shape: Sequence[Dim]) -> str:
        if x in self.arrays and not dims.symbols(*shape):
            same = self.arrays[x].shape == tuple(shape)
            return x if same else self._initializer(self.arrays[x].reshape(dims.concrete(shape, {})), x)
        return self.node("Reshape", x, self.sizes(shape), allowzero=1)

    def _range(self, count: Dim, step: int = 1) -> str:
        return self.node(
            "Range", self.constant(0, I64), self._reshape(self.size(count * step), []), self.constant(step, I64)
        )

    # Ops

    def _translate(self, op: nn.TensorOp, operands: list[str]) -> str:
        element = op.spec.element
        match op:
            case nn.InputOp():
                if op.role != Role.DATA:
                    raise self.refuse("state that outlives a call, such as a KV cache or a delayed scale")
                return op.named
            case nn.WeightOp():
                return self.constant(self.program.weights[op.named], element, op.named)
            case nn.ConstantOp():
                return self.constant(op.value, element)
            case nn.SizeOp():
                return self._reshape(self.size(op.value), [])
            case nn.IotaOp():
                return self._range(op.spec.size)
            case ForeignOp():
                return self._foreign(op, operands)
            case nn.FunctionOp():
                return self._function(op, operands)
            case nn.ViewOp():
                return self._view(op, operands)
            case nn.ReduceOp():
                return self.node(_REDUCTIONS[op.by], operands[0], self.size(op.axis))
            case nn.ScanOp():
                op_type, axis = "CumSum" if op.by is nn.Reduction.ADD else "CumProd", self.constant(op.axis, I64)
                return self.node(op_type, operands[0], axis, exclusive=int(op.exclusive), reverse=int(op.reverse))
            case nn.ScatterOp():
                x, indices, updates = operands
                indices = self.node("Expand", indices, self.sizes(op.operand_specs[2].shape))
                return self.node("ScatterElements", x, indices, updates, axis=op.axis, reduction=str(op.by or "none"))
            case nn.TopKOp():
                return self._top_k(op, operands[0])
            case lowfp.DecodeOp():
                return self._cast(operands[0], F32)
            case lowfp.EncodeOp():
                return self._encode(op, operands[0])
            case lowfp.QuantizeOp():
                return self._quantize(op, operands)
            case lowfp.AssembleOp():
                self.parts[op.result] = Parts(zip(op.parts, operands, strict=True))
                # onnxruntime fails to load a branch that dequantizes weights from outside it.
                if any(use.operation.parent is not op.parent for use in op.result.uses):
                    self._dequantized[op.result] = self._values(op.result, F32)
                return ""
            case lowfp.PartOp():
                return self.parts[op.operands[0]][op.named]
            case lowfp.DequantizeOp():
                return self._values(op.operands[0], F32)
            case lowfp.ScaledMatmulOp(has_start=False):
                if op.accumulator.is_modelled:
                    raise self.refuse(f"the accumulator {op.accumulate}")
                is_mixed = op.source.element == UINT8 and self._can_saturate(op.operands[1])
                left, right = self._values(op.operands[0], element), self._values(op.operands[1], element, is_mixed)
                if op.routed:
                    return self._routed(op, left, right, operands[2])
                # onnxruntime would merge a MatMul with its float bias, and then no longer sum it in integers.
                are_bytes = all(spec.element in (INT8, UINT8) and spec.rank == 2 for spec in op.operand_specs)
                is_static = element is F32 and isinstance(op.source, QuantizedSpec) and op.source.grid == (1, 1)
                return self.node("Gemm" if are_bytes and is_static else "MatMul", left, right)
        raise self.refuse(op.name)

    def _foreign(self, op: ForeignOp, operands: list[str]) -> str:
        sources = [nn.producer(x) for x in op.operands[:2]]
        if op.named == "Conv" and all(isinstance(each, lowfp.DequantizeOp) for each in sources):
            x, weights = (each.operands[0] for each in sources)
            if spec_of(x).element in (INT8, UINT8) and self._can_saturate(weights):
                operands[1] = self._values(weights, F32, as_unsigned=True)
        return self.node(op.named, *operands, **dict(op.options))

    def _can_saturate(self, weights: SSAValue) -> bool:
        """Without VNNI, onnxruntime adds each two products of uint8 and int8 in 16 bits."""
        if spec_of(weights).element != INT8 or weights not in self.parts:
            return False
        codes = self.arrays.get(self.parts[weights].codes)
        return codes is None or bool(np.any((codes < -64) | (codes > 64)))

    def _top_k(self, op: nn.TopKOp, x: str) -> str:
        values, indices = (self._fresh(f"{self.layer}/TopK {part}") for part in ("values", "indices"))
        self.nodes.append(helper.make_node("TopK", [x, self.size(op.spec.shape[-1])], [values, indices], indices))
        return indices

    def _routed(self, op: lowfp.ScaledMatmulOp, rows: str, stack: str, experts: str) -> str:
        """Each row is a matrix of its own, with its expert gathered."""
        last = self.size(op.operand_specs[1].shape[0] - 1)
        nearest = self.node("Min", self.node("Max", experts, self.size(0)), last)
        products = self.node("MatMul", self.node("Unsqueeze", rows, self.size(-2)), self.node("Gather", stack, nearest))
        exists = self.node("Unsqueeze", self.node("Equal", nearest, experts), self.size(-1))
        return self.node(
            "Where", exists, self.node("Squeeze", products, self.size(-2)), self.constant(0, op.spec.element)
        )

    def _function(self, op: nn.FunctionOp, operands: list[str]) -> str:
        element, source, function = op.spec.element, op.source.element, op.function
        if function == "cast":
            return self._cast(operands[0], element)
        if function == "bitcast" and self.data_type(source) == self.data_type(element):
            return operands[0]
        if function == "bitcast" and source.bits == element.bits:
            return self.node("BitCast", *operands, to=self.data_type(element))
        if function in ("and", "or", "xor") and element is not BOOL:
            return self.node(f"Bitwise{function.title()}", *operands)
        if function in ("shl", "shr"):
            return self.node("BitShift", *operands, direction="LEFT" if function == "shl" else "RIGHT")
        if function == "ne":
            return self.node("Not", self.node("Equal", *operands))
        if function == "rem":
            return self.node("Mod", *operands, fmod=1)
        if function == "expm1":
            return self.node("Sub", self.node("Exp", *operands), self.constant(1, element))
        if function == "log1p":
            return self.node("Log", self.node("Add", *operands, self.constant(1, element)))
        if function not in _FUNCTIONS:
            raise self.refuse(op.name)
        return self.node(_FUNCTIONS[function], *operands)

    def _view(self, op: nn.ViewOp, operands: list[str]) -> str:
        x, shape = operands[0], op.spec.shape
        match op:
            case nn.ReshapeOp():
                return self._reshape(x, shape)
            case nn.BroadcastOp() if (
                x in self.arrays and dims.at_least(MOST_FOLDED_ELEMENTS, op.spec.size) and not op.symbols
            ):
                return self._initializer(np.broadcast_to(self.arrays[x], dims.concrete(shape, {})), x)
            case nn.TransposeOp() if x in self.arrays and op.operands[0].has_one_use():
                return self._initializer(self.arrays[x].transpose(op.order), x)
            case nn.BroadcastOp():
                return self.node("Expand", x, self.sizes(shape))
            case nn.TransposeOp():
                return self.node("Transpose", x, perm=op.order)
            case nn.ConcatOp():
                return self.node("Concat", *operands, axis=op.axis)
            case nn.GatherOp():
                return self.node("GatherElements" if op.pointwise else "Gather", *operands, axis=op.axis)
            case nn.PadOp():
                ends = op.before, op.after
                amounts = [amount * (axis == op.axis) for amount in ends for axis in range(len(shape))]
                return self.node("Pad", x, self.sizes(amounts), operands[1])
            case nn.SliceOp() if op.step > 0:
                return self.node(
                    "Slice", x, *map(self.size, (op.start, op.start + op.new_size * op.step, op.axis, op.step))
                )
            case nn.SliceOp():
                return self.node(
                    "Gather", x, self.node("Add", self._range(op.new_size, op.step), self.size(op.start)), axis=op.axis
                )
            case nn.RepeatOp():
                return self._repeat(x, op.axis, op.times, op.new_size)
            case nn.WindowOp():
                starts = self._reshape(self._range(op.new_size, op.step), [op.new_size, 1])
                return self.node("Gather", x, self.node("Add", starts, self._range(op.size, op.dilation)), axis=op.axis)
        raise self.refuse(op.name)

    def _repeat(self, x: str, axis: int, times: Dim, size: Dim) -> str:
        return self.node("Gather", x, self.node("Div", self._range(size), self.size(times)), axis=axis)

    # Quantization

    def _encode(self, op: lowfp.EncodeOp, x: str) -> str:
        format = op.spec.element
        if format == E8M0 and op.rounding in _ROUND_MODES and op.saturate:
            return self.node("Cast", x, to=self.data_type(format), round_mode=_ROUND_MODES[op.rounding])
        if op.rounding != RoundingMode.NEAREST_EVEN or op.nan_to_zero or format == E8M0:
            raise self.refuse(f"{op.rounding} rounding to {format}" + (" with NaN to zero" if op.nan_to_zero else ""))
        if isinstance(format, IntFormat):
            limits = (self.constant(limit, op.source.element) for limit in (format.lowest, format.largest))
            x = self.node("Clip", self.node("Round", x), *limits)
        return self.node("Cast", x, to=self.data_type(format), saturate=int(op.saturate))

    def _quantize(self, op: lowfp.QuantizeOp, operands: list[str]) -> str:
        spec = lowfp.quantized(op, op.spec)
        if op.rounding != RoundingMode.NEAREST_EVEN or spec.element == E8M0 or op.source.element is not F32:
            raise self.refuse(f"{op.rounding} rounding from {op.source.element} to {spec.element}")
        parts = Parts[str](zip(op.given, operands[1:], strict=True))
        linear, attributes = self._scale_operands(spec, parts)
        attributes |= {"output_dtype": self.data_type(spec.element), "saturate": int(op.saturate)}
        self.parts[op.result] = Parts(parts, codes=self.node("QuantizeLinear", operands[0], *linear, **attributes))
        return ""

    def _values(self, value: SSAValue, element: Element, as_unsigned: bool = False) -> str:
        spec = spec_of(value)
        if not isinstance(spec, QuantizedSpec):
            return self.names[value] if spec.element == element else self._cast(self.names[value], element)
        if value in self._dequantized and element is F32:
            return self._dequantized[value]
        spec, parts = self._unsigned(spec, self.parts[value]) if as_unsigned else (spec, self.parts[value])
        linear, attributes = self._scale_operands(spec, parts)
        if spec.zero_point and "block_size" not in attributes and attributes.get("axis", spec.rank - 1) < spec.rank - 1:
            # onnxruntime would fuse this into a matmul that fails on a zero point for each row.
            codes, zeros = self._cast(parts.codes, F32), self._cast(parts.zero_points, F32)
            values = self.node("Mul", self.node("Sub", codes, zeros), self._reshape(linear[0], spec.grid))
        else:
            values = self.node("DequantizeLinear", parts.codes, *linear, **attributes)
        values = self.node("Div", values, parts.global_scale) if spec.global_scale == "divide" else values
        return values if element is F32 else self._cast(values, element)

    def _unsigned(self, spec: QuantizedSpec, parts: Parts[str]) -> tuple[QuantizedSpec, Parts[str]]:
        """The same values in uint8, whose products never saturate."""
        zeros = parts.get(Part.ZERO_POINTS) or self.node("Expand", self.constant(0, F32), self.sizes(spec.grid))
        shifted = {
            name: self._cast(self.node("Add", self._cast(part, F32), self.constant(128, F32)), UINT8)
            for name, part in ((Part.CODES, parts.codes), (Part.ZERO_POINTS, zeros))
        }
        return replace(spec, element=UINT8, zero_point=True), Parts(parts | shifted)

    def _scale_operands(self, spec: QuantizedSpec, parts: Parts[str]) -> tuple[list[str], dict[str, int]]:
        """The scale, any zero point, and the attributes that place them."""
        if spec.scale is None:
            scale = self.node("Expand", self.constant(1, F32), self.sizes(spec.grid))
        elif spec.global_scale == "multiply" and isinstance(spec.scale, Format):
            scale = self.node("DequantizeLinear", parts.scales, parts.global_scale)
        else:
            scale = parts.scales if spec.scale is F32 else self._cast(parts.scales, F32)
            scale = self.node("Mul", scale, parts.global_scale) if spec.global_scale == "multiply" else scale
        if not spec.zero_point:
            (scale,), attributes = self._placed(spec, [scale])
            # onnxruntime fuses integer ops only where the zero point is spelled out.
            if spec.element in (INT8, UINT8) and scale in self.arrays and "block_size" not in attributes:
                return [scale, self.constant(np.zeros(self.arrays[scale].shape), spec.element)], attributes
            return [scale], attributes
        if spec.element.bits == 8:
            return self._placed(spec, [scale, parts.zero_points])
        # onnxruntime can neither reshape nor gather elements of less than a byte.
        widened = self._cast(parts.zero_points, F32)
        (scale, zeros), attributes = self._placed(spec, [scale, widened])
        return [scale, self._cast(zeros, spec.element)], attributes

    def _placed(self, spec: QuantizedSpec, grids: list[str]) -> tuple[list[str], dict[str, int]]:
        varying = [axis for axis in range(spec.rank) if spec.varies_along(axis)]
        if not varying:
            return [self._reshape(grid, []) for grid in grids], {}
        if len(varying) == 1 and spec.block[varying[0]] == 1:
            return [self._reshape(grid, [spec.shape[varying[0]]]) for grid in grids], {"axis": varying[0]}
        # ONNX blocks one axis only, so along the others each element gets its block's scale.
        lengths = [
            size or (length if isinstance(length, int) else 0)
            for size, length in zip(spec.block, spec.shape, strict=True)
        ]
        blocked = max(range(spec.rank), key=lambda axis: (spec.varies_along(axis) and lengths[axis] > 1, lengths[axis]))
        for axis in range(spec.rank):
            if axis != blocked and spec.grid[axis] != spec.shape[axis]:
                grids = [
                    self._repeat(grid, axis, spec.block[axis] or spec.shape[axis], spec.shape[axis]) for grid in grids
                ]
        return grids, {"axis": blocked, "block_size": lengths[blocked]}


def _needed(nodes: Sequence[onnx.NodeProto], outputs: set[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that lead to the outputs, and the names that they read."""
    used, kept = set(outputs), []
    for node in reversed(nodes):
        if not used.isdisjoint(node.output):
            used.update(name for each in all_nodes([node]) for name in each.input)
            kept.append(node)
    return kept[::-1], used
