"""What the ranks compare, to make sure that they all run the same model."""

import zlib

from lowfp_compiler.dialects.collectives import RankedOp, WireOp
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files.mapping import raw_bytes
from lowfp_compiler.formats.stacked import members_of
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ranks.group import RankGroup

SAMPLED_ELEMENTS = 1024


def fingerprint(array: Array) -> str:
    return f"shape {list(array.shape)} and checksum {zlib.crc32(raw_bytes(array)):08x}"


def model_terms(program: Program, what: str = "graph") -> dict[str, object]:
    """Checksums of the graph and its weights, for the ranks to compare.

    Only the start of each weight is read, since a rank may never use the rest.
    """
    if program.main.all(RankedOp):
        return {}
    graph = {f"the checksum of the {what}": f"{zlib.crc32(str(program).encode()):08x}"}
    starts = {name: members_of(array)[0].flat[:SAMPLED_ELEMENTS] for name, array in program.used_weights().items()}
    return graph | {f"the start of the weight {name!r}": fingerprint(start) for name, start in starts.items()}


def check_place(program: Program, group: RankGroup) -> None:
    for op in program.module.walk():
        if isinstance(op, RankedOp) and (op.rank, op.ranks) != (group.rank, group.size):
            raise LowfpError(
                f"this IR is for rank {op.rank} of {op.ranks}, and this is rank {group.rank} of {group.size}; "
                "compile a stage before shard"
            )


def contracts(program: Program) -> dict[str, object]:
    """The wire settings of each collective. They must match on all ranks, even if the IR was edited."""
    terms: dict[str, object] = {}
    for number, op in enumerate(op for op in program.module.walk() if isinstance(op, WireOp)):
        terms |= {f"the {name} of wire {number}": value for name, value in {"op": op.name, **op.wire.terms}.items()}
    return terms
