"""Seeded inputs that a graph accepts, for when the user has none at hand."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import islice, product

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.interface import main_signature
from lowfp_compiler.errors import LowfpError, ShapeError, unknown, whole_number
from lowfp_compiler.formats import codec
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.runtime.buffers import check_room
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import check
from lowfp_compiler.shapes.spec import Role

# Sizes for a leading axis and for the others, tried in order until the graph's shape constraints hold.
CANDIDATES = ((2, 16), (1, 16), (16, 16), (1, 64), (1, 224), (2, 2), (1, 1))
SIZE_INPUT_CANDIDATES = (1, 64, 4096)
MAX_TRIES = 1000
# Peak bytes for each element: it is drawn in 64 bits, and then converted.
SEEDING_BYTES = 16


def seeded_inputs(program: Program, given: Mapping[str, int], seed: int) -> dict[str, Array]:
    signature = main_signature(program)
    for name, size in given.items():
        if name not in signature.symbols:
            raise unknown("dimension", name, signature.symbols)
        whole_number(name, size, 0)
    ports = [op for op in program.main.all(nn.InputOp) if op.named in signature.fed]
    leading = {str(op.spec.shape[0]) for op in ports if op.spec.rank}
    numbers = [op.named for op in ports if op.role == Role.SIZE]
    choices = islice(product(SIZE_INPUT_CANDIDATES, repeat=len(numbers)), MAX_TRIES)
    objection = ""
    for (first, other), chosen in product(CANDIDATES, choices):
        sizes = {name: first if name in leading else other for name in signature.symbols}
        sizes |= dict(zip(numbers, chosen, strict=True)) | dict(given) | dict.fromkeys(signature.state_symbols, 1)
        try:
            check(signature.constraints, sizes)
        except ShapeError as error:
            objection = objection or str(error)
            continue
        check_room(sum(dims.evaluate(op.spec.size, sizes) for op in ports) * SEEDING_BYTES)
        rng = np.random.default_rng(seed)
        return {op.named: _seeded(op, sizes, rng) for op in ports}
    raise LowfpError(f"{objection}. Give inputs, or sizes for: {', '.join(signature.symbols)}")


def _seeded(op: nn.InputOp, sizes: dict[str, int], rng: np.random.Generator) -> Array:
    shape, element = dims.concrete(op.spec.shape, sizes), op.spec.element
    if op.role == Role.SIZE:
        return np.array(sizes[op.named])
    if isinstance(element, Format):
        return codec.encode(np.asarray(rng.standard_normal(shape)), element, Rounding(RoundingMode.NEAREST_EVEN))
    if "mask" in op.named.lower():
        return np.ones(shape, element.storage)
    if element.is_float:
        return np.asarray(rng.standard_normal(shape)).astype(element.storage)
    stop = min(_index_limit(op, sizes), int(element.largest) + 1 if element.is_integer else 2)
    return np.asarray(rng.integers(0, stop, shape)).astype(element.storage)


def _index_limit(source: nn.TensorOp, sizes: dict[str, int]) -> int:
    """The shortest axis that these integers index directly; 2 if they index none."""
    limits, pending = [], [source]
    while pending:
        for use in pending.pop().result.uses:
            user = use.operation
            if isinstance(user, nn.GatherOp | nn.ScatterOp) and use.index == 1:
                limits.append(dims.evaluate(user.source.shape[user.axis], defaultdict(int, sizes)))
            elif isinstance(user, nn.ViewOp) or nn.is_function(user, "cast", "select"):
                pending.append(user)
    return max(1, min(limits, default=2))
