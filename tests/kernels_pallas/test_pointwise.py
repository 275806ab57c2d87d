import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oracle import kernels_pallas as kernels

from .exact import DTYPES, Exact, assert_accurate, mp, pointwise, wide

BOTH_PATHS = pytest.mark.parametrize("implementation", ["kernel", "xla"])


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def grid(dtype, *axes):
    return [np.array(column).astype(dtype) for column in zip(*itertools.product(*axes), strict=True)]


def value_and_derivatives(loss, x, y):
    """Value, slope, derivative for the target, and curvature of an unreduced loss."""

    @jax.jit
    def run(x, y):
        ones = jnp.ones_like(x)

        def pulled_back(x):
            value, pull = jax.vjp(loss, x, y)
            return value, *pull(ones)

        results, tangents = jax.jvp(pulled_back, (x,), (ones,))
        return *results, tangents[1]

    return run(x, y)


@BOTH_PATHS
@pytest.mark.parametrize("dtype", DTYPES)
def test_bce_with_logits_is_accurate_from_zero_to_the_tails(dtype, implementation):
    sizes = [0, 1e-30, 1e-4, 0.3, 1, 5, 17, 40, 64, 87, 92, 200]
    x, y, w, pw = grid(dtype, [*sizes, *(-size for size in sizes)], [0, 1, 0.3], [1, 300], [1, 0, 2.5])
    results = value_and_derivatives(
        lambda x, y: kernels.bce_with_logits(x, y, w, pos_weight=pw, reduction="none", implementation=implementation),
        x,
        y,
    )
    formulas = [
        lambda x, y, pw: -(pw * y * mp.log(sigmoid(x)) + (1 - y) * mp.log(sigmoid(-x))),
        lambda x, y, pw: (1 - y) * sigmoid(x) - pw * y * sigmoid(-x),
        lambda x, y, pw: mp.log(sigmoid(-x)) - pw * mp.log(sigmoid(x)),
        lambda x, y, pw: (pw * y + 1 - y) * sigmoid(x) * sigmoid(-x),
    ]
    for result, formula in zip(results, formulas, strict=True):
        assert_accurate(result, pointwise(formula, x, y, pw).times(wide(w)), dtype)


@BOTH_PATHS
@pytest.mark.parametrize("dtype", DTYPES)
def test_bce_is_accurate_up_to_both_clamps(dtype, implementation):
    info = jnp.finfo(dtype)
    near_one = 1 - float(info.epsneg)
    x, y = grid(dtype, [0, float(info.smallest_normal), 1e-15, 1e-4, 0.1, 0.499, 0.5, 0.75, near_one, 1], [0, 1, 0.3])
    results = value_and_derivatives(
        lambda x, y: kernels.bce(x, y, reduction="none", implementation=implementation), x, y
    )

    def log(p):
        return max(mp.log(p), -100)

    def inverse(p):
        return 1 / p if p else 0

    formulas = [
        lambda x, y: -(y * log(x) + (1 - y) * log(1 - x)),
        lambda x, y: (1 - y) * inverse(1 - x) - y * inverse(x),
        lambda x, y: log(1 - x) - log(x),
        lambda x, y: (1 - y) * inverse(1 - x) ** 2 + y * inverse(x) ** 2,
    ]
    for result, formula in zip(results, formulas, strict=True):
        assert_accurate(result, pointwise(formula, x, y), dtype)


def test_bce_outside_the_unit_interval_is_nan():
    results = kernels.bce_value_and_grad(jnp.array([-0.5, 1.5]), jnp.ones(2), reduction="none", implementation="kernel")
    assert np.isnan(results).all()


def test_huge_and_infinite_logits_on_the_right_side_cost_nothing():
    x, y = np.float32([-np.inf, np.inf, -3e38, 3e38, 3e38]), np.float32([0, 1, 0, 1, 0])
    value, slope = kernels.bce_with_logits_value_and_grad(x, y, reduction="none", implementation="kernel")
    np.testing.assert_array_equal(value, np.float32([0, 0, 0, 0, 3e38]))
    np.testing.assert_array_equal(slope, [0, 0, 0, 0, 1])


@pytest.mark.parametrize("dtype", DTYPES)
def test_hardshrink_zeroes_its_threshold_and_keeps_the_next_number(dtype):
    at = jnp.asarray(0.3, dtype)
    above = jnp.nextafter(at, jnp.asarray(1, dtype))
    x = jnp.array([0, at, -at, above, -above, np.inf, np.nan], dtype)
    value, slope = kernels.hardshrink_value_and_grad(x, 0.3, implementation="kernel", cotangent=2.0)
    assert value.dtype == slope.dtype == dtype
    np.testing.assert_array_equal(wide(value), [0, 0, 0, *wide(x[3:])])
    np.testing.assert_array_equal(wide(slope), [0, 0, 0, 2, 2, 2, 2])


def exact_bce_with_logits(x, y, w=1.0, pw=1.0):
    """The stable float64 form, for arrays too long for mpmath."""
    x, y, w, pw = map(wide, (x, y, w, pw))
    up, down = w * (1 - y) / (1 + np.exp(-x)), w * pw * y / (1 + np.exp(x))
    value = w * (pw * y * np.logaddexp(0, -x) + (1 - y) * np.logaddexp(0, x))
    return Exact(value, np.abs(x * (up - down))), Exact(up - down, np.abs(x * (up + down) / (1 + np.exp(np.abs(x)))))


def test_mean_of_a_long_float16_array_neither_overflows_nor_stalls():
    rng = np.random.default_rng(0)
    x, y = rng.normal(0, 3, 2**18 + 37).astype(np.float16), rng.integers(0, 2, 2**18 + 37).astype(np.float16)
    value, slope = kernels.bce_with_logits_value_and_grad(x, y, implementation="kernel", cotangent=2.0**17)
    losses, slopes = exact_bce_with_logits(x, y)
    assert_accurate(value, losses.sum().times(1 / x.size), jnp.float16)
    assert_accurate(slope, slopes.times(2**17 / x.size), jnp.float16)


@pytest.mark.parametrize(
    ("shape", "weight_shape", "pos_weight_shape", "overwrite"),
    [((), (), (), True), ((8, 1024), (1024,), (8, 1), False), ((37, 5, 51), (5, 1), (51,), True)],
)
def test_whole_and_ragged_tiles_with_broadcast_weights(shape, weight_shape, pos_weight_shape, overwrite):
    rng = np.random.default_rng(1)
    x, w, pw = (np.float32(rng.uniform(-1, 4, size)) for size in (shape, weight_shape, pos_weight_shape))
    w, pw, y = np.abs(w), np.abs(pw), rng.random(shape) < 0.5
    input = jnp.asarray(x)
    value, slope = kernels.bce_with_logits_value_and_grad(
        input, y, w, pos_weight=pw, reduction="sum", implementation="kernel", overwrite_input=overwrite
    )
    losses, slopes = exact_bce_with_logits(x, y, w, pw)
    assert_accurate(value, losses.sum(), jnp.float32)
    assert_accurate(slope, slopes, jnp.float32)
    np.testing.assert_array_equal(input, x, err_msg="an input that was not donated must survive")


def test_empty_input_sums_to_zero_and_has_no_mean():
    empty = jnp.zeros((0, 3))
    total, slope = kernels.bce_with_logits_value_and_grad(empty, empty, reduction="sum", implementation="kernel")
    assert total == 0
    assert slope.shape == kernels.hardshrink(empty, implementation="kernel").shape == (0, 3)
    assert np.isnan(kernels.bce(empty, empty, implementation="kernel"))
