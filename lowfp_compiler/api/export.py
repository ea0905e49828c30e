"""Writes a model as Q/DQ ONNX, for other tools to load."""

from pathlib import Path
from tempfile import TemporaryDirectory

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.errors import LowfpError, file_errors
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import sweep, tidy
from lowfp_compiler.numerics.quantization import with_given_scales

# A protocol buffer is limited to 2 GiB, so larger weights go in an external file.
LARGEST_INLINE_BYTES = 2**31 - 2**26


def export_onnx(frozen: Program, path: Path) -> None:
    import onnx

    from lowfp_compiler.frontends.onnx.export import Exporter

    # ONNX's QuantizeLinear takes its scale as an input, so add the ops that compute it.
    sweep(frozen.main, lowfp.QuantizeOp, with_given_scales)
    tidy(frozen.main)
    model = Exporter(frozen).model()
    is_large = sum(array.nbytes for array in frozen.used_weights().values()) > LARGEST_INLINE_BYTES
    # Write to a temporary folder, so that `path` is replaced only by a model that passes the checker.
    with file_errors("write", path), TemporaryDirectory(dir=path.parent) as drafts:
        draft = Path(drafts, path.name)
        onnx.save_model(model, draft, "protobuf", save_as_external_data=is_large, location=f"{path.name}.data")
        try:
            onnx.checker.check_model(draft, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise LowfpError(f"ONNX cannot express this graph: {error}") from error
        for written in sorted(Path(drafts).iterdir(), reverse=True):
            written.replace(path.with_name(written.name))
