"""Runs one layer alone at a given precision. Layers of the same shapes share their compiled code."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.probe import run
from lowfp_compiler.driver.snippets import compiled
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.wide import F32, F64, Array
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.rotation import rotated_operand
from lowfp_compiler.numerics.site_rounding import Calibrated, rounded
from lowfp_compiler.numerics.sites import Site
from lowfp_compiler.passes.pipeline import PassOptions, advance
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import BlockShape, Spec


@dataclass(frozen=True)
class Operand:
    spec: Spec
    quantizer: Quantizer | None = None
    block: BlockShape = ()
    takes_amax: bool = False
    zero_point: int = 0

    @property
    def rotates(self) -> bool:
        return self.quantizer is not None and self.quantizer.rotate

    def apply(self, x: Tensor, side: int) -> Tensor:
        amax = Calibrated(x.builder.input(f"amax {side}", ()), self.zero_point) if self.takes_amax else None
        return x if self.quantizer is None else rounded(x, self.quantizer, self.block, amax, side)


@dataclass(frozen=True)
class Trial:
    """One matmul, routed or not, or one lookup in an embedding table, with a quantizer for each operand."""

    is_table: bool
    operands: tuple[Operand, ...]

    @classmethod
    def of(cls, op: nn.TensorOp, sites: Sequence[Site], zero_points: Mapping[Site, int] | None = None) -> Self:
        """The trial of `op`, quantized at `sites`.

        At a site that is in `zero_points`, the static scale's amax is an input. Otherwise it comes from the operand.
        """
        symbols: dict[dims.Dim, dims.Dim] = {}

        def plain(size: dims.Dim) -> dims.Dim:
            return size if isinstance(size, int) else symbols.setdefault(size, dims.symbol(f"n{len(symbols)}"))

        operands = [Operand(Spec(tuple(map(plain, spec.shape)), spec.element)) for spec in op.operand_specs]
        for site in sites:
            spec, zero_point = operands[site.operand].spec, (zero_points or {}).get(site)
            operands[site.operand] = Operand(spec, site.quantizer, site.block, zero_point is not None, zero_point or 0)
        return cls(isinstance(op, nn.GatherOp), tuple(operands))

    def narrowed(self, columns: int) -> Self:
        """The trial of only so many of a matmul's columns."""
        left, right, *experts = self.operands
        return replace(
            self, operands=(left, replace(right, spec=right.spec.resized(right.spec.rank - 1, columns)), *experts)
        )

    def squared_error(
        self, operands: Sequence[Array], reference: Array, threads: int, amax: Sequence[float] = (1, 1)
    ) -> float:
        layer, total = compiled(_squared_error, self), 0.0
        scales = {f"amax {side}": np.array(value, np.float32) for side, value in enumerate(amax)}
        for index, arrays in self.calls(operands, reference):
            inputs = {str(side): array for side, array in enumerate(arrays)} | {"reference": reference[index]}
            total += float(run(layer, inputs | scales, threads)["error"])
        return total

    def calls(self, operands: Sequence[Array], result: Array) -> Iterator[tuple[tuple[Any, ...], list[Array]]]:
        """The operands of each time that the layer ran. Values from inside a loop have more first axes."""
        outer = [array.shape[: array.ndim - x.spec.rank] for array, x in zip(operands, self.operands, strict=True)]
        left, right, *_ = (x.spec.rank for x in self.operands)
        for index in np.ndindex(result.shape[: result.ndim - (right + 1 if self.is_table else left)]):
            yield (*index, ...), [array[*index[: len(own)], ...] for array, own in zip(operands, outer, strict=True)]

    def rounded(self, side: int, array: Array, threads: int) -> Array:
        return run(compiled(_rounded, self.operands[side]), {"x": array}, threads)["rounded"]

    def with_weights(self, side: int, weights: Array, stored: Element) -> Program:
        """The layer as a model, whose operand `side` is a constant of the type `stored`."""
        builder = Builder()
        tensors = [
            builder.weight("w", weights, stored).cast(x.spec.element)
            if n == side
            else builder.input(str(n), x.spec.shape, x.spec.element)
            for n, x in enumerate(self.operands)
        ]
        builder.output("y", self.result(tensors))
        return builder.program()

    def result(self, tensors: Sequence[Tensor]) -> Tensor:
        for weight in [side for side, operand in enumerate(self.operands) if operand.rotates and not self.is_table]:
            tensors = [*(rotated_operand(tensors[side], -1 - side, side == weight) for side in (0, 1)), *tensors[2:]]
        left, right, *experts = (
            operand.apply(x, side) for side, (operand, x) in enumerate(zip(self.operands, tensors, strict=True))
        )
        return left.gather(right) if self.is_table else left.routed_matmul(right, *experts) if experts else left @ right


def _squared_error(builder: Builder, trial: Trial) -> dict[str, Tensor]:
    result = trial.result([builder.input(str(n), x.spec.shape, x.spec.element) for n, x in enumerate(trial.operands)])
    difference = (result.widened() - builder.input("reference", result.shape, result.element).widened()).cast(F64)
    return {"error": (difference * difference).sum(keepdims=False)}


def _rounded(builder: Builder, operand: Operand) -> dict[str, Tensor]:
    return {"rounded": operand.apply(builder.input("x", operand.spec.shape, operand.spec.element), 0)}


@lru_cache(1024)
def packed_bytes(trial: Trial, side: int, stored: Element = F32) -> int:
    """The packed size of an operand's weights, with scales and padding. `stored` is their type in the source."""
    zeros = np.zeros(dims.concrete(trial.operands[side].spec.shape, {}), stored.storage)
    packed = advance(trial.with_weights(side, zeros, stored), PassOptions(), "hoist-constants").main.all(nn.WeightOp)
    return sum(dims.evaluate(op.spec.nbytes, {}) for op in packed)
