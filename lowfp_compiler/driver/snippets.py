"""Compiles the small graphs that lowfp builds for its own use, through the same pipeline as a model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache

from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.passes.pipeline import PassOptions
from lowfp_compiler.runtime.executable import Executable
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import QuantizedSpec, Spec


@lru_cache(512)
def compiled(describe: Callable[..., Mapping[str, Tensor]], *settings: object) -> Executable:
    """Compiles the graph whose outputs `describe(builder, *settings)` returns, once for each set of arguments."""
    builder = Builder()
    for name, tensor in describe(builder, *settings).items():
        builder.output(name, tensor)
    return Compilation(builder.program(), PassOptions(), threads=1).executable


def symbolic(rank: int) -> dims.Shape:
    return tuple(dims.symbol(f"n{axis}") for axis in range(rank))


def operand_input(builder: Builder, spec: Spec, prefix: str = "") -> Tensor:
    """A tensor, quantized or not, that has an input for each of its parts."""
    parts = {name: builder.input(prefix + name, part.shape, part.element) for name, part in spec.plain_parts.items()}
    return builder.from_plain_parts(spec, parts)


def _dequantizing(builder: Builder, spec: QuantizedSpec) -> dict[str, Tensor]:
    return {"values": operand_input(builder, spec).dequantize()}


def dequantize(spec: QuantizedSpec, parts: Mapping[str, Array], threads: int) -> Array:
    return compiled(_dequantizing, replace(spec, shape=symbolic(spec.rank))).run(parts, threads)["values"]
