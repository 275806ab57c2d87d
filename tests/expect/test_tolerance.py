"""The rule on its own: each bound follows from the error model, and is no wider than that."""

import numpy as np
import pytest

from oracle.expect import tolerance
from oracle.expect.tolerance import Expected, Norms, grade
from oracle.expect.verdict import ACCURATE, CONVENTION, IMPRECISE, WRONG
from oracle.ops import find
from oracle.spec.arguments import case_from
from oracle.spec.dtypes import STANDARD, DType

ONE, NONE = np.ones(1), np.zeros(1)
BF16 = DType.BFLOAT16


def expected_of_one(dtype, order=0, radius=0.0):
    """For a result of 1 that has no sensitivity."""
    accurate = tolerance.accurate_tolerance(ONE, NONE, ONE, 1, dtype)
    imprecise = tolerance.imprecise_tolerance(ONE, NONE, ONE, 1, dtype, order=order, scale=ONE, drift=NONE)
    return Expected(ONE, accurate, imprecise, NONE, np.full(1, radius), np.zeros(1, bool))


@pytest.mark.parametrize("dtype", STANDARD)
@pytest.mark.parametrize(("roundings", "rank"), [(4, ACCURATE), (5, IMPRECISE), (16, IMPRECISE), (17, WRONG)])
def test_a_value_is_graded_by_its_roundings(dtype, roundings, rank):
    assert grade(ONE + roundings * dtype.eps, expected_of_one(dtype), dtype) == rank


@pytest.mark.parametrize(("dtype", "order", "most"), [(BF16, 1, 18), (BF16, 2, 66), (DType.FLOAT32, 2, 258)])
def test_a_derivative_gets_no_more_roundings_than_its_steps(dtype, order, most):
    assert expected_of_one(dtype, order).imprecise_tolerance == pytest.approx(most * dtype.eps)


def test_nan_is_wrong_unless_anything_is_defensible():
    assert grade(ONE * np.nan, expected_of_one(BF16), BF16) == WRONG
    assert grade(ONE * np.nan, expected_of_one(BF16, radius=np.inf), BF16) == CONVENTION


def test_a_sum_is_held_to_float32_even_in_bfloat16():
    pairwise, blocked = tolerance.sum_errors(2**24, BF16)
    assert (pairwise, blocked) == (24 * 2.0**-23, (24 + 4095) * 2.0**-23)


def norms(observed, exact):
    return Norms.of(observed, exact, BF16.round(exact), np.abs(exact))


def test_rounding_is_not_lossy_and_truncation_is():
    exact = np.random.default_rng(0).uniform(1, 2, 4096)
    truncated = norms(np.floor(exact * 128) / 128, exact)
    assert norms(BF16.round(exact), exact).excess(BF16) < 0.25
    assert truncated.error < truncated.allowed_error(BF16)
    assert truncated.excess(BF16) > 1


def test_the_norms_of_parts_add_up():
    exact, observed = np.random.default_rng(0).normal(size=(2, 1000))
    parts = norms(observed[:300], exact[:300]) + norms(observed[300:], exact[300:])
    assert parts.error == pytest.approx(np.linalg.norm(observed - exact) / np.linalg.norm(exact))


def test_a_few_results_show_no_bias():
    assert norms(np.array([1.004]), ONE).bias == 0


@pytest.mark.parametrize(
    ("op", "inputs", "asked", "onset"),
    [
        ("silu", {"input": [0.0]}, {}, 1),
        ("silu", {"input": [-(2.0**16)]}, {}, 1),
        ("silu", {"input": [2.0**17]}, {}, 2.0**17),
        ("silu", {"input": [2.0**-33]}, {}, 2.0**-33),
        ("silu", {"input": [2.0**17]}, {"input": (0, 1e6)}, 1),
        ("binary_cross_entropy", {"input": [2.0**-100], "target": [1.0]}, {}, 1),
        ("softmax", {"input": [[-np.inf, 0]]}, {}, 1),
        ("softmax", {"input": [[float(np.finfo(np.float32).min), 0]]}, {}, 1),
    ],
)
def test_which_inputs_are_extreme(op, inputs, asked, onset):
    units = case_from(find(op), inputs, DType.FLOAT32).units
    assert tolerance.extreme_numbers(units, DType.FLOAT32, asked) == [onset]
