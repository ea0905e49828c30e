"""The accumulators that a scaled matmul can sum in."""

from dataclasses import dataclass

from lowfp_compiler.formats.wide import BF16, F16, F32, F64, I32, I64, Wide

# Fraction bits that NVIDIA's FP8 tensor cores keep while they add.
TENSOR_CORE_BITS = 13


@dataclass(frozen=True)
class Accumulator:
    """`element` holds the partial sum. A tensor core adds `group` products in one truncating step.

    One that adds `in_pairs` takes each odd k before the even one below it, as x86's bfloat16 dot product does.
    """

    name: str
    element: Wide
    group: int = 1
    in_pairs: bool = False

    @property
    def is_tensor_core(self) -> bool:
        return self.group > 1

    @property
    def outlives_span(self) -> bool:
        """Whether a sum of one span stays in this type until the last scale is applied."""
        return self.element in (F64, I32, I64)


ACCUMULATORS = {
    accumulator.name: accumulator
    for accumulator in (
        *(Accumulator(wide.name, wide) for wide in (F32, F64, I32, I64, F16, BF16)),
        Accumulator("hopper", F32, group=32),
        Accumulator("ada", F32, group=16),
        Accumulator("bf16-dot", F32, in_pairs=True),
    )
}
