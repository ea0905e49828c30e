"""Walks ONNX nodes. An op with no decomposition of ours expands into the function body that defines it."""

import importlib
import pkgutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import BOOL, I32, I64, Array
from lowfp_compiler.frontends.onnx import ops, types
from lowfp_compiler.frontends.onnx.broadcasting import BROADCASTING_OPS, common_sizes, stretched
from lowfp_compiler.frontends.onnx.files import DataFiles
from lowfp_compiler.frontends.onnx.node import DECOMPOSITIONS, Node, Value
from lowfp_compiler.frontends.onnx.static import StaticValues
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor

OLDEST_OPSET = 11
MAX_NESTING = 32
MAX_NODES = 2**18
# A loop's body is built again if its shapes change, so that nested loops multiply the work.
MAX_BUILDS = 4
# This op got its function body in a later opset, which changed only the types that it takes.
_BODY_SINCE = {("", "LeakyRelu"): 16, ("", "LogCumSumExp"): 29}
# The decompositions of these ops also take their forms from before the oldest opset.
_OLDEST_FORMS = {"Scatter": 9, "Upsample": 7, "Scan": 9, "Loop": 1, "Compress": 9, "NonMaxSuppression": 10}

for _module in pkgutil.iter_modules(ops.__path__):
    importlib.import_module(f"{ops.__name__}.{_module.name}")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opset_versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def find_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def _defining_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    return find_schema(domain, op_type, max(opset, _BODY_SINCE.get((domain, op_type), 0)))


def _has_body(schema: Any) -> bool:
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)


def check_support(model: onnx.ModelProto) -> None:
    """Refuses a model with all its missing ops at once."""
    versions = opset_versions(model.opset_import)
    opset, newest = versions.get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if opset > newest:
        raise LowfpError(f"the model uses opset {opset}, and this onnx package knows up to {newest}; upgrade it")
    _check_node_count(model)
    local = {(function.domain, function.name) for function in model.functions}
    missing: dict[str, list[str]] = {}
    owners: list[onnx.GraphProto | FunctionProto] = [model.graph, *model.functions]
    for owner in owners:
        in_scope = versions | opset_versions(owner.opset_import if isinstance(owner, FunctionProto) else ())
        for node in all_nodes(owner.node):
            domain = _domain(node.domain)
            if (node.domain, node.op_type) in local:
                continue
            schema = _defining_schema(domain, node.op_type, in_scope.get(domain, 1))
            if (domain, node.op_type) not in DECOMPOSITIONS and not _has_body(schema):
                missing.setdefault(f"{domain}::{node.op_type}".removeprefix("::"), []).append(_name(node))
            elif not domain and opset < OLDEST_OPSET and _has_changed_since(node.op_type, opset):
                raise LowfpError(
                    f"the model uses opset {opset}; convert it to {OLDEST_OPSET} or later with onnx.version_converter"
                )
    if missing:
        listed = ", ".join(
            f"{op} ({len(names)} nodes, first {names[0]!r})" if names[1:] else f"{op} ({names[0]!r})"
            for op, names in missing.items()
        )
        remedy = "Export the model without them; docs/onnx.md lists what is supported"
        raise LowfpError(f"unsupported ops: {listed}. {remedy}")


def _check_node_count(model: onnx.ModelProto) -> None:
    """Functions that each call the next many times make a huge graph of a small file."""
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}

    @cache
    def expanded(name: tuple[str, str, str] | None, depth: int) -> int:
        if name and (name not in bodies or depth > MAX_NESTING):
            return 1
        nodes = all_nodes(bodies[name] if name else model.graph.node)
        return 1 + sum(expanded((node.domain, node.op_type, node.overload), depth + 1) for node in nodes)

    if expanded(None, 0) > MAX_NODES:
        raise LowfpError(f"with its functions expanded, the model is over the limit of {MAX_NODES:,} nodes")


def _has_changed_since(op_type: str, opset: int) -> bool:
    if opset >= _OLDEST_FORMS.get(op_type, OLDEST_OPSET):
        return False
    old, new = find_schema("", op_type, opset), find_schema("", op_type, OLDEST_OPSET)
    return old is None or new is None or old.since_version != new.since_version


def _name(node: NodeProto) -> str:
    return str(node.name or next(iter(node.output), node.op_type))


