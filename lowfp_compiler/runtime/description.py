"""Describes a compiled graph to the runtime, which is the same code for every model.

The description is constant bytes. Each field of a record is one word. That of a text or a list is the distance to its
content, so the bytes may lie anywhere; a list starts with its length.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowfp_compiler.shapes import reals

# Sizes saturate at this, so that none wraps around to a small one.
HUGE = 2**62
# What a step can do. Those of `reals` work on the bits of float64 values, which `f64` and `int` convert.
ACTIONS = (
    "constant",
    "add",
    "mul",
    "div",
    "min",
    "max",
    "f64",
    "int",
    "real f32",
    *(f"real {x}" for x in reals.FUNCTIONS),
)
NONE = -1
# The number of a value in a workspace. The symbols come first, and then the result of each step.
Value = int


class SizeStep(NamedTuple):
    action: int
    left: Value
    right: Value
    constant: int = 0


class Phrase(NamedTuple):
    """A piece of an error's message: a text, and then any value."""

    text: str
    value: Value = NONE


class SizeCheck(NamedTuple):
    """`left` must be at least `right`, or equal it. A failure gives the `status` and the `message`."""

    left: Value
    right: Value
    is_equality: int
    status: int
    message: list[Phrase]


class SymbolSource(NamedTuple):
    """An axis of an input, or with NONE the input's own value."""

    symbol: Value
    input: int
    axis: int


class Axis(NamedTuple):
    size: Value
    fixed_size: int
    text: str


class PortFacts(NamedTuple):
    """An output that is a state `replaces` an input. A state starts as the weights at `initial`, or else as zeros."""

    name: str
    label: str
    type: str
    element_bytes: int
    role: int
    axes: list[Axis]
    bytes: Value
    shape_text: str
    known_sizes: list[Phrase]
    replaces: int = NONE
    is_in_place: int = 0
    initial: int = NONE


class Buffer(NamedTuple):
    """Memory of the workspace, and the word of the frame that points to it. Each thread has its own scratch."""

    word: int
    bytes: Value


class KernelCheck(NamedTuple):
    step: int
    number: int
    layer: str
    nan_message: str


class CallDescription(NamedTuple):
    """`checks` has a list for the start of a call, and one for each checkpoint. Fields in `_at` count words."""

    given_symbols: int
    found_symbols: int
    sources: list[SymbolSource]
    start_values: list[int]
    inputs: list[PortFacts]
    outputs: list[PortFacts]
    ranges: list[SizeCheck]
    checks: list[list[SizeCheck]]
    buffers: list[Buffer]
    scratch: Value
    touched_bytes: Value
    work: Value
    kernel_checks: list[KernelCheck]
    steps: list[SizeStep]
    tensor_words: int
    inputs_at: int
    outputs_at: int
    callback_at: int
    values_at: int
    buffers_at: int
    workspace_words: int


def serialized(description: CallDescription) -> bytes:
    content = bytearray()
    texts: dict[str, int] = {}

    def append(fields: Sequence[Any]) -> int:
        start = len(content)
        content.extend(bytes(8 * len(fields)))
        words = [x if isinstance(x, int) else place(x) - (start + 8 * number) for number, x in enumerate(fields)]
        struct.pack_into(f"<{len(words)}q", content, start, *words)
        return start

    def place(item: str | list[Any]) -> int:
        if isinstance(item, list):
            return append([len(item), *(x for row in item for x in (row if isinstance(row, tuple) else [row]))])
        if item not in texts:
            texts[item], encoded = len(content), item.encode(errors="replace")
            content.extend(encoded + bytes(8 - len(encoded) % 8))
        return texts[item]

    append(description)
    return bytes(content)
