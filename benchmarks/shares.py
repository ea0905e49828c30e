"""The "Our share" column: the rate that we reach, beside the machine's limit where that is measured."""

from lowfp_compiler.performance import machine


def of_bandwidth(size, seconds, threads):
    return f"{size / seconds / machine.read_bandwidth(threads, size):.0%} of bandwidth"


def of_arithmetic(operations, seconds, threads, recipe):
    """Only float32 sums are bound by the FMA peak. Integer and bfloat16 sums get their plain rate."""
    if recipe is None or any(word in recipe for word in ("+int8", "int8+act", "bf16", "+amx")):
        return f"{operations / seconds / 1e9:.0f} GOP/s"
    return f"{operations / seconds / machine.fma_peak(threads):.0%} of FMA peak"
