"""Gives a call its buffers: the arena, the scratch, slots that grow, and the outputs and states that have none."""

from lowfp_compiler.codegen.code import Code, Library, Pointer, Val, Variable
from lowfp_compiler.codegen.runtime.records import Call, Described, Words, attempt, counting, fail_if, text, when
from lowfp_compiler.codegen.runtime.sizes import is_new_state, set_shape
from lowfp_compiler.dialects.simd import POINTER
from lowfp_compiler.formats.wide import F64, I32, I64, U8
from lowfp_compiler.runtime.abi import ALIGNMENT, Frame, ModelWord, RuntimeCall, Status, TensorWord, Workspace
from lowfp_compiler.runtime.description import NONE

CHECK_ROOM, PLACE = "lowfp_check_room", "lowfp_place"
_PROVIDE = "lowfp_provide"
HUGE_PAGE_BYTES = 2**21
MADV_HUGEPAGE = 14


def define_memory(library: Library) -> None:
    with library.function(RuntimeCall.RELEASE, [POINTER, I64, I64], export=True) as code:
        tensors, count, words = code.parameters
        with counting(tensors.eq(0).select(0, count)) as number:
            _release(code, Words(tensors).at(number * words))
    with library.function(_PROVIDE, [POINTER, I64, I64, POINTER, POINTER], gives=I32) as code:
        tensor, need, keeps, label, message = code.parameters
        _provide(code, Words(tensor), need, keeps.ne(0), label, message)
    with library.function(CHECK_ROOM, [POINTER, I64], gives=I32) as code:
        _check_room(code, Call(code.parameters[0]), code.parameters[1].ne(0))
    with library.function(PLACE, [POINTER, I64], gives=I32) as code:
        attempt(code, CHECK_ROOM, *code.parameters)
        _place(code, Call(code.parameters[0]), code.parameters[1])


def _release(code: Code, tensor: Words) -> None:
    with when(tensor[TensorWord.OWNED].ne(0)):
        code.libc("free", tensor.pointer(TensorWord.DATA))
        for word in (TensorWord.DATA, TensorWord.BYTES, TensorWord.OWNED):
            tensor[word] = 0


def _is_callers(tensor: Words) -> Val:
    return tensor.pointer(TensorWord.DATA).ne(0) & tensor[TensorWord.OWNED].eq(0)


def _room(tensor: Words) -> Val:
    return tensor.pointer(TensorWord.DATA).eq(0).select(0, tensor[TensorWord.BYTES])


def _provide(code: Code, tensor: Words, need: Val, keeps: Val, label: Val, message: Val) -> None:
    """Makes a buffer hold `need` bytes. At a checkpoint it `keeps` its contents, such as a loop's results so far."""
    old, room = tensor.pointer(TensorWord.DATA), _room(tensor)
    with when(old.eq(0) | (room < need)):
        problem = "%s needs %lld bytes, and its buffer has %lld"
        fail_if(_is_callers(tensor), Status.BAD_ARGUMENT, message, problem, label, need, room)
        with when(~keeps):
            _release(code, tensor)
        # A decoder's arena grows with every token, and a loop's results with every iteration.
        size, new = need.maximum(room + room / 4).maximum(1), code.stack(POINTER, 1)
        is_large = size >= 2 * HUGE_PAGE_BYTES
        is_refused = code.libc("posix_memalign", new, is_large.select(HUGE_PAGE_BYTES, ALIGNMENT), size).ne(0)
        problem = "there is not enough memory for %lld bytes of %s; use smaller inputs"
        fail_if(is_refused, Status.NO_MEMORY, message, problem, size, label)
        if code.target.is_linux:
            with when(is_large):
                code.libc("madvise", new.load(), size, MADV_HUGEPAGE)
        with when(keeps & old.ne(0)):
            code.libc("memcpy", new.load(), old, room, gives=POINTER)
        _release(code, tensor)
        tensor[TensorWord.DATA], tensor[TensorWord.BYTES], tensor[TensorWord.OWNED] = new.load(), size, 1


