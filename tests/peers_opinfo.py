"""A seeded sample of the sweep in `opinfo_sweep.py`: `make test-torch`."""

import random

import pytest
from opinfo_sweep import ENTRIES, OPS, sweep
from torch_helpers import fresh_dynamo  # noqa: F401

# Of the many ops that torch's exporter gets wrong, one for each kind of remedy.
MENDED = (
    "atan2 diagonal remainder sort scatter_reduce.amax nn.functional.avg_pool2d nn.functional.max_pool2d more.integers"
)
DRAWN = 32
# How many of the ops, mended and drawn, are right in every sample, and not refused.
LEAST_RIGHT = {"module": 25, "backend": 28}


@pytest.mark.parametrize("entry", ENTRIES)
def test_ops_are_right_or_refused(entry):
    """Compiled code has the interpreter's bits, so only a few ops go on to native code."""
    mended = MENDED.split()[ENTRIES.index(entry) :: 2]
    drawn = random.Random(entry).sample(sorted(OPS), DRAWN)
    lines = [sweep(name, entry, most=3, interpret=name not in mended) for name in mended + drawn]
    assert not [(line["op"], line["details"]) for line in lines if {"wrong", "raw"} & line["counts"].keys()]
    right = {line["op"] for line in lines if line["counts"].keys() == {"right"}}
    assert right >= set(mended) and len(right) >= LEAST_RIGHT[entry]
