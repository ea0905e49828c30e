"""The one syntax that all our ops share: `name %operands keyword value ... {region} : types`."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from functools import cache
from typing import Any, Generic, NoReturn, Self, TypeVar

from xdsl.ir import Attribute, Data, Dialect, SSAValue
from xdsl.irdl import AttrConstraint, IRDLOperation, irdl_attr_definition, irdl_op_definition
from xdsl.parser import AttrParser, Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.shapes import dims

T = TypeVar("T")

_CONSTANTS = {"true": True, "false": False, "inf": float("inf"), "nan": float("nan")}
_WORD = re.compile(r"[a-z][a-z0-9_-]*")
_NUMBER = re.compile(r"-inf|-?\d+(\.\d*)?(e[-+]?\d+)?")
_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*"')
_SPACE = re.compile(r"[ \t]*")


def show(value: object) -> str:
    """Prints a setting's value. A string that is not a plain word is quoted and escaped."""
    match value:
        case bool():
            return str(value).lower()
        case str():
            return str(value) if _WORD.fullmatch(value) and value not in _CONSTANTS else json.dumps(value)
        case tuple():
            return f"[{', '.join(map(show, value))}]"
        case dims.Expr():
            return f"({value})"
    return repr(value)


class Scanner:
    """Reads settings and shapes from raw text, since MLIR's tokens split `promote-every` and `4x4xe4m3`."""

    def __init__(self, text: str, position: int) -> None:
        self.text = text
        self.position = position

    def take(self, pattern: re.Pattern[str] | str) -> str | None:
        """The text that matches here, after any spaces, or None."""
        start = _SPACE.match(self.text, self.position)
        match = re.compile(pattern).match(self.text, start.end() if start else self.position)
        if match is None:
            return None
        self.position = match.end()
        return match[0]

    def need(self, pattern: re.Pattern[str] | str, what: str) -> str:
        text = self.take(pattern)
        if text is None:
            raise ValueError(f"expected {what}")
        return text

    def value(self) -> Any:
        if self.take(r"\["):
            items: list[Any] = []
            while not self.take(r"\]"):
                if items:
                    self.need(",", "',' or ']'")
                items.append(self.value())
            return tuple(items)
        if self.take(r"\("):
            start, depth = self.position, 1
            while depth:
                depth += 1 if self.need(r"[^()\n]*[()]", "')'").endswith("(") else -1
            return dims.parse(self.text[start : self.position - 1])
        if text := self.take(_STRING):
            return json.loads(text)
        if text := self.take(_NUMBER):
            return int(text) if text.lstrip("-").isdigit() else float(text)
        word = self.need(_WORD, "a value")
        return _CONSTANTS.get(word, word)

    def settings(self) -> dict[str, Any]:
        found = {}
        while keyword := self.take(_WORD):
            found[keyword.replace("-", "_")] = self.value()
        return found


def scan(parser: AttrParser, read: Callable[[Scanner], T]) -> T:
    scanner = Scanner(parser.lexer.input.content, parser.pos)
    try:
        value = read(scanner)
    except (ValueError, LowfpError) as error:
        parser.raise_error(str(error), scanner.position, scanner.position + 1)
    parser._resume_from(scanner.position)
    return value


@irdl_attr_definition
class SettingAttr(Data[Any]):
    """A number, word, string, dim, or list of those."""

    name = "nn.setting"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Any:
        with parser.in_angle_brackets():
            return scan(parser, Scanner.value)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{show(self.data)}>")

    # Compare as text, or else `cse` would merge 0.0 with -0.0.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, SettingAttr) and show(self.data) == show(other.data)

    def __hash__(self) -> int:
        return hash(show(self.data))


_REQUIRED: Any = object()


class setting(property, Generic[T]):
    """Declares an attribute of an op that reads and writes as a plain Python value, or as a member of an enum.

    `kind` is the value's type. For a tuple, `each` is the type of its items. `read` makes a value from a word.
    """

    def __init__(
        self, kind: Any, default: T = _REQUIRED, *, each: Any = object, read: Callable[[str], T] | None = None
    ) -> None:
        self.kind, self.default, self.each, self.read = kind, default, each, read
        enums = [one for one in (kind, each) if isinstance(one, type) and issubclass(one, StrEnum)]
        self.members = {str(member): member for enum in enums for member in enum}

    def __set_name__(self, owner: type, name: str) -> None:
        self.key = name

    def __get__(self, op: Any, owner: type | None = None) -> T:  # type: ignore[override]
        if op is None:
            return self  # type: ignore[return-value]
        attribute = op.attributes.get(self.key)
        return self.default if attribute is None else attribute.data

    def __set__(self, op: Any, value: T) -> None:
        if value is self.default or (isinstance(value, str | tuple) and value == self.default):
            op.attributes.pop(self.key, None)
        elif self.read and isinstance(value, str):
            try:
                op.attributes[self.key] = SettingAttr(self.read(value))
            except LowfpError as error:
                op.fail(f"cannot take {show(value)} as {self.key}: {error}")
        else:
            op.attributes[self.key] = SettingAttr(self._as_members(value) if self.members else value)

    def _as_members(self, value: Any) -> Any:
        """Converts words to enum members. An unknown word is kept, so that the verifier can report it."""
        return tuple(map(self._as_members, value)) if isinstance(value, tuple) else self.members.get(value, value)

    def accepts(self, value: object) -> bool:
        items = value if isinstance(value, tuple) else ()
        return isinstance(value, self.kind) and all(isinstance(item, self.each) for item in items)


