"""`lower`: turns each kernel into loops of `func`, `scf` and `simd` ops, as `select-tiles` decided."""

from dataclasses import dataclass

from lowfp_compiler.codegen.code import Library
from lowfp_compiler.codegen.module_target import target_for
from lowfp_compiler.codegen.workers import define_dispatch
from lowfp_compiler.dialects import nn
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import MAIN, PREPARE, Program, set_module_attribute
from lowfp_compiler.kernels.schedule import lower_schedule
from lowfp_compiler.passes.schedule.check_plan import plan_checksum


@dataclass(frozen=True)
class Lower(CompilerPass):
    """The tensor graphs stay beside their functions: they say what the functions take, and must compute."""

    name = "lower"
    illegal_before = (legality.FUNCTIONS, *legality.up_to(legality.UNTILED_MATMULS))
    illegal_after = (legality.UNLOWERED_KERNELS,)

    target: str = "host"

    def transform(self, program: Program) -> None:
        library, graphs = Library(target_for(program.module, self.target)), nn.graphs(program.module)
        define_dispatch(library)
        for name in (PREPARE, MAIN):
            if name in graphs:
                lower_schedule(library, graphs[name], graphs)
        program.module.body.block.add_ops(library.functions.values())
        set_module_attribute(program.module, "target", library.target.name)
        set_module_attribute(program.module, "plan", plan_checksum(program.module))
