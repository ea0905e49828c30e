"""GGUF's blocks. A layer's part is named for its type, as in `weight_q4_k`, and is [N, blocks, bytes]."""

from lowfp_compiler.files.mapping import in_pieces
from lowfp_compiler.formats.block_types import TYPES
from lowfp_compiler.formats.finite import check_values
from lowfp_compiler.formats.wide import F16
from lowfp_compiler.ir.block_types import from_blocks
from lowfp_compiler.lm.layouts.stored import Matrix, StoredLayer
from lowfp_compiler.shapes.spec import Part


def read(name: str, layer: StoredLayer) -> Matrix:
    kind, part = TYPES[name], f"weight_{name}"
    if layer.array(part).dtype != "uint8" or layer.columns % kind.weights:
        raise layer.unsupported(part)
    shape = layer.rows, layer.columns // kind.weights, kind.size
    # Other layouts have their scales as tensors, which `check-weights` looks through.
    blocks = layer.read(part, *shape).reshape(-1, kind.size)
    for start in kind.float_starts:
        check_values(
            f"a scale of {layer.label(part)!r}",
            in_pieces(blocks[:, start : start + 2].view(F16.storage)),
            F16,
            finite=True,
        )
    weights = from_blocks(layer.take(part, *shape), kind)
    parts = weights.parts()
    return Matrix(parts.codes, parts.scales, weights.quantized.block[-2:], offsets=parts.get(Part.OFFSETS))