@dataclass
class Scope:
    """The names in a graph or function body. `bound` holds the attributes that a function was called with."""

    weights: Mapping[str, Array]
    versions: dict[str, int]
    bound: Mapping[str, AttributeProto] = field(default_factory=dict)
    parent: "Scope | None" = None
    values: dict[str, Value | None] = field(default_factory=lambda: {"": None})

    def find(self, name: str, builder: Builder) -> Value | None:
        if name not in self.values:
            if name in self.weights:
                self.values[name] = builder.weight(str(name), self.weights[name])
            elif self.parent:
                return self.parent.find(name, builder)
            else:
                raise builder.error(f"nothing defines {name!r} before it is used; the graph is damaged or has a cycle")
        return self.values[name]


class Importer:
    def __init__(self, builder: Builder, functions: Sequence[FunctionProto], external: DataFiles, trains: bool) -> None:
        self.builder, self.external, self.static = builder, external, StaticValues(builder)
        self.functions = {(f.domain, f.name, f.overload): f for f in functions}
        self.trains, self.nesting, self.nodes_run = trains, 0, 0

    def run_graph(self, graph: onnx.GraphProto, scope: Scope) -> list[Value]:
        self._run_nodes(graph.node, scope, own_names=True)
        outputs = [scope.find(value.name, self.builder) for value in graph.output]
        if None in outputs:
            raise self.builder.error("an output of the graph has no value")
        return [value for value in outputs if value is not None]

    def _run_nodes(self, nodes: Iterable[NodeProto], scope: Scope, own_names: bool) -> None:
        if self.nesting >= MAX_NESTING:
            raise self.builder.error(f"functions and branches nest more than {MAX_NESTING} deep, or call themselves")
        outer, self.nesting = self.builder.layer_name, self.nesting + 1
        try:
            for node in nodes:
                with self.builder.layer(f"{outer}/{_name(node)}" if own_names and outer else outer or _name(node)):
                    self._define(node, self._run_node(_with_bound_attributes(node, scope.bound), scope), scope)
        finally:
            self.nesting -= 1

    def _define(self, node: NodeProto, results: Sequence[Value | None], scope: Scope) -> None:
        for position, name in enumerate(node.output):
            if name and (position >= len(results) or results[position] is None):
                raise self.builder.error(f"{node.op_type}'s output number {position + 1} is not supported")
            if name and isinstance(result := results[position], Tensor):
                scope.values[name] = self._folded(result)
                for size in result.shape:
                    self.static.facts.assume_natural(size)
            elif name:
                scope.values[name] = results[position]

    def _folded(self, tensor: Tensor) -> Tensor:
        """One size picked out of a shape becomes that size."""
        if tensor.element not in (I32, I64, BOOL) or tensor.spec.size != 1 or not tensor.op.operands:
            return tensor
        known = self.static.find(tensor)
        return tensor if known is None else self.static.literal(known, tensor.element)

    def _run_node(self, node: NodeProto, scope: Scope) -> Sequence[Value | None]:
        self.nodes_run += 1
        if self.nodes_run > MAX_BUILDS * MAX_NODES:
            raise self.builder.error("its loops nest too deep for the shapes that they carry to be worked out")
        domain = _domain(node.domain)
        inputs = [scope.find(name, self.builder) for name in node.input]
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._call(function, node, inputs, scope, defaults, own_names=True)
        if domain not in scope.versions:
            raise self.builder.error(f"the model imports no opset for {node.op_type}'s domain {domain!r}")
        opset = scope.versions[domain]
        schema = _defining_schema(domain, node.op_type, opset)
        declared = schema.attributes if schema else {}
        defaults = {name: each.default_value for name, each in declared.items() if each.default_value.type}
        if (domain, node.op_type) in DECOMPOSITIONS:
            return self._decompose(node, inputs, scope, defaults)
        return self._call(self._body(schema, node, inputs, opset), node, inputs, scope, defaults, own_names=False)

    def _decompose(
        self, proto: NodeProto, inputs: list[Value | None], scope: Scope, defaults: dict[str, AttributeProto]
    ) -> Sequence[Value | None]:
        domain = _domain(proto.domain)
        decomposition, opset = DECOMPOSITIONS[domain, proto.op_type], scope.versions[domain]
        try:
            attributes = {attribute.name: self._attribute(attribute, scope) for attribute in proto.attribute}
            wanted = max((position + 1 for position, name in enumerate(proto.output) if name), default=0)
            node = Node(self.builder, self.static, proto.op_type, opset, inputs, attributes, wanted, self.trains)
            if self.builder.new_symbols and proto.op_type in BROADCASTING_OPS:
                common = common_sizes(self.static, [x.shape for x in node.tensors])
                node.inputs = [stretched(x, common) for x in node.tensors]
            results = decomposition(node)
        except types.UnsupportedType as error:
            raise self.builder.error(str(error)) from error
        except (ValueError, TypeError, IndexError, KeyError, ArithmeticError) as error:
            raise self._nonsense(proto, error) from error
        for name in attributes.keys() - node.read:
            if name not in defaults or attributes[name] != self._attribute(defaults[name], scope):
                raise node.unsupported(f"{name} = {attributes[name]!r}")
        return results if isinstance(results, Sequence) else [results]

    def _nonsense(self, node: NodeProto, error: Exception) -> LowfpError:
        return self.builder.error(f"{node.op_type} has inputs or attributes that make no sense ({error})")

    def _attribute(self, attribute: AttributeProto, scope: Scope) -> Any:
        """A graph becomes a function that builds its results."""
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return AttributeGraph(self, value, scope)
        if isinstance(value, onnx.TensorProto):
            return types.to_array(value, self.external)
        return value.decode() if isinstance(value, bytes) else value

    def _body(self, schema: Any, node: NodeProto, inputs: list[Value | None], opset: int) -> FunctionProto:
        if not _has_body(schema):
            raise self.builder.error(f"it needs the op {node.op_type}, which is not supported")
        versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
        version = max((version for version in versions if version <= opset), default=min(versions))
        try:
            if schema.has_context_dependent_function:
                context = node.SerializeToString(), [_type_proto(tensor).SerializeToString() for tensor in inputs]
                body = schema.get_context_dependent_function_with_opset_version(version, *context)
            else:
                body = schema.get_function_with_opset_version(version)
        except (RuntimeError, ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise self._nonsense(node, error) from error
        function = FunctionProto.FromString(body)
        if not function.node:
            raise self.builder.error(f"ONNX defines no body for {node.op_type} with these inputs")
        return function

    def _call(
        self,
        function: FunctionProto,
        node: NodeProto,
        inputs: list[Value | None],
        caller: Scope,
        defaults: dict[str, AttributeProto],
        own_names: bool,
    ) -> list[Value | None]:
        bound = defaults | {attribute.name: attribute for attribute in node.attribute}
        scope = Scope({}, caller.versions | opset_versions(function.opset_import), bound)
        scope.values |= dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        self._run_nodes(function.node, scope, own_names)
        return [scope.values.get(name) for name in function.output]


class AttributeGraph:
    """A graph attribute, as a function from its inputs to its results. A loop may build it several times."""

    def __init__(self, importer: Importer, proto: onnx.GraphProto, outer: Scope) -> None:
        arrays = {tensor.name: types.to_array(tensor, importer.external) for tensor in proto.initializer}
        self.proto, self._importer, self._outer = proto, importer, Scope(arrays, outer.versions, outer.bound, outer)

    def outer_value(self, name: str) -> Value | None:
        """An initializer, or a value from around it."""
        return self._outer.find(name, self._importer.builder)

    def __call__(self, *inputs: Value) -> list[Value]:
        names = [value.name for value in self.proto.input if value.name not in self._outer.weights]
        if len(names) != len(inputs):
            raise self._importer.builder.error(f"its graph takes {len(names)} inputs, and is given {len(inputs)}")
        scope = Scope({}, self._outer.versions, self._outer.bound, self._outer)
        scope.values |= dict(zip(names, inputs, strict=True))
        return self._importer.run_graph(self.proto, scope)


def _with_bound_attributes(node: NodeProto, bound: Mapping[str, AttributeProto]) -> NodeProto:
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    resolved = deepcopy(node)
    del resolved.attribute[:]
    for attribute in node.attribute:
        if value := bound.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            resolved.attribute.append(value)
            resolved.attribute[-1].name = attribute.name
    return resolved


def _type_proto(tensor: Value | None) -> onnx.TypeProto:
    if not isinstance(tensor, Tensor):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
    return onnx.helper.make_tensor_type_proto(types.data_type(tensor.element) or 0, shape)
