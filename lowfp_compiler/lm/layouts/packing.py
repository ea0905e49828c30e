"""Takes apart integers that hold several codes each, with ops that the compiler runs once."""

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.narrow import IntFormat
from lowfp_compiler.formats.wide import U32
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.layouts.stored import StoredLayer

WIDTHS = (2, 4, 8)


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def code_bits(layer: StoredLayer, part: str, axis: int) -> int:
    """The width of the codes in a part whose `axis` packs K. The shape tells, since layers may differ in width."""
    declared, shape = layer.settings.integer_bits, layer.shape(part)
    for bits in declared:
        if bits not in WIDTHS:
            raise LowfpError(f"packed weights of {bits!r} bits are not supported; those of 2, 4 and 8 bits are")
    fitting = [bits for bits in WIDTHS if len(shape) == 2 and word_count(layer.columns, bits) == shape[axis]]
    fitting = [bits for bits in fitting if bits in declared or not declared]
    if len(fitting) != 1:
        raise layer.unsupported(part)
    return fitting[0]


def words(layer: StoredLayer, part: str, *shape: int) -> Tensor:
    _check_words(layer, part)
    return layer.take(part, *shape).bitcast(U32)


def word_bytes(layer: StoredLayer, part: str, *shape: int) -> Tensor:
    """The words as four bytes each. Where they run along K, panels are packed faster from bytes."""
    _check_words(layer, part)
    return layer.take_bytes(part, *shape)


def _check_words(layer: StoredLayer, part: str) -> None:
    if layer.array(part).dtype not in ("int32", "uint32"):
        raise layer.unsupported(part)


def unsigned(codes: Tensor, bits: int) -> Tensor:
    return codes.bitcast(IntFormat(bits, False))


def centred(codes: Tensor, bits: int) -> Tensor:
    """Unsigned codes less half their range. Flipping the top bit gives that in two's complement."""
    return (codes ^ (1 << (bits - 1))).bitcast(IntFormat(bits, True))


def swapped(part: Tensor) -> Tensor:
    return part.move_axis(-1, -2)
