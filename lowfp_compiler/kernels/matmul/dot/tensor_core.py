"""A model of NVIDIA's FP8 tensor cores, as docs/numerics.md defines it."""

from collections.abc import Sequence

from lowfp_compiler.codegen.code import Code, Val, Variable
from lowfp_compiler.formats.accumulators import TENSOR_CORE_BITS
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.kernels.arithmetic import binade_of
from lowfp_compiler.kernels.matmul.dot.base import DotKernel, Operands
from lowfp_compiler.shapes.dims import Dim


class TensorCore(DotKernel):
    name = "tensor-core"

    @property
    def has_long_steps(self) -> bool:
        return True

    def is_usable(self) -> bool:
        return self.op.accumulator.is_tensor_core

    @property
    def least_exponents(self) -> list[int]:
        """Those of the operands' formats, at which a tensor core aligns subnormals."""
        elements = [spec.element for spec in self.op.operand_specs[:2]]
        return [element.tiers[0].first_exponent for element in elements if isinstance(element, Format)]

    @property
    def variant(self) -> str:
        return "_".join([super().variant, *(str(-exponent) for exponent in self.least_exponents)])

    def add(self, code: Code, partials: Sequence[Variable], start: Dim, stop: Dim, operands: Operands) -> None:
        with code.chunks(start, stop, self.op.accumulator.group) as group:
            self._add_group(code, partials, *group, operands)

    def _add_group(self, code: Code, partials: Sequence[Variable], start: Dim, stop: Dim, operands: Operands) -> None:
        """Aligns every term at the largest exponent, truncates, adds exactly, and truncates again."""
        tops = [Variable(_binade(partial.get(), F32.min_exponent)) for partial in partials]
        with code.loop(start, stop) as k:
            for top, (left, right) in zip(tops, operands(k), strict=True):
                left_least, right_least = self.least_exponents
                top.set((_binade(left, left_least) * _binade(right, right_least)).minimum(2.0**127).maximum(top.get()))

        steps = [top.get().clamp(2.0**F32.min_exponent, 2.0**127) * 2.0**-TENSOR_CORE_BITS for top in tops]
        for partial, step in zip(partials, steps, strict=True):
            partial.set(_truncate(partial.get() / step))
        with code.loop(start, stop) as k:
            for partial, (left, right), step in zip(partials, operands(k), steps, strict=True):
                partial.set(partial.get() + _truncate(left * right / step))
        for partial, step in zip(partials, steps, strict=True):
            in_steps = partial.get()
            last_bit = _binade(in_steps, 0).clamp(1, 2.0**127) * 2.0**-TENSOR_CORE_BITS
            partial.set(_truncate(in_steps / last_bit) * last_bit * step)


def _binade(value: Val, least_exponent: int) -> Val:
    """2 to the exponent that a tensor core sees. Zero takes no part, and nor need what is not finite."""
    return (abs(value) > 0).select(binade_of(value).clamp(2.0**least_exponent, 2.0**127), 0)


def _truncate(value: Val) -> Val:
    return (value < 0).select(value.apply("ceil", value), value.floor())
