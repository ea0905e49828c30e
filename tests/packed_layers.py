"""Random layers in the integer and MXFP4 layouts, each as its tensors by part and the values that they stand for."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np

from lowfp_compiler.lm.weights import CheckpointWeights


def weights_of(graph, tensors, table, texts=None):
    checkpoint = SimpleNamespace(tensors=tensors, texts=texts or {}, config=SimpleNamespace(quantization=table))
    return CheckpointWeights(graph, checkpoint)


def named(layer, parts):
    return {f"{layer}.{part}": array for part, array in parts.items()}


def schemes(*weights, **keys):
    """compressed-tensors' quantization_config."""
    groups = {f"group_{n}": {"weights": {"type": "int"} | each} for n, each in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | keys


def pack(codes, bits, axis, order=slice(None)):
    """Unsigned codes in int32 words along an axis, the first in the lowest bits."""
    rows, per_word = np.moveaxis(codes, axis, 1), 32 // bits
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % per_word)], "edge").reshape(len(rows), -1, per_word)[..., order]
    words = (padded << bits * np.arange(per_word)).sum(-1).astype(np.uint32).view(np.int32)
    return np.ascontiguousarray(np.moveaxis(words, 1, axis))


def _integers(n, k, bits, group, symmetric, order, seed):
    rng = np.random.default_rng([seed, n, k, bits])
    groups = np.arange(k) // (group or k)
    grid = n, groups[-1] + 1
    if order == "uneven":
        groups[0] = 1
    groups = rng.permutation(groups) if order else groups
    codes, scales = rng.integers(0, 2**bits, (n, k)), (rng.uniform(0.2, 0.4, grid) / 2**bits).astype(np.float16)
    zeros = np.full(grid, 2 ** (bits - 1)) if symmetric else rng.integers(0, 2**bits, grid)
    values = (codes - zeros[:, groups]).astype("f") * scales[:, groups]
    return codes, scales, zeros, groups.astype(np.int32), values


def compressed(n, k, bits=4, group=32, zeros=None, order=None, packed=True, seed=0):
    """`zeros` is "packed" or "plain". `order` is "shuffled", or "uneven" for groups of unequal sizes."""
    codes, scales, points, groups, values = _integers(n, k, bits, group, not zeros, order, seed)
    half, parts = 2 ** (bits - 1), {"weight_scale": scales}
    if packed:
        parts |= {"weight_packed": pack(codes, bits, 1), "weight_shape": np.array([n, k])}
    else:
        parts["weight"] = (codes - half).astype(np.int8)
    if zeros:
        parts["weight_zero_point"] = pack(points, bits, 0) if zeros == "packed" else (points - half).astype(np.int8)
    return parts | ({"weight_g_idx": groups} if order else {}), values


def gptq(n, k, bits=4, group=32, symmetric=False, order=None, version=1, seed=0):
    codes, scales, zeros, groups, values = _integers(n, k, bits, group, symmetric, order, seed)
    qzeros = pack(zeros.T, bits, 1) - (version == 1) * pack(np.ones((1, 32 // bits), int), bits, 1)
    return {"qweight": pack(codes.T, bits, 0), "qzeros": qzeros, "scales": scales.T.copy(), "g_idx": groups}, values


def awq(n, k, group=32, seed=0):
    codes, scales, zeros, _, values = _integers(n, k, 4, group, False, None, seed)
    qweight, qzeros = (pack(part.T, 4, 1, [0, 2, 4, 6, 1, 3, 5, 7]) for part in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.copy()}, values


def mxfp4(n, k, names=("weight_packed", "weight_scale"), seed=0):
    rng = np.random.default_rng([seed, n, k])
    codes, exponents = rng.integers(0, 16, (n, k), "B"), rng.integers(120, 124, (n, -(-k // 32)), "B")
    values = np.ldexp(codes.view(ml_dtypes.float4_e2m1fn).astype("f"), exponents.repeat(32, 1)[:, :k].astype(int) - 127)
    pairs = codes[:, ::2] | codes[:, 1::2] << 4
    return {names[0]: pairs.reshape(n, -1, 16) if "blocks" in names[0] else pairs, names[1]: exponents}, values


def modelopt_block(n, k, block=128, seed=0):
    rng = np.random.default_rng([seed, n, k])
    codes = rng.normal(0, 50, (n, k)).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.uniform(1e-3, 2e-3, (-(-n // block), -(-k // block))).astype("f")
    values = codes.astype("f") * scales.repeat(block, 0).repeat(block, 1)[:n, :k]
    return {"weight": codes, "weight_scale": scales[:, None, :, None]}, values
