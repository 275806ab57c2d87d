import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oracle import kernels_pallas as kernels

from . import exact
from .exact import DTYPES, assert_accurate, mp, wide


def hard_rows(dtype):
    """Three classes: dominant, tied, masked and far apart, with and without a common offset; every label."""
    gaps = [0, 1e-3, 1, 12, 20, 70, 90, 1e4, np.inf]
    rows = [np.roll([0, -a, -b], i) for i, (a, b) in enumerate(itertools.combinations_with_replacement(gaps, 2))]
    largest = float(jnp.finfo(dtype).max)
    rows += [row + offset for row in rows for offset in (100, min(1e8, largest / 2))] + [[largest, -largest, 0]]
    return np.repeat(np.array(rows).astype(dtype), 4, axis=0), np.tile([0, 1, 2, -100], len(rows))


@pytest.mark.parametrize("implementation", ["kernel", "xla"])
@pytest.mark.parametrize(
    ("dtype", "weight", "smoothing"),
    [
        *((dtype, None, 0.0) for dtype in DTYPES),
        (jnp.float32, [300, 0, 1e-6], 0.125),
        (jnp.bfloat16, [300, 0, 2], 0.0),
        (jnp.float32, None, 0.125),
    ],
)
def test_value_gradient_and_curvature_are_accurate_on_hard_rows(dtype, weight, smoothing, implementation):
    x, y = hard_rows(dtype)
    weight = weight and np.array(weight, dtype)

    def fused(x):
        return kernels.cross_entropy_value_and_grad(
            x, y, weight, reduction="none", label_smoothing=smoothing, implementation=implementation
        )

    first_class = np.zeros_like(x) + np.array([1, 0, 0], dtype)
    (losses, gradient), (_, curvature) = jax.jvp(fused, (x,), (first_class,))
    expected = exact.cross_entropy(x, y, weight, smoothing)
    assert_accurate(losses, expected.losses, dtype)
    assert_accurate(gradient, expected.gradient, dtype)
    assert_accurate(curvature[:, 0], exact.Exact(*(part[:, 0] for part in expected.hessian_diagonal)), dtype)


@pytest.mark.parametrize(
    ("rows", "classes", "dtype", "weighted", "smoothing", "overwrite"),
    [
        (1100, 2, jnp.float32, False, 0.0, True),
        (70, 37, jnp.float16, False, 0.1, False),
        (19, 300, jnp.float32, True, 0.1, True),
        (4, 4096, jnp.float32, False, 0.0, True),
        (4, 8200, jnp.float16, False, 0.1, False),
        (8, 4099, jnp.bfloat16, False, 0.0, True),
        (5, 9001, jnp.float32, True, 0.1, True),
        (4, 50257, jnp.bfloat16, True, 0.0, False),
    ],
)
def test_every_class_counts_once_at_any_shape(rows, classes, dtype, weighted, smoothing, overwrite):
    rng = np.random.default_rng(classes)
    x = rng.normal(0, 2, (rows, classes))
    y = rng.integers(0, classes, rows)
    y[:3] = 0, classes - 1, -100
    # The ends of a row are where windows overlap, so they are made to matter.
    x[0, 0] += 30
    x[1, -1] = x[1, 0] = 12
    x[3, -3:] += 8
    x = x.astype(dtype)
    weight = rng.uniform(0.5, 2, classes).astype(np.float32) if weighted else None
    # Small blocks split even these rows over a cluster.
    with kernels.configured(block_bytes=4096):
        losses, gradient = kernels.cross_entropy_value_and_grad(
            x,
            y,
            weight,
            reduction="none",
            label_smoothing=smoothing,
            implementation="kernel",
            cotangent=512.0,
            overwrite_input=overwrite,
        )
    expected = exact.cross_entropy(x, y, weight, smoothing)
    assert_accurate(losses, expected.losses, dtype)
    assert_accurate(gradient, expected.gradient.times(512), dtype)


@pytest.mark.parametrize(
    ("dtype", "weight", "smoothing"),
    [(jnp.bfloat16, [300, 300, 300], 0.0), (jnp.float32, [300, 1e-6, 1], 0.125)],
)
def test_hard_rows_stay_accurate_when_their_classes_lie_in_different_blocks(dtype, weight, smoothing):
    """All other classes are masked, so some blocks hold nothing else. The three lie in a head, a middle and a tail."""
    classes, where = 8195, np.array([0, 4000, 8194])
    three = [[0, -20, -40], [0, -90, -91], [-90, 0, -91], [1e8, 1e8, 0], [3e38, -3e38, 0], [0, -np.inf, -1]]
    x = np.full((len(three) + 2, classes), -np.inf)
    x[:, where] = [*three, [-30, -30, 0], [-30, 0, -30]]
    x, y = x.astype(dtype), where[[0, 0, 2, 1, 2, 1, 2, 1]]
    weights = np.zeros(classes, np.float32)
    weights[where] = weight
    with kernels.configured(block_bytes=4096):
        losses, gradient = kernels.cross_entropy_value_and_grad(
            x, y, weights, reduction="none", label_smoothing=smoothing, implementation="kernel", cotangent=-1.0
        )
    expected = exact.cross_entropy(x, y, weights, smoothing)
    assert_accurate(losses, expected.losses, dtype)
    assert_accurate(gradient, expected.gradient.times(-1), dtype)


@pytest.mark.parametrize("implementation", ["kernel", "xla"])
def test_a_class_that_outweighs_the_label_keeps_its_small_gradient(implementation):
    x, y, weight = np.float32([[0, -30, -30], [0, -30, -30]]), np.array([1, 0]), np.float32([1, 1e-12, 1e-12])
    losses, gradient = kernels.cross_entropy_value_and_grad(
        x, y, weight, reduction="none", label_smoothing=0.5, implementation=implementation
    )
    expected = exact.cross_entropy(x, y, weight, 0.5)
    assert_accurate(losses, expected.losses, jnp.float32)
    assert_accurate(gradient, expected.gradient, jnp.float32)