@cache
def _declared(op_type: type) -> Mapping[str, setting[Any]]:
    fields = {name: field for cls in reversed(op_type.__mro__) for name, field in vars(cls).items()}
    found = {name: field for name, field in fields.items() if isinstance(field, setting)}
    return dict(sorted(found.items(), key=lambda item: item[0] == "at"))


@cache
def _read_from_words(op_type: type) -> frozenset[str]:
    return frozenset(name for name, field in _declared(op_type).items() if field.members or field.read)


class Op(IRDLOperation):
    """The base of all our ops. A subclass declares its operands and results in IRDL, and its `setting`s."""

    @classmethod
    def create(cls, **parts: Any) -> Self:
        """The generic syntax has only words, which become members of enums here."""
        op = super().create(**parts)
        for name, attribute in list(op.attributes.items()):
            if isinstance(attribute, SettingAttr) and name in _read_from_words(cls):
                setattr(op, name, attribute.data)
        return op

    @property
    def function(self) -> str:
        """The op's name within its dialect."""
        return self.name.partition(".")[2]

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _declared(type(self)) if name in self.attributes}

    def configure(self, settings: Mapping[str, Any]) -> Self:
        for name, value in settings.items():
            if name not in _declared(type(self)):
                self.fail(f"has no setting {name.replace('_', '-')!r}")
            setattr(self, name, value)
        return self

    def fail(self, problem: str) -> NoReturn:
        raise VerifyException(f"{self.name} {problem}")

    def check_settings(self) -> None:
        declared = _declared(type(self))
        for name, attribute in self.attributes.items():
            if name not in declared or not isinstance(attribute, SettingAttr):
                self.fail(f"has no setting {name.replace('_', '-')!r}")
            if not declared[name].accepts(attribute.data):
                choices = f"; choose from: {', '.join(declared[name].members)}" if declared[name].members else ""
                self.fail(f"cannot take {show(attribute.data)} as {name.replace('_', '-')}{choices}")
        for name, field in declared.items():
            if field.default is _REQUIRED and name not in self.attributes:
                self.fail(f"needs the setting {name.replace('_', '-')!r}")

    def verify_(self) -> None:
        self.check_settings()

    def print(self, printer: Printer) -> None:
        if self.operands:
            printer.print_string(" ")
            printer.print_list(self.operands, printer.print_ssa_value)
        for name, value in self.settings.items():
            printer.print_string(f" {name.replace('_', '-')} {show(value)}")
        for region in self.regions:
            printer.print_string(" ")
            printer.print_region(region)
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        # An op ends at the end of its line. Otherwise an op with no operands would parse the next op's result as one.
        def on_this_line() -> bool:
            text = parser.lexer.input.content
            return bool(text[text.rfind("\n", 0, parser.pos) + 1 : parser.pos].strip())

        def resolved(operand: UnresolvedOperand) -> SSAValue:
            defined = parser.ssa_values.get(operand.operand_name, ())
            if operand.index >= len(defined):
                parser.raise_error("this value is not defined yet", operand.span)
            return defined[operand.index]

        operands = []
        if on_this_line() and (first := parser.parse_optional_unresolved_operand()):
            operands.append(resolved(first))
            while parser.parse_optional_punctuation(","):
                operands.append(resolved(parser.parse_unresolved_operand()))
        settings = scan(parser, Scanner.settings) if on_this_line() else {}
        regions = [parser.parse_region() for _ in cls.get_irdl_definition().regions]
        types: list[Attribute] = []
        while parser.parse_optional_punctuation("," if types else ":"):
            types.append(parser.parse_type())
        # The verifier refuses a setting that the op lacks, once `upgrade` has taken away those of older versions.
        unknown = {name: SettingAttr(settings.pop(name)) for name in settings.keys() - _declared(cls).keys()}
        try:
            return cls.create(operands=operands, result_types=types, attributes=unknown, regions=regions).configure(
                settings
            )
        except VerifyException as error:
            parser.raise_error(str(error))


def dialect(name: str, attributes: list[type[Attribute]]) -> Dialect:
    """The dialect of all ops that are defined so far under its name."""

    def below(kind: type[Op]) -> list[type[Op]]:
        return [kind, *(each for subclass in kind.__subclasses__() for each in below(subclass))]

    defined = [kind for kind in below(Op) if "get_irdl_definition" in vars(kind) and kind.name.startswith(f"{name}.")]
    return Dialect(name, list(dict.fromkeys(defined)), attributes)


class TypeConstraint(AttrConstraint):
    """The base of our constraints on operands and results, none of which is generic."""

    def mapping_type_vars(self, type_var_mapping: object) -> Self:
        return self


OpT = TypeVar("OpT", bound=Op)


def op_family(
    base: type[OpT], prefix: str, functions: Iterable[str], fields: Callable[[str], dict[str, Any]] = lambda _: {}
) -> dict[str, type[OpT]]:
    """One op for each function. `fields` gives the operands and results that `base` does not declare."""
    return {
        function: irdl_op_definition(
            type(f"{function.title()}Op", (base,), {"name": f"{prefix}.{function}", **fields(function)})
        )
        for function in functions
    }
