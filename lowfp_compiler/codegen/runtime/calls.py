"""A call of a model, from Python or from C.

run(model, inputs, outputs):
    take an idle workspace, or make one
    measure the call, and place its buffers
    call the graph's entry function with the frame, and with the pool if that is free
        at each checkpoint: check the sizes that were found, and let buffers grow
    move each new state to its input
    put the workspace back
"""

from collections.abc import Callable
from functools import cache

from lowfp_compiler.codegen.code import Code, Library, Val, Variable
from lowfp_compiler.codegen.native import emit_library
from lowfp_compiler.codegen.runtime.float_mode import default_float_mode
from lowfp_compiler.codegen.runtime.memory import CHECK_ROOM, PLACE, define_memory
from lowfp_compiler.codegen.runtime.pool import call_with_pool, define_pool
from lowfp_compiler.codegen.runtime.records import (
    Call,
    Described,
    Words,
    attempt,
    cleared_message,
    counting,
    fail_if,
    leave,
    null,
    when,
)
from lowfp_compiler.codegen.runtime.sizes import CHECK, EVALUATE, MEASURE, define_sizes
from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.dialects.simd import POINTER, AtomicAction
from lowfp_compiler.formats.wide import I32, I64
from lowfp_compiler.locks import COMPILING
from lowfp_compiler.runtime.abi import (
    FOUND_NAN,
    LEAST_PARALLEL_BYTES,
    STOPPED,
    Frame,
    ModelWord,
    Pool,
    RuntimeCall,
    Status,
    TensorWord,
    Workspace,
)
from lowfp_compiler.runtime.cache import recall, remember
from lowfp_compiler.runtime.description import NONE, CallDescription
from lowfp_compiler.runtime.keys import key_of

CALL_PARAMETERS = (POINTER, POINTER, I64, POINTER, I64, POINTER)
_REACHED, _RESIZE = "lowfp_reached", "lowfp_resize"


@cache
def runtime_code() -> bytes:
    """The runtime's object file for Python. It is cached on disk, so it must run on older CPUs too."""
    target = find_target("aarch64" if find_target("host").is_arm else "x86-64-v2")
    if (known := recall(key := key_of(["runtime", target.identity], []))) is not None:
        return bytes.fromhex(known)
    with COMPILING:
        define_runtime(library := Library(target))
        code = emit_library(library)
    remember(key, code.hex())
    return code


def define_runtime(library: Library) -> None:
    define_sizes(library)
    define_memory(library)
    define_pool(library)
    _define_checkpoint(library)
    _define_call(library, RuntimeCall.SHAPES, _find_shapes)
    _define_call(library, RuntimeCall.RUN, _run)


def _define_call(library: Library, name: str, work: Callable[[Code, Call], None]) -> None:
    with library.function(f"{name}_in_workspace", [POINTER], gives=I32) as code:
        work(code, Call(code.parameters[0]))
    with library.function(name, CALL_PARAMETERS, export=True, gives=I32) as code:
        address, inputs, input_count, outputs, output_count, given = code.parameters
        model, message = Words(address), cleared_message(given)
        fail_if(address.eq(0), Status.BAD_ARGUMENT, message, "the model is null")
        description = Described(CallDescription, model.pointer(ModelWord.DESCRIPTION))
        for side, tensors, count in (("inputs", inputs, input_count), ("outputs", outputs, output_count)):
            wanted = getattr(description, side).count
            fail_if(
                count.ne(wanted), Status.BAD_ARGUMENT, message, f"the model has %lld {side}, not %llu", wanted, count
            )
            fail_if(tensors.eq(0) & (wanted > 0), Status.BAD_ARGUMENT, message, f"the {side} are null")
        workspace = _take_workspace(code, model, description)
        fail_if(workspace.address.eq(0), Status.NO_MEMORY, message, "there is not enough memory for a call")
        workspace[Workspace.MODEL], workspace[Workspace.MESSAGE] = address, message
        workspace[Workspace.INPUTS], workspace[Workspace.OUTPUTS] = inputs, outputs
        with default_float_mode(code):
            status = code.result_of(f"{name}_in_workspace", workspace.address)
        _put_back(code, model, description, workspace)
        code.leave(status)


def _take_workspace(code: Code, model: Words, description: Described) -> Words:
    found = Variable(null(code))
    with counting(code.dim(ModelWord.SIZE - ModelWord.IDLE)) as slot, when(found.get().eq(0)):
        found.set(model.atomic(slot + ModelWord.IDLE, AtomicAction.XCHG, null(code)))
    with when(found.get().eq(0)):
        found.set(code.libc("calloc", description.workspace_words, 8, gives=POINTER))
    return Words(found.get())


