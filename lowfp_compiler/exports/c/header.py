"""The C header of a built model."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from string import Template

from lowfp_compiler.runtime.abi import MAX_RANK, MESSAGE_BYTES, Status
from lowfp_compiler.runtime.signature import Port, Signature
from lowfp_compiler.shapes.spec import Role

MARKER = "/* Written by lowfp build."
_STATUSES = {
    Status.OK: "",
    Status.BAD_ARGUMENT: "a null pointer, a wrong count, or a buffer that is too small",
    Status.WRONG_SHAPE: "an input has another shape than its port",
    Status.UNSUPPORTED_SIZE: "a layer cannot take these sizes",
    Status.BAD_DATA: "the values are at fault, such as an index that is out of range",
    Status.NO_MEMORY: "",
    Status.NO_THREADS: "",
    Status.BAD_WEIGHTS: "the file is missing, damaged, or of another build",
    Status.WRONG_CPU: "",
}
_ROLES = {
    Role.DATA: "",
    Role.SIZE: "one int64_t, which gives the size of its name a value",
    Role.STATE: "carried from call to call, such as a KV cache",
    Role.SEED: "one uint64_t, from which the call's random numbers follow",
    Role.OVERFLOWS: "counts the sums of a layer that overflowed a fixed-point accumulator",
}


def header_text(name: str, signature: Signature, target: str) -> str:
    prefix = name.upper()
    return Template(Path(__file__).with_name("header.h.in").read_text()).substitute(
        marker=MARKER,
        name=name,
        NAME=prefix,
        target=target,
        max_rank=MAX_RANK,
        message_bytes=MESSAGE_BYTES,
        statuses=_enum([(f"LOWFP_{status.name}", status, note) for status, note in _STATUSES.items()]),
        roles=_enum([(f"LOWFP_{role.name}", number, _ROLES[role]) for number, role in enumerate(Role)]),
        ports=_enum([*_ports(f"{prefix}_INPUT", signature.inputs), *_ports(f"{prefix}_OUTPUT", signature.outputs)]),
    )


def _enum(rows: Sequence[tuple[str, int, str]]) -> str:
    return "\n".join(f"    {name} = {int(value)}," + (f" /* {note} */" if note else "") for name, value, note in rows)


def _ports(prefix: str, ports: Sequence[Port]) -> Iterator[tuple[str, int, str]]:
    taken = set[str]()
    for number, port in enumerate(ports):
        if port.role != Role.STATE:
            constant = f"{prefix}_{re.sub('[^A-Z0-9]+', '_', port.name.upper()).strip('_')}".rstrip("_")
            while constant in taken:
                constant += f"_{number}"
            taken.add(constant)
            # A name may hold anything, such as the end of a comment.
            yield constant, number, re.sub(r"[^\w .,:+*()\[\]-]", "_", str(port), flags=re.ASCII)
    yield f"{prefix}S", len(ports), ""
