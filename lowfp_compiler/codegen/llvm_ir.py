"""One walk over `func`, `scf` and `simd` ops, with a rule for each, that emits `llvmlite.ir`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from llvmlite import ir
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.codegen.units import Unit, whole
from lowfp_compiler.dialects import simd
from lowfp_compiler.dialects.simd import POINTER, AtomicAction, Lanes, lanes_of
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import BF16, BOOL, F16, F32, F64, Wide


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite has none. It only ever goes into an intrinsic."""

    def _to_string(self) -> str:
        return "bfloat"


SMALLEST_PAGE = 4096
_NOT_INTEGERS = {
    POINTER: ir.PointerType(),
    BF16: _BFloat(),
    F16: ir.HalfType(),
    F32: ir.FloatType(),
    F64: ir.DoubleType(),
}
_I8, _I32 = ir.IntType(8), ir.IntType(32)

# The instruction for floats, signed integers and unsigned integers.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "and": ("", "and_", "and_"),
    "or": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
# The other float functions are the LLVM intrinsics of their own names.
_RENAMED = {"abs": "fabs", "round": "roundeven"}


class _Attributes(ir.FunctionAttributes):  # type: ignore[misc]
    """llvmlite refuses attributes that it does not know."""

    # Without these, LLVM splits 512-bit vectors in half.
    WIDE_VECTORS = ('"min-legal-vector-width"="512"', '"prefer-vector-width"="512"')
    # Only with a frame pointer does LLVM align the vectors that it spills. Otherwise one may straddle two pages,
    # depending on where the stack begins, and halve a loop's speed.
    ALIGNED_SPILLS = '"frame-pointer"="all"'
    _known = ir.FunctionAttributes._known | {*WIDE_VECTORS, ALIGNED_SPILLS}


class _Splat(ir.FormattedConstant):  # type: ignore[misc]
    """llvmlite would spell out every lane."""

    def __init__(self, scalar: Any, width: int) -> None:
        self.type, self.constant = ir.VectorType(scalar.type, width), f"splat ({scalar})"


class _VolatileLoad(ir.LoadInstr):  # type: ignore[misc]
    """llvmlite has no such flag."""

    def descr(self, buf: list[str]) -> None:
        super().descr(buf)
        buf[-1] = buf[-1].replace("load", "load volatile", 1)


@cache
def llvm_type(lanes: Lanes) -> Any:
    scalar = _NOT_INTEGERS.get(lanes.element) or ir.IntType(lanes.element.bits)
    return scalar if lanes.width == 1 else ir.VectorType(scalar, lanes.width)


def _mangled(lanes: Lanes) -> str:
    element = lanes.element
    scalar = "p0" if element is POINTER else f"{'f' if element.is_float else 'i'}{element.bits}"
    return scalar if lanes.width == 1 else f"v{lanes.width}{scalar}"


def _column(element: Wide) -> int:
    return 0 if element.is_float else 1 if element.kind == "int" else 2


def emit_llvm(module: ModuleOp, target: Target) -> str:
    return emit_unit(whole(module), target)


def emit_unit(unit: Unit, target: Target, other_targets: Mapping[str, Target] | None = None) -> str:
    """`other_targets` names functions that must run on other CPUs than the rest."""
    result = ir.Module("lowfp", context=ir.Context())
    result.triple = target.triple
    for op in (*unit.declared, *unit.defined):
        types = op.function_type
        inputs, outputs = ([llvm_type(lanes_of(each)) for each in side] for side in (types.inputs, types.outputs))
        signature = ir.FunctionType(outputs[0] if outputs else ir.VoidType(), inputs, "variadic" in op.attributes)
        function = ir.Function(result, signature, unit.symbols[op.sym_name.data])
        function.linkage = "" if op.sym_name.data in unit.shared or op in unit.declared else "internal"
    for op in unit.defined:
        other = (other_targets or {}).get(op.sym_name.data)
        function = _Emitter(result, unit.symbols, op, other or target).named(op.sym_name.data)
        if other:
            set.update(
                function.attributes, {f'"target-cpu"="{other.cpu}"', f'"target-features"="{other.llvm_features}"'}
            )
    return str(result)


