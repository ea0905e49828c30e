"""Act-order: the k that share a scale are not adjacent, and `g_idx` gives the group of each."""

import numpy as np

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.layouts.stored import Matrix, StoredLayer


def with_groups(layer: StoredLayer, part: str, matrix: Matrix) -> Matrix:
    """Sets the matrix's `groups` from the part, unless there is none or it only restates the blocks."""
    if part not in layer:
        return matrix
    groups, plain = layer.read(part, layer.columns), _plain_groups(matrix)
    # compressed-tensors starts each entry at -1, and leaves it so if the weights were not reordered.
    if (groups == plain).all() or (groups == -1).all():
        return matrix
    is_sound = groups.dtype.kind in "iu" and matrix.block[0] == 1
    if not (is_sound and all(np.array_equal(np.unique(row), np.unique(plain)) for row in np.atleast_2d(groups))):
        raise LowfpError(f"{layer.label(part)!r} must hold each group's number from 0 to {plain[-1]}, and no other")
    return matrix._replace(groups=groups.astype(np.int32))


def sorted_by_group(layer: str, x: Tensor, matrix: Matrix) -> tuple[Tensor, Matrix]:
    """Puts the k of both operands in the order of their groups, if that makes the weights' groups plain blocks."""
    if matrix.groups is None:
        return x, matrix
    order = np.argsort(matrix.groups, kind="stable")
    if not np.array_equal(matrix.groups[order], _plain_groups(matrix)):
        return x, matrix
    indices = x.builder.weight(f"{layer}.g_idx sorted", order)
    return x.gather(indices, -1), matrix._replace(codes=matrix.codes.gather(indices, -1), groups=None)


def scaled_by_column(matrix: Matrix) -> Matrix:
    """Gives each k its group's scale and zero point. This suits any use of the weights, but is slower than blocks."""
    if matrix.groups is None or matrix.scales is None:
        return matrix
    graph = matrix.codes.builder
    indices = graph.weight(f"{graph.layer_name}.g_idx", matrix.groups).unsqueeze(-2).broadcast_to(matrix.codes.shape)
    scales, zero_points = (
        None if part is None else part.gather(indices, -1, pointwise=True)
        for part in (matrix.scales, matrix.zero_points)
    )
    return matrix._replace(scales=scales, zero_points=zero_points, block=(1, 1), groups=None)


def _plain_groups(matrix: Matrix) -> Array:
    columns = matrix.codes.shape[-1]
    assert isinstance(columns, int)
    return np.arange(columns) // (matrix.block[1] or columns)
