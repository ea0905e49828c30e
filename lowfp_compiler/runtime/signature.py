"""A graph's inputs, outputs and shape constraints: what the runtime checks a call against, without the IR."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowfp_compiler.errors import LowfpError, unknown
from lowfp_compiler.formats.arrays import as_elements
from lowfp_compiler.formats.catalog import dtype_of, find_element
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.locks import cached_property
from lowfp_compiler.runtime.buffers import zeros
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.constraints import (
    Checks,
    check,
    checks_from_json,
    checks_to_json,
    known_sizes,
)
from lowfp_compiler.shapes.spec import Role, Spec


@dataclass(frozen=True)
class Port:
    name: str
    spec: Spec
    role: Role = Role.DATA
    window: int | None = None

    @cached_property
    def label(self) -> str:
        return f"input {self.name!r}"

    def __str__(self) -> str:
        return f"{self.name}: {dtype_of(self.spec.element)}{list(self.spec.shape)}"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    symbols: tuple[str, ...]
    constraints: Checks

    @cached_property
    def fed(self) -> dict[str, Port]:
        """The inputs that the caller provides."""
        return {port.name: port for port in self.inputs if port.role not in (Role.STATE, Role.SEED)}

    @cached_property
    def state_symbols(self) -> frozenset[str]:
        """The sizes that only states carry, such as a decoder's number of sequences. Each is 1 until one is given."""
        fed = dims.symbols(*(size for port in self.fed.values() for size in port.spec.shape))
        return frozenset(self.symbols) - fed - {port.name for port in self.inputs if port.role == Role.SIZE}

    @cached_property
    def shown(self) -> dict[str, np.dtype[Any]] | None:
        """The dtype of each output that users see. None if they see every output in its storage dtype."""
        shown = {port.name: dtype_of(port.spec.element) for port in self.outputs if port.role == Role.DATA}
        return None if shown == {port.name: port.spec.element.storage for port in self.outputs} else shown

    def for_users(self, outputs: dict[str, Array]) -> dict[str, Array]:
        """Drops the state outputs, and views narrow formats as their ml_dtypes types."""
        shown = self.shown
        return outputs if shown is None else {name: outputs[name].view(dtype) for name, dtype in shown.items()}

    def accept(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        return accept(self.fed, feeds)

    def with_seed(
        self, arrays: dict[str, Array], seed: int | None, gather: Callable[[int], list[int]]
    ) -> dict[str, Array]:
        """Adds the seed of the call's random numbers, if it draws any. By default rank 0 picks one for all."""
        for port in self.inputs:
            if port.role == Role.SEED:
                return arrays | {
                    port.name: np.array(gather(secrets.randbits(64))[0] if seed is None else seed, np.uint64)
                }
        return arrays

    def with_state(self, arrays: Mapping[str, Array], state: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Adds the state inputs to the caller's `arrays`. A state that is not in `state` starts as zeros."""
        inputs = {**(state or {}), **arrays}
        missing = [port for port in self.inputs if port.name not in inputs]
        sizes = self.sizes(inputs) if missing else {}
        inputs |= {p.name: zeros(dims.concrete(p.spec.shape, sizes), p.spec.element.storage) for p in missing}
        return inputs

    def sizes(self, arrays: Mapping[str, Array]) -> dict[str, int]:
        """Infers each symbol's value from the inputs, and checks their shapes and every constraint."""
        given = [port for port in self.inputs if port.name in arrays]
        sizes = {p.name: int(arrays[p.name].item()) for p in given if p.role == Role.SIZE and arrays[p.name].size == 1}
        # Check each distinct pair of shapes once: a decoder has many caches of one shape.
        ports = {(port.spec.shape, arrays[port.name].shape): port for port in reversed(given)}
        for declared, actual in reversed(ports):
            for size, length in zip(declared, actual, strict=False):
                if isinstance(size, dims.Expr) and size.text in self.symbols:
                    sizes.setdefault(size.text, length)
        sizes = dict.fromkeys(self.state_symbols, 1) | sizes
        for (declared, actual), port in reversed(ports.items()):
            if not dims.symbols(*declared) <= sizes.keys() or dims.concrete(declared, sizes) != actual:
                context = known_sizes(declared, sizes) if len(actual) == len(declared) else ""
                raise LowfpError(f"{port.label} must have shape {list(declared)}{context}, not {list(actual)}")
        for name in self.symbols:
            if not 0 <= sizes.get(name, -1) < dims.SIZE_LIMIT:
                raise LowfpError(f"the size {name} needs a value from 0 to 2^40, not {sizes.get(name)}")
        check(self.constraints, sizes)
        return sizes

    def to_json(self) -> dict[str, Any]:
        def ports(listed: Sequence[Port]) -> list[Any]:
            return [[p.name, list(map(str, p.spec.shape)), str(p.spec.element), p.role, p.window] for p in listed]

        inputs, outputs = ports(self.inputs), ports(self.outputs)
        constraints = checks_to_json(self.constraints)
        return {"inputs": inputs, "outputs": outputs, "symbols": self.symbols, "constraints": constraints}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Signature":
        def port(name: str, shape: list[str], element: str, role: str, window: int | None) -> Port:
            return Port(name, Spec(tuple(map(dims.parse, shape)), find_element(element)), Role(role), window)

        inputs, outputs = (tuple(port(*each) for each in data[side]) for side in ("inputs", "outputs"))
        return cls(inputs, outputs, tuple(data["symbols"]), checks_from_json(data["constraints"]))


def accept(ports: Mapping[str, Port], feeds: Mapping[str, Any]) -> dict[str, Array]:
    """The feeds as contiguous arrays of the right types. Shapes are checked by `Signature.sizes`."""
    if type(feeds) is not dict or feeds.keys() != ports.keys():
        _check_names(ports, feeds)
    return {name: as_elements(port.label, feeds[name], port.spec.element) for name, port in ports.items()}


def _check_names(ports: Mapping[str, Port], feeds: Mapping[str, Any]) -> None:
    if not isinstance(feeds, Mapping):
        raise LowfpError(f"inputs come as a dict by name ({', '.join(ports)}), not as {type(feeds).__name__}")
    for name in feeds:
        if name not in ports:
            raise unknown("input", name, ports)
    for name in ports:
        if name not in feeds:
            raise LowfpError(f"input {name!r} is missing; the model takes {'; '.join(map(str, ports.values()))}")
