"""Makes the description of a compiled graph: its sizes as steps of arithmetic, and its checks with their messages."""

import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from lowfp_compiler.errors import ShapeError, unstorable_nan
from lowfp_compiler.formats.catalog import dtype_of
from lowfp_compiler.formats.wide import Wide
from lowfp_compiler.runtime.abi import MAX_RANK, Frame, Status, TensorWord, Workspace
from lowfp_compiler.runtime.description import (
    ACTIONS,
    HUGE,
    NONE,
    Axis,
    Buffer,
    CallDescription,
    KernelCheck,
    Phrase,
    PortFacts,
    SizeCheck,
    SizeStep,
    SymbolSource,
    Value,
)
from lowfp_compiler.runtime.interface import CallInterface, FoundSizes
from lowfp_compiler.runtime.signature import Port
from lowfp_compiler.shapes import dims, reals
from lowfp_compiler.shapes.constraints import Checks
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Role

# For each state that does not start as zeros: its offset in the weights, and its shape.
InitialStates = Mapping[str, tuple[int, tuple[int, ...]]]


class _Sizes:
    """Turns dims into steps. Equal parts share one."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self.symbols = {name: number for number, name in enumerate(symbols)}
        self.steps: dict[SizeStep, Value] = {}
        self._known: dict[Dim, Value] = {}

    def _step(self, action: str, left: Value = 0, right: Value = 0, constant: int = 0) -> Value:
        step = SizeStep(ACTIONS.index(action), left, right, constant)
        return self.steps.setdefault(step, len(self.symbols) + len(self.steps))

    def __call__(self, dim: Dim) -> Value:
        if isinstance(dim, int):
            return self._step("constant", constant=max(-HUGE, min(dim, HUGE)))
        if dim not in self._known:
            self._known[dim] = dims.fold(dim, self._atom, self, self._combine)
        return self._known[dim]

    def product(self, sizes: Sequence[Dim]) -> Value:
        return self._combine("mul", list(map(self, sizes)))

    def _combine(self, action: str, values: list[Value]) -> Value:
        return reduce(lambda left, right: self._step(action, left, right), values)

    def _atom(self, atom: dims.Atom) -> Value:
        if atom.formula:
            return self._step("int", reals.fold(atom.formula, self._real, lambda f, *xs: self._step(f"real {f}", *xs)))
        return self._step(atom.function, *map(self, atom.arguments)) if atom.function else self.symbols[atom.text]

    def _real(self, leaf: float | Dim) -> Value:
        if isinstance(leaf, float):
            return self._step("constant", constant=struct.unpack("q", struct.pack("d", leaf))[0])
        return self._step("f64", self(leaf))

    def known(self, involved: Sequence[Dim]) -> list[Phrase]:
        """Such as " (here batch = 3, tokens = 8)"."""
        names = sorted(dims.symbols(*involved))
        phrases = [Phrase(f"{', ' if n else ' (here '}{name} = ", self.symbols[name]) for n, name in enumerate(names)]
        return [*phrases, Phrase(")")] if names else []


def describe(interface: CallInterface, initial: InitialStates | None = None) -> CallDescription:
    signature, found, initial = interface.signature, interface.found or FoundSizes({}, [], []), initial or {}
    sizes, ports = _Sizes([*signature.symbols, *found.layers]), (*signature.inputs, *signature.outputs)
    inputs_at = Frame.SYMBOLS + len(signature.symbols)
    callback_at = inputs_at + len(ports) + 1
    slots_at = callback_at + 1 + len(found.layers)
    buffers = [Buffer(Frame.ARENA, sizes(interface.arena)), Buffer(Frame.SCRATCH, sizes(interface.scratch))]
    buffers += [Buffer(word, sizes(size)) for word, size in enumerate(found.slots, slots_at)]
    touched = interface.arena + interface.weight_bytes + _port_bytes(ports)
    facts: dict[str, Any] = {
        "sources": _sources(signature.inputs, sizes),
        "start_values": _start_values(interface, initial) + [0] * len(found.layers),
        "inputs": [
            _port(port, "input", sizes)._replace(initial=initial[port.name][0] if port.name in initial else NONE)
            for port in signature.inputs
        ],
        "outputs": _outputs(interface, sizes),
        "ranges": _ranges(sizes, found.layers),
        "checks": [_checks(each, sizes, found.layers) for each in (signature.constraints, *found.checkpoints)],
        "scratch": sizes(interface.scratch),
        # What data decides may be any amount.
        "touched_bytes": sizes(HUGE if interface.found else touched),
        "work": sizes(HUGE if interface.found else interface.work),
        "kernel_checks": [
            KernelCheck(int(step), number, repr(layer), str(unstorable_nan(layer)))
            for step, layers in interface.checks.items()
            for number, layer in enumerate(layers, 1)
        ],
    }
    tensor_words = TensorWord.SHAPE + max(MAX_RANK, *(port.spec.rank for port in ports), 0)
    values_at = Workspace.FRAME + slots_at + len(found.slots)
    buffers_at = values_at + len(sizes.symbols) + len(sizes.steps)
    return CallDescription(
        **facts,
        given_symbols=len(signature.symbols),
        found_symbols=len(found.layers),
        buffers=buffers,
        steps=list(sizes.steps),
        tensor_words=tensor_words,
        inputs_at=inputs_at,
        outputs_at=inputs_at + len(signature.inputs),
        callback_at=callback_at,
        values_at=values_at,
        buffers_at=buffers_at,
        workspace_words=buffers_at + len(buffers) * tensor_words,
    )


def _port_bytes(ports: Sequence[Port]) -> Dim:
    """A decoder has many caches of one type, whose size is worked out once."""
    return sum(count * spec.nbytes for spec, count in Counter(port.spec for port in ports).items())


def _sources(inputs: Sequence[Port], sizes: _Sizes) -> list[SymbolSource]:
    """The last one that a call has counts, so the first input's comes last."""
    axes = [
        SymbolSource(sizes.symbols[str(size)], number, axis)
        for number, port in enumerate(inputs)
        for axis, size in enumerate(port.spec.shape)
        if str(size) in sizes.symbols
    ]
    named = [(n, port.name) for n, port in enumerate(inputs) if port.role == Role.SIZE and port.name in sizes.symbols]
    return axes[::-1] + [SymbolSource(sizes.symbols[name], number, NONE) for number, name in named]


