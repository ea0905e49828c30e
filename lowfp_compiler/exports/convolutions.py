"""Finds the ordinary convolutions in the regions of `nn.conv`, which other tools have an op for."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.rewriting import dissolve, tidy
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Part, QuantizedSpec, Spec


class Convolution(NamedTuple):
    """`x` is channels-last and padded with zeros. `weights` are [K, N] or [groups, K, N / groups]; K runs over the taps
    and then the channels. Either may be quantized."""

    x: Tensor
    weights: Tensor
    slides: list[nn.Slide]
    groups: int

    @property
    def result(self) -> Spec:
        places = map(nn.Slide.places, self.slides, self.x.shape[1:])
        return Spec((self.x.shape[0], *places, self.groups * self.weights.shape[-1]), F32)


def rewrite_convolutions(graph: nn.GraphOp, convolve: Callable[[Convolution], Tensor | None]) -> list[str]:
    """Replaces what `convolve` takes, and spells the rest out in views and matmuls.

    A transposed convolution is an ordinary one for each set of its phases, and views that interleave those. Returns
    the layers that are no ordinary convolution, since they round each window in its own way.
    """
    builder, spelled_out = Builder(graph), []
    for conv in graph.all(nn.ConvOp):
        for matmul in [step for step in conv.steps if isinstance(step, lowfp.ScaledMatmulOp)]:
            builder.move_to(matmul)
            if matmul.accumulator.is_modelled or matmul.spec.element is not F32 or matmul.has_start:
                continue
            left, weights = builder.operands(matmul)
            if not (found := _before_windows(left)):
                spelled_out.append(matmul.at)
            elif (y := convolve(Convolution(found[0], weights, found[1], conv.groups))) is not None:
                _replace(conv, matmul, y)
    dissolve(graph.all(nn.ConvOp))
    tidy(graph)
    return list(dict.fromkeys(spelled_out))


def _replace(conv: nn.ConvOp, matmul: lowfp.ScaledMatmulOp, y: Tensor) -> None:
    rest = conv.steps[conv.steps.index(matmul) + 1 :]
    if not conv.transposed and all(step.has_trait(nn.Rearranges) for step in rest):
        conv.yields[0].operands[0] = y.reshape(*conv.spec.shape).value
        return
    if conv.groups > 1:
        y = y.reshape(dims.product(y.shape[:-1]), conv.groups, matmul.spec.shape[-1]).move_axis(1, 0)
    matmul.result.replace_all_uses_with(y.reshape(*matmul.spec.shape).value)


def _before_windows(rows: Tensor) -> tuple[Tensor, list[nn.Slide]] | None:
    """The tensor whose windows these rows are, with any rounding that treats all elements alike done on it instead."""
    op, builder = rows.op, rows.builder
    if isinstance(op, nn.PatchesOp):
        x, fill = rows.operands
        # Codes are padded with the one that stands for zero.
        pads_zeros = not x.is_float or (isinstance(fill.op, nn.ConstantOp) and fill.op.value == 0)
        return (x, op.inside(nn.ConvOp).window_slides) if pads_zeros else None
    if not op.operands or getattr(op, "key", None) or not (found := _before_windows(rows.operands[0])):
        return None
    x, slides = found
    if isinstance(op, nn.ReshapeOp):
        return found
    if isinstance(op, nn.SliceOp):
        axis = op.axis - (rows.rank - 1 - len(slides))
        size, slide = dims.evaluate(op.new_size, {}), slides[axis]
        fewer = slide._replace(
            size=size, before=slide.before - op.start, after=slide.after - (slide.size - size - op.start)
        )
        return x, [*slides[:axis], fewer, *slides[axis + 1 :]]
    if isinstance(op, lowfp.EncodeOp | lowfp.DecodeOp | lowfp.DequantizeOp) or nn.is_function(op, "cast"):
        return builder.like(op, x, spec=Spec(x.shape, rows.element)), slides
    is_given = isinstance(op, lowfp.AssembleOp) or (isinstance(op, lowfp.QuantizeOp) and Part.SCALES in op.given)
    if is_given and dims.product((spec := rows.quantized).grid) == 1 and not (spec.has_levels or spec.global_scale):
        parts = [part.reshape(*(1,) * x.rank) for part in rows.operands[1:]]
        return builder.like(op, x, *parts, spec=replace(spec, shape=x.shape, block=(None,) * x.rank)), slides
    return None


def as_floats(x: Tensor) -> Tensor:
    return x.dequantize() if isinstance(x.spec, QuantizedSpec) else x.widened()
