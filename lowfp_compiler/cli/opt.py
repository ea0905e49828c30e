"""`lowfp-opt`: runs single passes over IR text."""

import sys
from functools import partial

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import DiagnosticException, ParseError
from xdsl.xdsl_opt_main import xDSLOptMain

from lowfp_compiler.dialects.program import DIALECTS, set_note
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.passes.pipeline import PASSES


def _itself(kind: type[ModulePass]) -> type[ModulePass]:
    return kind


class LowfpOpt(xDSLOptMain):
    def register_all_dialects(self) -> None:
        super().register_all_dialects()  # type: ignore[no-untyped-call]
        for dialect in DIALECTS:
            self.ctx.load_dialect(dialect)

    def register_all_passes(self) -> None:
        super().register_all_passes()  # type: ignore[no-untyped-call]
        self.available_passes |= {kind.name: partial(_itself, kind) for kind in PASSES}

    def apply_passes(self, prog: ModuleOp) -> None:
        prog.verify()
        super().apply_passes(prog)
        # Compiling the output then goes on from the last of our passes.
        for applied in self.pipeline.passes:
            if type(applied) in PASSES:
                set_note(prog, "stage", applied.name)


def main() -> None:
    try:
        LowfpOpt("Runs passes of the lowfp compiler.").run()  # type: ignore[no-untyped-call]
    except (LowfpError, DiagnosticException, ParseError, OSError, ValueError) as error:
        sys.exit("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]))
