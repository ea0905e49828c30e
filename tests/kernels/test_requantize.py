"""Codes under one scale come from FMAs, and must be those of a true division."""

import numpy as np
import pytest
from helpers import RUNNABLE_TARGETS, onnx_model

import lowfp_compiler as lowfp

EDGE_SCALES = [2.0**-149, 2.0**-127, 2.0**-61, 2.0**-59, 2.0**59, 2.0**61, 2.0**127, 2 - 2.0**-23, 0, -0.3, np.inf]
SPECIALS = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 3e38, -3e38, 1e-45, 1e-30])


@pytest.mark.sweep(2)
@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(131), np.int8(-7), np.int8(0)])
def test_values_around_every_tie(target, zero):
    source = onnx_model("(float[n] x, float s) => (y) { y = QuantizeLinear(x, s, z) }", z=zero)
    model, limits = lowfp.compile(source, target=target), np.iinfo(zero.dtype)
    for scale in np.float32([*EDGE_SCALES, *np.exp(np.random.default_rng(0).uniform(-20, 20, 300))]):
        with np.errstate(all="ignore"):
            ties = (np.arange(-260, 260, dtype=np.float32) + 0.5) * scale
            x = np.append((ties.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32), SPECIALS)
            expected = np.nan_to_num(np.clip(np.round(x / scale) + zero, limits.min, limits.max))
        np.testing.assert_array_equal(model(x, scale), expected, err_msg=f"scale {scale!r}")
