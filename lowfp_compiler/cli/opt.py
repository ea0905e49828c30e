"""`lowfp-opt`: runs single passes over IR text."""

import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import DiagnosticException, ParseError
from xdsl.xdsl_opt_main import xDSLOptMain

from lowfp_compiler.cli.common import tolerate_any_console
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files.reading import as_source, tracking_sources
from lowfp_compiler.files.tensor_file import read_tensors
from lowfp_compiler.files.writing import atomic_write, check_suffix
from lowfp_compiler.ir.program import DIALECTS, note, set_note
from lowfp_compiler.passes.pipeline import PASSES
from lowfp_compiler.passes.schedule.check_plan import check_plan
from lowfp_compiler.passes.schedule.lower import Lower
from lowfp_compiler.passes.schedule.plan_memory import PlanMemory
from lowfp_compiler.passes.schedule.select_tiles import SelectTiles
from lowfp_compiler.storage.ir_text import renew_reasons, write_with_weights


def _itself(kind: type[ModulePass]) -> type[ModulePass]:
    return kind


def _with_tiles_selected(passes: Sequence[ModulePass], module: ModuleOp) -> tuple[ModulePass, ...]:
    """Inserts `select-tiles` where `lower` directly follows `plan-memory`, as it does in released pass lists."""
    complete: list[ModulePass] = []
    for each in passes:
        ours = [earlier.name for earlier in complete if type(earlier) in PASSES]
        if isinstance(each, Lower) and [note(module, "stage"), *ours][-1] == PlanMemory.name:
            complete.append(SelectTiles(each.target))
        complete.append(each)
    return tuple(complete)


class LowfpOpt(xDSLOptMain):
    def register_all_dialects(self) -> None:
        super().register_all_dialects()  # type: ignore[no-untyped-call]
        for dialect in DIALECTS:
            self.ctx.load_dialect(dialect)

    def register_all_passes(self) -> None:
        super().register_all_passes()  # type: ignore[no-untyped-call]
        self.available_passes |= {kind.name: partial(_itself, kind) for kind in PASSES}

    def prepare_output(self) -> IO[str]:
        """xDSL would empty the output file before anything is checked."""
        return sys.stdout

    def run(self) -> None:
        if self.args.output_file is None:
            super().run()  # type: ignore[no-untyped-call]
            return
        with redirect_stdout(io.StringIO()) as text:
            super().run()  # type: ignore[no-untyped-call]
        output = Path(self.args.output_file)
        if output.exists() and not output.is_file():
            output.write_text(text.getvalue(), encoding="utf-8")
            return
        weights = as_source(Path(self.args.input_file or "-")).with_suffix(".safetensors")
        if self.args.input_file and weights.exists():
            write_with_weights(text.getvalue(), read_tensors(weights)[0], output)
            return
        check_suffix(output, "IR text", ".mlir")
        with atomic_write(output) as file:
            file.write(text.getvalue().encode())

    def apply_passes(self, prog: ModuleOp) -> None:
        prog.verify()
        check_plan(prog)
        renew_reasons(prog)
        self.pipeline = replace(self.pipeline, passes=_with_tiles_selected(self.pipeline.passes, prog))
        super().apply_passes(prog)
        # Record the stage, so that compiling the output resumes after the last of our passes.
        for applied in self.pipeline.passes:
            if type(applied) in PASSES:
                set_note(prog, "stage", applied.name)


def main() -> None:
    tolerate_any_console()
    try:
        with tracking_sources(set()):
            LowfpOpt("Runs passes of the lowfp compiler.").run()
    except (LowfpError, DiagnosticException, ParseError, OSError, ValueError) as error:
        sys.exit("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]))
