"""Says which rules of vLLM an export breaks. transformers has none of them. They were read in vLLM 0.36's source."""

from collections.abc import Mapping
from typing import Any

from lowfp_compiler.errors import warn

# vLLM joins each of these sets of projections into one matrix.
_JOINED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa")
# The pairs of weights' and activations' strategies that it has kernels for.
_FP8_EXPERTS = ("channel", "token"), ("tensor", "tensor")


def warn_of_unlike_siblings(formats: Mapping[str, object], global_scales: Mapping[str, float]) -> None:
    """Both are by layer. A layer that stays wide has the format None."""
    parents = dict.fromkeys(name.rpartition(".")[0] for name in formats)
    sets = [[f"{parent}.{part}" for part in parts] for parent in parents for parts in _JOINED]
    sets = [names for names in sets if all(name in formats for name in names)]
    if unlike := [names for names in sets if any(formats[name] != formats[names[0]] for name in names)]:
        warn(f"vLLM cannot load this export: it needs one format for {', '.join(unlike[0])}")
    elif unlike := [names for names in sets if len({global_scales.get(name) for name in names}) > 1]:
        warn(f"this export is not for vLLM, which takes one global scale for {', '.join(unlike[0])}; +fit shares it")


def warn_of_missing_kernels(groups: list[dict[str, Any]], experts: dict[str, Any] | None) -> None:
    """Takes compressed-tensors' schemes: all of them, and that of the experts."""
    if experts and experts["format"] == "float-quantized" and _strategies(experts) not in _FP8_EXPERTS:
        warn("vLLM cannot load this export: FP8 experts need FP8 activations, as e4m3+act has without --calibration")
    for group in groups:
        weights, inputs = _strategies(group)
        lacks_kernel = {
            "pack-quantized": weights == "tensor",
            "float-quantized": weights == "group",
            "int-quantized": inputs == "tensor" and group["input_activations"]["dynamic"],
        }
        if lacks_kernel.get(group["format"]):
            warn(f"vLLM cannot load this export: it has no {group['format']} kernel with scales for each {weights}")
            return


def warn_of_ragged_joins(widths: Mapping[str, int], block: int) -> None:
    """`widths` has the N of each layer in block FP8, and `block` is along N."""
    firsts = tuple(f".{part}" for parts in (*_JOINED, ("w1", "w3")) for part in parts[:-1])
    if ragged := [name for name, width in widths.items() if name.endswith(firsts) and width % block]:
        warn(f"vLLM cannot load this export: it needs whole blocks of {block} outputs in {ragged[0]}")


def _strategies(scheme: dict[str, Any]) -> tuple[str, str | None]:
    return scheme["weights"]["strategy"], (scheme["input_activations"] or {}).get("strategy")