def _buffer_bytes(call: Call, buffer: Described) -> Val:
    """In float64, which cannot overflow."""
    copies = buffer.word.eq(Frame.SCRATCH).select(call.words[Workspace.THREADS], 1)
    size: Val = call.values[buffer.bytes].maximum(0).cast(F64) * copies.cast(F64)
    return size


def _check_room(code: Code, call: Call, is_checkpoint: Val) -> None:
    """Refuses more than the machine has. The system would grant it, and then kill the process."""
    total, outgrown = Variable(call.model[ModelWord.HELD_BYTES].cast(F64)), Variable(code.dim(0))

    def count(tensor: Words, need: Val) -> None:
        total.set(total.get() + need)
        # While a buffer grows, the old one is there too.
        with when(is_checkpoint & (_room(tensor).cast(F64) < need)):
            outgrown.set(outgrown.get().maximum(_room(tensor)))

    with call.description.buffers.each() as (number, buffer):
        count(call.buffer(number), _buffer_bytes(call, buffer))
    for ports, tensor_of in ((call.description.inputs, call.input), (call.description.outputs, call.output)):
        with ports.each() as (number, port), when(~_is_callers(tensor_of(number)) & port.is_in_place.eq(0)):
            count(tensor_of(number), call.values[port.bytes].maximum(0).cast(F64))
    needed, memory = total.get() + outgrown.get().cast(F64), call.model[ModelWord.MEMORY_BYTES].cast(F64)
    remedy = is_checkpoint.select(text(code, "check the inputs that decide its sizes"), text(code, "use smaller sizes"))
    problem = "this needs %.2f GB of memory, and this machine or container has %.2f; %s"
    fail_if(needed > memory, Status.NO_MEMORY, call.message, problem, needed / 1e9, memory / 1e9, remedy)


def _place(code: Code, call: Call, is_checkpoint: Val) -> None:
    """Points the frame at buffers that are large enough for the sizes as they are now."""
    description, frame = call.description, call.frame

    def provide(tensor: Words, need: Val, label: Val) -> None:
        attempt(code, _PROVIDE, tensor.address, need, is_checkpoint, label, call.message)

    with when(is_checkpoint.eq(0)), description.inputs.each() as (number, port):
        tensor, need = call.input(number), call.values[port.bytes]
        with when(is_new_state(port, tensor)):
            provide(tensor, need, port.label)
            _start_state(code, call, port, tensor)
        problem = "%s needs %lld bytes, and its buffer has %lld"
        fail_if(_room(tensor) < need, Status.BAD_ARGUMENT, call.message, problem, port.label, need, _room(tensor))
        frame[description.inputs_at + number] = tensor.pointer(TensorWord.DATA)
    with description.buffers.each() as (number, buffer):
        provide(call.buffer(number), _buffer_bytes(call, buffer).cast(I64), text(code, "intermediate values"))
        frame[buffer.word] = call.buffer(number).pointer(TensorWord.DATA)
    frame[Frame.SCRATCH_STRIDE] = call.values[description.scratch]
    with description.outputs.each() as (number, port):
        set_shape(call, port, call.output(number))
        with when(port.is_in_place.ne(0)):
            frame[description.outputs_at + number] = call.input(port.replaces).pointer(TensorWord.DATA)
        with code.otherwise():
            provide(call.output(number), call.values[port.bytes], port.label)
            frame[description.outputs_at + number] = call.output(number).pointer(TensorWord.DATA)


def _start_state(code: Code, call: Call, port: Described, tensor: Words) -> None:
    data, size = tensor.pointer(TensorWord.DATA), call.values[port.bytes]
    set_shape(call, port, tensor)
    with when(port.initial.eq(NONE)):
        code.libc("memset", data, 0, size, gives=POINTER)
    with code.otherwise():
        weights = Pointer(call.model.pointer(ModelWord.WEIGHTS), U8)
        code.libc("memcpy", data, weights.at(port.initial), size, gives=POINTER)
