"""The wire contract: how values travel between ranks."""

from dataclasses import asdict, dataclass, fields
from typing import Any, TypeAlias

from lowfp_compiler.errors import LowfpError, choose, whole_number
from lowfp_compiler.formats.catalog import find_format
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.scaling import BLOCK_FORMATS
from lowfp_compiler.formats.wide import Wide
from lowfp_compiler.recipes.recipe import HALF_FLOATS, Quantizer

FULL = "full"


@dataclass(frozen=True)
class Wire:
    """`format` is `full`, `bf16`, `f16`, or a format of 8 bits with a scale for each `block` values of a row.

    With `scales="own"` each block carries its scale. With `"shared"` the ranks agree on the scales first.
    """

    format: str | Format = FULL
    block: int = 128
    scale_type: str = "bf16"
    saturate: bool = True
    scales: str = "own"

    def __post_init__(self) -> None:
        name = str(self.format).strip().lower()
        if name in (FULL, "f32", "float32", *HALF_FLOATS):
            object.__setattr__(self, "format", HALF_FLOATS[name].name if name in HALF_FLOATS else FULL)
            if chosen := [f.name for f in fields(self)[1:] if getattr(self, f.name) != f.default]:
                raise LowfpError(f"a {name} wire has no scales, so it takes no {', '.join(chosen)}")
            return
        format = None if name in BLOCK_FORMATS else find_format(self.format)
        if format is None or format.bits != 8 or format.lowest >= 0:
            raise LowfpError(f"a wire is full, bf16, f16 or a signed format of 8 bits; not {format or name}")
        object.__setattr__(self, "format", format.name)
        object.__setattr__(self, "block", whole_number("a wire's block", self.block, 1, 2**20))
        object.__setattr__(self, "scale_type", self.quantizer.scale_element.name)
        object.__setattr__(self, "scales", choose("kind of scales", self.scales, ("own", "shared")))

    @property
    def half(self) -> Wide | None:
        """The 16-bit type, if values travel in one."""
        return HALF_FLOATS.get(str(self.format))

    @property
    def is_scaled(self) -> bool:
        """Whether values travel as codes and scales."""
        return self.format != FULL and not self.half

    @property
    def quantizer(self) -> Quantizer:
        """How a scaled wire rounds."""
        return Quantizer(self.format, (1, self.block), self.scale_type, saturate=self.saturate)

    @property
    def scale_bytes(self) -> int:
        """The size of one scale."""
        return self.quantizer.scale_element.storage.itemsize

    @property
    def terms(self) -> dict[str, Any]:
        """The fields that apply."""
        return asdict(self) if self.is_scaled else {"format": self.format}

    def __str__(self) -> str:
        return ",".join(f"{name}={value}".lower() for name, value in self.terms.items()).removeprefix("format=")


WireLike: TypeAlias = Wire | Format | str | None


def find_wire(wire: WireLike) -> Wire:
    """Text is a format, and then any other fields: `e4m3,block=64,scales=shared`."""
    if not isinstance(wire, str):
        return wire if isinstance(wire, Wire) else Wire(FULL if wire is None else wire)
    format, *pairs = wire.split(",")
    names = [field.name.replace("_", "-") for field in fields(Wire)[1:]]
    settings: dict[str, Any] = {}
    for name, _, text in (pair.lower().partition("=") for pair in pairs):
        word = text.strip()
        value = int(word) if word.isdecimal() else {"true": True, "false": False}.get(word, word)
        settings[choose("setting of a wire", name, names).replace("-", "_")] = value
    return Wire(format, **settings)
