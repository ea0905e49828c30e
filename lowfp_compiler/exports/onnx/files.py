"""Writes a model as ONNX, for other tools to load."""

import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.driver.freeze import fold_zero_points
from lowfp_compiler.errors import LowfpError, file_errors, warn
from lowfp_compiler.exports.onnx.biases import make_room_for_biases
from lowfp_compiler.exports.onnx.raising import raise_to_onnx
from lowfp_compiler.files.mapping import unchanged
from lowfp_compiler.files.writing import check_suffix, not_ours, output_target
from lowfp_compiler.formats.catalog import E1M0
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import sweep
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.quantization import with_given_scales
from lowfp_compiler.shapes.spec import Part

if TYPE_CHECKING:
    import onnx

# A protocol buffer is limited to 2 GiB, so larger weights go in an external file.
LARGEST_INLINE_BYTES = 2**31 - 2**26
# Shape inference needs the small tensors, which hold axes and sizes, in the model itself.
LEAST_EXTERNAL_BYTES = 1024
# As of onnxruntime 1.32.
NOT_IN_ONNXRUNTIME = {"e2m1", "e2m3", "e3m2"}


def export_onnx(frozen: Program, path: Path, layout: str, threads: int) -> None:
    from lowfp_compiler.exports.onnx.graph import Exporter
    from lowfp_compiler.exports.onnx.nbits import NBitsExporter, is_nbits

    check_suffix(path, "an export", ".onnx")
    has_nbits, self_scaled = layout == "matmul-nbits", _self_scaled(frozen)
    # ONNX's QuantizeLinear takes its scale as an input, so add the ops that compute it.
    sweep(frozen.main, lowfp.QuantizeOp, _with_scale_ops)
    sweep(frozen.main, lowfp.AssembleOp, _without_nesting)
    with unchanged(frozen.weights.values()):
        fold_zero_points(frozen, threads)
        make_room_for_biases(frozen, threads)
        raise_to_onnx(frozen, lambda conv: has_nbits and is_nbits(conv.weights.spec, summed_axis=0))
        model = (NBitsExporter(frozen, self_scaled, threads) if has_nbits else Exporter(frozen)).model()
    is_large = sum(array.nbytes for array in frozen.used_weights().values()) > LARGEST_INLINE_BYTES
    with file_errors("write", path):
        _write(model, output_target(path), is_large)
    if lacking := sorted({op.spec.element.name for op in frozen.main.ops if op.results} & NOT_IN_ONNXRUNTIME):
        warn(f"onnxruntime has no CPU kernel for {' or '.join(lacking)}; for it, use e4m3, e5m2, int8 or int4")


def _with_scale_ops(builder: Builder, op: lowfp.QuantizeOp) -> Tensor:
    if lowfp.quantized(op, op.spec).has_levels:
        raise builder.error(f"ONNX cannot quantize activations to {op.spec}")
    return with_given_scales(builder, op)


def _without_nesting(builder: Builder, op: lowfp.AssembleOp) -> Tensor:
    if op.spec.element == E1M0:
        raise builder.error("ONNX cannot express the format hif4; change the recipe, or save a .lowfp file")
    if Part.OFFSETS in op.parts:
        raise builder.error("ONNX has no quantized type with offsets; export from the original checkpoint")
    return builder.tensor(op.result).flattened()


def _write(model: "onnx.ModelProto", path: Path, is_large: bool) -> None:
    import onnx

    data = path.with_name(f"{path.name}.data")
    if is_large and output_target(data).exists() and not _is_our_export(path, data.name):
        raise not_ours(data, path)
    # Write to a temporary folder, so that `path` is replaced only by a model that passes the checker.
    with TemporaryDirectory(dir=path.parent) as drafts:
        draft = Path(drafts, path.name)
        # Not `save_as_external_data`, which fails if the working folder has a file of the data's name.
        for tensor in model.graph.initializer:
            if is_large and len(tensor.raw_data) >= LEAST_EXTERNAL_BYTES:
                onnx.external_data_helper.set_external_data(tensor, data.name)
        onnx.save_model(model, draft, "protobuf")
        try:
            onnx.checker.check_model(draft, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise LowfpError(f"ONNX cannot express this graph: {error}") from error
        for written in sorted(Path(drafts).iterdir(), reverse=True):
            if path.exists():
                shutil.copymode(path, written)
            written.replace(path.with_name(written.name))


def _is_our_export(path: Path, data_file: str) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    with suppress(OSError, DecodeError):
        model = onnx.ModelProto.FromString(path.read_bytes())
        named = {entry.value for tensor in model.graph.initializer for entry in tensor.external_data}
        return model.producer_name == "lowfp" and data_file in named
    return False


def _self_scaled(program: Program) -> set[SSAValue]:
    ops = program.main.all(lowfp.QuantizeOp)
    plain = {"rounding": "nearest-even", "saturate": True, "rule": "amax", "target": 127, "amax_floor": 0}
    others = [op for op in ops if op.given or any(getattr(op, key) != value for key, value in plain.items())]
    return {op.operands[0] for op in ops} - {op.operands[0] for op in others}
