"""The accumulators that a scaled matmul can sum in."""

from enum import StrEnum
from typing import Self

from lowfp_compiler.formats import wide
from lowfp_compiler.formats.wide import Wide

# Fraction bits that NVIDIA's FP8 tensor cores keep while they add.
TENSOR_CORE_BITS = 13


class Accumulator(StrEnum):
    """`element` holds the partial sum. A tensor core adds `group` products in one truncating step."""

    element: Wide
    group: int

    F32 = "f32", wide.F32
    F64 = "f64", wide.F64
    I32 = "i32", wide.I32
    I64 = "i64", wide.I64
    F16 = "f16", wide.F16
    BF16 = "bf16", wide.BF16
    HOPPER = "hopper", wide.F32, 32
    ADA = "ada", wide.F32, 16
    # As float32, but each odd k is added before the even one below it, as x86's bfloat16 dot product does.
    BF16_DOT = "bf16-dot", wide.F32

    def __new__(cls, name: str, element: Wide = wide.F32, group: int = 1) -> Self:
        member = str.__new__(cls, name)
        member._value_, member.element, member.group = name, element, group
        return member

    @property
    def takes_bare_elements(self) -> bool:
        """Whether the sum is a dot-product instruction's, whose operands carry no scales."""
        return self in (Accumulator.I32, Accumulator.BF16_DOT)

    @property
    def is_tensor_core(self) -> bool:
        return self.group > 1

    @property
    def outlives_span(self) -> bool:
        """Whether a sum of one span stays in this type until the last scale is applied."""
        return self.element in (wide.F64, wide.I32, wide.I64)
