"""Models the bytes that a format moves: in storage, over a link, and out of flash."""

import math
import timeit
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.driver.snippets import compiled, operand_input, symbolic
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import BF16, Array, Arrays
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.rewriting import backward_slice
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.numerics.quantization import block_format_of, quantized_spec
from lowfp_compiler.passes.pipeline import has_reached
from lowfp_compiler.performance.flash import Flash, Reads
from lowfp_compiler.performance.read_order import first_reads
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Part, QuantizedSpec, Spec

# Conversion is timed on at most this many elements, and the time is extrapolated.
TIMED_ELEMENTS = 2**24
TIMED_RUNS = 5


@dataclass(frozen=True)
class WeightLayout:
    """The bytes and flash reads of one layout of the weights. `padding` includes duplicated scales."""

    name: str
    values: int
    scales: int
    padding: int
    reads: Reads

    @property
    def total(self) -> int:
        return self.values + self.scales + self.padding


@dataclass(frozen=True)
class Link:
    """The cost of sending `narrow_bytes` in place of bfloat16.

    `convert_seconds`, the time to quantize and dequantize, is measured. The other times are modelled.
    """

    wide_bytes: int
    narrow_bytes: int
    gbit_per_s: float
    convert_seconds: float

    def seconds(self, size: int) -> float:
        return 8 * size / self.gbit_per_s / 1e9

    @property
    def saved_seconds(self) -> float:
        return self.seconds(self.wide_bytes - self.narrow_bytes)

    @property
    def pays_below_gbit_per_s(self) -> float:
        return self.gbit_per_s * max(self.saved_seconds, 0) / self.convert_seconds


def _group(how: Quantizer) -> int:
    """How many values share the outermost scale."""
    return (how.block_for(1)[1] or 1) * (how.block_format.super_block if how.block_format else 1)


def link(elements: int, narrow_bytes: int, how: Quantizer, gbit_per_s: float, threads: int) -> Link:
    group = _group(how)
    rows = math.ceil(min(elements, TIMED_ELEMENTS) / group)
    inputs = {"x": np.random.default_rng(0).standard_normal((rows, group), np.float32).astype(BF16.storage)}
    there, back = compiled(_compress, how), compiled(_expand, how)
    times = timeit.repeat(lambda: back.run(there.run(inputs, threads), threads), repeat=TIMED_RUNS, number=1)
    return Link(2 * elements, narrow_bytes, gbit_per_s, min(times) * elements / (rows * group))


def _quantized(builder: Builder, how: Quantizer) -> Tensor:
    return builder.quantize(builder.input("x", (*symbolic(1), _group(how)), BF16), how, (1, how.block_for(1)[1]))


def _compress(builder: Builder, how: Quantizer) -> dict[str, Tensor]:
    return _quantized(builder, how).plain_parts()


def _expand(builder: Builder, how: Quantizer) -> dict[str, Tensor]:
    return {"x": operand_input(builder, _quantized(Builder(), how).spec).dequantize().cast(BF16)}


