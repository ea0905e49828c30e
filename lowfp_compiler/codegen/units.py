"""Splits a module's functions into units, which LLVM compiles side by side, and once for all the models that have them.

A root is a function that is exported, or is called and not inlined: a kernel's launch, a tile, the dispatcher. A unit
has a root, and its own private copy of the other functions that the root uses. A function's symbol is a digest of its
code, so a unit's object file fits any module that has the same unit, whatever the kernels are called there.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xxhash import xxh3_128_hexdigest

from lowfp_compiler.dialects import simd
from lowfp_compiler.dialects.syntax import SettingAttr

# A loaded unit takes two memory mappings, of the 65,530 that Linux gives a process. More roots than this share units.
MOST_UNITS = 96


class Unit(NamedTuple):
    """`defined` are its functions, of which other units can call the `shared` ones. `declared` lie elsewhere.

    `symbols` gives each function's name in the object file. Units with the same `key` have the same code.
    """

    defined: list[func.FuncOp]
    shared: set[str]
    declared: list[func.FuncOp]
    symbols: Mapping[str, str]
    key: str = ""


def whole(module: ModuleOp) -> Unit:
    functions = {op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp)}
    defined = [op for op in functions.values() if not op.is_declaration]
    exported = {op.sym_name.data for op in defined if not op.sym_visibility}
    declared = [op for op in functions.values() if op.is_declaration]
    return Unit(defined, exported, declared, {name: name for name in functions})


class _Digests:
    """One walk over each function finds its digest, its size in ops, and the functions that it uses."""

    def __init__(self, everything: Unit) -> None:
        self.functions = {op.sym_name.data: op for op in (*everything.defined, *everything.declared)}
        self.digests = {op.sym_name.data: op.sym_name.data for op in everything.declared}
        self.sizes: dict[str, int] = {}
        self.uses: dict[str, list[str]] = {}
        self.called: dict[str, None] = {}
        for name in self.functions:
            self.of(name)

    def of(self, name: str) -> str:
        if name not in self.digests:
            # A function that calls itself meets its own name here.
            self.digests[name], self.uses[name] = name, []
            function = self.functions[name]
            lines = [str(list(function.attributes)), *self._lines(function.body.block, {}, self.uses[name])]
            self.digests[name], self.sizes[name] = xxh3_128_hexdigest("\n".join(lines).encode()), len(lines)
        return self.digests[name]

    def _lines(self, block: Block, numbers: dict[SSAValue, int], uses: list[str]) -> Iterator[str]:
        """All that decides the block's code. Printing it would take ten times as long."""

        def defining(value: SSAValue) -> str:
            numbers[value] = len(numbers)
            element, width = simd.lanes_of(value.type)
            return f"{width}{element.name}"

        yield f"^{[*map(defining, block.args)]}"
        for op in block.ops:
            settings: object
            if type(op) is func.CallOp:
                uses.append(callee := op.callee.string_value())
                self.called[callee], settings = None, self.of(callee)
            elif type(op) is simd.AddressOp:
                uses.append(op.of)
                settings = self.of(op.of)
            else:
                settings = [(key, each.data) for key, each in op.attributes.items() if isinstance(each, SettingAttr)]
            yield f"{op.name}{[numbers[operand] for operand in op.operands]}{settings}{[*map(defining, op.results)]}"
            for region in op.regions:
                for inner in region.blocks:
                    yield from self._lines(inner, numbers, uses)
                yield "}"


def split(module: ModuleOp) -> list[Unit]:
    """The largest first. Of functions with the same code, one stands for all."""
    everything = whole(module)
    found = _Digests(everything)
    functions, digests = found.functions, found.digests
    keeps_name = everything.shared | {op.sym_name.data for op in everything.declared}
    symbols = {name: name if name in keeps_name else f"lowfp_{digests[name]}" for name in functions}
    called = [name for name in found.called if name not in keeps_name and "inline" not in functions[name].attributes]
    roots = {symbols[name]: name for name in (*sorted(everything.shared), *called)}

    def unit(own: list[str]) -> Unit:
        defined, declared = {symbols[name]: name for name in own}, dict[str, str]()
        for name in (needed := list(own)):
            for used in found.uses[name]:
                if (symbol := symbols[used]) in defined:
                    continue
                if symbol in roots or functions[used].is_declaration:
                    declared[symbol] = used
                else:
                    defined[symbol] = used
                    needed.append(used)
        key = " ".join([*(f"{symbol}={digests[name]}" for symbol, name in defined.items()), *declared])
        ours, theirs = ([functions[name] for name in names.values()] for names in (defined, declared))
        return Unit(ours, set(own), theirs, symbols, key)

    count = min(len(roots), MOST_UNITS)
    units = [unit(list(roots.values())[first::count]) for first in range(count)]
    return sorted(units, key=lambda each: -sum(found.sizes[op.sym_name.data] for op in each.defined))
