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


def sorted_by_group(matrix: Matrix) -> tuple[Matrix, Tensor | None]:
    """Puts the k in the order of their groups, if that makes the groups plain blocks.

    Also returns that order, [..., K], in which the activations must then be taken, or None if nothing moved.
    """
    if matrix.groups is None or not (np.sort(matrix.groups) == _plain_groups(matrix)).all():
        return matrix, None
    codes, graph = matrix.codes, matrix.codes.builder
    order = graph.weight(f"{graph.layer_name}.g_idx sorted", np.argsort(matrix.groups, kind="stable").astype(np.int32))
    codes = codes.gather(order.unsqueeze(-2).broadcast_to(codes.shape), -1, pointwise=True)
    return matrix._replace(codes=codes, groups=None), order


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
