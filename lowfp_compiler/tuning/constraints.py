"""What `tune` may choose: its usual candidates, and with `--for` only what an export can hold."""

from dataclasses import replace

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.exports.checkpoints.compressed import planned_scheme
from lowfp_compiler.exports.checkpoints.folder import LINEAR
from lowfp_compiler.exports.checkpoints.plan import Planned, check_settings, is_cut
from lowfp_compiler.exports.gguf.types import check_precision, check_site
from lowfp_compiler.exports.onnx.files import NOT_IN_ONNXRUNTIME
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.rounding import RoundingMode
from lowfp_compiler.frontends.onnx import types
from lowfp_compiler.numerics.sites import Site, routers
from lowfp_compiler.recipes.presets import PRESETS
from lowfp_compiler.recipes.recipe import Precision, Quantizer
from lowfp_compiler.shapes import dims
from lowfp_compiler.tuning.sensitivity import TuningConstraints


def _in_compressed_tensors(site: Site, precision: Precision) -> bool:
    op, weights, rows = site.op, precision.weights, precision.activations
    if not weights or weights.half or weights.adaptive or is_cut(op) or not LINEAR.search(op.at):
        return False
    if rows and rows.follows_weights:
        rows = replace(rows, block=(1, weights.block_for(0)[0]))
    shape, is_expert = dims.concrete(op.operand_specs[1].shape[-2:], {}), isinstance(op, nn.MatmulOp) and op.routed
    try:
        check_settings(precision)
        planned_scheme(Planned(op.at, [], shape, weights, rows, bool(is_expert), is_cut=False))
    except LowfpError:
        return False
    return True


def _in_onnxruntime(site: Site, precision: Precision) -> bool:
    def has_kernels(how: Quantizer) -> bool:
        is_known = types.data_type(how.element) is not None and how.element.name not in NOT_IN_ONNXRUNTIME
        return is_known and how.round.mode == RoundingMode.NEAREST_EVEN and how.scaling != "delayed"

    is_plain = precision.summation.accumulator in (None, Accumulator.F32, Accumulator.I32, Accumulator.F64)
    quantizers = [how for how in (precision.weights, precision.activations) if how and not how.half]
    return is_plain and all(map(has_kernels, quantizers))


def _in_gguf(site: Site, precision: Precision) -> bool:
    """llama.cpp keeps routers in float32."""
    if precision.weights is None or site.op in routers(nn.graph_of(site.op).all(nn.MatmulOp)):
        return False
    try:
        check_precision(precision)
        check_site(replace(site, quantizer=precision.weights))
    except LowfpError:
        return False
    return True


CONSTRAINTS = {
    "gguf": TuningConstraints(_in_gguf, ties_tables=True),
    "onnxruntime": TuningConstraints(_in_onnxruntime),
    "compressed-tensors": TuningConstraints(_in_compressed_tensors, ties_siblings=True),
}
_NOT_PRESETS = {"f16": Precision(Quantizer("f16"))}
# GGUF's types of 256 weights have the least error for their sizes. Those of 32 are for rows that they do not divide.
_EVERY_WIDTH = tuple(f"{name}+int8" for name in ("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0"))
_IN_GGUF = (*_EVERY_WIDTH, "iq4_nl+int8", "q5_0+int8")
# The usual candidates for each purpose. Only integers in blocks stay narrow in onnxruntime's memory.
_SMALL = {
    "gguf": _IN_GGUF,
    None: ("mxfp4", "nvfp4", "e4m3", "e4m3-block", "hif8", "int8", "int8-block", "f16"),
    "onnxruntime": ("int4", "int8-block"),
    "compressed-tensors": ("mxfp4", "nvfp4", "int4", "e4m3", "int8", "int8-block"),
}
_FAST = {
    "gguf": _IN_GGUF,
    None: ("mxfp4+int8", "nvfp4+int8", "int4+int8", "int8-block+int8", "int8+int8", "e4m3+bf16", "int8"),
    "onnxruntime": ("int4+int8", "int8-block+int8", "int8-block"),
    "compressed-tensors": ("int4", "int8", "int8+int8"),
}


def usual_candidates(purpose: str | None, minimizes_time: bool, has_size: bool = False) -> dict[str, Precision]:
    names = _EVERY_WIDTH if has_size and not purpose else (_FAST if minimizes_time else _SMALL)[purpose]
    return {name: _NOT_PRESETS.get(name) or PRESETS[name] for name in names}


def with_fit(candidates: dict[str, Precision]) -> dict[str, Precision]:
    """Fits those of fewer than 8 bits. The others have little to gain."""
    found = {}
    for name, precision in candidates.items():
        if (how := precision.weights) and not (how.half or how.is_fitted) and how.element.bits < 8:
            name, precision = f"{name}+fit", replace(precision, weights=how.fitted())
        found[name] = precision
    return found
