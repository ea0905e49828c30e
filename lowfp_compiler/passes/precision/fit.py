"""`fit`: chooses the formats of adaptive weights, and the codes and scales of fitted ones."""

from lowfp_compiler.dialects import nn
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.numerics.sites import find_sites, fitted_names
from lowfp_compiler.passes.precision.apply_recipe import fitted_parts
from lowfp_compiler.passes.precision.measurements import MeasuringPass
from lowfp_compiler.recipes.recipe_file import find_recipe


class Fit(MeasuringPass):
    """Notes both on each layer. The fitted parts become weights, which nothing reads until `apply-recipe`."""

    name = "fit"

    def transform(self, program: Program) -> None:
        if self.measurements is None:
            return
        graph, recipe = program.main, find_recipe(self.recipe)
        adaptive = [site for site in find_sites(graph, recipe) if site.quantizer.adaptive] if recipe.is_adaptive else []
        for site, taper in zip(adaptive, self.measurements.tapers(program, adaptive) if adaptive else (), strict=True):
            site.op.note_findings(site.operand, taper=taper[0].name, taper_target=float(taper[1]))

        sites = find_sites(graph, recipe) if recipe.is_fitted else []
        if not (stems := fitted_names(sites)):
            return
        parts, folded = self.measurements.fitted(program, sites)
        program.weights = program.weights | parts | folded
        for weight in graph.all(nn.WeightOp):
            if weight.named in folded:
                weight.made_by = self.name
        builder, stored = Builder(graph), set()
        for site, stem in stems.items():
            site.op.note_findings(site.operand, fitted=stem)
            if stem not in stored:
                stored.add(stem)
                builder.anchor = site.op
                fitted_parts(builder.tensor(site.value), site.quantizer, site.block, stem)
