"""Works out a call's sizes, and checks them.

measure(workspace):
    take each symbol from an input
    evaluate the steps, which gives every other size
    check the symbols' ranges, the inputs' shapes and the graph's constraints
    give each output its shape
"""

from lowfp_compiler.codegen.code import Code, Library, Pointer, Val, Variable
from lowfp_compiler.codegen.runtime.records import (
    Call,
    Described,
    Table,
    Words,
    attempt,
    counting,
    fail_if,
    leave,
    say,
    text,
    when,
)
from lowfp_compiler.dialects.simd import POINTER
from lowfp_compiler.formats.wide import F32, F64, I32, I64
from lowfp_compiler.runtime.abi import Status, TensorWord
from lowfp_compiler.runtime.description import ACTIONS, HUGE, NONE, Phrase, SizeCheck
from lowfp_compiler.shapes import dims, reals
from lowfp_compiler.shapes.spec import Role

EVALUATE, CHECK, MEASURE = "lowfp_evaluate", "lowfp_check", "lowfp_measure"
_SAY_PHRASES = "lowfp_say_phrases"


def define_sizes(library: Library) -> None:
    with library.function(EVALUATE, [POINTER]) as code:
        _evaluate(Call(code.parameters[0]))
    with library.function(_SAY_PHRASES, [POINTER, POINTER]) as code:
        call = Call(code.parameters[0])
        with Table(Phrase, code.parameters[1]).each() as (_, phrase):
            say(call.message, "%s", phrase.text)
            with when(phrase.value.ne(NONE)):
                say(call.message, "%lld", call.values[phrase.value])
    with library.function(CHECK, [POINTER, POINTER], gives=I32) as code:
        call = Call(code.parameters[0])
        with Table(SizeCheck, code.parameters[1]).each() as (_, check):
            left, right = call.values[check.left], call.values[check.right]
            with when(check.is_equality.ne(0).select(left.ne(right), left < right) | _is_huge(left) | _is_huge(right)):
                code.call(_SAY_PHRASES, call.words.address, check.message.address)
                leave(code, check.status)
    with library.function(MEASURE, [POINTER], gives=I32) as code:
        _measure(code, Call(code.parameters[0]))


def _is_huge(size: Val) -> Val:
    return (size >= HUGE) | (size <= -HUGE)


def _evaluate(call: Call) -> None:
    first = call.description.given_symbols + call.description.found_symbols
    with call.description.steps.each() as (number, step):
        action, left, right = step.action, call.values[step.left], call.values[step.right]
        for each, name in enumerate(ACTIONS):
            with when(action.eq(each)):
                call.values[first + number] = step.constant if name == "constant" else _result(name, left, right)


def _result(action: str, left: Val, right: Val) -> Val:
    """As `dims.evaluate`, except that a size which has become huge stays so."""
    real, other = left.bitcast(F64), right.bitcast(F64)
    match action.split():
        case ["add"]:
            return _is_huge(left).select(left, _is_huge(right).select(right, (left + right).clamp(-HUGE, HUGE)))
        case ["mul"]:
            estimate = left.cast(F64) * right.cast(F64)
            return (abs(estimate) < HUGE).select(left * right, (estimate < 0).select(-HUGE, HUGE))
        case ["div"]:
            divisor = right.maximum(1)
            return _is_huge(left).select(left, (left < 0).select(left - divisor + 1, left) / divisor)
        case ["f64"]:
            return left.cast(F64).bitcast(I64)
        case ["int"]:
            return real.is_nan().select(0, real.clamp(-dims.SIZE_LIMIT, dims.SIZE_LIMIT)).cast(I64)
        case ["real", "f32"]:
            return real.cast(F32).cast(F64).bitcast(I64)
        case ["real", function]:
            return real.apply(function, *(real, other)[: reals.FUNCTIONS[function].nin]).bitcast(I64)
    return left.apply(action, left, right)


def is_new_state(port: Described, tensor: Words) -> Val:
    """A state with no data has yet to start."""
    is_state: Val = port.role.eq(list(Role).index(Role.STATE))
    return is_state & tensor.pointer(TensorWord.DATA).eq(0)


def set_shape(call: Call, port: Described, tensor: Words) -> None:
    tensor[TensorWord.RANK] = port.axes.count
    with port.axes.each() as (number, axis):
        tensor[number + TensorWord.SHAPE] = call.values[axis.size]


def _measure(code: Code, call: Call) -> None:
    description, workspace = call.description, call.words.address
    with description.start_values.each() as (number, value):
        call.values[number] = value
    with description.sources.each() as (_, source):
        _take_symbol(code, call, source)
    code.call(EVALUATE, workspace)
    attempt(code, CHECK, workspace, description.ranges.address)
    with description.inputs.each() as (number, port), when(~is_new_state(port, call.input(number))):
        _check_shape(code, call, port, call.input(number))
    attempt(code, CHECK, workspace, description.checks[code.dim(0)].address)
    with description.outputs.each() as (number, port):
        set_shape(call, port, call.output(number))


def _take_symbol(code: Code, call: Call, source: Described) -> None:
    tensor, port = call.input(source.input), call.description.inputs[source.input]
    with when(source.axis.eq(NONE)):
        is_missing = tensor.pointer(TensorWord.DATA).eq(0) | (tensor[TensorWord.BYTES] < 8)
        fail_if(is_missing, Status.BAD_ARGUMENT, call.message, "%s is a size, and needs one int64_t", port.label)
        call.values[source.symbol] = Pointer(tensor.pointer(TensorWord.DATA), I64).load()
    with code.otherwise(), when(tensor[TensorWord.RANK].eq(port.axes.count) & ~is_new_state(port, tensor)):
        call.values[source.symbol] = tensor[source.axis + TensorWord.SHAPE]


def _check_shape(code: Code, call: Call, port: Described, tensor: Words) -> None:
    rank = tensor[TensorWord.RANK]
    fits = Variable(rank.eq(port.axes.count))
    with port.axes.each() as (number, axis):
        fits.set(fits.get() & tensor[number + TensorWord.SHAPE].eq(call.values[axis.size]))
    with when(~fits.get()):
        say(call.message, "%s must have shape %s", port.label, port.shape_text)
        with when(rank.eq(port.axes.count)):
            code.call(_SAY_PHRASES, call.words.address, port.known_sizes.address)
        is_listed = (rank >= 0) & (rank <= call.description.tensor_words - TensorWord.SHAPE)
        fail_if(~is_listed, Status.WRONG_SHAPE, call.message, ", not %lld axes", rank)
        say(call.message, ", not [")
        with counting(rank) as number:
            separator = number.eq(0).select(text(code, ""), text(code, ", "))
            say(call.message, "%s%lld", separator, tensor[number + TensorWord.SHAPE])
        say(call.message, "]")
        leave(code, Status.WRONG_SHAPE)
