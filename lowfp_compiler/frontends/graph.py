"""The public graph builder, for people with no ONNX file."""

import keyword
from collections.abc import Sequence
from typing import Any, cast

from xdsl.utils.exceptions import VerifyException

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.errors import LowfpError, choose, whole_number
from lowfp_compiler.files.mapping import is_immutable
from lowfp_compiler.formats.arrays import as_array, as_elements
from lowfp_compiler.formats.catalog import dtype_of, element_of, tensor_element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.rounding import Rounding, RoundingMode, random_key, rounding_mode
from lowfp_compiler.formats.stacked import StackedArray
from lowfp_compiler.formats.wide import F32, F64, U64, Array
from lowfp_compiler.ir import composites
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.checkpoints import check_scopes
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.tensor import Tensor, rounding_settings
from lowfp_compiler.locks import COMPILING
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim


class Graph(Builder):
    """Builds a model in Python, with no ONNX file. Its tensors have NumPy's operators and broadcasting.

    graph = lowfp.Graph()
    x = graph.input("x", ["batch", 256])
    graph.output("y", graph.gelu(x @ graph.weight("w", w)))
    model = lowfp.compile(graph, "e4m3")
    """

    relu = staticmethod(composites.relu)
    gelu = staticmethod(composites.gelu)
    silu = staticmethod(composites.silu)
    sigmoid = staticmethod(composites.sigmoid)
    softmax = staticmethod(composites.softmax)
    layer_norm = staticmethod(composites.layer_norm)
    rms_norm = staticmethod(composites.rms_norm)

    def __init__(self) -> None:
        super().__init__()
        self._ports: set[tuple[str, str]] = set()

    def input(self, name: str, shape: Sequence[Dim | str], element: Any = F32, role: str = "data") -> Tensor:
        """Adds an input, by default of float32. A string in `shape` names a size that each call sets."""
        self._check_new("input", name)
        return super().input(name, [_size(size) for size in shape], tensor_element(element), role)

    def weight(self, name: str, array: Any, element: Any = None) -> Tensor:
        """Adds a weight, copying the array if it can change. float64 becomes float32 unless `element` is given."""
        if isinstance(array, StackedArray):
            return super().weight(name, cast(Array, array), element)
        given = as_array(f"the weight {name!r}", array)
        stored = element_of(given.dtype) if element is None else tensor_element(element)
        stored = F32 if element is None and stored is F64 else stored
        if not is_immutable(given) or given.dtype != dtype_of(stored):
            given = as_elements(f"the weight {name!r}", array, stored).copy()
        return super().weight(name, given, stored)

    def output(self, name: str, tensor: Tensor, role: str = "data") -> None:
        """Makes `tensor` a result of the model, under this name."""
        self._check_new("output", name)
        if not isinstance(tensor, Tensor):
            raise LowfpError(f"the output {name!r} must be a tensor of this graph, not {type(tensor).__name__}")
        super().output(name, tensor, role)

    def calculate(
        self, function: str, a: Tensor, b: Tensor, rounding: str | None = None, saturate: bool = True, seed: int = 0
    ) -> Tensor:
        """add, sub, mul or div inside the narrow format of `a` and `b`, correctly rounded."""
        if not isinstance(a.element, Format):
            raise self.error(f"calculate works in a narrow format, not in {a.element}; cast first")
        how = Rounding(rounding_mode(rounding, a.element), saturate)
        keys = [self.constant(random_key(seed), U64)] if how.mode == RoundingMode.STOCHASTIC else []
        kind = lowfp.ARITHMETIC_OPS[choose("function", function, lowfp.ARITHMETIC_OPS)]
        return self.emit(kind, a, b, *keys, **rounding_settings(how))

    def mark_head(self, product: Tensor, is_head: bool = True) -> Tensor:
        """Says whether a matmul is a language model's output layer, so that recipes need not guess from its shape."""
        matmul = nn.producer(product.value, lambda op: isinstance(op, nn.ReshapeOp) or nn.is_function(op, "cast"))
        if not isinstance(matmul, nn.MatmulOp):
            raise self.error(f"a head is the result of a matmul, not of {matmul.name}")
        matmul.head = bool(is_head)
        return product

    def program(self) -> Program:
        if not self.graph.all(nn.OutputOp):
            raise LowfpError("the graph has no output; add one with graph.output(name, tensor)")
        try:
            self.graph.verify_()
        except VerifyException as error:
            raise LowfpError(f"{error}; a tensor from inside a branch or loop can only be returned from it") from None
        check_scopes(self.graph, {}, "the graph")
        # Several threads may compile one graph, and the first puts it in a module.
        with COMPILING:
            built = super().program()
            return Program(built.module.clone(), dict(built.weights))

    def _check_new(self, what: str, name: str) -> None:
        if (what, name) in self._ports:
            raise LowfpError(f"the graph already has an {what} named {name!r}")
        self._ports.add((what, name))


def _size(size: Dim | str) -> Dim:
    if not isinstance(size, str):
        return size if isinstance(size, dims.Expr) else whole_number("a size", size, 0, dims.SIZE_LIMIT)
    if not (size.isidentifier() and size.isascii()) or size.startswith("_") or keyword.iskeyword(size):
        raise LowfpError(f"a size's name is a plain identifier, such as 'batch'; not {size!r}")
    return dims.symbol(size)
