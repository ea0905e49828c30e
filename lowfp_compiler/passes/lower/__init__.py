"""`lower`: tiles and vectorises each kernel into `func`, `scf` and `simd` ops."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from lowfp_compiler.codegen.code import Library
from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.codegen.workers import define_dispatch
from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.program import MAIN, PREPARE, set_note
from lowfp_compiler.passes.lower.schedule import lower_schedule


@dataclass(frozen=True)
class Lower(ModulePass):
    """The tensor graphs stay beside their functions: they say what the functions take, and must compute."""

    name = "lower"

    target: str = "host"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        library, graphs = Library(find_target(self.target)), nn.graphs(op)
        define_dispatch(library)
        for name in (PREPARE, MAIN):
            if name in graphs:
                lower_schedule(library, graphs[name], graphs)
        op.body.block.add_ops(library.functions.values())
        set_note(op, "target", library.target.name)
