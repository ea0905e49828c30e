"""What `tune --for` may choose, so that an export can hold the recipe."""

from dataclasses import replace

from lowfp_compiler.analysis.sensitivity import Purpose
from lowfp_compiler.analysis.tuning import CANDIDATES, FAST_CANDIDATES
from lowfp_compiler.api.export import NOT_IN_ONNXRUNTIME
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.catalog import E4M3, INT8
from lowfp_compiler.formats.rounding import RoundingMode
from lowfp_compiler.frontends.onnx import types
from lowfp_compiler.lm import compressed_schemes
from lowfp_compiler.lm.export import LINEAR
from lowfp_compiler.numerics.quantization import quantized_spec
from lowfp_compiler.numerics.sites import Site
from lowfp_compiler.recipes.presets import PRESETS
from lowfp_compiler.recipes.recipe import Precision, Quantizer


def _in_compressed_tensors(site: Site, precision: Precision) -> bool:
    weights, rows = precision.weights, precision.activations
    if not weights or weights.half or precision.smoothing or not LINEAR.search(site.op.at):
        return False
    block = weights.block_for(0)
    is_whole = rows is None or (
        not rows.half and rows.element == weights.element in (E4M3, INT8) and block == (None, 1)
    )
    return is_whole and compressed_schemes.holds(quantized_spec(site.op.operand_specs[1].shape[-2:], weights, block))


def _in_onnxruntime(site: Site, precision: Precision) -> bool:
    def has_kernels(how: Quantizer) -> bool:
        is_known = types.data_type(how.element) is not None and how.element.name not in NOT_IN_ONNXRUNTIME
        return is_known and how.round.mode == RoundingMode.NEAREST_EVEN and how.scaling != "delayed"

    is_plain = precision.summation.accumulator in (None, Accumulator.F32, Accumulator.I32, Accumulator.F64)
    return is_plain and all(
        has_kernels(how) for how in (precision.weights, precision.activations) if how and not how.half
    )


PURPOSES = {
    "onnxruntime": Purpose(_in_onnxruntime),
    "compressed-tensors": Purpose(_in_compressed_tensors, ties_siblings=True),
}
# Only integers in blocks stay narrow in onnxruntime's memory.
_SMALL = {
    "onnxruntime": ("int4", "int8-block"),
    "compressed-tensors": ("mxfp4", "nvfp4", "int4", "e4m3", "int8", "int8-block"),
}
_FAST = {
    "onnxruntime": ("int4+int8", "int8-block+int8", "int8-block"),
    "compressed-tensors": ("int4", "int8", "int8+int8"),
}


def usual_candidates(purpose: str | None, minimizes_time: bool) -> dict[str, Precision]:
    if purpose is None:
        return FAST_CANDIDATES if minimizes_time else CANDIDATES
    return {name: PRESETS[name] for name in (_FAST if minimizes_time else _SMALL)[purpose]}


def with_fit(candidates: dict[str, Precision]) -> dict[str, Precision]:
    """Fits those of fewer than 8 bits. The others have little to gain."""
    found = {}
    for name, precision in candidates.items():
        if (how := precision.weights) and not (how.half or how.is_fitted) and how.element.bits < 8:
            name, precision = f"{name}+fit", replace(precision, weights=how.fitted())
        found[name] = precision
    return found