def _put_back(code: Code, model: Words, description: Described, workspace: Words) -> None:
    left_over = Variable(workspace.address)
    with counting(code.dim(ModelWord.SIZE - ModelWord.IDLE)) as slot, when(left_over.get().ne(0)):
        left_over.set(model.atomic(slot + ModelWord.IDLE, AtomicAction.XCHG, left_over.get()))
    free_workspace(code, description, Words(left_over.get()))


def free_workspace(code: Code, description: Described, workspace: Words) -> None:
    with when(workspace.address.ne(0)):
        buffers = workspace.at(description.buffers_at).address
        code.call(RuntimeCall.RELEASE, buffers, description.buffers.count, description.tensor_words)
        code.libc("free", workspace.address)


def _find_shapes(code: Code, call: Call) -> None:
    attempt(code, MEASURE, call.words.address)
    call.words[Workspace.THREADS] = 1
    attempt(code, CHECK_ROOM, call.words.address, 0)
    with call.description.outputs.each() as (number, port), when(call.output(number).pointer(TensorWord.DATA).eq(0)):
        call.output(number)[TensorWord.BYTES] = call.values[port.bytes].maximum(0)


def _run(code: Code, call: Call) -> None:
    description, frame, pool = call.description, call.frame, call.model.follow(ModelWord.POOL)
    attempt(code, MEASURE, call.words.address)
    is_shared = pool.address.ne(0) & (call.values[description.touched_bytes] >= LEAST_PARALLEL_BYTES)
    call.words[Workspace.THREADS], call.words[Workspace.STATUS] = 1, Status.OK
    with when(is_shared):
        call.words[Workspace.THREADS] = pool[Pool.THREADS]
    attempt(code, PLACE, call.words.address, 0)
    for word in (ModelWord.WEIGHTS, ModelWord.HOOK, ModelWord.EXCHANGE, ModelWord.FETCH):
        frame[Frame[word.name]] = call.model.pointer(word)
    with counting(description.given_symbols) as number:
        frame[number + Frame.SYMBOLS] = call.values[number]
    with counting(description.found_symbols) as number:
        frame[description.callback_at + 1 + number] = 0
    frame[description.callback_at] = code.address_of(_REACHED)
    call_with_pool(code, call.model.pointer(ModelWord.ENTRY), frame, pool, is_shared)
    # It is cleared here and not before the call, so that a request to stop is never lost.
    with when((failed := frame.atomic(Frame.FAILED_CHECK, AtomicAction.XCHG, 0)).ne(0)):
        _report(code, call, failed)
    _advance_states(call)


def _report(code: Code, call: Call, failed: Val) -> None:
    frame, at_checkpoint = call.frame, call.words[Workspace.STATUS]
    with call.description.kernel_checks.each() as (_, check):
        is_it, size = check.step.eq(frame[Frame.FAILED_STEP]) & check.number.eq(failed), frame[Frame.AXIS_SIZE]
        fail_if(is_it & size.eq(FOUND_NAN), Status.BAD_DATA, call.message, "%s", check.nan_message)
        problem = "%s: index %lld is out of range for an axis of size %lld; check the inputs"
        fail_if(is_it, Status.BAD_DATA, call.message, problem, check.layer, frame[Frame.BAD_INDEX], size)
    leave(code, at_checkpoint.eq(Status.OK).select(Status.STOPPED, at_checkpoint))


def _advance_states(call: Call) -> None:
    """A new state trades places with the old one, whose buffer the next call writes."""
    with call.description.outputs.each() as (number, port), when(port.replaces.ne(NONE) & port.is_in_place.eq(0)):
        old, new = call.input(port.replaces), call.output(number)
        with counting(call.description.tensor_words) as word:
            old[word], new[word] = new[word], old[word]


def _define_checkpoint(library: Library) -> None:
    with library.function(_RESIZE, [POINTER, I64], gives=I32) as code:
        workspace, checkpoint = code.parameters
        call = Call(workspace)
        with counting(call.description.found_symbols) as number:
            call.values[call.description.given_symbols + number] = call.frame[call.description.callback_at + 1 + number]
        code.call(EVALUATE, workspace)
        attempt(code, CHECK, workspace, call.description.ranges.address)
        attempt(code, CHECK, workspace, call.description.checks[checkpoint + 1].address)
        attempt(code, PLACE, workspace, 1)
    with library.function(_REACHED, [I64, POINTER]) as code:
        checkpoint, frame = code.parameters[0], Words(code.parameters[1])
        words = frame.at(-Workspace.FRAME)
        status = code.result_of(_RESIZE, words.address, checkpoint)
        with when(status.ne(Status.OK)):
            words[Workspace.STATUS], frame[Frame.FAILED_CHECK] = status.cast(I64), STOPPED
