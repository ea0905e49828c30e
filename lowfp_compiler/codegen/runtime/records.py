"""How the runtime's code reads the records of `abi` and a model's description, and how it fails."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, get_args

from lowfp_compiler.codegen.code import Code, Pointer, Val
from lowfp_compiler.dialects.simd import POINTER, AtomicAction
from lowfp_compiler.formats.wide import I32, I64, U8
from lowfp_compiler.runtime.abi import MESSAGE_BYTES, ModelWord, Status, Workspace
from lowfp_compiler.runtime.description import CallDescription


class Words:
    """A record of 64-bit words. `words[n]` is an integer, and `words.pointer(n)` an address."""

    def __init__(self, address: Val) -> None:
        self.address = address

    def _word(self, number: int | Val) -> Pointer:
        return Pointer(self.address, I64).at(number if isinstance(number, Val) else int(number))

    def __getitem__(self, number: int | Val) -> Val:
        return self._word(number).load()

    def __setitem__(self, number: int | Val, value: Val | int) -> None:
        self._word(number).store(value if isinstance(value, Val) else int(value))

    def pointer(self, number: int | Val) -> Val:
        return self._word(number).of(POINTER).load()

    def follow(self, number: int | Val) -> "Words":
        return Words(self.pointer(number))

    def at(self, number: int | Val) -> "Words":
        """The record that starts at one of these words."""
        return Words(self._word(number).address)

    def atomic(self, number: int | Val, action: AtomicAction, value: Val | int | None = None) -> Val:
        return self._word(number).of(value.element if isinstance(value, Val) else I64).atomic(action, value)


class Described:
    """A record of the description. Its attributes load the fields that `kind` declares."""

    def __init__(self, kind: Any, address: Val) -> None:
        self._kind, self.address = kind, address

    def __getattr__(self, name: str) -> Any:
        return _field(self._kind.__annotations__[name], Pointer(self.address, I64).at(self._kind._fields.index(name)))


class Table:
    """A list of the description."""

    def __init__(self, kind: Any, address: Val) -> None:
        self._kind, self.address = kind, address

    @property
    def count(self) -> Val:
        return Pointer(self.address, I64).load()

    def __getitem__(self, index: Val) -> Any:
        if fields := getattr(self._kind, "_fields", None):
            return Described(self._kind, Pointer(self.address, I64).at(index * len(fields) + 1).address)
        return _field(self._kind, Pointer(self.address, I64).at(index + 1))

    @contextmanager
    def each(self) -> Iterator[tuple[Val, Any]]:
        with counting(self.count) as index:
            yield index, self[index]


def _field(kind: Any, word: Pointer) -> Any:
    if kind is int:
        return word.load()
    content = word.of(U8).at(word.load()).address
    return content if kind is str else Table(get_args(kind)[0], content)


class Call:
    """The parts of a workspace."""

    def __init__(self, workspace: Val) -> None:
        self.words = Words(workspace)
        self.model, self.message = self.words.follow(Workspace.MODEL), self.words.pointer(Workspace.MESSAGE)
        self.description = Described(CallDescription, self.model.pointer(ModelWord.DESCRIPTION))
        self.frame, self.values = self.words.at(Workspace.FRAME), self.words.at(self.description.values_at)

    def input(self, number: Val) -> Words:
        return self.words.follow(Workspace.INPUTS).at(number * self.description.tensor_words)

    def output(self, number: Val) -> Words:
        return self.words.follow(Workspace.OUTPUTS).at(number * self.description.tensor_words)

    def buffer(self, number: Val) -> Words:
        return self.words.at(self.description.buffers_at + number * self.description.tensor_words)


@contextmanager
def counting(count: Val) -> Iterator[Val]:
    with count.code.loop(0, count.code.name(count)) as index:
        yield count.code.dim(index)


def when(condition: Val) -> AbstractContextManager[None]:
    return condition.code.when(condition)


def null(code: Code) -> Val:
    return code.constant(0, POINTER)


def text(code: Code, content: str) -> Val:
    return code.table(content.encode() + b"\0", U8).address


def cleared_message(given: Val) -> Val:
    """The caller's room for a message, or some on the stack if that is null."""
    message = given.eq(0).select(given.code.stack(U8, MESSAGE_BYTES).address, given)
    Pointer(message, U8).store(0)
    return message


def say(message: Val, pattern: str, *values: Val) -> None:
    """Adds to a message, as `printf` formats."""
    code = message.code
    used = code.libc("strlen", message, gives=I64)
    code.libc("snprintf", Pointer(message, U8).at(used), MESSAGE_BYTES - used, text(code, pattern), *values, fixed=3)


def fail_if(condition: Val, status: Status, message: Val, pattern: str, *values: Val) -> None:
    with when(condition):
        say(message, pattern, *values)
        leave(message.code, status)


def leave(code: Code, status: Status | Val) -> None:
    code.leave(code.as_val(status, I32).cast(I32))


def attempt(code: Code, function: str, *arguments: Val | int) -> None:
    """Calls a function that gives a status, and leaves with that unless it is OK."""
    status = code.result_of(function, *arguments)
    with when(status.ne(0)):
        code.leave(status)