def test_a_float16_loss_scale_is_applied_before_the_gradient_is_rounded():
    """Unscaled, these gradients are below float16's normal numbers."""
    x, y = np.float16([[0, -14, -15], [-13, 0, -16]]), np.array([0, 1])
    _, gradient = jax.jit(jax.value_and_grad(lambda x: 2**15 * kernels.cross_entropy(x, y, implementation="kernel")))(x)
    np.testing.assert_allclose(wide(gradient), 2**14 * exact.cross_entropy(x, y).gradient.value, rtol=2**-10)


def test_the_largest_vocabulary_with_most_of_it_masked():
    x = np.random.default_rng(0).normal(0, 2, (1, 262144)).astype(np.float32)
    x[0, :200_000] = -np.inf
    y = np.array([262143])
    loss = kernels.cross_entropy(x, y, reduction="none", implementation="kernel")
    assert_accurate(loss, exact.cross_entropy(x, y).losses, jnp.float32)


@pytest.mark.parametrize("implementation", ["kernel", "xla"])
def test_the_sum_over_many_near_equal_classes_does_not_drift(implementation):
    x = np.repeat(np.float32([[-2e-6], [-1.3e-5]]), 128256, axis=1)
    x[:, 0] = 0
    y = np.array([1, 2])
    _, gradient = kernels.cross_entropy_value_and_grad(x, y, reduction="sum", implementation=implementation)
    assert_accurate(gradient, exact.cross_entropy(x, y).gradient, jnp.float32)


@pytest.mark.parametrize("classes", [3, 4096])
def test_full_smoothing_keeps_the_small_gradient_of_nearly_equal_logits(classes):
    gaps = np.float32([1e-30, 1e-8, 1e-3, 0.9, 1.1, 30])
    x = np.zeros((len(gaps), classes), np.float32)
    x[:, 0] = gaps
    with kernels.configured(block_bytes=4096):
        _, gradient = kernels.cross_entropy_value_and_grad(
            x, np.ones(len(gaps), np.int32), reduction="sum", label_smoothing=1, implementation="kernel"
        )
    first = exact.pointwise(lambda gap: 1 / (1 + (classes - 1) * mp.exp(-gap)) - mp.mpf(1) / classes, gaps)
    assert_accurate(gradient[:, 0], first, jnp.float32)
    # Each lower logit is a variable of its own: its own class moves by p (1 − p), and any other by p².
    p = 1 / (np.exp(wide(gaps)) + classes - 1)
    others = exact.Exact(-first.value / (classes - 1), wide(gaps) * p * (1 - p + (classes - 2) * p))
    assert_accurate(gradient[:, 1], others, jnp.float32)


def test_mean_divides_by_the_weights_of_counted_labels_with_classes_on_axis_one():
    rng = np.random.default_rng(0)
    x, weight = np.float32(rng.normal(size=(2, 5, 3, 4))), np.float32(rng.uniform(0.5, 2, 5))
    y = rng.integers(0, 5, (2, 3, 4))
    expected = exact.cross_entropy(np.moveaxis(x, 1, -1).reshape(-1, 5), np.where(y == 2, -100, y).ravel(), weight)
    options = {"ignore_index": 2, "implementation": "kernel"}
    for value, gradient in (
        jax.jit(jax.value_and_grad(functools.partial(kernels.cross_entropy, **options)))(x, y, weight),
        kernels.cross_entropy_value_and_grad(x, y, weight, **options),
    ):
        assert_accurate(value, expected.losses.sum().times(1 / expected.divisor), jnp.float32)
        gradient = np.moveaxis(gradient, 1, -1).reshape(-1, 5)
        assert_accurate(gradient, expected.gradient.times(1 / expected.divisor), jnp.float32)


@pytest.mark.parametrize("classes", [3, 2048])
def test_a_label_out_of_range_spoils_its_row_alone_and_an_ignored_row_may_hold_anything(classes):
    x = np.zeros((5, classes), np.float32)
    x[4] = np.nan
    with jax.enable_x64(True):
        y = jnp.array([0, classes, -1, 2**32, -100], jnp.int64)
        losses, gradient = kernels.cross_entropy_value_and_grad(x, y, reduction="none", implementation="kernel")
        losses, gradient = wide(losses), wide(gradient)
    np.testing.assert_allclose(losses, [np.log(classes), np.nan, np.nan, np.nan, 0], rtol=3e-7)
    assert np.isfinite(gradient[0]).all()
    assert np.isnan(gradient[1:4]).all()
    assert not gradient[4].any()


def test_narrow_labels_are_not_mistaken_for_the_ignore_index():
    loss = kernels.cross_entropy(jnp.zeros(300), np.uint8(256 - 100), reduction="sum")
    np.testing.assert_allclose(loss, np.log(300), rtol=3e-7)


@pytest.mark.parametrize("labels", [[], [-100, -100]])
def test_the_mean_of_no_rows_is_nan_with_a_zero_gradient(labels):
    x = jnp.ones((len(labels), 3))
    value, gradient = kernels.cross_entropy_value_and_grad(x, np.int32(labels), implementation="kernel")
    assert np.isnan(value)
    np.testing.assert_array_equal(gradient, np.zeros_like(x))


def test_a_single_class_costs_nothing():
    results = kernels.cross_entropy_value_and_grad(jnp.array([7.0]), 0, implementation="kernel")
    assert not np.hstack(results).any()
