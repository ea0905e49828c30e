"""The scheme that states a quantized linear layer in compressed-tensors' config.json."""

from typing import Any

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import E2M1, E4M3, E8M0, INT8
from lowfp_compiler.formats.narrow import Format, IntFormat
from lowfp_compiler.formats.wide import Wide
from lowfp_compiler.shapes.spec import QuantizedSpec


def _strategy(spec: QuantizedSpec) -> dict[str, Any] | None:
    """`spec` is [K, N]. None if the layout has no such blocks, or they are groups that do not divide K."""
    along, across = spec.block
    if spec.block == (None, None):
        return {"strategy": "tensor"}
    if spec.block == (None, 1):
        return {"strategy": "channel"}
    if along and across and across > 1 and spec.element == E4M3:
        return {"strategy": "block", "block_structure": [across, along]}
    if along and across == 1 and spec.shape[0] % along == 0:
        return {"strategy": "tensor_group" if spec.global_scale else "group", "group_size": along}
    return None


def _format(spec: QuantizedSpec, has_activations: bool) -> str | None:
    if isinstance(spec.scale, Wide) and not spec.global_scale:
        if spec.element == INT8 and has_activations:
            return "int-quantized"
        if isinstance(spec.element, IntFormat):
            # The layout's codes are signed, so unsigned ones need zero points, and it packs those only by channel.
            is_whole = spec.element.is_signed or (spec.zero_point and spec.block != (None, None))
            return "pack-quantized" if is_whole and 32 % spec.element.bits == 0 else None
        return "float-quantized" if spec.element == E4M3 else None
    known: dict[object, str] = {
        (E2M1, E4M3, (16, 1), "multiply"): "nvfp4-pack-quantized",
        (E2M1, E8M0, (32, 1), ""): "mxfp4-pack-quantized",
        (E4M3, E8M0, (32, 1), ""): "mxfp8-quantized",
    }
    return known.get((spec.element, spec.scale, spec.block, spec.global_scale))


def _activation_scheme(spec: QuantizedSpec, weights: QuantizedSpec, is_static: bool) -> dict[str, Any] | None:
    """None unless the activations have the weights' 8-bit format, in blocks that vLLM has a kernel for."""
    *rows, along = spec.block
    if spec.element != weights.element or spec.element not in (E4M3, INT8) or not isinstance(spec.scale, Wide):
        return None
    scheme = {
        "num_bits": 8,
        "type": "int" if spec.element == INT8 else "float",
        "symmetric": True,
        "dynamic": not is_static,
    }
    if along is None and weights.block[0] is None and set(rows) in ({1}, {None}):
        return scheme | {"strategy": "token" if rows[0] else "tensor"}
    is_block = along == weights.block[0] and set(rows) == {1} and weights.block[1] != 1
    is_whole = along and weights.shape[0] % along == 0
    return scheme | {"strategy": "group", "group_size": along} if is_block and is_whole else None


def check_experts(layer: str, scheme: dict[str, Any]) -> None:
    """transformers unpacks experts with code of its own, which reads only their codes and one plain grid of scales."""
    weights = scheme["weights"]
    is_read = {
        "pack-quantized": weights["symmetric"],
        "mxfp4-pack-quantized": True,
        "float-quantized": weights["strategy"] in ("tensor", "channel"),
    }
    if not is_read.get(scheme["format"]):
        raise LowfpError(
            f"{layer!r}: transformers loads experts right only in mxfp4, in e4m3 with a scale for each channel or "
            "matrix, or in signed integers with wide activations"
            + ("; --layout block-fp8 holds blocks" if weights["strategy"] == "block" else "")
        )


def scheme(layer: str, spec: QuantizedSpec, inputs: QuantizedSpec | None, is_static: bool) -> dict[str, Any]:
    """`inputs` is the type of the layer's activations, if they are quantized, and `is_static` is about their scale."""
    strategy, format = _strategy(spec), _format(spec, inputs is not None)
    if strategy is None or format is None:
        raise LowfpError(
            f"{layer!r}: compressed-tensors cannot hold {spec}. It holds e4m3 and integers with "
            "float scales, mxfp4, mxfp8 and nvfp4, in groups that divide K"
        )
    activations = _activation_scheme(inputs, spec, is_static) if inputs else None
    if inputs and not activations:
        raise LowfpError(
            f"{layer!r}: compressed-tensors holds activations only in the weights' own e4m3 or int8, with a scale for "
            "the tensor or each token, or with e4m3 blocks that divide K"
        )
    kind = "int" if isinstance(spec.element, IntFormat) else "float"
    weights = {"num_bits": spec.element.bits, "type": kind, "symmetric": not spec.zero_point, "dynamic": False}
    if isinstance(spec.scale, Format):
        weights["scale_dtype"] = "torch.uint8" if spec.scale == E8M0 else "torch.float8_e4m3fn"
    return {"format": format, "weights": weights | strategy, "input_activations": activations}
