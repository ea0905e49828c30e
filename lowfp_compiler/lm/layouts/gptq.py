"""GPTQ's layout, in both of its versions."""

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.narrow import IntFormat
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.checkpoint.folder import GPTQ_FILE
from lowfp_compiler.lm.layouts.act_order import with_groups
from lowfp_compiler.lm.layouts.description import Packed
from lowfp_compiler.lm.layouts.scales import fitting_block, grid, take_scales
from lowfp_compiler.lm.layouts.settings import Settings
from lowfp_compiler.lm.layouts.stored import Matrix, StoredLayer
from lowfp_compiler.shapes.spec import BlockShape

CODES, ZERO_POINTS = Packed("qweight", "K", transposed=True), Packed("qzeros", "N", transposed=True)
# The first of each is the default.
_VERSIONS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}


def read(layer: StoredLayer) -> Matrix:
    is_v1 = checked_version(layer.settings) == "gptq"
    bits = CODES.integer_bits(layer)
    scales, block = group_scales(layer)
    # The first version subtracts a word of ones from each word of zero points. A zero point of 0 then borrows from
    # its neighbour, so the ones are added back to whole words too.
    ones = (2**32 - 1) // (2**bits - 1)
    offset = ones if is_v1 else 0
    rows, groups = grid(layer, block)
    stored = layer.read(ZERO_POINTS.name, *ZERO_POINTS.shape(bits, rows, groups))
    # Symmetric weights need no zero points, which saves the matmul work.
    is_symmetric = stored.dtype == "int32" and bool((stored.view("uint32") == (ones << (bits - 1)) - offset).all())
    element = IntFormat(bits, is_symmetric)
    codes = CODES.read(layer, element, layer.rows, layer.columns)
    zero_points = None if is_symmetric else ZERO_POINTS.read(layer, element, rows, groups, plus=offset)
    return with_groups(layer, "g_idx", Matrix(codes, scales, block, zero_points))


def group_scales(layer: StoredLayer) -> tuple[Tensor, BlockShape]:
    """They are stored as [groups, N]."""
    shape = layer.shape("scales")
    if shape[1:] != (layer.rows,):
        raise layer.unsupported("scales")
    return take_scales(layer, "scales").move_axis(-1, -2), fitting_block(layer, "scales", shape[::-1])


def checked_version(settings: Settings) -> str:
    """The version of the layout, which its writers put under several keys."""
    if settings.method is None:
        raise LowfpError(f"the checkpoint has a qweight, but no quant_method in config.json, and no {GPTQ_FILE}")
    supported = _VERSIONS.get(str(settings.method))
    if supported is None:
        raise settings.refuse("quant_method", "a qweight is read only for 'gptq' and 'awq'")
    for key in ("is_marlin_format", "rotation", "adapter"):
        if settings.table.get(key):
            raise settings.refuse(key, "quantize without it")
    keys = [key for key in ("checkpoint_format", "format", "version") if settings.table.get(key)]
    names = [str(settings.table[key]).lower() for key in keys]
    for key, name in zip(keys, names, strict=True):
        if name not in supported:
            raise settings.refuse(key, f"for {settings.method}, these are: {', '.join(supported)}")
        if name != names[0]:
            raise LowfpError(f"quantization_config's {keys[0]} is {names[0]!r}, but its {key} is {name!r}")
    return names[0] if names else supported[0]
