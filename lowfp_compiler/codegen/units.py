"""Splits a module's functions into units, which LLVM compiles side by side.

The functions that an exported one calls are the roots: one for each kernel. A unit has some roots, and its own private
copy of all that they use, so that LLVM optimises each as it would in one module.
"""

from collections.abc import Iterable
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from lowfp_compiler.dialects import simd

# Below this many ops, setting LLVM up for one more unit costs more than it saves.
LEAST_OPS = 1000


class Unit(NamedTuple):
    """`defined` are its functions, of which other units can call the `shared` ones. `declared` lie elsewhere."""

    defined: list[func.FuncOp]
    shared: set[str]
    declared: list[func.FuncOp]


def whole(module: ModuleOp) -> Unit:
    functions = [op for op in module.ops if isinstance(op, func.FuncOp)]
    defined = [op for op in functions if not op.is_declaration]
    exported = {op.sym_name.data for op in defined if not op.sym_visibility}
    return Unit(defined, exported, [op for op in functions if op.is_declaration])


def split(module: ModuleOp, count: int) -> list[Unit]:
    """About `count` units, the largest first."""
    everything = whole(module)
    functions = {op.sym_name.data: op for op in (*everything.defined, *everything.declared)}
    sizes, uses = dict.fromkeys(functions, 0), {name: dict[str, None]() for name in functions}
    for name, function in functions.items():
        for op in function.walk():
            sizes[name] += 1
            if type(op) is func.CallOp:
                uses[name][op.callee.string_value()] = None
            elif type(op) is simd.AddressOp:
                uses[name][op.of] = None
    share = max(LEAST_OPS, sum(sizes.values()) // count)
    if sum(sizes.values()) < 2 * share:
        return [everything]

    entries = sorted(everything.shared)
    called = [name for entry in entries for name in uses[entry] if "inline" not in functions[name].attributes]
    roots = dict.fromkeys(name for name in (*entries, *called) if not functions[name].is_declaration)

    def size(names: Iterable[str]) -> int:
        return sum(map(sizes.__getitem__, names))

    groups: list[set[str]] = [set()]
    for root in roots:
        needed = [root]
        for name in needed:
            needed += [used for used in uses[name] if used not in roots and used not in needed]
        if groups[-1] and size(groups[-1].union(needed)) > share:
            groups.append(set())
        groups[-1].update(needed)

    def unit(names: set[str]) -> Unit:
        defined = [op for op in everything.defined if op.sym_name.data in names]
        outside = {used for name in names for used in uses[name]} - {op.sym_name.data for op in defined}
        return Unit(defined, names & roots.keys(), [functions[name] for name in sorted(outside)])

    return [unit(names) for names in sorted(groups, key=size, reverse=True)]