def _first_lanes(mask: SSAValue) -> int:
    """How many lanes a mask has, if it is a constant and they are the first. Otherwise 0."""
    lanes = mask.owner.value if isinstance(mask.owner, simd.ConstantOp) else None
    return int(sum(lanes)) if isinstance(lanes, tuple) and list(lanes) == sorted(lanes, reverse=True) else 0


class _Emitter:
    def __init__(self, module: Any, symbols: Mapping[str, str], op: func.FuncOp, target: Target) -> None:
        self.module, self.symbols, self.target = module, symbols, target
        function = self.named(op.sym_name.data)
        inlining = "alwaysinline" if "inline" in op.attributes else "noinline"
        function.attributes = _Attributes(["nounwind", inlining, *_Attributes.WIDE_VECTORS, _Attributes.ALIGNED_SPILLS])
        for argument in function.args:
            if inlining == "alwaysinline" and isinstance(argument.type, ir.PointerType):
                argument.add_attribute("noalias")
        self.values: dict[SSAValue, Any] = dict(zip(op.body.block.args, function.args, strict=True))
        self.stack = ir.IRBuilder(function.append_basic_block("stack"))
        self.b = ir.IRBuilder(body := function.append_basic_block("body"))
        self.walk(op.body.block)
        self.stack.branch(body)

    def named(self, function: str) -> Any:
        return self.module.get_global(self.symbols[function])

    def walk(self, block: Block) -> None:
        for op in block.ops:
            rule = _RULES.get(simd.FunctionOp if isinstance(op, simd.FunctionOp) else type(op))
            if rule is None:
                raise LowfpError(f"{op.name} cannot be part of a lowered function")
            value = rule(self, op, *(self.values[operand] for operand in op.operands))
            if op.results:
                self.values[op.results[0]] = value

    def intrinsic(self, name: str, result: Any, arguments: Sequence[Any]) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.b.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), arguments)

    # Control flow

    def loop(self, op: scf.ForOp, start: Any, stop: Any, step: Any) -> None:
        b = self.b
        before, body, after = b.block, b.append_basic_block("loop"), b.append_basic_block("done")
        b.cbranch(b.icmp_signed("<", start, stop), body, after)
        b.position_at_end(body)
        index = self.values[op.body.block.args[0]] = b.phi(start.type)
        self.walk(op.body.block)
        following = b.add(index, step, flags=["nsw"])
        index.add_incoming(start, before)
        index.add_incoming(following, b.block)
        b.cbranch(b.icmp_signed("<", following, stop), body, after)
        b.position_at_end(after)

    def branch(self, op: scf.IfOp, condition: Any) -> None:
        with self.b.if_else(condition) as arms:
            for arm, region in zip(arms, op.regions, strict=True):
                with arm:
                    for block in region.blocks:
                        self.walk(block)

    def repeat(self, op: scf.WhileOp) -> None:
        b = self.b
        test, body, after = (b.append_basic_block(name) for name in ("test", "repeat", "done"))
        b.branch(test)
        b.position_at_end(test)
        self.walk(op.before_region.block)
        condition = op.before_region.block.last_op
        assert condition is not None
        b.cbranch(self.values[condition.operands[0]], body, after)
        b.position_at_end(body)
        self.walk(op.after_region.block)
        b.branch(test)
        b.position_at_end(after)

    def finish(self, op: Operation, *result: Any) -> None:
        self.b.ret(*result) if result else self.b.ret_void()

    def leave(self, op: simd.LeaveOp, *result: Any) -> None:
        self.finish(op, *result)
        self.b.position_at_end(self.b.append_basic_block("unreached"))

    def call_pointer(self, op: simd.CallOp, pointer: Any, *arguments: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        callee = self.b.inttoptr(self.b.ptrtoint(pointer, ir.IntType(64)), signature.as_pointer())
        self.b.call(callee, arguments)

    # Arithmetic

    def function(self, op: simd.FunctionOp, *operands: Any) -> Any:
        b, name = self.b, op.function
        source, result = lanes_of(op.operands[-1].type), lanes_of(op.results[0].type)
        element = source.element
        if name in _BINARY:
            return getattr(b, _BINARY[name][_column(element)])(*operands)
        if name in _COMPARISONS:
            return self.compare(_COMPARISONS[name], element, *operands)
        if name in ("min", "max"):
            left, right = operands
            keep_left = self.compare("<" if name == "min" else ">", element, left, right)
            if element.is_float:
                keep_left = b.or_(keep_left, b.fcmp_unordered("uno", left, left))
            return b.select(keep_left, left, right)
        if name == "select":
            return b.select(*operands)
        if name == "cast":
            return self.cast(operands[0], element, result)
        if name == "bitcast":
            return b.bitcast(operands[0], llvm_type(result))
        if element.is_float:
            if name == "neg":
                return b.fneg(operands[0])
            return self.intrinsic(f"llvm.{_RENAMED.get(name, name)}.{_mangled(result)}", llvm_type(result), operands)
        zero = ir.Constant(llvm_type(result), None)
        negated = b.sub(zero, operands[0])
        if name == "neg":
            return negated
        return b.select(self.compare("<", element, operands[0], zero), negated, operands[0])

    def compare(self, relation: str, element: Wide, left: Any, right: Any) -> Any:
        b = self.b
        floats = b.fcmp_unordered if relation == "!=" else b.fcmp_ordered
        return (floats, b.icmp_signed, b.icmp_unsigned)[_column(element)](relation, left, right)

    def cast(self, value: Any, source: Wide, result: Lanes) -> Any:
        to = result.element
        if to is BOOL:
            return self.compare("!=", source, value, ir.Constant(value.type, None))
        if source.is_float != to.is_float:
            name = ("", "fptosi", "fptoui")[_column(to)] or ("", "sitofp", "uitofp")[_column(source)]
        else:
            narrowing = "fptrunc" if to.is_float else "trunc"
            name = ("fpext", "sext", "zext")[_column(source)] if to.bits > source.bits else narrowing
        return getattr(self.b, name)(value, llvm_type(result))

    def constant(self, op: simd.ConstantOp) -> Any:
        lanes = lanes_of(op.results[0].type)
        scalar = llvm_type(Lanes(lanes.element))
        if lanes.element is POINTER:
            return ir.Constant(scalar, None)
        values = op.value if isinstance(op.value, tuple) else (op.value,)
        bits = lanes.element.bits
        constants = [ir.Constant(scalar, v if lanes.element.is_float else int(v) % 2**bits) for v in values]
        if lanes.width == 1:
            return constants[0]
        if len(constants) == 1:
            return _Splat(constants[0], lanes.width)
        return ir.Constant(llvm_type(lanes), constants)

    def pick_lanes(self, lanes: Sequence[int], first: Any, second: Any = None) -> Any:
        """One lane is a scalar. LLVM 22 can abort on a shuffle that gives a vector of one."""
        if len(lanes) == 1:
            return self.b.extract_element(first, _I32(lanes[0]))
        return self.b.shuffle_vector(first, second or first, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))

    def splat(self, op: simd.SplatOp, scalar: Any) -> Any:
        lanes = lanes_of(op.results[0].type)
        one = self.b.insert_element(ir.Constant(llvm_type(lanes), ir.Undefined), scalar, _I32(0))
        return self.b.shuffle_vector(one, one, ir.Constant(ir.VectorType(_I32, lanes.width), None))

    def any_lane(self, mask: Any) -> Any:
        return self.intrinsic(f"llvm.vector.reduce.or.v{mask.type.count}i1", ir.IntType(1), [mask])

    def named_intrinsic(self, op: simd.IntrinsicOp, *operands: Any) -> Any:
        result = llvm_type(lanes_of(op.results[0].type)) if op.results else ir.VoidType()
        return self.intrinsic(op.named, result, operands)

    # Memory

    def table(self, op: simd.TableOp) -> Any:
        content = bytearray.fromhex(op.hex)
        table = ir.GlobalVariable(self.module, ir.ArrayType(_I8, len(content)), self.module.get_unique_name("table"))
        table.initializer = ir.Constant(table.value_type, content)
        table.global_constant, table.linkage, table.align = True, "private", 64
        table.section = ".text" if op.executable else ""
        return self.opaque(table)

    def opaque(self, pointer: Any) -> Any:
        return ir.FormattedConstant(ir.PointerType(), pointer.get_reference())

    def allocate(self, op: simd.StackOp, initial: Any) -> Any:
        slot = self.stack.alloca(initial.type if op.count == 1 else ir.ArrayType(initial.type, op.count))
        slot.align = 8 if op.count == 1 else 64
        self.b.store(initial, self.opaque(slot), align=1)
        return self.opaque(slot)

    def offset(self, op: simd.OffsetOp, pointer: Any, index: Any) -> Any:
        address = self.b.gep(pointer, [index], source_etype=ir.IntType(8 * op.stride))
        address.type = llvm_type(lanes_of(op.results[0].type))
        return address

    def load(self, op: simd.LoadOp, pointer: Any, mask: Any = None) -> Any:
        lanes, pointers = lanes_of(op.results[0].type), lanes_of(op.operands[0].type)
        result = llvm_type(lanes)
        if mask is None and pointers.width == 1:
            return self.plain_load(pointer, result, op.volatile)
        mask = mask or _Splat(ir.IntType(1)(1), lanes.width)
        name = f"llvm.masked.{'load' if pointers.width == 1 else 'gather'}.{_mangled(lanes)}.{_mangled(pointers)}"
        masked_load = partial(self.intrinsic, name, result, [pointer, mask, ir.Constant(result, None)])
        if pointers.width > 1 or self.target.masks_loads_of(lanes.element.bits):
            return masked_load()
        return self.load_within_page(op, pointer, mask, masked_load)

    def plain_load(self, pointer: Any, result: Any, volatile: bool) -> Any:
        loaded = self.b.load(pointer, typ=result, align=1)
        if volatile:
            loaded.__class__ = _VolatileLoad
        return loaded

    def load_within_page(self, op: simd.LoadOp, pointer: Any, mask: Any, otherwise: Callable[[], Any]) -> Any:
        """LLVM would branch for each lane. A vector that lies in one page, and has a lane in use, can be read whole."""
        b, lanes, word = self.b, lanes_of(op.results[0].type), ir.IntType(64)
        result, room = llvm_type(lanes), SMALLEST_PAGE - lanes.width * lanes.element.storage.itemsize
        fits = b.icmp_unsigned("<=", b.and_(b.ptrtoint(pointer, word), word(SMALLEST_PAGE - 1)), word(room))
        is_used = self.any_lane(mask)
        with b.if_else(b.and_(fits, is_used), likely=True) as (at_once, by_lane):
            with at_once:
                # Volatile, so that LLVM draws no conclusions from a read past the end of an object.
                whole = b.select(mask, self.plain_load(pointer, result, True), ir.Constant(result, None)), b.block
            with by_lane:
                some = otherwise(), b.block
        found = b.phi(result)
        for value, block in (whole, some):
            found.add_incoming(value, block)
        return found

    def store(self, op: simd.StoreOp, pointer: Any, value: Any, mask: Any = None) -> None:
        lanes, pointers = lanes_of(op.operands[1].type), lanes_of(op.operands[0].type)
        if mask is None and pointers.width == 1:
            self.b.store(value, pointer, align=1)
            return
        if pointers.width == 1 and not self.target.has_avx512 and (count := _first_lanes(op.operands[2])):
            self.store_in_pieces(pointer, value, count, lanes.element)
            return
        if pointers.width == 1 and self.target.has_avx512 and not lanes.element.is_float and lanes.element.bits < 64:
            # LLVM 22 folds a truncation into the store, and forgets it if it finds that the mask has only one lane.
            mask = self.unknown_mask(mask)
        mask = mask or _Splat(ir.IntType(1)(1), lanes.width)
        name = f"llvm.masked.{'store' if pointers.width == 1 else 'scatter'}.{_mangled(lanes)}.{_mangled(pointers)}"
        self.intrinsic(name, ir.VoidType(), [value, pointer, mask])

    def store_in_pieces(self, pointer: Any, value: Any, count: int, element: Wide) -> None:
        """Stores the first lanes by powers of two. A masked store takes tens of cycles on AMD's AVX2, if it exists."""
        start = 0
        while start < count:
            size = 1 << (count - start).bit_length() - 1
            address = self.b.gep(pointer, [_I32(start)], source_etype=ir.IntType(8 * element.storage.itemsize))
            address.type = ir.PointerType()
            self.b.store(self.pick_lanes(range(start, start + size), value), address, align=1)
            start += size

    def unknown_mask(self, mask: Any) -> Any:
        """The same mask, passed through an empty assembly statement that LLVM cannot see into."""
        b, bits, word = self.b, ir.IntType(mask.type.count), ir.IntType(64)
        barrier = ir.InlineAsm(ir.FunctionType(word, [word]), "", "=r,0")
        hidden = b.call(barrier, [b.zext(b.bitcast(mask, bits), word)], attrs=("readnone", "nounwind"))
        return b.bitcast(b.trunc(hidden, bits), mask.type)

    def prefetch(self, op: simd.PrefetchOp, pointer: Any) -> None:
        read, locality, data = _I32(0), _I32(4 - op.level), _I32(1)
        self.intrinsic("llvm.prefetch.p0", ir.VoidType(), [pointer, read, locality, data])

    def atomic(self, op: simd.AtomicOp, pointer: Any, value: Any = None) -> Any:
        if op.action == AtomicAction.LOAD:
            return self.b.load_atomic(pointer, "acquire", 8, typ=llvm_type(lanes_of(op.results[0].type)))
        return self.b.atomic_rmw(str(op.action), pointer, value, "acq_rel")


