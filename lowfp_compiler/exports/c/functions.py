"""Generates the functions that a built model's header declares. Most pass on to the runtime that Python calls too."""

from enum import IntEnum
from typing import NamedTuple

from lowfp_compiler.codegen.code import Code, Library, Pointer, Val, Variable
from lowfp_compiler.codegen.runtime.calls import CALL_PARAMETERS, free_workspace
from lowfp_compiler.codegen.runtime.memory import MADV_HUGEPAGE
from lowfp_compiler.codegen.runtime.pool import CLOSE_POOL, CORE_WORDS, allowed_cores
from lowfp_compiler.codegen.runtime.records import (
    Described,
    Words,
    cleared_message,
    counting,
    fail_if,
    leave,
    null,
    say,
    text,
    when,
)
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects.simd import POINTER
from lowfp_compiler.exports.c.checksum import CHECKSUM
from lowfp_compiler.exports.c.cpu_check import check_cpu
from lowfp_compiler.formats.wide import I32, I64, U8
from lowfp_compiler.runtime.abi import MAX_RANK, MAX_THREADS, ModelWord, Pool, RuntimeCall, Status, TensorWord
from lowfp_compiler.runtime.description import CallDescription

PUBLIC = ("open", "close", "input", "output", "shapes", "run", "release")
_DESCRIPTION, _MAP_WEIGHTS = "lowfp_description", "lowfp_map_weights"
# Linux's numbers, which are the same on x86-64 and aarch64. Without O_NONBLOCK, opening a pipe would hang.
_O_CLOEXEC = 0x80000
_O_NONBLOCK = 0x800
_SEEK_END = 2
_PROT_READ = 1
_MAP_PRIVATE = 2
_SC_PAGESIZE = 30
_SC_PHYS_PAGES = 85


class BuiltModel(NamedTuple):
    """What the functions have compiled into them."""

    name: str
    target: Target
    entry: str
    description: bytes
    weight_bytes: int
    checksum: int


class CPort(IntEnum):
    """The words of the header's `lowfp_port`."""

    NAME = 0
    TYPE = 1
    ELEMENT_BYTES = 2
    ROLE = 3
    RANK = 4
    SHAPE = 5
    SIZES = SHAPE + MAX_RANK


def define_functions(library: Library, built: BuiltModel) -> None:
    with library.function(_DESCRIPTION, [], gives=POINTER) as code:
        code.leave(code.table(built.description, U8).address)
    with library.function(f"{built.name}_close", [POINTER]) as code, when(code.parameters[0].ne(0)):
        _close(code, built, Words(code.parameters[0]))
    with library.function(_MAP_WEIGHTS, [POINTER, POINTER, POINTER], gives=I32) as code:
        _map_weights(code, built, Words(code.parameters[0]), *code.parameters[1:])
    with library.function(f"{built.name}_open", [POINTER, I32, POINTER, POINTER], gives=I32) as code:
        path, threads, result, error = code.parameters
        _open(code, built, path, threads.cast(I64), Words(result), cleared_message(error))
    for side in ("input", "output"):
        with library.function(f"{built.name}_{side}", [I64, POINTER], gives=I32) as code:
            _describe_port(code, side, code.parameters[0], Words(code.parameters[1]))
    for name, function in (("shapes", RuntimeCall.SHAPES), ("run", RuntimeCall.RUN)):
        with library.function(f"{built.name}_{name}", CALL_PARAMETERS, gives=I32) as code:
            code.leave(code.result_of(function, *code.parameters))
    with library.function(f"{built.name}_release", [POINTER, I64]) as code:
        code.call(RuntimeCall.RELEASE, *code.parameters, TensorWord.SHAPE + MAX_RANK)


def _description(code: Code) -> Described:
    return Described(CallDescription, code.result_of(_DESCRIPTION))


