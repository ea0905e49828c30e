"""What a recipe does to each tensor that it quantizes, counted in compiled runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.driver.probe import Probe
from lowfp_compiler.formats.catalog import HIF8
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F32, F64, I32, U8, U16, Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import constant_values
from lowfp_compiler.ir.subgraph import Summary
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.health import RANGE_EVENTS, range_counts
from lowfp_compiler.numerics.narrow_forms import narrowest
from lowfp_compiler.numerics.quantization import scaled
from lowfp_compiler.progress import progress
from lowfp_compiler.recipes.recipe import Quantizer, Recipe
from lowfp_compiler.shapes.spec import QuantizedSpec
from lowfp_compiler.tuning.layer_times import median_seconds
from lowfp_compiler.tuning.subject import ModelUnderTest
from lowfp_compiler.verify.distance import Predictions

# Magnitudes after scaling are counted in 256 bins, from 2^LEAST_EXPONENT up. The first also takes all below it.
BINS_PER_BINADE = 4
LEAST_EXPONENT = -40
REMEDIES = {
    "saturated": "saturate: use dynamic scales, a larger margin, or more varied calibration inputs",
    "flushed": "flush to zero: use smaller blocks, smoothing, or a format with more range",
    "denormal": "are denormal: use smaller blocks, smoothing, or a format with more range",
}
LOW_SNR_DB = 15
DOT_CLASSES = {"0000": "zero or denormal", "0001": "0", "001": "±1", "01": "±2 to 3", "10": "±4 to 7", "11": "±8 to 15"}


@dataclass(frozen=True)
class TensorHealth:
    layer: str
    role: str
    format: str
    snr_db: float
    saturated: float
    flushed: float
    denormal: float
    warnings: dict[str, str]


@dataclass(frozen=True)
class RecipeReport:
    """The measurements of one recipe.

    For each format and role, `counts` has how often each bin of magnitudes (rows) became each code (columns).
    `full_products` is the fraction of HiF8 products whose operands both have four significant bits.
    A language model has `predictions`: its perplexity, and its top-1 agreement with the model as written.
    `error_shares` estimates how much of the error each layer causes, the largest first.
    """

    name: str
    error: float
    weight_bytes: int
    seconds: float
    tensors: list[TensorHealth]
    full_products: float | None
    counts: dict[tuple[Format, str], Array] = field(repr=False)
    compilation: Compilation = field(repr=False)
    predictions: dict[str, float] = field(default_factory=dict)
    error_shares: dict[str, float] = field(default_factory=dict)

    @property
    def dot_classes(self) -> dict[str, dict[str, float]]:
        """For each role, the share of HiF8 values with each dot field."""
        by_role = {role: counts.sum(0) for (format, role), counts in self.counts.items() if format == HIF8}
        members = {dot: [f"{code:08b}".startswith(dot, 1) for code in range(256)] for dot in DOT_CLASSES}
        return {
            role: {dot: float(codes[is_in].sum() / max(codes.sum(), 1)) for dot, is_in in members.items()}
            for role, codes in by_role.items()
        }

    @property
    def summary(self) -> dict[str, Any]:
        return {
            "recipe": self.name,
            "error": self.error,
            **self.predictions,
            "weight_mb": self.weight_bytes / 1e6,
            "ms": 1e3 * self.seconds,
            "lowest_snr_db": min((tensor.snr_db for tensor in self.tensors), default=None),
            "warnings": sum(bool(tensor.warnings) for tensor in self.tensors),
        }


def survey(subject: ModelUnderTest, recipes: Mapping[str, Recipe]) -> list[RecipeReport]:
    compilations = {name: subject.compile(recipe) for name, recipe in recipes.items()}
    executables = {name: compilations[name].executable for name in progress(compilations, "compiling recipes")}
    seconds = median_seconds(executables, subject.feeds[0], subject.threads)
    surveys = []
    for name in progress(compilations, "surveying"):
        program, executable = compilations[name].at("apply-recipe"), executables[name]
        compared = subject.compare(executable)
        predictions = compared.figures if isinstance(compared, Predictions) else {}
        figures = compared.error, executable.weights.nbytes, seconds[name]
        tensors, counts = _tensors(subject, program)
        full_products = _full_products(subject, program)
        surveys.append(RecipeReport(name, *figures, tensors, full_products, counts, compilations[name], predictions))
    return surveys


def _totals(
    subject: ModelUnderTest,
    program: Program,
    values: Sequence[SSAValue],
    summary: Summary,
    count: Callable[[Array], Array] = np.asarray,
) -> dict[SSAValue, Array]:
    """Sums `count(summary(value))` over the feeds, for each value. A constant is counted once."""
    if not values:
        return {}
    probe = Probe(program, values, subject.threads, summary)
    totals = {value: count(array) for value, array in probe.constants.items()}
    varying = [value for value in values if value not in totals]
    for found in map(probe, subject.feeds if varying else ()):
        totals |= {value: totals.get(value, 0) + count(found[value]) for value in varying}
    return totals


def _tensors(subject: ModelUnderTest, program: Program) -> tuple[list[TensorHealth], dict[tuple[Format, str], Array]]:
    ops = [op for op in program.main.all(lowfp.QuantizeOp) if op.spec.size != 1]
    values, constant = [op.result for op in ops], constant_values(program.main)
    sums = _totals(subject, program, values, Summary(_sums, "add"))
    pairs = _totals(
        subject, program, values, Summary(_bin_and_code), lambda x: np.bincount(x.reshape(-1), minlength=2**16)
    )
    tensors, counts = [], dict[tuple[Format, str], Array]()
    for op in ops:
        format, role = lowfp.quantized(op, op.spec).element, "weights" if op.result in constant else "activations"
        size, signal, noise, *lost = map(float, sums[op.result])
        shares = {name: count / max(size, 1) for name, count in zip(RANGE_EVENTS, lost, strict=True)}
        snr_db = _snr_db(signal, noise)
        warnings = _warnings(op, shares, snr_db)
        tensors.append(TensorHealth(op.at, role, format.name, snr_db, **shares, warnings=warnings))
        counts[format, role] = counts.get((format, role), 0) + pairs[op.result].reshape(256, 256)
    return tensors, counts


def _warnings(op: lowfp.QuantizeOp, shares: Mapping[str, float], snr_db: float) -> dict[str, str]:
    """Only for shares above what well-behaved data has in the same format."""
    format = lowfp.quantized(op, op.spec).element
    limits = {
        # A dynamic scale is rounded, so the largest value of each block may saturate by a little.
        "saturated": 0.001 if op.given else 0.1,
        # Normal data spans about four standard deviations, so a format with little range always loses its least values.
        "flushed": max(0.05, 4 * format.smallest / format.largest),
        "denormal": max(0.05, 4 * format.smallest_normal / format.largest),
    }
    found = {
        name: f"over {limit:.1%} of the values {REMEDIES[name]}"
        for name, limit in limits.items()
        if shares[name] > limit
    }
    is_noisy = not snr_db >= LOW_SNR_DB
    return found | ({"snr_db": f"the SNR is under {LOW_SNR_DB} dB: give the layer more bits"} if is_noisy else {})


def _snr_db(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    # The ratio is NaN if a value overflowed.
    return 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


def _sums(q: Tensor) -> Tensor:
    builder, x = q.builder, q.operands[0].cast(F64)
    noise = q.dequantize().cast(F64) - x
    sums = [builder.constant(x.spec.size, F64), (x * x).sum(), (noise * noise).sum()]
    return builder.concat([*(each.reshape(1) for each in sums), range_counts(q).cast(F64)], 0)


def _bin_and_code(q: Tensor) -> Tensor:
    assert isinstance(q.op, lowfp.QuantizeOp)
    bits = abs(scaled(q.builder, q.op)[0].cast(F32)).bitcast(I32)
    bins = (bits / (2**F32.mantissa_bits // BINS_PER_BINADE) - (127 + LEAST_EXPONENT) * BINS_PER_BINADE).clamp(0, 255)
    pairs: Tensor = bins.cast(U16) << 8 | q.parts().codes.bitcast(U8).cast(U16)
    return pairs


def _is_hif8(x: Tensor) -> bool:
    return isinstance(x.spec, QuantizedSpec) and x.element == HIF8


def _full_products(subject: ModelUnderTest, program: Program) -> float | None:
    def has_hif8(op: nn.MatmulOp) -> bool:
        sources = [nn.producer(operand) for operand in op.operands]
        return any(isinstance(source, lowfp.DequantizeOp) and source.source.element == HIF8 for source in sources)

    products = [op.result for op in program.main.all(nn.MatmulOp) if has_hif8(op)]
    full, total = sum(_totals(subject, program, products, Summary(_count_full_products, "add")).values(), np.zeros(2))
    return float(full / total) if total else None


def _count_full_products(product: Tensor) -> Tensor:
    """Counts the scalar products whose HiF8 operands both have four significant bits, and all the products.

    An operand that is not HiF8 is first rounded as the `hif8+act` preset would round it.
    """
    builder, counts, experts = product.builder, [], product.operands[2:]
    for side, operand in enumerate(product.operands[:2]):
        q = narrowest(operand)
        if not _is_hif8(q):
            block = tuple(None if axis == operand.rank - 1 - side else 1 for axis in range(operand.rank))
            q = builder.quantize(operand, Quantizer(HIF8), block)
        magnitude = abs(q.parts().codes.cast(F32))
        is_full = ((magnitude >= 2.0**-3) & (magnitude < 2.0**4)).cast(F64)
        counts.append(is_full if experts and not side else is_full.sum(side - 2))
    full = counts[0].routed_matmul(counts[1], *experts) if experts else counts[0] @ counts[1]
    total = builder.constant(product.spec.size * product.operands[0].shape[-1], F64)
    return builder.concat([full.sum().reshape(1), total.reshape(1)], 0)
