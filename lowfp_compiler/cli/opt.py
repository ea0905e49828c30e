"""`lowfp-opt`: runs single passes over IR text."""

import io
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import IO

from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import DiagnosticException, ParseError
from xdsl.xdsl_opt_main import xDSLOptMain

from lowfp_compiler.cli.common import tolerate_any_console
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files.reading import as_source, tracking_sources
from lowfp_compiler.files.tensor_file import read_tensors
from lowfp_compiler.files.writing import atomic_write, check_suffix
from lowfp_compiler.ir.upgrade import upgrade
from lowfp_compiler.passes.schedule.check_plan import check_plan
from lowfp_compiler.storage.ir_text import renew_reasons, write_with_weights


class LowfpOpt(xDSLOptMain):
    """`xdsl-opt`, which also opens older text, checks edits, and carries the weights along."""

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
        upgrade(prog, self.args.input_file or "the input")
        prog.verify()
        check_plan(prog)
        renew_reasons(prog)
        super().apply_passes(prog)


def main() -> None:
    tolerate_any_console()
    try:
        with tracking_sources(set()):
            LowfpOpt("Runs passes of the lowfp compiler.").run()
    except (LowfpError, DiagnosticException, ParseError, OSError, ValueError) as error:
        sys.exit("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]))
