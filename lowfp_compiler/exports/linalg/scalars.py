"""Each elementwise function of `nn` in `arith` and `math`, with no case left undefined."""

import numpy as np

from lowfp_compiler.exports.linalg.text import FunctionText, Value, scalar_type
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import BOOL, F32, U8, Wide

# The op for floats, for signed integers and for unsigned ones.
_ARITH = {
    "add": ("addf", "addi", "addi"),
    "sub": ("subf", "subi", "subi"),
    "mul": ("mulf", "muli", "muli"),
    "div": ("divf", "divsi", "divui"),
    "rem": ("remf", "remsi", "remui"),
    "min": ("minimumf", "minsi", "minui"),
    "max": ("maximumf", "maxsi", "maxui"),
    "and": ("", "andi", "andi"),
    "or": ("", "ori", "ori"),
    "xor": ("", "xori", "xori"),
    "shl": ("", "shli", "shli"),
    "shr": ("", "shrsi", "shrui"),
}
_PREDICATES = {
    "eq": ("oeq", "eq", "eq"),
    "ne": ("une", "ne", "ne"),
    "lt": ("olt", "slt", "ult"),
    "le": ("ole", "sle", "ule"),
}
# The other float functions have their own names in `math`.
_RENAMED = {"neg": "arith.negf", "abs": "math.absf", "round": "math.roundeven", "pow": "math.powf"}


def _column(element: Wide) -> int:
    return 0 if element.is_float else 1 if element.kind == "int" else 2


def apply(f: FunctionText, function: str, source: Element, result: Element, *operands: Value) -> Value:
    if function in ("select", "copy"):
        return f.plain("arith.select", *operands) if function == "select" else operands[0]
    if function == "bitcast":
        bits = f.convert("arith.bitcast", operands[0], scalar_type(result))
        is_short = isinstance(result, Format) and result.bits < 8
        return f.plain("arith.andi", bits, f.constant(2**result.bits - 1, U8)) if is_short else bits
    assert isinstance(source, Wide) and isinstance(result, Wide)
    if function == "cast":
        return cast(f, operands[0], source, result)
    if function in _PREDICATES:
        return _compare(f, function, source, *operands)
    if source.is_float:
        name = f"arith.{_ARITH[function][0]}" if function in _ARITH else _RENAMED.get(function, f"math.{function}")
        return f.plain(name, *operands)
    return _on_integers(f, function, source, *operands)


def _compare(f: FunctionText, function: str, element: Wide, left: Value, right: Value) -> Value:
    return f.compare(
        "arith.cmpf" if element.is_float else "arith.cmpi", _PREDICATES[function][_column(element)], left, right
    )


def _on_integers(f: FunctionText, function: str, element: Wide, *operands: Value) -> Value:
    if function == "abs":
        return f.plain("math.absi", *operands) if element.kind == "int" else operands[0]
    if function == "neg":
        return f.plain("arith.subi", f.constant(0, element), *operands)
    name, (left, right) = f"arith.{_ARITH[function][_column(element)]}", operands
    if function in ("shl", "shr"):
        return f.plain(name, left, f.plain("arith.andi", right, f.constant(element.bits - 1, element)))
    if function not in ("div", "rem"):
        return f.plain(name, left, right)
    # A zero divisor gives 0, and the lowest number over -1 wraps. MLIR defines neither.
    zero, one = f.constant(0, element), f.constant(1, element)
    is_special = _compare(f, "eq", element, right, zero)
    if element.kind == "int":
        is_special = f.plain("arith.ori", is_special, _compare(f, "eq", element, right, f.constant(-1, element)))
    special = f.plain("arith.muli", left, right) if function == "div" else zero
    return f.plain(
        "arith.select", is_special, special, f.plain(name, left, f.plain("arith.select", is_special, one, right))
    )


def cast(f: FunctionText, x: Value, source: Wide, to: Wide) -> Value:
    if to is BOOL:
        return _compare(f, "ne", source, x, f.constant(0, source))
    if source.is_half and to is not F32:
        return cast(f, cast(f, x, source, F32), F32, to)
    if source.is_float and to.is_integer:
        return _saturated(f, x, source, to)
    if source.is_float != to.is_float:
        name = "sitofp" if source.kind == "int" else "uitofp"
    elif to.bits > source.bits:
        name = ("extf", "extsi", "extui")[_column(source)]
    else:
        name = "truncf" if to.is_float else "trunci"
    return f.convert(f"arith.{name}", x, scalar_type(to))


def _saturated(f: FunctionText, x: Value, source: Wide, to: Wide) -> Value:
    """NaN gives 0. The float nearest to the largest integer may lie past it, so the clamp stops just short."""
    limit = source.storage.type(to.largest + 1)
    low, high = (f.constant(end, source) for end in (to.lowest, np.nextafter(limit, 0)))
    number = f.plain("arith.select", _compare(f, "eq", source, x, x), x, f.constant(0, source))
    inside = f.plain("arith.minimumf", f.plain("arith.maximumf", number, low), high)
    whole = f.convert("arith.fptosi" if to.kind == "int" else "arith.fptoui", inside, scalar_type(to))
    return f.plain("arith.select", _compare(f, "lt", source, high, x), f.constant(to.largest, to), whole)
