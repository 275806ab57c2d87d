"""The exact engine against closed forms."""

import math

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oracle.errors import OracleError
from oracle.exact import either, exp, log, log_softmax, maximum, sigmoid, sqrt, stored
from oracle.expect.exact_truth import exact_truth
from oracle.expect.expectations import exact_result
from oracle.expect.truth import ANY_FINITE, ANYTHING
from oracle.spec.arguments import case_from
from oracle.spec.dtypes import DType
from oracle.spec.op import Op, Overload, Tensor
from oracle.spec.quantity import VALUE, Mode, Quantity

GRAD, HESS = Quantity(Mode.GRAD, "x"), Quantity(Mode.HESS, "x", "x")


def case_of(definition, x, dtype=DType.FLOAT64, core="", **seeds):
    return case_from(Op("test", (Overload((Tensor("x", core=core),), definition),)), {"x": x, **seeds}, dtype)


def truth_of(definition, x, dtype=DType.FLOAT64):
    return exact_truth(case_of(definition, x, dtype).units, [VALUE, GRAD, HESS], dtype)


def defensible(known):
    middle = (known.value + known.open_offset).item()
    return middle - known.open_radius.item(), middle + known.open_radius.item()


@pytest.mark.parametrize(
    ("definition", "x", "slopes"),
    [
        (lambda x: abs(x), 0, (-1, 1)),
        (lambda x: maximum(x, x / 4), 0, (0.25, 1)),
        (lambda x: 3 if x >= 3 else x, 3, (0, 1)),
        (lambda x: sqrt(x * x), 0, (-1, 1)),
    ],
)
def test_a_true_kink_admits_its_one_sided_slopes_and_any_curvature(definition, x, slopes):
    truth = truth_of(definition, x)
    assert defensible(truth[GRAD]) == slopes
    assert truth[HESS].open_radius == ANYTHING


@pytest.mark.parametrize(
    ("definition", "slope", "curvature"),
    [
        (lambda x: maximum(x, 0) + log(1 + exp(-abs(x))), 0.5, 0.25),
        (lambda x: abs(x) ** 2, 0, 2),
        (lambda x: maximum(x, 0) - maximum(-x, 0), 1, 0),
    ],
)
def test_a_false_kink_has_one_slope_and_one_curvature(definition, slope, curvature):
    truth = truth_of(definition, 0)
    assert (defensible(truth[GRAD]), defensible(truth[HESS])) == ((slope, slope), (curvature, curvature))


def test_where_only_the_curvature_jumps_the_slope_is_fixed():
    truth = truth_of(lambda x: x if x > 0 else exp(x) - 1, 0)
    assert defensible(truth[GRAD]) == (1, 1)
    assert truth[HESS].open_radius == ANY_FINITE


def test_a_jump_keeps_its_value_and_leaves_its_slope_open():
    truth = truth_of(lambda x: x if x > 1 else 0, [1, np.nextafter(1, 2)])
    assert truth[VALUE].value.tolist() == [0, np.nextafter(1, 2)] and not truth[VALUE].open_radius.any()
    assert truth[GRAD].open_radius.tolist() == [ANYTHING, 0]


def test_a_comparison_that_rounding_could_flip_admits_both_branches():
    truth = truth_of(lambda x: maximum(x * 10 - 1, 0), [0.1, 0.1001], DType.FLOAT32)
    assert truth[GRAD].open_radius.tolist() == [pytest.approx(5, rel=1e-5), 0]


def test_the_other_branch_is_allowed_its_own_rounding():
    x = np.nextafter(math.exp(-100), 0)
    assert defensible(truth_of(lambda x: maximum(log(x), -100), x)[GRAD])[1] > (1 + 2**-50) / x


def test_rounding_is_followed_through_squares_beyond_float64():
    assert truth_of(lambda x: x if sqrt(x * x + x) > x else 0, 1e300)[GRAD].open_radius > 0


def test_two_readings_are_both_defensible_and_the_first_is_exact():
    known = truth_of(lambda x: either(x, 2 * x), 1)[VALUE]
    assert (known.value, defensible(known)) == (1, pytest.approx((1, 2), rel=1e-14))


def test_a_stored_intermediate_that_overflows_leaves_the_result_open():
    truth = truth_of(lambda x: 1 / stored(x * x), [255, 256], DType.FLOAT16)
    assert truth[VALUE].open_radius.tolist() == [0, ANYTHING]


@pytest.mark.parametrize("x", [40, 300, 700])
def test_precision_rises_until_a_tail_is_resolved(x):
    case = case_of(lambda x: log(sigmoid(x)), x)
    found = [exact_result(case, quantity) for quantity in (VALUE, GRAD, HESS)]
    np.testing.assert_allclose(found, np.array([-1, 1, -1]) * math.exp(-x), rtol=4e-16)


def test_the_slack_is_one_rounding_of_the_input():
    truth = truth_of(lambda x: exp(x), 10, DType.FLOAT32)
    assert truth[VALUE].sensitivity == pytest.approx(2**-23 * 10 * math.exp(10))


def test_a_point_that_no_precision_settles_is_marked_and_spoils_no_other():
    def definition(x):
        return log(1 - sigmoid(x))

    known = truth_of(definition, [1e30, 1000])[VALUE]
    assert np.isnan(known.sensitivity).tolist() == [True, False] and known.value[1] == -1000
    with pytest.raises(OracleError, match="does not settle"):
        exact_result(case_of(definition, 1e30), VALUE)


def test_a_power_of_what_cancels_is_settled_only_where_it_is_negligible():
    assert truth_of(lambda x: (1 - sigmoid(x)) ** 0.5, 1e30)[HESS].sensitivity == 0
    assert np.isnan(truth_of(lambda x: (1 - sigmoid(x)) ** 1e-3, 1e30)[VALUE].sensitivity)


def test_zero_times_a_pole_is_zero():
    truth = truth_of(lambda x: x * log(x), 0)
    assert truth[VALUE].value == 0 and truth[GRAD].open_radius >= ANY_FINITE


def test_points_that_take_different_branches_keep_their_places():
    x = np.array([3.0, -2, 0.5, -7, 9])
    truth = truth_of(lambda x: x**3 if x > 1 else -x if x < 0 else 5 * x, x)
    assert truth[GRAD].value.tolist() == [27, -1, 5, -1, 243]


ROW = st.lists(st.floats(-30, 30), min_size=3, max_size=3).map(np.array)


@given(x=ROW, v=ROW)
def test_a_hessian_vector_product_matches_the_softmax_covariance(x, v):
    case = case_of(lambda x: -log_softmax(x)[0], x, core="C", **{"direction:x": v})
    p = np.exp(x) / np.exp(x).sum()
    np.testing.assert_allclose(exact_result(case, GRAD), p - [1, 0, 0], rtol=1e-13, atol=1e-15)
    np.testing.assert_allclose(exact_result(case, HESS), p * v - p * (p @ v), rtol=1e-13, atol=1e-13)


def test_the_users_precision_neither_matters_nor_changes():
    with mpmath.workprec(10):
        assert exact_result(case_of(lambda x: log(x), 2), VALUE) == math.log(2)
        assert mpmath.mp.prec == 10
