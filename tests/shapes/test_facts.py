"""Whatever is proved of sizes holds for every value of them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowfp_compiler.shapes import dims, reals
from lowfp_compiler.shapes.facts import SizeFacts

N, M = dims.symbol("n"), dims.symbol("m")
VALUES = [{"n": n, "m": m} for n in (*range(14), 100) for m in (0, 1, 2, 7, 50)]


def grown(sizes):
    return st.one_of(
        st.builds(lambda a, b, factor: a + factor * b, sizes, sizes, st.integers(-2, 2)),
        st.builds(lambda a, divisor: a // divisor, sizes, st.integers(2, 5)),
        st.builds(dims.minimum, sizes, sizes),
        st.builds(dims.maximum, sizes, sizes),
    )


SIZES = st.recursive(st.sampled_from([N, N - 2, M]) | st.integers(-4, 4), grown, max_leaves=6)


@pytest.mark.long
@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(SIZES, SIZES, SIZES)
def test_proofs_are_sound(left, right, fact):
    facts = SizeFacts()
    facts.assume_natural(fact)
    derived = facts.minimum(left, right), facts.maximum(left, right), dims.collapsed(left), dims.parse(str(left))
    is_proved = facts.at_least(left, right)
    for sizes in (sizes for sizes in VALUES if dims.evaluate(fact, sizes) >= 0):
        a, b = dims.concrete((left, right), sizes)
        assert dims.concrete(derived, sizes) == (min(a, b), max(a, b), a, a)
        assert a >= b or not is_proved


def test_a_chain_of_crops_stays_short():
    facts, size = SizeFacts(), N
    for _ in range(50):
        size = facts.maximum(size - 2, 0)
    assert size == dims.maximum(N - 100, 0)


def test_a_formula_rounds_as_float32_does_and_reads_back():
    size = dims.truncated(reals.apply("f32", reals.apply("mul", reals.of_size(N), 0.699999988079071)))
    assert [dims.evaluate(dims.parse(str(size)), {"n": n}) for n in (9, 10, 20)] == [6, 7, 14]
