"""The functions that run one kernel.

KERNEL_launch(frame, step, buffers):
    for task in the kernel's tasks:  # spread over the threads by lowfp_dispatch
        KERNEL_task -> KERNEL_body(frame, task, scratch, buffers)
"""

from collections.abc import Mapping

from lowfp_compiler.codegen.code import Code, Library, Pointer, Val
from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.codegen.workers import DISPATCH
from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.dialects.collectives import ExchangeOp, ExchangeRowsOp, ToWireOp, TransferOp
from lowfp_compiler.dialects.simd import POINTER
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.formats.wide import I64, U8
from lowfp_compiler.kernels.attention import AttentionLoops
from lowfp_compiler.kernels.concat import ConcatLoops
from lowfp_compiler.kernels.exchange import ExchangeCall, RowExchangeCall
from lowfp_compiler.kernels.lines import ScanLoops, ScatterLoops
from lowfp_compiler.kernels.loops import THREADS, LoopNest
from lowfp_compiler.kernels.matmul.group_loops import GroupLoops
from lowfp_compiler.kernels.matmul.loops import MatmulLoops
from lowfp_compiler.kernels.matmul.narrow_groups import narrow_groups
from lowfp_compiler.kernels.matmul.routed import RoutedLoops
from lowfp_compiler.kernels.matmul.tiling import checked_dot_kernel
from lowfp_compiler.kernels.records import RecordLoops
from lowfp_compiler.kernels.row_totals import RowTotalLoops, has_only_row_totals
from lowfp_compiler.kernels.rows import RowLoops
from lowfp_compiler.kernels.stencil import StencilLoops, find_stencil
from lowfp_compiler.kernels.top_k import TopKLoops
from lowfp_compiler.kernels.transposing import TransposingLoops, better_lane_axes
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.kernels.wire import WireLoops
from lowfp_compiler.runtime.abi import Frame
from lowfp_compiler.shapes.dims import Dim


def open_frame(code: Code, symbols: Mapping[str, int]) -> Pointer:
    """`symbols` gives the word of each size to load."""
    frame = Pointer(code.parameters[0], I64)
    code.bind(THREADS.text, frame.at(Frame.THREADS).load())
    for name, word in symbols.items():
        code.bind(name, frame.at(word).load())
    return frame


def _loops_for(kernel: nn.GraphOp, root: nn.TensorOp, target: Target) -> LoopNest:
    match kernel.all(lowfp.ScaledMatmulOp):
        case [] if isinstance(root, ExchangeOp):
            return ExchangeCall(root)
        case [] if isinstance(root, ExchangeRowsOp):
            return RowExchangeCall(root)
        case [] if isinstance(root, ToWireOp):
            return WireLoops(root)
        case [] if isinstance(root, nn.TopKOp):
            return TopKLoops(root)
        case [] if isinstance(root, nn.ConcatOp) and root.is_wide:
            return ConcatLoops(root)
        case [] if isinstance(root, nn.ScanOp):
            return ScanLoops(root)
        case [] if isinstance(root, nn.ScatterOp):
            return ScatterLoops(root)
        case [] if isinstance(root, lowfp.RecordsOp):
            return RecordLoops(root)
        case [] if stencil := find_stencil(kernel, root):
            return StencilLoops(kernel, root, stencil)
        case [] if (axes := better_lane_axes(root, kernel.ops)) is not None:
            return TransposingLoops(kernel, root, axes)
        case [] if isinstance(root, nn.ReduceOp) and has_only_row_totals(kernel, root):
            return RowTotalLoops(kernel, root)
        case []:
            return RowLoops(kernel, root, target)
        case [matmul]:
            dot, groups = checked_dot_kernel(matmul, target), narrow_groups(matmul)
            if groups and groups.suits(dot) and not isinstance(root, ToWireOp):
                return GroupLoops(dot, groups, root)
            return (RoutedLoops if matmul.routed else MatmulLoops)(matmul, root, target)
    return AttentionLoops(kernel, root, target)


def lower_kernel(library: Library, kernel: nn.GraphOp, words: Mapping[str, int], is_odd: int | None) -> Dim:
    """Defines a kernel's `_launch`, `_task` and `_body` functions. Returns the bytes of scratch that a task uses.

    `words` says where the frame has each size, and for a kernel in a loop, `is_odd` where it has the loop's parity.
    """
    name, ports = kernel.named, [port.result for port in kernel.all(nn.InputOp)]
    root = nn.producer(kernel.all(nn.OutputOp)[0].operands[0])
    count, used = len(ports) + 1, {symbol for op in kernel.ops for symbol in op.symbols}
    symbols = {symbol: word for symbol, word in words.items() if symbol in used}
    is_empty = spec_of(root.operands[1] if isinstance(root, nn.UpdateOp) else root.result).size == 0
    # A kernel with an empty result does nothing, except an exchange: the other ranks wait for its message.
    if is_empty and not isinstance(root, TransferOp):
        with library.function(f"{name}_launch", [POINTER, I64, *[POINTER] * count]):
            return 0
    loops = _loops_for(kernel, root, library.target)
    kernel.plan = loops.summary

    with library.function(f"{name}_body", [POINTER, I64, POINTER, *[POINTER] * count], inline=True) as code:
        frame = open_frame(code, symbols)
        _, task, scratch, *inputs, output = code.parameters
        emitter = ValueEmitter(code, frame, kernel, dict(zip(ports, inputs, strict=True)))
        if is_odd is not None:
            emitter.runs_backward = code.name(frame.at(is_odd).load(), limit=2)
        # LLVM does not move a load out of a loop that may never run, nor then what follows from it.
        for port in ports:
            if spec_of(port).size == 1:
                emitter.read(port, (0,) * spec_of(port).rank)
        loops.emit(emitter, code.name(task), Pointer(scratch, U8), output)

    with library.function(f"{name}_task", [POINTER, POINTER, I64, POINTER]) as code:
        frame_pointer, table, task, scratch = code.parameters
        buffers = [Pointer(table, POINTER).at(index).load() for index in range(count)]
        code.call(f"{name}_body", frame_pointer, task, scratch, *buffers)

    with library.function(f"{name}_launch", [POINTER, I64, *[POINTER] * count]) as code:
        frame, stack = open_frame(code, symbols), code.stack(POINTER, count)
        _, step, *buffers = code.parameters
        for index, buffer in enumerate(buffers):
            stack.at(index).store(buffer)
        emitter = ValueEmitter(code, frame, kernel, dict(zip(ports, buffers, strict=False)))

        def dispatch(tasks: Dim, is_last: Val | int) -> None:
            code.call(DISPATCH, frame, code.address_of(f"{name}_task"), stack, tasks, step, is_last)

        loops.launch(emitter, step, dispatch)
    return loops.scratch.size
