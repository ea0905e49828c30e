"""Norms, products and losses."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowfp_compiler.frontends.pytorch.decompositions.table import aten, decomposes, is_half, widened


@decomposes(aten.layer_norm.default, aten.group_norm.default, aten.instance_norm.default, with_op=True)
@decomposes(aten._native_batch_norm_legit_no_training.default, with_op=True)
def norm(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """A half float may have float32 weights, as under autocast, and still gives its own type."""
    if op is aten.instance_norm.default and args[2] is not None and args[4]:
        # This updates the running statistics, which the translation would drop.
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, x, *args, **kwargs)
    has_half_weights = any(map(is_half, args))
    if not is_half(x) or (has_half_weights and op is not aten.group_norm.default):
        return NotImplemented
    result = op(x.float(), *pytree.tree_map(widened, args), **kwargs)
    return result.to(x.dtype) if isinstance(result, torch.Tensor) else (result[0].to(x.dtype), *result[1:])


@decomposes(aten.baddbmm.default)
def baddbmm(x: Any, left: Any, right: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    """With a beta of 0, `x` is not read. Callers pass an uninitialized one."""
    return torch.bmm(left, right) * alpha if beta == 0 else NotImplemented


@decomposes(aten.addbmm.default)
def addbmm(x: Any, left: Any, right: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    total = torch.bmm(left, right).sum(0) * alpha
    return total if beta == 0 else x * beta + total


@decomposes(aten.linear.default)
def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    return torch.matmul(x, weight) + bias if weight.dim() == 1 and bias is not None else NotImplemented


@decomposes(aten.native_dropout.default)
def dropout(x: Any, p: float, train: bool | None) -> Any:
    """Only the two cases that draw nothing. Dropping everything multiplies by 0, which keeps a NaN."""
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    return (x * 0, torch.zeros_like(x, dtype=torch.bool)) if p == 1 else NotImplemented


def _hinge(margins: Any) -> Any:
    """Eager PyTorch skips a NaN here, which its decompositions keep."""
    return torch.where(margins > 0, margins, 0)


def _reduced(losses: Any, reduction: int) -> Any:
    return (losses, losses.mean(), losses.sum())[reduction]


@decomposes(aten.multi_margin_loss.default)
def multi_margin_loss(
    x: Any, target: Any, p: int = 1, margin: float = 1, weight: Any = None, reduction: int = 1
) -> Any:
    rows, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    terms = _hinge(margin - rows.gather(1, labels) + rows) ** p
    if weight is not None:
        terms = torch.where(terms > 0, terms * weight.reshape(-1)[labels], 0)
    losses = torch.where(torch.arange(rows.shape[1]) == labels, 0, terms).mean(1)
    return _reduced(losses.reshape(target.shape), reduction)


@decomposes(aten.multilabel_margin_loss_forward.default)
def multilabel_margin_loss(x: Any, target: Any, reduction: int) -> Any:
    """A row's labels end at its first negative one."""
    rows, labels = torch.atleast_2d(x, target)
    is_label = (labels < 0).cumsum(1) == 0
    is_target = (is_label[..., None] & (labels[..., None] == torch.arange(rows.shape[1]))).any(1)
    terms = _hinge(1 - rows.gather(1, labels * is_label)[..., None] + rows[:, None])
    losses = torch.where(is_label[..., None] & ~is_target[:, None], terms, 0).sum((1, 2)) / rows.shape[1]
    return _reduced(losses.reshape(x.shape[:-1]), reduction), is_target.to(x.dtype).reshape(target.shape)
