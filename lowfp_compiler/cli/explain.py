"""What `lowfp formats` says of a format, a number, a code or an operation."""

import math
import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from lowfp_compiler.api.codes import calculate, encode
from lowfp_compiler.cli.explain_blocks import block_rows
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.catalog import FORMATS, find_format
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.rounding import Rounding, RoundingMode, rounding_mode
from lowfp_compiler.formats.scaling import BLOCK_FORMATS

_OPERAND = r"[-+]?(?:0x[0-9a-f]+|0b[01_]+|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|nan)"
_QUESTION = re.compile(rf"({_OPERAND})\s*(?:([-+*x/])\s*({_OPERAND}))?")
_FUNCTIONS = {"+": "add", "-": "sub", "*": "mul", "x": "mul", "/": "div"}
_SHOWN_BY_DEFAULT = [format for name, format in FORMATS.items() if name == "int8" or format.tiers]


def show(value: object) -> str:
    return "-" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)


def rows(
    words: Sequence[str], names: Sequence[str], rounding: str | None, saturate: bool, seed: int | None
) -> list[dict[str, Any]]:
    names, terms = list(names), []
    for word in words:
        if re.fullmatch(r"[a-z]\w*\d\w*", word, re.IGNORECASE):
            names.append(word)
        else:
            terms.append(word.lower())
    if any(name.strip().lower() in BLOCK_FORMATS for name in names):
        return block_rows([name.strip().lower() for name in names], terms, rounding, seed)
    chosen = list(map(find_format, names))
    if not terms:
        return [_limits(format) for format in chosen or _SHOWN_BY_DEFAULT]
    question = _QUESTION.fullmatch(" ".join(terms).strip())
    if question is None:
        raise LowfpError(
            f"cannot read {' '.join(terms)!r}; write a number, bits as 0b... or 0x..., or a sum such as 1 + 0.1"
        )

    def answer(format: Format) -> dict[str, Any]:
        how = Rounding(rounding_mode(rounding, format), saturate)
        left, sign, right = question.groups()
        if sign:
            return _operation(format, how, seed, left, sign, right)
        return _value(format, *_code(format, how, seed, left))

    if chosen:
        return list(map(answer, chosen))
    # With no format named, those that the question does not apply to are left out.
    answers = []
    for format in _SHOWN_BY_DEFAULT:
        with suppress(LowfpError):
            answers.append(answer(format))
    return answers or [answer(_SHOWN_BY_DEFAULT[0])]


def _limits(format: Format) -> dict[str, Any]:
    precisions = sorted({tier.mantissa_bits for tier in format.tiers})
    return {
        "format": format.name,
        "bits": format.bits,
        "mantissa bits": f"{precisions[0]} to {precisions[-1]}" if precisions[1:] else next(iter(precisions), None),
        "largest": format.largest,
        "smallest": format.smallest,
        "binades": format.max_exponent - math.frexp(format.smallest)[1] + 2,
        "infinity": "no" if format.infinity_code is None else "yes",
        "NaN codes": sum(map(math.isnan, format.values)),
        "rounding": format.default_rounding,
    }


def _code(format: Format, how: Rounding, seed: int | None, text: str) -> tuple[int, float | None]:
    """Parses a bit pattern or a number. Returns its code, and the number if it was one."""
    is_bare_pattern = re.fullmatch(r"0[01]+", text) and len(text) == format.bits
    if re.fullmatch(r"1[01]{7}", text):
        raise LowfpError(f"{text} could be a number or a bit pattern; write {text}.0 or 0b{text}")
    if is_bare_pattern or re.match(r"[-+]?0[xb]", text):
        code = int(text.replace("_", ""), 2 if is_bare_pattern else 0)
        if not 0 <= code < 2**format.bits:
            raise LowfpError(f"{text} does not fit the {format.bits} bits of {format}")
        return code, None
    number = np.array(float(text), np.float32 if how.mode == RoundingMode.HYBRID else np.float64)
    return int(encode(number, format, how.mode, how.saturate, seed)), float(text)


def _fields(format: Format, code: int) -> str:
    bits, parts = f"{code:0{format.bits}b}", []
    for name, width in format.fields(code).items():
        parts += [f"{name} {bits[:width]}"] * (width > 0)
        bits = bits[width:]
    return ", ".join(parts)


def _neighbours(format: Format, number: float) -> tuple[float | None, float | None]:
    finite = [value + 0.0 for value in format.values if math.isfinite(value)]
    return max((v for v in finite if v < number), default=None), min((v for v in finite if v > number), default=None)


def _value(format: Format, code: int, number: float | None) -> dict[str, Any]:
    value = format.values[code]
    below, above = _neighbours(format, value if number is None else number)
    row = {"format": format.name, "value": value, "code": f"0x{code:02X}", "bits": f"{code:0{format.bits}b}"}
    row |= {"fields": _fields(format, code), "below": below, "above": above}
    if number is not None:
        row |= {"error": value - number, "relative error": abs(value - number) / abs(number) if number else 0.0}
    return row


def _binary(number: Fraction | float) -> str:
    """Formats a number as, say, 1.0101 x 2^-3. A long expansion is truncated."""
    if number == 0 or not math.isfinite(number):
        return show(float(number))
    exponent = math.frexp(number)[1] - 1
    digits, rest = divmod(abs(Fraction(number)) * Fraction(2) ** (12 - exponent), 1)
    fraction = f"{digits:b}"[1:] + "..." if rest else f"{digits:b}"[1:].rstrip("0") or "0"
    return f"{'-' if number < 0 else ''}1.{fraction} x 2^{exponent}"


def _operation(format: Format, how: Rounding, seed: int | None, left: str, sign: str, right: str) -> dict[str, Any]:
    function = _FUNCTIONS[sign]
    codes = [_code(format, how, seed, text)[0] for text in (left, right)]
    a, b = (format.values[code] for code in codes)
    code = int(calculate(function, codes[0], codes[1], format, how, seed))
    result = format.values[code]

    def described(code: int) -> str:
        value = format.values[code]
        return f"{code:0{format.bits}b} = {show(value)} = {_binary(value)}  ({_fields(format, code)})"

    steps = {"a": described(codes[0]), "b": described(codes[1])}
    if math.isfinite(a) and math.isfinite(b) and (b or function != "div"):
        exact: Fraction = getattr(operator, function.replace("div", "truediv"))(Fraction(a), Fraction(b))
        if a and b:
            first, second = (math.frexp(value)[1] - 1 for value in (a, b))
            if function in ("add", "sub"):
                steps["align"] = f"both at 2^{max(first, second)}: the smaller moves right by {abs(first - second)}"
            elif function == "mul":
                steps["exponents"] = f"{first} + {second} = {first + second}"
            else:
                steps["exponents"] = f"{first} - {second} = {first - second}"
        steps["exact"] = f"a {sign} b = {show(float(exact))} = {_binary(exact)}"
        below, above = _neighbours(format, float(exact))
        where = "overflows" if below is None or above is None else f"lies between {show(below)} and {show(above)}"
        rounded = f"{where}; {how.mode} gives {show(result)}, an error of {show(result - float(exact))}"
        steps["round"] = "not needed" if exact == result else rounded
    steps["result"] = described(code)
    return {"format": format.name, "value": result, "bits": f"{code:0{format.bits}b}", "steps": steps}