def _open(code: Code, built: BuiltModel, path: Val, threads: Val, result: Words, message: Val) -> None:
    fail_if(result.address.eq(0), Status.BAD_ARGUMENT, message, "the place for the model is null")
    result[0] = null(code)
    fail_if(path.eq(0), Status.BAD_ARGUMENT, message, "the path of the weights is null")
    problem = f"threads must be from 1 to {MAX_THREADS}, or 0 for every core; not %lld"
    fail_if((threads < 0) | (threads > MAX_THREADS), Status.BAD_ARGUMENT, message, problem, threads)
    check_cpu(code, built.target, message)
    model = Words(code.libc("calloc", int(ModelWord.SIZE), 8, gives=POINTER))
    fail_if(model.address.eq(0), Status.NO_MEMORY, message, "there is not enough memory for a model")
    model[ModelWord.DESCRIPTION], model[ModelWord.ENTRY] = _description(code).address, code.address_of(built.entry)
    pages, page_bytes = (code.libc("sysconf", name, gives=I64) for name in (_SC_PHYS_PAGES, _SC_PAGESIZE))
    # Mapped weights are not counted as held: the system can drop them, and read them again.
    model[ModelWord.MEMORY_BYTES] = pages * page_bytes
    status = Variable(code.result_of(_MAP_WEIGHTS, model.address, path, message))
    count = threads.eq(0).select(_cores(code), threads)
    with when(status.get().eq(Status.OK) & (count > 1)):
        status.set(code.result_of(RuntimeCall.OPEN_POOL, count, model.at(ModelWord.POOL).address, message))
    with when(status.get().ne(Status.OK)):
        code.call(f"{built.name}_close", model.address)
        code.leave(status.get())
    result[0] = model.address


def _cores(code: Code) -> Val:
    cores, count = allowed_cores(code), Variable(code.dim(0))
    with counting(code.dim(CORE_WORDS)) as word:
        count.set(count.get() + code.intrinsic("llvm.ctpop.i64", [cores[word]], I64, 1))
    return count.get()


def _map_weights(code: Code, built: BuiltModel, model: Words, path: Val, message: Val) -> None:
    def reason() -> Val:
        return code.libc("strerror", Pointer(code.libc("__errno_location", gives=POINTER), I32).load(), gives=POINTER)

    with when((file := code.libc("open", path, _O_CLOEXEC | _O_NONBLOCK, fixed=2)) < 0):
        say(message, "cannot read %s: %s", path, reason())
        leave(code, Status.BAD_WEIGHTS)
    not_ours = f"%s is damaged, or was not built with this code: %s; copy it again, or build {built.name} again"
    with when(code.libc("lseek", file, 0, _SEEK_END, gives=I64).ne(built.weight_bytes)):
        code.libc("close", file)
        say(message, not_ours, path, text(code, f"it does not have {built.weight_bytes} bytes"))
        leave(code, Status.BAD_WEIGHTS)
    weights = code.libc("mmap", 0, built.weight_bytes, _PROT_READ, _MAP_PRIVATE, file, 0, gives=POINTER)
    model[ModelWord.WEIGHTS] = weights
    with when(model[ModelWord.WEIGHTS].eq(-1)):
        model[ModelWord.WEIGHTS] = 0
        say(message, "cannot map %s: %s", path, reason())
    code.libc("close", file)
    with when(model[ModelWord.WEIGHTS].eq(0)):
        leave(code, Status.NO_MEMORY)
    code.libc("madvise", weights, built.weight_bytes, MADV_HUGEPAGE)
    is_damaged = code.result_of(CHECKSUM, weights, built.weight_bytes).ne(built.checksum)
    fail_if(is_damaged, Status.BAD_WEIGHTS, message, not_ours, path, text(code, "its checksum does not match"))


def _close(code: Code, built: BuiltModel, model: Words) -> None:
    with when((pool := model.follow(ModelWord.POOL)).address.ne(0)):
        code.call(CLOSE_POOL, pool.address, pool[Pool.THREADS] - 1)
    with counting(code.dim(ModelWord.SIZE - ModelWord.IDLE)) as slot:
        free_workspace(code, _description(code), model.follow(slot + ModelWord.IDLE))
    with when(model[ModelWord.WEIGHTS].ne(0)):
        code.libc("munmap", model.pointer(ModelWord.WEIGHTS), built.weight_bytes)
    code.libc("free", model.address)


def _describe_port(code: Code, side: str, number: Val, result: Words) -> None:
    ports = getattr(_description(code), f"{side}s")
    with when((number < 0) | (number >= ports.count) | result.address.eq(0)):
        leave(code, Status.BAD_ARGUMENT)
    port = ports[number]
    code.libc("memset", result.address, 0, 8 * (CPort.SIZES + MAX_RANK), gives=POINTER)
    result[CPort.NAME], result[CPort.TYPE], result[CPort.ROLE] = port.name, port.type, port.role
    result[CPort.ELEMENT_BYTES], result[CPort.RANK] = port.element_bytes, port.axes.count
    with port.axes.each() as (index, axis):
        result[index + CPort.SHAPE], result[index + CPort.SIZES] = axis.fixed_size, axis.text
