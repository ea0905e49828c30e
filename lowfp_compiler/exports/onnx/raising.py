"""Rewrites a frozen graph in the ops that ONNX runtimes have kernels for, and fuse with Q/DQ."""

from collections.abc import Callable

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import warn
from lowfp_compiler.exports.convolutions import Convolution, rewrite_convolutions
from lowfp_compiler.exports.onnx import layers, windows
from lowfp_compiler.exports.onnx.patterns import Matcher
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import apply_pattern, dissolve, sweep, tidy
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.passes.graph.sink_transposes import SinkTranspose


def raise_to_onnx(program: Program, stays_matmul: Callable[[Convolution], bool]) -> None:
    graph, matcher = program.main, Matcher(program.weights)

    def apply(*rules: layers.Rule) -> None:
        def first_fit(builder: Builder, op: nn.TensorOp) -> Tensor | None:
            # onnxruntime's kernels for these layers refuse empty tensors.
            if (
                len(op.results) != 1
                or op.spec.element is not F32
                or any(x.size == 0 for x in (op.spec, *op.operand_specs))
            ):
                return None
            results = (rule(matcher, builder.tensor(op.result)) for rule in rules)
            return next((result for result in results if result is not None), None)

        sweep(graph, nn.TensorOp, first_fit)
        tidy(graph)

    def cancel_transposes() -> None:
        apply_pattern(graph, SinkTranspose(graph, everywhere=True))
        tidy(graph)

    has_images = bool(graph.all(nn.ConvOp) or graph.all(nn.WindowOp))
    dissolve(graph.all(nn.AttentionOp))
    if has_images:
        sweep(graph, nn.ReduceOp, lambda builder, op: windows.max_pool(matcher, builder.tensor(op.result)))
        sweep(graph, nn.ViewOp, _merge_reshapes)
        apply(windows.average_pool)
        if slow := rewrite_convolutions(graph, lambda found: None if stays_matmul(found) else windows.conv(found)):
            warn(
                f"{slow[0]!r} scales each window on its own, which ONNX's Conv cannot, so it is written as a slow "
                "MatMul; use the recipe int8-static with calibration, or one that quantizes only weights"
            )
        cancel_transposes()
    apply(*layers.RULES)
    if has_images:
        apply(windows.global_pool)
        sweep(graph, nn.ViewOp, _merge_reshapes)
        cancel_transposes()


def _merge_reshapes(builder: Builder, op: nn.ViewOp) -> Tensor | None:
    """A pool's axes of size 1 come and go again, and would stand between two transposes."""
    x = builder.operands(op)[0]
    if not (_keeps_order(op) and _keeps_order(x.op)):
        return None
    return x.operands[0].reshape(*op.spec.shape)


def _keeps_order(op: nn.TensorOp) -> bool:
    if not isinstance(op, nn.TransposeOp):
        return isinstance(op, nn.ReshapeOp)
    moved = [axis for axis in op.order if op.source.shape[axis] != 1]
    return moved == sorted(moved)
