"""Which of ATen's ops are translated to ONNX, and how. All others are decomposed into these, or refused by name.

torch's exporter mistranslates many ops without a word, so a translation of its own is used only if it is listed here.
`tests/opinfo_sweep.py` compares each with eager PyTorch.
"""

from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch.onnx._internal.exporter import _core, _decomp
from torch.onnx._internal.exporter._registration import OnnxDecompMeta, ONNXRegistry

from lowfp_compiler.frontends.pytorch.decompositions import DECOMPOSITIONS, IN_TRAINING
from lowfp_compiler.frontends.pytorch.decompositions.table import aten
from lowfp_compiler.frontends.pytorch.lowerings import LOWERINGS
from lowfp_compiler.frontends.pytorch.recurrent import RECURRENT

OPSET = 20

# A decomposition takes from some of these the arguments that they get wrong.
TRUSTED = frozenset(
    """
    alias clone detach lift_fresh_copy view _unsafe_view view_copy expand permute transpose.int t squeeze squeeze.dim
    unsqueeze select.int slice.Tensor cat stack split.Tensor split_with_sizes unbind.int flip repeat unfold
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d tril triu repeat_interleave.self_int repeat_interleave.Tensor
    view_as_complex view_as_real complex polar _conj _fft_r2c _fft_c2c _fft_c2r

    arange arange.start arange.start_step linspace full full_like zeros zeros_like ones ones_like scalar_tensor
    empty.memory_format empty_like empty_strided _to_copy _local_scalar_dense sym_size.int

    embedding gather index_select index.Tensor index_put scatter.src scatter_add scatter_reduce.two slice_scatter
    select_scatter

    add.Tensor add.Scalar sub.Tensor sub.Scalar mul.Tensor mul.Scalar div.Tensor div.Scalar fmod.Tensor fmod.Scalar
    pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar neg abs sign reciprocal sqrt rsqrt floor ceil round trunc
    exp exp2 log log2 log10 erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
    maximum minimum clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor where.self
    masked_fill.Scalar masked_fill.Tensor isnan isinf addcmul addcdiv
    eq.Tensor eq.Scalar ne.Tensor ne.Scalar lt.Tensor lt.Scalar le.Tensor le.Scalar gt.Tensor gt.Scalar ge.Tensor
    ge.Scalar logical_and logical_or logical_xor logical_not bitwise_not bitwise_and.Tensor bitwise_or.Tensor
    bitwise_xor.Tensor bitwise_left_shift.Tensor bitwise_right_shift.Tensor

    sum sum.dim_IntList mean mean.dim prod.dim_int amax amin max min max.dim min.dim argmax argmin
    logsumexp linalg_vector_norm cumsum topk sort bincount

    mm bmm mv dot matmul addmm baddbmm linear bilinear einsum convolution conv1d conv2d conv3d _grouped_mm
    avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d
    upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec upsample_bilinear2d.vec
    upsample_trilinear3d.vec upsample_bicubic2d.vec _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    relu relu6 leaky_relu hardtanh hardsigmoid hardswish sigmoid silu gelu glu mish softplus
    _softmax _log_softmax softmax.int log_softmax.int layer_norm group_norm instance_norm
    _native_batch_norm_legit_no_training
    fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine.tensor_qparams fake_quantize_per_channel_affine

    prims::broadcast_in_dim prims::convert_element_type prims::div prims::reshape prims::squeeze prims::sum
    prims::transpose prims::var prims::add prims::sub prims::mul prims::neg prims::abs prims::where prims::pow
    prims::eq prims::ne prims::lt prims::le prims::gt prims::ge prims::floor prims::ceil prims::round prims::exp
    prims::log prims::sqrt prims::sin prims::cos prims::erf
    """.split()  # noqa: SIM905
)


@cache
def registry() -> Any:
    exporters, chosen = ONNXRegistry.from_torchlib(OPSET), ONNXRegistry()
    chosen._opset_version = OPSET
    for name, translations in exporters.functions.items():
        # The others are Python's arithmetic on sizes, `torch.cond`, and ops that stand for one of ONNX's own.
        is_aten = isinstance(name, str) and name.startswith(("aten::", "prims::"))
        if not is_aten or name.removeprefix("aten::") in TRUSTED:
            chosen.functions[name] = translations
    for target, lowering in (LOWERINGS | RECURRENT).items():
        real = [each.onnx_function for each in chosen.get_decomps(target) if not each.is_complex]
        own = OnnxDecompMeta(partial(lowering, *real[:1]), target, None, True, skip_signature_inference=True)
        chosen._register(target, own)
    return chosen


def run_decompositions(program: Any, trains: bool) -> Any:
    """The table is made anew each time, since users can define ops."""
    table = _decomp.create_onnx_friendly_decomposition_table(set(_decomp.get_onnx_implemented_overloads(registry())))
    # PyTorch decomposes this op under autograd, before it looks at any table.
    early, key = aten.multi_margin_loss.default, torch._C.DispatchKey.Autograd
    with (
        mock.patch.dict(early.py_kernels, {key: DECOMPOSITIONS[early]}),
        mock.patch.dict(early._dispatch_cache, clear=True),
    ):
        return program.run_decompositions(table | DECOMPOSITIONS | (IN_TRAINING if trains else {}))


def is_translated(node: Any) -> bool:
    return node.op != "call_function" or bool(_core._is_onnx_op(node.target) or registry().is_registered(node.target))