def _start_values(interface: CallInterface, initial: InitialStates) -> list[int]:
    """A symbol that only states carry is 1 until one is given."""
    values = dict.fromkeys(interface.signature.symbols, 1)
    for port in interface.signature.inputs:
        if port.name in initial:
            axes = zip(port.spec.shape, initial[port.name][1], strict=True)
            values |= {str(size): length for size, length in axes if str(size) in values}
    return list(values.values())


def _port(port: Port, side: str, sizes: _Sizes) -> PortFacts:
    shape, element = port.spec.shape, port.spec.element
    return PortFacts(
        name=port.name,
        label=f"{side} {port.name!r}",
        type=dtype_of(element).name if isinstance(element, Wide) else element.name,
        element_bytes=element.storage.itemsize,
        role=list(Role).index(port.role),
        axes=[Axis(sizes(size), size if isinstance(size, int) else NONE, str(size)) for size in shape],
        bytes=sizes.product([*shape, element.storage.itemsize]),
        shape_text=str(list(shape)),
        known_sizes=sizes.known(shape),
    )


def _outputs(interface: CallInterface, sizes: _Sizes) -> list[PortFacts]:
    inputs, found = {port.name: number for number, port in enumerate(interface.signature.inputs)}, []
    for port in interface.signature.outputs:
        is_in_place = port.name in interface.in_place
        replaces = inputs.get(port.name, NONE) if port.role == Role.STATE or is_in_place else NONE
        found.append(_port(port, "output", sizes)._replace(replaces=replaces, is_in_place=is_in_place))
    return found


def _ranges(sizes: _Sizes, found: Mapping[str, str]) -> list[SizeCheck]:
    checks = []
    for name, symbol in sizes.symbols.items():
        status, message = Status.WRONG_SHAPE, [Phrase(f"the size {name} needs a value from 0 to 2^40, not ", symbol)]
        if name in found:
            problem = Phrase(f"{found[name]!r}: a size must be from 0 to 2^40, and the data makes it ", symbol)
            status, message = Status.BAD_DATA, [problem, Phrase("; check the inputs")]
        checks += [
            SizeCheck(*pair, 0, status, message) for pair in ((symbol, sizes(0)), (sizes(dims.SIZE_LIMIT - 1), symbol))
        ]
    return checks


def _checks(constraints: Checks, sizes: _Sizes, found: Mapping[str, str]) -> list[SizeCheck]:
    return [
        SizeCheck(
            sizes(constraint.left),
            sizes(constraint.right),
            constraint.relation == "equals",
            Status.UNSUPPORTED_SIZE if dims.symbols(*constraint[::2]).isdisjoint(found) else Status.BAD_DATA,
            [Phrase(f"{layer!r}: {constraint}"), *sizes.known(constraint[::2]), Phrase(ShapeError.REMEDY)],
        )
        for constraint, layer in constraints
    ]
