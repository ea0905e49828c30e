"""`calibrate`: notes on each layer the range of the operands that get a static scale."""

from lowfp_compiler.ir.program import Program
from lowfp_compiler.numerics.sites import find_sites
from lowfp_compiler.passes.precision.measurements import MeasuringPass
from lowfp_compiler.recipes.recipe_file import find_recipe


class Calibrate(MeasuringPass):
    """The ranges are those in the model as it is here: smoothed, and not yet rounded."""

    name = "calibrate"

    def transform(self, program: Program) -> None:
        if self.measurements is None:
            return
        sites = [site for site in find_sites(program.main, find_recipe(self.recipe)) if site.needs_calibration]
        for site, found in zip(sites, self.measurements.ranges(program, sites) if sites else (), strict=True):
            site.op.note_findings(site.operand, amax=found.amax, zero_point=found.zero_point or None)
