"""Finds the values of a graph that a trace holds, names them, and computes them.

    LAYER.input, LAYER.output                 what the layer takes from other layers, and gives them
    LAYER.weights, LAYER.activations          a matmul's operands, or if quantized, their .codes, .scales and so on
    LAYER.product                             a matmul's own result, before any bias

Where a layer has several of one kind, the later ones are numbered: input1, input2. A value in a loop has one more
first axis, for the iterations.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.driver.interface import main_signature
from lowfp_compiler.driver.probe import Probe
from lowfp_compiler.errors import LowfpError, unknown_pattern
from lowfp_compiler.formats.wide import Array, Arrays, Wide
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values, dissolve, inline_region, tidy
from lowfp_compiler.numerics.sites import weight_names
from lowfp_compiler.passes.pipeline import has_reached, stage_before
from lowfp_compiler.recipes.recipe import Override
from lowfp_compiler.shapes.spec import QuantizedSpec
from lowfp_compiler.traces.trace import Trace

UNNAMED = "graph"


class _Entry(NamedTuple):
    layer: str
    kind: str
    value: SSAValue


def trace_layers(
    compilation: Compilation, feeds: Arrays, state: Mapping[str, Array], match: str | Sequence[str]
) -> Trace:
    if has_reached(compilation.program, "expand-quantize"):
        raise LowfpError("this IR is past expand-quantize, and no longer shows its layers; trace an earlier stage")
    program = compilation.at(stage_before("shard-experts", compilation.options))
    dissolve(program.main.all(nn.CompositeOp))
    tidy(program.main)
    builder, layers = Builder(program.main), _matched(program, match)
    inputs = main_signature(program).with_state(feeds, state)
    while branching := [op for op in program.main.all(nn.IfOp) if op.parent is program.main.block]:
        condition = branching[0].condition
        probe = Probe(program, [condition], compilation.threads, options=compilation.options)
        inline_region(branching[0], int(not probe(inputs)[condition]))
    values: dict[str, tuple[str, SSAValue]] = {}
    counts: Counter[tuple[str, str]] = Counter()
    for layer, kind, value in [entry for entry in dict.fromkeys(_entries(program.main)) if entry.layer in layers]:
        name, x = f"{layer}.{kind}{counts[layer, kind] or ''}", builder.tensor(value)
        counts[layer, kind] += 1
        with builder.after(x.op):
            nested = x.spec.nested_parts if isinstance(x.spec, QuantizedSpec) else []
            parts = x.plain_parts() | {part: x.parts()[part].dequantize() for part in nested}
        for part, y in parts.items():
            values[f"{name}.{part}" if isinstance(x.spec, QuantizedSpec) else name] = layer, y.value
    probe = Probe(program, [value for _, value in values.values()], compilation.threads, options=compilation.options)
    found = probe(inputs)
    return Trace(
        {name: found[value].view(spec_of(value).element.storage) for name, (_, value) in values.items()},
        {name: layer for name, (layer, _) in values.items()},
        {name: spec_of(value).element for name, (_, value) in values.items()},
    )


def _matched(program: Program, match: str | Sequence[str]) -> set[str]:
    """As in a recipe, a pattern fits a layer's name or the name of its weights."""
    patterns = [match] if isinstance(match, str) else list(match) if isinstance(match, Sequence) else []
    if not (patterns and all(isinstance(pattern, str) for pattern in patterns)):
        raise LowfpError(f'match is a pattern such as "*attention*", or a list of them; not {match!r}')
    constant = constant_values(program.main)
    ops = [op for op in program.main.ops if op.results and op.result not in constant and op.operands]
    names = dict.fromkeys((name, _layer(op)) for op in ops for name in (_layer(op), *weight_names(op, constant)))
    layers: set[str] = set()
    for pattern in patterns:
        selector = Override(match=pattern)
        fitting = {layer for name, layer in names if selector.fits([name])}
        if not fitting:
            raise unknown_pattern(pattern, [name for name, _ in names])
        layers |= fitting
    return layers


def _layer(op: nn.TensorOp) -> str:
    return op.at or UNNAMED


def _entries(graph: nn.GraphOp) -> Iterator[_Entry]:
    constant = constant_values(graph)
    ops = [op for op in graph.ops if op.results and op.operands and op.result not in constant and not _is_rounding(op)]
    ops = [op for op in ops if not isinstance(op, nn.ControlOp)]
    given = set(map(_unrounded, graph.data_outputs.values()))
    given.update(_unrounded(value) for end in graph.all(nn.YieldOp) for value in end.operands)
    inputs: dict[nn.TensorOp, list[SSAValue]] = {}
    for op in ops:
        sources = [nn.producer(x) for x in map(_unrounded, op.operands) if x not in constant]
        inputs[op] = [x.result for x in sources if isinstance(x, nn.InputOp) or (x.operands and x.at != op.at)]
        given.update(inputs[op])
    for op in ops:
        layer, is_matmul = _layer(op), isinstance(op, lowfp.ScaledMatmulOp)
        yield from (_Entry(layer, "input", x) for x in inputs[op])
        for operand in op.operands[:2] if is_matmul else op.operands:
            source = nn.producer(operand)
            rounded = source.operands[0] if isinstance(source, lowfp.DequantizeOp) else operand
            if _is_rounding(source) or (is_matmul and operand not in inputs[op]):
                yield _Entry(layer, "weights" if operand in constant else "activations", rounded)
        if is_matmul:
            yield _Entry(layer, "product", op.result)
        if op.result in given:
            yield _Entry(layer, "output", op.result)


def _is_rounding(op: nn.TensorOp) -> bool:
    """Layers may share what a recipe rounded, so such an op counts as part of each layer that reads it."""
    if isinstance(op.spec, QuantizedSpec) or isinstance(op, lowfp.DequantizeOp):
        return True
    is_half = nn.is_function(op, "cast") and isinstance(op.spec.element, Wide) and op.spec.element.is_half
    return is_half and all(isinstance(use.operation, lowfp.ScaledMatmulOp) for use in op.result.uses)


def _unrounded(value: SSAValue) -> SSAValue:
    while _is_rounding(op := nn.producer(value)):
        value = op.operands[0]
    return value
