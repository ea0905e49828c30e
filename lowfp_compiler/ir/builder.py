"""Builds a graph op by op, verifying each. Front ends and passes both use it."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import VerifyException

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.functions import FUNCTIONS
from lowfp_compiler.errors import LowfpError, unknown
from lowfp_compiler.formats.catalog import Element, element_of
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import BOOL, F32, I64, U8, Array, Wide
from lowfp_compiler.ir import control_flow
from lowfp_compiler.ir.calls import graph_symbols
from lowfp_compiler.ir.control_flow import Body, Branch
from lowfp_compiler.ir.program import MAIN, VERSION, Program, set_module_attribute
from lowfp_compiler.ir.tensor import Tensor, rounding_settings
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import ShapeConstraint, at_least
from lowfp_compiler.shapes.dims import Dim, Shape
from lowfp_compiler.shapes.spec import BlockShape, Part, Parts, QuantizedSpec, Role, Spec


def place_outside_branches(op: nn.TensorOp, user: nn.TensorOp) -> None:
    """Puts `op` before the outermost op that holds `user`."""
    block = nn.graph_of(user).block
    outermost = block.find_ancestor_op_in_block(user)
    assert outermost is not None
    if op.parent:
        op.detach()
    block.insert_op_before(op, outermost)


def _may_be_local(op: nn.SourceOp) -> bool:
    """Whether it may have a size that is found inside the region, and unknown outside."""
    return isinstance(op, nn.IotaOp | nn.SizeOp) and bool(op.symbols)


def _belongs_in(block: Block, op: nn.TensorOp) -> bool:
    return isinstance(op, nn.OwnStepOp | nn.MatmulBaseOp) or any(x.owner.parent is block for x in op.operands)


class Builder:
    """Inserts ops before `anchor`, or at the end of the graph, and tags each with the current layer's name."""

    def __init__(self, graph: nn.GraphOp | None = None) -> None:
        self.graph = graph or nn.GraphOp.empty(MAIN)
        self.weights: dict[str, Array] = {}
        self.anchor: nn.TensorOp | None = None
        self.layer_name = ""
        self._constants: dict[tuple[str, Element], Tensor] = {}
        # The symbols that `new_symbol` has given, and how many ops have drawn random numbers.
        self.new_symbols: set[str] = set()
        self.draws = 0

    @classmethod
    def at(cls, op: nn.TensorOp) -> Self:
        """A new builder of the graph of `op`, moved to it."""
        builder = cls(nn.graph_of(op))
        builder.move_to(op)
        return builder

    def move_to(self, op: nn.TensorOp) -> None:
        """Later ops go before `op`, and belong to its layer."""
        self.anchor, self.layer_name = op, op.at

    def program(self) -> Program:
        """The graph and its weights, as the pipeline takes them."""
        module = self.graph.parent_op() or ModuleOp([self.graph])
        assert isinstance(module, ModuleOp)
        set_module_attribute(module, "version", str(VERSION))
        set_module_attribute(module, "stage", "import")
        return Program(module, self.weights)

    @contextmanager
    def layer(self, name: str) -> Iterator[None]:
        """Names the ops made inside, for recipes and messages."""
        outer, self.layer_name = self.layer_name, name
        try:
            yield
        finally:
            self.layer_name = outer

    @contextmanager
    def before(self, op: nn.TensorOp | None) -> Iterator[None]:
        """Puts the ops made inside before `op`, or with None at the end of the graph."""
        outer, self.anchor = self.anchor, op
        try:
            yield
        finally:
            self.anchor = outer

    def after(self, op: nn.TensorOp) -> AbstractContextManager[None]:
        """Puts the ops made inside after `op`."""
        return self.before(cast(nn.TensorOp | None, op.next_op))

    def error(self, problem: str) -> LowfpError:
        """An error to raise, which names the current layer."""
        return LowfpError(f"{self.layer_name!r}: {problem}" if self.layer_name else problem)

    def tensor(self, value: SSAValue) -> Tensor:
        """Wraps a value of the IR, to give it operators."""
        return Tensor(self, value)

    def operands(self, op: nn.TensorOp) -> list[Tensor]:
        """The operands of `op`, as tensors."""
        return [Tensor(self, operand) for operand in op.operands]

    def insert(
        self, kind: type[nn.TensorOp], *operands: Tensor, spec: Spec | None = None, **settings: Any
    ) -> nn.TensorOp:
        """Adds an op of the class `kind`, and verifies it. `spec` is the result's type, if it cannot be inferred."""
        if any(operand.builder.graph is not self.graph for operand in operands):
            raise self.error("a tensor of one graph cannot be used in another")
        if not issubclass(kind, nn.SourceOp):
            settings.setdefault("at", self.layer_name)
        try:
            op = kind.make(*(operand.value for operand in operands), spec=spec, **settings)
        except VerifyException as error:
            raise self.error(str(error)) from error
        return self.place(op)

    def place(self, op: nn.TensorOp) -> nn.TensorOp:
        """Inputs, outputs and constants stay outside all regions, where each can see them.

        What depends on nothing inside a composite op, such as the rounding of its weights, goes before that op.
        """
        block = self.graph.block if self.anchor is None else self.anchor.parent
        assert block is not None
        if self.anchor is None or (block is not self.graph.block and isinstance(op, nn.OutputOp)):
            self.graph.block.add_op(op)
        elif block is not self.graph.block and isinstance(op, nn.SourceOp) and not _may_be_local(op):
            place_outside_branches(op, self.anchor)
        elif isinstance(holder := block.parent_op(), nn.CompositeOp) and not _belongs_in(block, op):
            Rewriter.insert_op(op, InsertPoint.before(holder))
        else:
            block.insert_op_before(op, self.anchor)
        return op

    def emit(self, kind: type[nn.TensorOp], *operands: Tensor, spec: Spec | None = None, **settings: Any) -> Tensor:
        """As `insert`, but returns the op's result."""
        return Tensor(self, self.insert(kind, *operands, spec=spec, **settings).result)

    def like(self, op: nn.TensorOp, *operands: Tensor, spec: Spec | None = None) -> Tensor:
        """Emits an op of the same type and settings as `op`, on other operands."""
        return self.emit(type(op), *operands, spec=spec or op.spec, **op.settings)

    def copy(self, op: nn.TensorOp, *operands: Tensor) -> Tensor:
        """As `like`, for operands of the same types as before, so that nothing needs checking again."""
        values = [operand.value for operand in operands]
        twin = op.create(operands=values, result_types=op.result_types, attributes=op.attributes)
        return Tensor(self, self.place(twin).result)

    # Sources and sinks

    def input(self, name: str, shape: Sequence[Dim], element: Element = F32, role: str = "data") -> Tensor:
        return self.emit(nn.InputOp, spec=Spec(tuple(map(self.as_dim, shape)), element), named=name, role=role)

    def size_input(self, name: str) -> Dim:
        """Adds a scalar input that gives a symbolic size its value, and returns that symbol."""
        self.input(name, (), I64, role=Role.SIZE)
        return dims.symbol(name)

    def output(self, name: str, tensor: Tensor, role: str = "data") -> None:
        """A value from inside a region is passed out of it. If that does not run, a state stays, and data is zeros."""
        if tensor.op.parent is not self.graph.block:
            states = (op for op in self.graph.all(nn.InputOp) if (op.named, op.role) == (name, Role.STATE))
            tensor = control_flow.passed_out(tensor, role, next((self.tensor(op.result) for op in states), None))
        self.insert(nn.OutputOp, tensor, named=name, role=role, at="")

    def weight(self, name: str, array: Array, element: Element | None = None) -> Tensor:
        element = element or element_of(array.dtype)
        unique, suffix = name, 1
        while unique in self.weights:
            unique, suffix = f"{name}#{suffix}", suffix + 1
        native = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        self.weights[unique] = native.view(element.storage)
        return self.emit(nn.WeightOp, spec=Spec(array.shape, element), named=unique)

    def literal(self, array: Array, element: Element | None = None) -> Tensor:
        """An array that is written into the graph. It is no parameter, so training leaves it alone."""
        tensor = self.weight(f"{self.layer_name} (literal)", array, element)
        tensor.op.configure({"frozen": True})
        return tensor

    def constant(self, value: Any, element: Element = F32) -> Tensor:
        """A scalar: a number, or the value of a symbolic size."""
        if isinstance(value, dims.Expr):
            return self.emit(nn.SizeOp, spec=Spec((), I64), value=value).cast(element)
        # NumPy would take None for NaN.
        if value is None or isinstance(value, str | list | tuple):
            raise self.error(f"expected a number or a tensor, not {value!r}")
        if isinstance(element, Format):
            return self.constant(element.values.index(value), U8).bitcast(element)
        if element.is_half:
            return self.constant(value, F32).cast(element)
        with np.errstate(over="ignore"):
            number: float = float(str(element.storage.type(value))) if element.is_float else int(value)
        if not element.is_float and number != value:
            raise self.error(f"{value} is not an integer; cast the {element} tensor to a float first")
        if element is BOOL or element.kind == "uint":
            number %= 2**element.bits
        # Rewrites visit ops in order, so a constant that an earlier one made also dominates this insertion point.
        key = (repr(number), element)
        if key not in self._constants:
            self._constants[key] = self.emit(nn.ConstantOp, spec=Spec((), element), value=number)
        return self._constants[key]

    def zeros(self, shape: Sequence[Dim], element: Element = F32) -> Tensor:
        """A tensor of zeros."""
        return self.constant(0, element).broadcast_to(shape)

    def new_symbol(self) -> Dim:
        """A name for a size that data decides."""
        taken = {*self.new_symbols, *self.graph.finders, *graph_symbols(self.graph)}
        self.new_symbols.add(name := next(name for n in itertools.count(1) if (name := f"found{n}") not in taken))
        return dims.symbol(name)

    def find_size(self, size: Tensor) -> Dim:
        """A size that is the value of an integer scalar, for shapes from here to the end of this branch or loop."""
        if not (isinstance(size.element, Wide) and size.element.is_integer):
            raise self.error(f"a size is an integer, not {size.element}")
        self.insert(nn.FindSizeOp, size.cast(I64).reshape(), named=str(symbol := self.new_symbol()))
        return symbol

    def shape_of(self, sizes: Sequence[Dim]) -> Tensor:
        """The sizes as a vector."""
        return self.concat([self.constant(size, I64).reshape(1) for size in sizes], 0) if sizes else self.iota(0)

    def iota(self, count: Dim) -> Tensor:
        """The integers from 0 to `count` - 1."""
        return self.emit(nn.IotaOp, spec=Spec((self.as_dim(count),), I64))

    def require(self, need: ShapeConstraint) -> None:
        """Records a shape constraint as an `nn.require`, unless it is proved at compile time."""
        if not need.verdict:
            self.insert(nn.RequireOp, that=tuple(need[:3]), because=need.why)

    # Ops of several tensors

    def apply(self, function: str, *operands: Any) -> Tensor:
        """Emits an elementwise function.

        Python numbers take the element type of the tensor operands. Half floats are computed in float32 and rounded
        back.
        """
        if function not in FUNCTIONS:
            raise unknown("function", function, list(FUNCTIONS))
        values = operands[1:] if function == "select" else operands
        element = next((value.element for value in values if isinstance(value, Tensor)), F32)
        tensors = [self.as_tensor(operand, element) for operand in operands]
        shapes = [tensor.shape for tensor in tensors]
        tensors = [self.ready_to_broadcast(tensor, shapes) for tensor in tensors]
        kind = nn.FUNCTION_OPS[function]
        if FUNCTIONS[function].kinds and all(tensor.is_half and tensor.element == element for tensor in tensors):
            result = self.emit(kind, *(tensor.widened() for tensor in tensors))
            return result if FUNCTIONS[function].compares else result.cast(element)
        return self.emit(kind, *tensors)

    def ready_to_broadcast(self, x: Tensor, shapes: Sequence[Shape]) -> Tensor:
        """Only a literal 1 broadcasts. An axis such as that of `x[:, :1]`, which is 1 unless it is empty, gets one."""
        for axis, size in enumerate(x.shape, -x.rank):
            if isinstance(size, int) or dims.bounds(size)[1] > 1:
                continue
            sizes = [shape[axis] for shape in shapes if len(shape) >= -axis]
            if longer := [other for other in sizes if not dims.at_least(1, other)]:
                self.require(at_least(size, dims.minimum(longer[0], 1), "an empty axis cannot broadcast"))
                x = x.pad(axis, 0, 1 - size)
        return x

    def as_dim(self, size: Any) -> Dim:
        """An integer of any type becomes a size. A symbolic size stays as it is."""
        try:
            return size if isinstance(size, dims.Expr) else operator.index(size)
        except TypeError:
            raise self.error(f"a size is a whole number, or one of a tensor's shape; not {size!r}") from None

    def as_tensor(self, operand: Any, element: Element) -> Tensor:
        """An array or a number becomes a constant of the type `element`."""
        if isinstance(operand, Tensor):
            return operand
        if isinstance(operand, np.ndarray) and operand.ndim:
            return self.literal(operand).cast(element)
        return self.constant(operand, element)

    def cond(self, condition: Tensor, then: Branch, otherwise: Branch) -> list[Tensor]:
        """The results of `then()` if the scalar `condition` is true, and else of `otherwise()`. Only those ops run."""
        return control_flow.cond(condition, then, otherwise)

    def loop(self, count: Dim | None, initial: Sequence[Tensor], body: Body) -> list[Tensor]:
        """Runs `body(iteration, *carried)` `count` times, or with None while the first carried value is true.

        It gives the next carried values, and then any others. The loop gives the last ones, and the others stacked.
        """
        times = None if count is None else self.as_dim(count)
        return list(map(control_flow.stacked, control_flow.loop(self, times, initial, body)))

    def composite(self, kind: type[nn.CompositeT], body: Callable[[nn.CompositeT], Tensor], **settings: Any) -> Tensor:
        """Emits a convolution or attention, whose region `body` builds."""
        self.place(op := kind.empty().configure({"at": self.layer_name, **settings}))
        try:
            with self.before(op.yields[0]):
                return self.tensor(op.add_result([body(op).value]))
        except VerifyException as error:
            raise self.error(str(error)) from error

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        """Joins tensors along an axis."""
        if not tensors:
            raise self.error("concat needs at least one tensor")
        return tensors[0] if len(tensors) == 1 else self.emit(nn.ConcatOp, *tensors, axis=tensors[0].axis(axis))

    def assemble(
        self,
        codes: Tensor,
        scales: Tensor | None,
        block: BlockShape,
        zero_points: Tensor | None = None,
        global_scale: Tensor | None = None,
        global_use: str = "multiply",
        *,
        offsets: Tensor | None = None,
    ) -> Tensor:
        """A quantized tensor, from its codes and their scales and offsets, which may be quantized too."""
        if not isinstance(codes.element, Format):
            raise self.error(f"codes must be of a narrow format, not {codes.element}")
        scale = None if scales is None else F32 if isinstance(scales.spec, QuantizedSpec) else scales.element
        use = "" if global_scale is None else global_use
        offset = None if offsets is None else replace(offsets.spec, shape=())
        spec = QuantizedSpec(codes.shape, codes.element, block, scale, zero_points is not None, use, offset=offset)
        parts = [part for part in (codes, scales, zero_points, offsets, global_scale) if part is not None]
        return self.emit(lowfp.AssembleOp, *parts, spec=spec)

    def from_plain_parts(self, spec: Spec, parts: Mapping[str, Tensor]) -> Tensor:
        """A tensor of the type `spec`, from tensors for its `plain_parts`."""
        if not isinstance(spec, QuantizedSpec):
            return parts[Part.CODES]
        operands = [
            parts[name] if name in parts else self.from_plain_parts(own, Parts(parts).within(name))
            for name, own in spec.parts.items()
        ]
        return self.emit(lowfp.AssembleOp, *operands, spec=spec)

    def quantize(
        self,
        x: Tensor,
        how: Quantizer,
        block: BlockShape,
        given: Mapping[Part, Tensor] | None = None,
        key: Tensor | None = None,
        *,
        asymmetric: bool = False,
        refuses_nan: bool = False,
    ) -> Tensor:
        """Emits `lowfp.quantize`. `given` holds the parts, such as scales, that are not to be derived from `x`.

        `asymmetric` derives zero points with the scales, for an unsigned format.
        """
        given = given or {}
        scale: Wide | Format = given[Part.SCALES].element if Part.SCALES in given else how.scale_element
        use = "multiply" if how.has_global_scale else ""
        spec = QuantizedSpec(x.shape, how.element, block, scale, asymmetric or Part.ZERO_POINTS in given, use)
        spec = spec.with_levels(how.block_format)
        settings = rounding_settings(how.round) | {"refuses_nan": refuses_nan, "given": tuple(given)}
        if Part.SCALES not in given:
            settings |= {"rule": how.rule.name, "target": how.rule.target, "amax_floor": how.rule.floor or 0}
        operands = [x.widened(), *given.values(), *([] if key is None else [key])]
        return self.emit(lowfp.QuantizeOp, *operands, spec=spec, **settings)