def of_sizes(elements: int, tile: int, how: Quantizer, flash: Flash) -> list[WeightLayout]:
    """Compares layouts of `elements` values, with no model. Each tile starts a page, and is read whole."""
    counts = np.diff([*range(0, elements, tile), elements])
    one = quantized_spec((_group(how),), how, (how.block_for(1)[1],))
    scale_bytes = sum(part.packed_bytes for name, part in one.parts.items() if name in (Part.SCALES, Part.OFFSETS))
    values, scales = -(-counts * how.element.bits // 8), -(-counts // _group(how)) * scale_bytes

    def layout(name: str, values: Array, scales: Array, *regions: Array) -> WeightLayout:
        """Each of `regions` has, for every tile, the length of one piece. Each piece starts a new page."""
        padded = -(-np.concatenate(regions) // flash.page_bytes) * flash.page_bytes
        starts = (padded.cumsum() - padded).reshape(len(regions), -1)
        reads = flash.read(flash.requests_for(starts.T.reshape(-1), np.stack(regions, 1).reshape(-1)))
        return WeightLayout(
            name, int(values.sum()), int(scales.sum()), int(padded.sum() - values.sum() - scales.sum()), reads
        )

    return [
        layout("bfloat16", 2 * counts, 0 * counts, 2 * counts),
        layout("scales beside values", values, scales, values + scales),
        layout("scales on their own pages", values, scales, values, scales),
    ]


@dataclass(frozen=True)
class MatmulWeights:
    """The type of one matmul's weights, and their `packed` size in bytes, with scales and padding.

    `compressed` is the size of their codes, with the bitmap and offsets, if their zeros are left out.
    """

    spec: Spec
    packed: int
    compressed: int

    @property
    def parts(self) -> dict[str, int]:
        dense = {name: part.packed_bytes for name, part in self.spec.parts.items()}
        return dense | {Part.CODES: self.compressed or dense[Part.CODES]}


def matmul_weights(compilation: Compilation) -> list[MatmulWeights]:
    program, found = compilation.at("plan-memory"), {}
    graphs = nn.graphs(program.module)
    for call in program.main.all(nn.CallOp):
        buffers = dict(zip(graphs[call.kernel].all(nn.InputOp), map(nn.producer, call.operands), strict=True))
        for matmul in graphs[call.kernel].all(lowfp.ScaledMatmulOp):
            steps = list(backward_slice(matmul.operands[1]))
            sources = frozenset(buffers[op] for op in steps if isinstance(op, nn.InputOp))
            if sources and all(isinstance(source, nn.WeightOp) for source in sources):
                packed = sum(dims.evaluate(source.spec.nbytes, {}) for source in sources)
                pruned = [spec for op in steps if isinstance(op, lowfp.ExpandOp) for spec in op.operand_specs]
                compressed = sum(dims.evaluate(spec.nbytes, {}) for spec in pruned)
                found[sources] = MatmulWeights(matmul.operand_specs[1], packed, compressed)
    return list(found.values())


def of_model(compilation: Compilation, inputs: Arrays, flash: Flash) -> list[WeightLayout]:
    """Compares a model's weights in panels and in pages.

    Byte counts cover the matmuls' weights only. Flash reads cover every weight that one call touches.
    """
    if has_reached(compilation.program, "pack-weights"):
        raise LowfpError("this IR has its weights packed already; give an earlier stage")
    layouts = []
    for name, page_bytes in (("panels", None), ("pages", flash.page_bytes)):
        variant = Compilation(
            compilation.program, replace(compilation.options, page_bytes=page_bytes), compilation.threads
        )
        weights = matmul_weights(variant)
        parts = sum((Counter(each.parts) for each in weights), Counter[str]())
        values, padding = parts[Part.CODES], sum(each.packed for each in weights) - parts.total()
        reads = flash.read(first_reads(variant, inputs, flash.request_bytes))
        layouts.append(WeightLayout(name, values, parts.total() - values, padding, reads))
    return layouts


def model_link(compilation: Compilation, layout: WeightLayout, gbit_per_s: float) -> Link | None:
    """The link cost of a model's weights, or None if none is quantized.

    Conversion is timed in their most common format.
    """
    specs = [each.spec for each in matmul_weights(compilation)]
    sizes: Counter[Quantizer] = Counter()
    for spec in specs:
        if isinstance(spec, QuantizedSpec) and spec.scale:
            group = spec.block[-2] or dims.evaluate(spec.shape[-2], {})
            named = block_format_of(spec, -2) if spec.has_levels else None
            how = Quantizer(named) if named else Quantizer(spec.element, (1, group), spec.scale.name)
            sizes[how] += dims.evaluate(spec.size, {})
    if not sizes:
        return None
    elements = sum(dims.evaluate(spec.size, {}) for spec in specs)
    return link(elements, layout.total, sizes.most_common()[0][0], gbit_per_s, compilation.threads)
