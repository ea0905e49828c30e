"""An ONNX model, read once and imported as often as its shapes demand."""

import keyword
import re
from collections.abc import Collection, Mapping
from copy import copy
from typing import cast

import onnx
from google.protobuf.message import DecodeError

from lowfp_compiler.errors import LowfpError, file_errors, unknown
from lowfp_compiler.files.kinds import HEAD_BYTES, kind_of
from lowfp_compiler.files.mapping import release_pages, spill, unchanged
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.frontends.onnx import types
from lowfp_compiler.frontends.onnx.files import DataFiles, OnnxFile
from lowfp_compiler.frontends.onnx.importer import Importer, Scope, check_support, opset_versions
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.source import NeedsFeeds
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Spec


def read_onnx(file: OnnxFile) -> "OnnxSource":
    try:
        with unchanged([file.content]):
            model = onnx.ModelProto.FromString(cast(bytes, file.content.data))
    except DecodeError as error:
        if kind := kind_of(file.content[:HEAD_BYTES].tobytes()):
            raise LowfpError(f"{file.label} is not an ONNX model, but {kind}") from error
        remedy = "export or download it again"
        raise LowfpError(f"{file.label} is not an ONNX model, or it is cut short; {remedy}") from error
    release_pages([file.content])
    return OnnxSource(model, file.data)


class OnnxSource:
    can_specialise = True
    _trains = False

    def __init__(
        self, model: onnx.ModelProto, data: DataFiles | None = None, weights: Mapping[str, Array] | None = None
    ) -> None:
        """`weights` are further initializers, which need not fit a protobuf. They must never change."""
        if not model.graph.output:
            raise LowfpError("the model has no graph, or its graph has no outputs; is it an ONNX file?")
        if model.graph.sparse_initializer:
            raise LowfpError("sparse initializers are not supported; store them densely")
        check_support(model)

        self._external = external = data or DataFiles()
        tensors = model.graph.initializer
        with file_errors("write", "a temporary file for the weights"):
            inline = spill((t.name, types.to_array(t, external)) for t in tensors if t.data_location != t.EXTERNAL)
        self._weights = inline | {t.name: types.to_array(t, external) for t in tensors if t.data_location == t.EXTERNAL}
        self._weights |= weights or {}
        graph = onnx.GraphProto(node=model.graph.node, output=model.graph.output)
        self._model = onnx.ModelProto(graph=graph, opset_import=model.opset_import, functions=model.functions)

        fed = [value for value in model.graph.input if value.name not in self._weights]
        self._symbols: dict[object, str] = {}
        self.inputs = {value.name: _declared(value, self._symbols) for value in fed}
        self._unranked = [value.name for value in fed if not value.type.tensor_type.HasField("shape")]

    def with_sizes(self, sizes: Mapping[str, int]) -> "OnnxSource":
        """The model with these dimensions fixed. Each is named as the file names it, or as `inputs` does."""
        symbols = {symbol: symbol for symbol in self._symbols.values()} | self._symbols
        for name in sizes.keys() - symbols.keys():
            raise unknown("dimension", name, self._symbols.values())
        values: dict[dims.Dim, int] = {dims.symbol(symbols[name]): size for name, size in sizes.items()}
        fixed = copy(self)
        fixed.inputs = {
            name: Spec(tuple(values.get(size, size) for size in spec.shape), spec.element)
            for name, spec in self.inputs.items()
        }
        return fixed

    def to_train(self) -> "OnnxSource":
        """The model with `nn.in_training` where its nodes are in training mode."""
        trained = copy(self)
        trained._trains = True
        return trained

    def program(self, feeds: Mapping[str, Array] | None = None) -> Program:
        if feeds is None and self._unranked:
            raise NeedsFeeds(f"the input {self._unranked[0]!r} declares no shape")
        builder = Builder()
        scope = Scope(self._weights, opset_versions(self._model.opset_import))
        for name, spec in self.inputs.items():
            shape = spec.shape if feeds is None else feeds[name].shape
            differs = any(a != b and not isinstance(b, dims.Expr) for a, b in zip(shape, spec.shape, strict=False))
            if (differs or len(shape) != spec.rank) and name not in self._unranked:
                raise LowfpError(f"input {name!r} must have shape {list(spec.shape)}, not {list(shape)}")
            scope.values[name] = builder.input(name, shape, spec.element)
        importer = Importer(builder, self._model.functions, self._external, self._trains)
        with unchanged(self._external.mapped.values()):
            outputs = importer.run_graph(self._model.graph, scope)
        for name, tensor in dict(zip((value.name for value in self._model.graph.output), outputs, strict=True)).items():
            if not isinstance(tensor, Tensor):
                raise LowfpError(f"the output {name!r} is a sequence; join its tensors with ConcatFromSequence")
            builder.output(name, tensor)
        return builder.program()


def _declared(value: onnx.ValueInfoProto, symbols: dict[object, str]) -> Spec:
    if not value.type.HasField("tensor_type"):
        raise LowfpError(f"the input {value.name!r} is not a tensor; sequences, maps and optionals are not supported")
    shape: list[dims.Dim] = []
    for axis, dim in enumerate(value.type.tensor_type.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
            continue
        is_named = dim.dim_param not in ("", "?", "None", "-1")
        identity = dim.dim_param if is_named else (value.name, axis)
        if identity not in symbols:
            symbols[identity] = _identifier(dim.dim_param if is_named else f"{value.name}_{axis}", symbols.values())
        shape.append(dims.symbol(symbols[identity]))
    return Spec(tuple(shape), types.element(value.type.tensor_type.elem_type))


def _identifier(name: object, taken: Collection[str]) -> str:
    """A symbol's name is a plain identifier, whatever the file calls it."""
    plain = re.sub(r"[^A-Za-z0-9]+", "_", str(name)).strip("_")[:40]
    plain = plain if plain[:1].isalpha() and not keyword.iskeyword(plain) else f"n{plain}"
    while plain in taken:
        plain += "_"
    return plain
