"""Writes a model as ONNX, for other tools to load."""

from pathlib import Path
from tempfile import TemporaryDirectory

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.errors import LowfpError, choose, file_errors, warn
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import sweep, tidy
from lowfp_compiler.numerics.quantization import with_given_scales

# A protocol buffer is limited to 2 GiB, so larger weights go in an external file.
LARGEST_INLINE_BYTES = 2**31 - 2**26
# As of onnxruntime 1.32.
NOT_IN_ONNXRUNTIME = {"e2m1", "e2m3", "e3m2"}


def export_onnx(frozen: Program, path: Path, layout: str, threads: int) -> None:
    import onnx

    from lowfp_compiler.frontends.onnx.export import Exporter
    from lowfp_compiler.frontends.onnx.nbits_export import NBitsExporter

    is_nbits, self_scaled = choose("layout", layout, ("qdq", "matmul-nbits")) != "qdq", _self_scaled(frozen)
    # ONNX's QuantizeLinear takes its scale as an input, so add the ops that compute it.
    sweep(frozen.main, lowfp.QuantizeOp, with_given_scales)
    tidy(frozen.main)
    model = (NBitsExporter(frozen, self_scaled, threads) if is_nbits else Exporter(frozen)).model()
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
    if lacking := sorted({op.spec.element.name for op in frozen.main.ops if op.results} & NOT_IN_ONNXRUNTIME):
        warn(f"onnxruntime has no CPU kernel for {' or '.join(lacking)}; for it, use e4m3, e5m2, int8 or int4")


def _self_scaled(program: Program) -> set[SSAValue]:
    ops = program.main.all(lowfp.QuantizeOp)
    plain = {"rounding": "nearest-even", "saturate": True, "rule": "amax", "target": 127, "amax_floor": 0}
    others = [op for op in ops if op.given or any(getattr(op, key) != value for key, value in plain.items())]
    return {op.operands[0] for op in ops} - {op.operands[0] for op in others}
