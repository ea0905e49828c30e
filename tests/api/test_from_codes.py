"""A `QuantizedArray` from raw codes and scales."""

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same_bits, normal

import lowfp_compiler as lowfp
from lowfp_compiler import QuantizedArray


@pytest.mark.sweep
@pytest.mark.parametrize(
    "format, block, scale_type",
    [
        ("e4m3", None, None),
        ("int4", (1, 32), "f16"),
        ("uint4", (1, 16), None),
        ("mxfp4", None, None),
        ("nvfp4", None, None),
        (lowfp.Codebook([-1, 0, 0.25, 1]), (None, 1), None),
    ],
)
def test_an_array_is_rebuilt_from_what_it_shows(format, block, scale_type):
    q = lowfp.quantize(normal(5, 70), format, block, scale_type=scale_type)
    rest = {"scale_type": scale_type, "zero_points": q.zero_points, "global_scale": q.global_scale}
    assert QuantizedArray.from_codes(q.codes, format, q.scales, block, **rest) == q
    rebuilt = QuantizedArray.from_codes(q.codes.tolist(), format, q.parts["scales"], block, **rest)
    assert_same_bits(lowfp.scaled_matmul(rebuilt, normal(70, 3)), lowfp.scaled_matmul(q, normal(70, 3)))


def test_the_codes_mean_what_they_mean_to_ml_dtypes():
    values = normal(4, 3).astype(ml_dtypes.float8_e4m3fn)
    q = QuantizedArray.from_codes(values, "e4m3", [1, 2, 4], (None, 1))
    assert_same_bits(q.dequantize(), values.astype(np.float32) * np.float32([1, 2, 4]))


@pytest.mark.parametrize(
    "arguments, options, cause",
    [
        (([16], "int4"), {}, "only 4 bits"),
        (([1, 2], "e4m3", [1, 2, 3]), {}, "one for each block"),
        (([1, 2], "mxfp4", 3.0), {}, "cannot hold"),
        (([1], "e4m3"), {"zero_points": 1}, "only integer formats"),
        (([1], "bf16"), {}, "plain cast"),
    ],
)
def test_what_is_refused(arguments, options, cause):
    with pytest.raises(lowfp.LowfpError, match=cause):
        QuantizedArray.from_codes(*arguments, **options)
