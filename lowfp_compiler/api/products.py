"""The scaled matmul of two arrays."""

from typing import Any

import numpy as np

from lowfp_compiler.api.arrays import QuantizedArray
from lowfp_compiler.dialects import lowfp
from lowfp_compiler.driver.snippets import compiled, operand_input
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.arrays import as_array, as_elements
from lowfp_compiler.formats.catalog import INT8, UINT8, element_of
from lowfp_compiler.formats.wide import F32, I8, U8, Array, Wide
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.passes.precision.fuse_scales import placement
from lowfp_compiler.recipes.recipe import DEFAULT_PROMOTION, Summation
from lowfp_compiler.runtime.limits import thread_count
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Parts, Spec


def _product(builder: Builder, left: Spec, right: Spec, summation: Summation, has_start: bool) -> dict[str, Tensor]:
    operands = [operand_input(builder, left, "a "), operand_input(builder, right, "b ")]
    if has_start:
        operands.append(builder.input("start", (left.shape[0], right.shape[1]), F32))
    scales = placement(left, -1, summation.accumulator), placement(right, -2, summation.accumulator)
    with builder.layer("scaled_matmul"):
        demands = {"accumulate": summation.accumulator, "promote_every": summation.promote_every or "never"}
        return {"product": builder.emit(lowfp.ScaledMatmulOp, *operands, spec=Spec((), F32), scales=scales, **demands)}


def _matrix(name: str, operand: Any) -> tuple[Spec, dict[str, Array]]:
    spec, parts = (operand.spec, operand.parts) if isinstance(operand, QuantizedArray) else _plain(name, operand)
    if spec.rank != 2:
        raise LowfpError(f"{name} must be a matrix, not of shape {list(spec.shape)}")
    return spec, {f"{name} {part}": array for part, array in parts.items()}


def _plain(name: str, operand: Any) -> tuple[Spec, Parts[Array]]:
    array = as_array(name, operand)
    stored = element_of(array.dtype)
    element = INT8 if stored is I8 else UINT8 if stored is U8 else stored
    if isinstance(element, Wide) and not (element.is_float and element.bits <= 32):
        element, array = F32, as_elements(name, array.astype(np.float64), F32)
    return Spec(array.shape, element), Parts(codes=np.require(array.view(element.storage), requirements=["C", "A"]))


def scaled_matmul(
    a: Any,
    b: Any,
    accumulator: str | None = None,
    promote_every: int | None = DEFAULT_PROMOTION,
    *,
    start: Any = None,
    threads: int | None = None,
) -> Array:
    """[M, K] times [K, N], in float32. Each side is quantized or a plain array.

    `start`, of shape [M, N], begins the first partial sum, as the C operand of a tensor core does.
    """
    summation = Summation(accumulator, promote_every)
    (left, inputs), (right, right_inputs) = _matrix("a", a), _matrix("b", b)
    if left.shape[1] != right.shape[0]:
        raise LowfpError(f"cannot multiply {list(left.shape)} by {list(right.shape)}: the summed axes differ")
    if start is not None:
        inputs["start"] = as_elements("start", start, F32)
    specs = left.resized(0, dims.symbol("rows")), right.resized(1, dims.symbol("columns"))
    executable = compiled(_product, *specs, summation, start is not None)
    # Each call gets its own warning.
    executable.overflows.clear()
    return executable.run(inputs | right_inputs, thread_count(threads))["product"]
