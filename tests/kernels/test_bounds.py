"""Generated code never reads or writes outside its buffers: each lies against a page that faults."""

from itertools import product

import numpy as np
import pytest
from guards import guard_pages
from helpers import RUNNABLE_TARGETS, assert_same_bits, mlp, normal
from models import assorted_ops

import lowfp_compiler as lowfp


@pytest.mark.sweep
@pytest.mark.parametrize("target", RUNNABLE_TARGETS[:3])
@pytest.mark.parametrize("recipe", ["assorted", "e4m3-block+act", "nvfp4"])
def test_guard_pages(recipe, target):
    model = (
        lowfp.compile(assorted_ops(), target=target)
        if recipe == "assorted"
        else lowfp.compile(mlp(77, 35, 3), recipe, target=target)
    )
    cases = [{"x": normal(m, n), "ids": np.arange(m) % min(m, n)} for m, n in ((1, 1), (3, 17), (67, 5), (13, 131))]
    cases = cases if recipe == "assorted" else [{"x": normal(rows, 77)} for rows in (1, 2, 13, 200)]
    for feeds, at_end in product(cases, (True, False)):
        expected = model.run(feeds)
        with guard_pages(at_end):
            for name, found in model.run(feeds).items():
                assert_same_bits(found, expected[name])