_RULES: dict[type[Operation], Callable[..., Any]] = {
    scf.ForOp: _Emitter.loop,
    scf.IfOp: _Emitter.branch,
    scf.WhileOp: _Emitter.repeat,
    scf.YieldOp: lambda self, op: None,
    scf.ConditionOp: lambda self, op, condition: None,
    func.ReturnOp: _Emitter.finish,
    simd.LeaveOp: _Emitter.leave,
    func.CallOp: lambda self, op, *arguments: self.b.call(self.named(op.callee.string_value()), arguments),
    simd.CallOp: _Emitter.call_pointer,
    simd.AddressOp: lambda self, op: self.opaque(self.named(op.of)),
    simd.FunctionOp: _Emitter.function,
    simd.ConstantOp: _Emitter.constant,
    simd.ShuffleOp: lambda self, op, *vectors: self.pick_lanes(op.lanes, *vectors),
    simd.SplatOp: _Emitter.splat,
    simd.AnyOp: lambda self, op, mask: self.any_lane(mask),
    simd.IntrinsicOp: _Emitter.named_intrinsic,
    simd.TableOp: _Emitter.table,
    simd.StackOp: _Emitter.allocate,
    simd.OffsetOp: _Emitter.offset,
    simd.LoadOp: _Emitter.load,
    simd.StoreOp: _Emitter.store,
    simd.PrefetchOp: _Emitter.prefetch,
    simd.AtomicOp: _Emitter.atomic,
}
