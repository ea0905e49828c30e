"""The conditions on sizes that a trace relied on, such as `batch > 1` where forward branched on that."""

import ast
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from itertools import combinations, product
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from lowfp_compiler.shapes import dims, reals
from lowfp_compiler.shapes.constraints import ShapeConstraint, at_least
from lowfp_compiler.shapes.dims import Dim

Shapes = Sequence[Sequence[Dim]]
MOST_EXCUSED = 5
_map_tensors = partial(pytree.tree_map_only, torch.Tensor)


@dataclass(frozen=True)
class Guards:
    """`conditions` are Python expressions in symbols. `axes` has the input and the axis that each symbol measures.

    `excused` has the symbols that may be 0 or 1, each with that size. It then passes wherever 2 would.
    """

    conditions: tuple[str, ...]
    axes: Mapping[str, tuple[int, int]]
    excused: frozenset[tuple[str, int]] = frozenset()

    def constraints(self, shapes: Shapes) -> Iterator[ShapeConstraint]:
        sizes = self._sizes(shapes)
        for condition, margin in zip(self.conditions, self._margins(sizes), strict=True):
            text = re.sub(r"\w+", lambda word: str(sizes.get(word[0], word[0])), condition)
            yield at_least(margin, 0, f"the model was traced for {text}, and may do something else otherwise")

    def hold(self, shapes: Shapes) -> bool:
        return all(dims.at_least(margin, 0) for margin in self._margins(self._sizes(shapes)))

    def _sizes(self, shapes: Shapes) -> dict[str, Dim]:
        return {name: shapes[at][axis] for name, (at, axis) in self.axes.items()}

    def _margins(self, sizes: Mapping[str, Dim]) -> Iterator[Dim]:
        raised = dict(sizes)
        for name, small in sorted(self.excused):
            is_small = 1 - dims.minimum(dims.maximum(sizes[name] - small, small - sizes[name]), 1)
            raised[name] += (2 - small) * is_small
        for condition in self.conditions:
            margin = _margin(condition, sizes)
            yield dims.maximum(margin, _margin(condition, raised)) if self.excused else margin


NO_GUARDS = Guards((), {})

_ARITHMETIC: dict[object, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    # Another condition then says that the divisor is not 0.
    ast.FloorDiv: lambda a, b: a // (1 if b == 0 else b),
    ast.Mod: lambda a, b: a % (1 if b == 0 else b),
    "min": dims.minimum,
    "max": dims.maximum,
    ast.And: dims.minimum,
    ast.Or: dims.maximum,
    ast.GtE: lambda a, b: a - b,
    ast.Gt: lambda a, b: a - b - 1,
    ast.LtE: lambda a, b: b - a,
    ast.Lt: lambda a, b: b - a - 1,
    ast.Eq: lambda a, b: dims.minimum(a - b, b - a),
    ast.NotEq: lambda a, b: dims.maximum(a - b, b - a) - 1,
}


@lru_cache(1024)
def _parsed(condition: str) -> ast.expr:
    return ast.parse(condition, mode="eval").body


def _margin(condition: str, sizes: Mapping[str, Dim]) -> Dim:
    """A size that is at least 0 exactly where the condition holds. KeyError if no size can say that."""

    def real(node: ast.expr) -> reals.Real:
        match node:
            case ast.Constant(float(value)):
                return value
            case ast.Call(ast.Attribute(_, "sym_float"), [operand]):
                return real(operand)
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as op, right):
                return reals.apply(type(op).__name__[:3].lower(), real(left), real(right))
        return reals.of_size(walk(node))

    def walk(node: ast.expr) -> Any:
        match node:
            case ast.Constant(bool(value)):
                return value - 1
            case ast.Constant(int(value)):
                return value
            case ast.Name(name):
                return sizes[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -walk(operand)
            case ast.UnaryOp(ast.Not(), operand):
                return -1 - walk(operand)
            case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))):
                return dims.product([walk(left)] * power)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _ARITHMETIC[type(op)](walk(left), walk(right))
            case ast.BoolOp(op, operands):
                return reduce(_ARITHMETIC[type(op)], map(walk, operands))
            case ast.Call(ast.Name(name), operands):
                return reduce(_ARITHMETIC[name], map(walk, operands))
            case ast.Call(ast.Attribute(_, "trunc"), [operand]):
                return dims.truncated(real(operand))
            case ast.Call(ast.Attribute(_, "floor" | "ceil" as rounding), [operand]):
                return dims.truncated(reals.apply(rounding, real(operand)))
        raise KeyError(ast.unparse(node))

    margin: Dim = walk(_parsed(condition))
    return margin


def _traced_inputs(program: Any) -> list[Any]:
    """The fake value of each leaf of the arguments."""
    given = [spec.kind.name == "USER_INPUT" for spec in program.graph_signature.input_specs]
    nodes = program.graph.find_nodes(op="placeholder")
    return [node.meta.get("val") for node, is_given in zip(nodes, given, strict=True) if is_given]


