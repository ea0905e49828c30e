"""Blocks for HiFloat4's authors' simulator.

`fixtures/hif4-simulator.npz` has what its `quant_hifx` gave for them (global-computing-consortium/HiFloat4, 6d937b6).
"""

import numpy as np


def blocks():
    rng = np.random.default_rng(0)
    heavy = rng.standard_t(4, (160, 64)) * np.exp2(rng.uniform(-60, 24, (160, 1)))
    # Multiples of an eighth land on ties, and on the limits at which a micro-exponent is set.
    ties = rng.integers(-56, 57, (64, 64)) / 8 * np.exp2(rng.integers(-3, 1, (64, 16))).repeat(4, 1)
    ties[:, 0] = 7 * (1 + np.arange(64) / 64)
    edges = rng.standard_normal((9, 64)) * np.array([0, -0.0, 1e-42, 2.0**-48, 7 * 49152, 1e37, 1, 1, 1])[:, None]
    edges[-3:, 5] = np.inf, -np.inf, np.nan
    return np.concatenate([heavy, ties, edges]).astype(np.float32)
