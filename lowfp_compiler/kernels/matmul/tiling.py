"""Finds a matmul's dot kernel, and refuses tile attributes that the loops cannot obey."""

import math

from lowfp_compiler.codegen.targets import Target
from lowfp_compiler.dialects import lowfp
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.kernels.matmul.dot.base import DotKernel
from lowfp_compiler.kernels.matmul.dot.table import usable_dot_kernels
from lowfp_compiler.kernels.matmul.narrow_groups import narrow_groups

# Whole vectors, and whole words.
DEPTH_STEP = 32
# Bounds each worker's scratch memory.
LARGEST_BLOCK = 4096


def tiling_error(op: lowfp.ScaledMatmulOp, problem: str) -> LowfpError:
    kernel = getattr(op.parent_op(), "named", "")
    return LowfpError(f"{op.name} in {kernel} {problem}")


def best_dot_kernel(op: lowfp.ScaledMatmulOp, target: Target) -> DotKernel:
    usable = [dot for dot in usable_dot_kernels(op, target).values() if not dot.is_slow_here]
    groups = narrow_groups(op)
    return next(dot for dot in usable if groups is None or groups.suits(dot))


def checked_dot_kernel(op: lowfp.ScaledMatmulOp, target: Target) -> DotKernel:
    """The dot kernel that the op names, if its tile and cache block suit that kernel and the target."""
    usable = usable_dot_kernels(op, target)
    if op.dot not in usable:
        choices = ", ".join(usable)
        raise tiling_error(op, f"cannot use the dot kernel {op.dot!r} on {target.name}; it can use: {choices}")
    dot, width = usable[op.dot], usable[op.dot].panel_width
    (rows, columns), (block_rows, block_columns, depth) = op.tile, op.cache_block
    vectors, spare_columns = divmod(columns, dot.columns_per_vector)
    if spare_columns or width % columns:
        wanted = f"whole vectors of {dot.columns_per_vector} that divide its panel of {width}"
        raise tiling_error(op, f"has a tile of {columns} columns, but needs {wanted}")
    if (needed := dot.registers(rows, vectors)) > target.registers:
        raise tiling_error(op, f"has a tile that needs {needed} registers, and {target.name} has {target.registers}")
    step = math.lcm(DEPTH_STEP, op.accumulator.group)
    if block_rows < rows or block_columns % width or depth % step or max(op.cache_block) > LARGEST_BLOCK:
        wanted = f"at least {rows} rows, a multiple of {width} columns and a multiple of {step} deep"
        raise tiling_error(op, f"needs a cache-block of {wanted}, each at most {LARGEST_BLOCK}")
    return dot
