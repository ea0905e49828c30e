"""`round-results`: rounds the tensors between layers, as a full-integer model stores them."""

from dataclasses import replace
from typing import cast

from xdsl.ir import Operation, SSAValue

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values
from lowfp_compiler.numerics.site_rounding import Calibrated, data_constant, rounded
from lowfp_compiler.numerics.sites import Site, find_sites, is_quantized, precisions
from lowfp_compiler.passes.precision.measurements import MeasuringPass
from lowfp_compiler.recipes.recipe_file import find_recipe


class RoundResults(MeasuringPass):
    """For the layers with `round_results`, it rounds with the activations' quantizer:

    - the layer's input, for all its readers;
    - its result, after any bias, norm by constants and ReLU, unless that is an output of the graph;
    - the sum of two rounded tensors, after any ReLU.

    The graph is then like one that came with Q/DQ, so `apply-recipe` leaves those operands as they are.
    """

    name = "round-results"

    def transform(self, program: Program) -> None:
        graph, recipe = program.main, find_recipe(self.recipe)
        if not any(each.round_results for each in recipe.precisions):
            return
        chosen, constant = precisions(graph, recipe), constant_values(graph)
        inputs = [site for site in find_sites(graph, recipe) if not site.is_weight and chosen[site.op].round_results]
        points = _points(graph, inputs, constant)
        if not points:
            return
        if self.measurements is None:
            raise LowfpError(f"{inputs[0].op.at!r}: round_results needs `calibration` inputs")
        ranges = self.measurements.ranges_between_layers(program, list(points.values()))
        builder = Builder(graph)
        for number, ((value, site), found) in enumerate(zip(points.items(), ranges, strict=True)):
            uses = [use for use in value.uses if not isinstance(use.operation, nn.OutputOp)]
            with builder.layer(site.op.at), builder.after(nn.producer(value)):
                x = builder.tensor(value)
                known = Calibrated(data_constant(builder, found.amax, F32), found.zero_point)
                result = rounded(x, site.quantizer, (None,) * x.rank, known, number)
            for use in uses:
                use.operation.operands[use.index] = result.value


def _points(graph: nn.GraphOp, inputs: list[Site], constant: set[SSAValue]) -> dict[SSAValue, Site]:
    """Each value to round, with a site that reads it."""
    found: dict[SSAValue, Site] = {}
    by_layer: dict[nn.TensorOp, Site] = {
        conv if isinstance(conv := site.op.parent_op(), nn.ConvOp) else site.op: site for site in inputs
    }

    def site_of(value: SSAValue) -> Site | None:
        """A view of a rounded value is rounded too."""
        return found.get(value) or (site_of(op.operands[0]) if _rearranges(op := nn.producer(value)) else None)

    def add(value: SSAValue, like: Site) -> None:
        readers = [use for use in value.uses if not _only_gives_output(use.operation)]
        is_open = value not in constant and not (is_quantized(value) or site_of(value))
        if readers and is_open and spec_of(value).element is F32:
            found[value] = replace(like, op=cast(nn.LayerOp, readers[0].operation), operand=readers[0].index)

    for op in graph.ops:
        if site := by_layer.get(op):
            patches = [step for step in op.steps if isinstance(step, nn.PatchesOp)] if isinstance(op, nn.ConvOp) else []
            add(patches[0].operands[0] if patches else site.value, site)
            add(_end_of_layer(op.result, constant), site)
    for op in graph.ops:
        if nn.is_function(op, "add") and (site := site_of(op.operands[0])) and site_of(op.operands[1]):
            add(_end_of_layer(op.result, constant), site)
    return found


def _rearranges(op: Operation) -> bool:
    return op.has_trait(nn.Rearranges)


def _only_gives_output(op: Operation) -> bool:
    if _rearranges(op):
        return all(_only_gives_output(use.operation) for use in op.results[0].uses)
    return isinstance(op, nn.OutputOp)


def _end_of_layer(value: SSAValue, constant: set[SSAValue]) -> SSAValue:
    """The value after the ops that combine it only with constants, which runtimes fuse into the layer."""
    user = value.get_user_of_unique_use()
    is_fused = nn.is_function(user, "add", "sub", "mul", "div", "min", "max")
    if user and is_fused and constant.issuperset(set(user.operands) - {value}):
        return _end_of_layer(user.results[0], constant)
    return value