def guards_of(program: Any, saved: Sequence[str], least_size: int) -> Guards:
    """`saved` is the text of the guards, which is all that a program from a file has of them.

    `least_size` is the lower bound that the tracer gave every size, which says nothing about the model.
    The program's assertions on the sizes of its inputs become guards too, and are taken out of it.
    """
    fed = [value for value in _traced_inputs(program) if isinstance(value, torch.Tensor | torch.SymInt)]
    free = {
        (at, axis): size.node
        for at, value in enumerate(fed)
        for axis, size in enumerate(getattr(value, "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    if not free:
        return NO_GUARDS
    show, environment = PythonPrinter().doprint, next(iter(free.values())).shape_env
    # An axis may be no symbol but an expression, such as 2 * s0.
    names = {
        place: str(size.expr) if size.expr.is_Symbol else "axis_{}_{}".format(*place) for place, size in free.items()
    }
    axes = {name: place for place, name in reversed(names.items())}
    deferred = [each for listed in environment.deferred_runtime_asserts.values() for each in listed]
    relied_on = [*environment.guards, *(each for each in deferred if not free_unbacked_symbols(each.expr))]
    conditions = [show(environment.replace(guard.expr)) for guard in relied_on]
    conditions += [f"{names[place]} == {show(size.expr)}" for place, size in free.items() if not size.expr.is_Symbol]
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        holds = getattr(node.args[0], "meta", {}).get("val")
        if isinstance(holds, torch.SymBool) and set(map(str, holds.node.expr.free_symbols)) <= axes.keys():
            conditions.append(show(holds.node.expr))
            program.graph.erase_node(node)
    program.graph_module.recompile()
    conditions += _in_symbols(saved, program)
    ranges = [(symbol, environment.var_to_range[symbol]) for size in free.values() for symbol in size.expr.free_symbols]
    for symbol, bounds in (*ranges, *program.range_constraints.items()):
        conditions += [f"{show(symbol)} >= {bounds.lower}"] if bounds.lower > least_size else []
        conditions += [f"{show(symbol)} <= {bounds.upper}"] if bounds.upper < 2**31 else []

    symbols, checkable = {name: dims.symbol(name) for name in axes}, []
    for condition in conditions:
        try:
            _margin(condition, symbols)
            checkable.append(condition)
        except KeyError:
            # Only the example's sizes are known to meet it.
            mentioned = axes.keys() & re.findall(r"[A-Za-z]\w*", condition)
            checkable += [f"{name} == {free[axes[name]].hint}" for name in mentioned]
    return Guards(tuple(sorted(set(checkable))), axes)


def _in_symbols(conditions: Sequence[str], program: Any) -> Iterator[str]:
    """Rewrites `L['x'].size()[0] != 7` as `s0 != 7`."""
    signature = program.module_call_graph[0].signature
    args, kwargs = signature.in_spec.unflatten(_traced_inputs(program))
    arguments = dict(zip(signature.forward_arg_names or (), args, strict=False)) | kwargs
    for condition in conditions:
        for path, value in pytree.tree_leaves_with_path(arguments):
            for axis, size in enumerate(getattr(value, "shape", ())):
                condition = condition.replace(f"L{pytree.keystr(path)}.size()[{axis}]", f"({size})")
        # Any other is about strides, or about an argument that is a constant here.
        if "L[" not in condition:
            yield condition


def excusing_small_sizes(guards: Guards, module: Any, program: Any, *example: Any) -> Guards:
    """Libraries branch on a size of 0 or 1 to skip needless work, and a batch of one must not be refused for that.

    So each such size that a guard forbids is tried. It is excused if the program then does what the module does.
    """
    tensors = [leaf for leaf in pytree.tree_leaves(example) if isinstance(leaf, torch.Tensor)]
    traced = [value for value in _traced_inputs(program) if isinstance(value, torch.Tensor | torch.SymInt)]
    if len(traced) != len(tensors):
        return guards

    def shapes(changed: Mapping[str, int]) -> list[list[int]]:
        return [
            [changed.get(str(symbol), size) for symbol, size in zip(fake.shape, tensor.shape, strict=True)]
            for fake, tensor in zip(traced, tensors, strict=True)
        ]

    def agrees(changed: Mapping[str, int]) -> bool:
        crops = (tuple(map(slice, shape)) for shape in shapes(changed))
        cropped = _map_tensors(lambda x: x[next(crops)].contiguous(), example)
        # An example may be all zeros, on which branches agree by chance.
        noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        noisy = _map_tensors(lambda x: noise(x.shape).to(x) if x.is_floating_point() else x, cropped)
        return _agree(module, program, *cropped) and _agree(module, program, *noisy)

    excused: list[tuple[str, int]] = []
    for small, name in product((1, 0), guards.axes):
        alone = shapes({name: small})
        if guards.hold(alone) or not replace(guards, excused=frozenset([(name, small)])).hold(alone):
            continue
        groups = (group for count in range(len(excused) + 1) for group in combinations(excused, count))
        if len(excused) < MOST_EXCUSED and all(agrees(dict(group) | {name: small}) for group in groups):
            excused.append((name, small))
    return replace(guards, excused=frozenset(excused))


def _agree(module: Any, program: Any, args: Any, kwargs: Any) -> bool:
    try:
        expected = pytree.tree_leaves(module(*args, **kwargs))
        flat = program._graph_module_flat_inputs(args, kwargs)
        for result, wanted in zip(program.graph_module(*flat), expected, strict=True):
            if isinstance(wanted, torch.Tensor) and wanted.is_floating_point() and wanted.numel():
                largest = wanted.float().nan_to_num(0, 0, 0).abs().max().item()
                error = largest * max(1e-4, 4 * torch.finfo(wanted.dtype).eps)
                torch.testing.assert_close(result, wanted, rtol=0, atol=error, equal_nan=True)
            else:
                torch.testing.assert_close(result, wanted)
    except Exception:
        return False
    return True
