"""Takes a module that an earlier version stored to today's IR. Nothing else in the compiler knows an old form."""

import re

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import InsertPoint, Rewriter

from lowfp_compiler.dialects import lowfp, nn, simd
from lowfp_compiler.dialects.types import type_of
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import F32, F64
from lowfp_compiler.ir.attention import raise_attention
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import MAIN, VERSION, module_attribute, set_module_attribute
from lowfp_compiler.ir.rewriting import replace
from lowfp_compiler.runtime.abi import Frame
from lowfp_compiler.shapes import dims


def upgrade(module: ModuleOp, name: str) -> None:
    """Changes a module that is parsed, and not yet verified. `name` is its file's."""
    # Version 1 has no mark.
    version = module_attribute(module, "version") or "1"
    if version not in map(str, range(1, VERSION + 1)):
        raise LowfpError(f"{name} has IR version {version}, and this lowfp reads up to {VERSION}; upgrade lowfp")
    if version == "1":
        for op in list(module.walk()):
            if isinstance(op, lowfp.UnpackOp):
                _count_bits(op)
            elif isinstance(op, nn.WindowOp) and op.results:
                _collapse_count(op)
            elif isinstance(op, nn.WeightOp | lowfp.ScaledMatmulOp):
                _read_facts(op)
            elif isinstance(op, nn.FunctionOp) and op.function == "tanh":
                _widen_tanh(op)
            elif isinstance(op, func.FuncOp):
                _move_fetch(op)
        _raise_attention(module)
    set_module_attribute(module, "version", str(VERSION))


def _raise_attention(module: ModuleOp) -> None:
    """`form-kernels` found attention itself, so IR that is past `raise` has it spelled out."""
    if module_attribute(module, "stage") not in (None, "import") and MAIN in nn.graphs(module):
        module.verify()
        raise_attention(nn.graphs(module)[MAIN])


def _count_bits(op: lowfp.UnpackOp) -> None:
    """Two flags gave the width of the stored numbers."""
    for flag, bits in (("nibbles", 4), ("sextets", 6)):
        if getattr(op.attributes.pop(flag, None), "data", False):
            op.bits = bits


def _collapse_count(op: nn.WindowOp) -> None:
    """0.1.0 wrote a symbolic number of windows as a quotient of a quotient. A slice gives later ops that spelling."""
    op.check_settings()
    op.check_axis(op.axis, (old := op.spec).rank)
    if (count := dims.collapsed(op.new_size)) != op.new_size:
        windows = Rewriter.replace_value_with_new_type(op.result, type_of(old.resized(op.axis, count)))
        same = nn.SliceOp.make(windows, spec=old, axis=op.axis, start=0, at=op.at)
        Rewriter.insert_op(same, InsertPoint.after(op))
        windows.replace_uses_with_if(same.result, lambda use: use.operation is not same)


def _read_facts(op: nn.WeightOp | lowfp.ScaledMatmulOp) -> None:
    """These were parts of a weight's name, and of a matmul's reason."""
    op.check_settings()
    if isinstance(op, nn.WeightOp):
        op.frozen |= " (literal)" in op.named
        op.made_by = "smooth" if op.named.startswith("smoothing factors") else op.made_by
    elif split := re.fullmatch(r"(.*K = (\d+);.*); then K was split over \d+ ranks", op.because):
        op.because, op.whole_depth = split[1], int(split[2])


def _widen_tanh(op: nn.FunctionOp) -> None:
    """A float32 tanh was computed in float64, and rounded once."""
    op.verify()
    if op.spec.element is F32:
        (x,) = Builder.at(op).operands(op)
        replace(op, x.cast(F64).tanh().cast(F32).value)


def _move_fetch(function: func.FuncOp) -> None:
    """The word FETCH lay before the frame, and the sizes began in its place."""
    name = function.sym_name.data
    takes_frame = name.startswith("lowfp_") or name.endswith(("_launch", "_body"))
    if not (takes_frame and function.body.blocks and function.args):
        return
    for use in list(function.args[0].uses):
        match use.operation, [operand.owner for operand in use.operation.operands]:
            case simd.OffsetOp() as offset, [_, simd.ConstantOp(value=int(word)) as constant]:
                moved = constant.clone()
                moved.value = Frame.FETCH.value if word == -1 else word + (word >= Frame.FETCH)
                Rewriter.insert_op(moved, InsertPoint.before(offset))
                offset.operands[1] = moved.results[0]
