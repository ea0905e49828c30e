"""Offers the dialects and the passes to xDSL's own tools, such as `xdsl-opt`, through an entry point."""

from functools import partial
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.universe import Universe

from lowfp_compiler.dialects import lowfp, nn, simd
from lowfp_compiler.ir.program import set_module_attribute
from lowfp_compiler.ir.upgrade import upgrade
from lowfp_compiler.passes.pipeline import PASSES


def _as_stage(kind: Any) -> type[ModulePass]:
    """The pass also notes its stage in the module, so that compiling the result goes on from there."""

    def apply(self: ModulePass, ctx: Context, op: ModuleOp) -> None:
        upgrade(op, "the module")
        kind.apply(self, ctx, op)
        set_module_attribute(op, "stage", self.name)

    return type(kind.__name__, (kind,), {"apply": apply})


UNIVERSE = Universe(
    all_dialects={"nn": lambda: nn.NN, "lowfp": lambda: lowfp.LOWFP, "simd": lambda: simd.SIMD},
    all_passes={kind.name: partial(_as_stage, kind) for kind in PASSES},
)
