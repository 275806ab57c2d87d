"""`linear_cross_entropy` against float64, in whole results, on batches like those of training."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oracle import kernels_pallas as kernels
from oracle.kernels_pallas import linear_plan

from .exact import wide


def reference(x, w, b, y, cotangent, *, stored=np.float64, weight=None, label_smoothing=0, softcap=None, z_loss=0):
    """Each token's loss, and the gradients of Σ cotangent · loss. The logits are rounded to `stored`."""
    x, w, b = wide(x), wide(w), wide(b)
    raw = wide((x @ w.T + b).astype(stored))
    logits = raw if softcap is None else softcap * np.tanh(raw / softcap)
    weight = np.ones(len(w)) if weight is None else wide(weight)
    label_weights = (y[:, None] == np.arange(len(w))) * weight
    shares = (1 - label_smoothing) * label_weights + (y != -100)[:, None] * weight * label_smoothing / len(w)
    log_sum = np.logaddexp.reduce(logits, axis=1, keepdims=True)
    z_share = z_loss * label_weights.sum(axis=1, keepdims=True)
    losses = np.sum(shares * np.where(shares == 0, 0, log_sum - logits), axis=1) + (z_share * log_sum**2)[:, 0]
    slopes = (shares.sum(axis=1, keepdims=True) + 2 * z_share * log_sum) * np.exp(logits - log_sum) - shares
    slopes *= np.reshape(cotangent, (-1, 1)) * (1 if softcap is None else np.cosh(raw / softcap) ** -2)
    return losses, slopes @ w, slopes.T @ x, slopes.sum(axis=0)


def batch(tokens, features, classes, dtype, margin=2.0):
    """The label's logit is about `margin` above the others'. Every seventh token is padding."""
    rng = np.random.default_rng(0)
    w = rng.normal(size=(classes, features))
    w /= np.linalg.norm(w, axis=1, keepdims=True)
    y = rng.integers(0, classes, tokens)
    y[:2] = 0, classes - 1
    x = margin * w[y] + rng.normal(0, 0.5, (tokens, features))
    y[3::7] = -100
    return x.astype(dtype), w.astype(dtype), rng.normal(0, 0.1, classes).astype(dtype), y


def loss_and_gradients(loss, x, w, b, y, cotangent):
    value, pull_back = jax.vjp(lambda x, w, b: loss(x, w, y, linear_bias=b), x, w, b)
    return value, *pull_back(cotangent)


def assert_keeps_the_signal(observed, arrays, cotangent, reduction, **options):
    """Each result's relative error is at most eps, 2^-10, or 4 times that of rounding the logits and the result.

    In float32 the limit is 2^-18 in place of 2^-10. The error along the result itself is a bias, with its own limit.
    """
    dtype, y = arrays[0].dtype, arrays[3]
    divisor = wide(options.get("weight", np.ones(len(arrays[1]))))[y[y >= 0]].sum() if reduction == "mean" else 1
    exact, rounded = (reference(*arrays, cotangent / divisor, stored=to, **options) for to in (np.float64, dtype))
    eps, floor = float(jnp.finfo(dtype).eps), 2.0**-18 if dtype == jnp.float32 else 2.0**-10
    for index, (got, wanted, best) in enumerate(zip(observed, exact, rounded, strict=True)):
        if index == 0 and reduction != "none":
            wanted, best = wanted.sum() / divisor, best.sum() / divisor
        assert (got.dtype, got.shape) == (dtype if index else jnp.float32, wanted.shape)
        size, error, least = np.linalg.norm(wanted), wide(got) - wanted, wide(best.astype(dtype)) - wanted
        assert np.linalg.norm(error) <= max(eps * size, floor * size, 4 * np.linalg.norm(least)), index
        if wanted.size > 2000:
            assert abs(np.vdot(error, wanted)) <= max(eps / 4, floor) * size**2 + abs(np.vdot(least, wanted)), index


@functools.cache
def compiled(**options):
    return jax.jit(functools.partial(loss_and_gradients, functools.partial(kernels.linear_cross_entropy, **options)))


@pytest.mark.parametrize("budget", [None, 2**18], ids=["accumulated", "two sweeps"])
@pytest.mark.parametrize(("dtype", "loss_scale"), [(jnp.bfloat16, 1), (jnp.float16, 65536)])
def test_fresh_mid_training_and_converged_batches_keep_their_signal(dtype, loss_scale, budget):
    """With 1,020 counted tokens, a label's gradient of 1/1020 lies halfway between two bfloat16 numbers."""
    step = compiled(implementation="xla", memory_budget=budget)
    for margin in (0, 8, 20):
        arrays = batch(1190, 128, 500, dtype, margin)
        assert_keeps_the_signal(step(*arrays, np.float32(loss_scale)), arrays, loss_scale, "mean")


def test_the_weight_gradient_of_many_chunks_is_summed_in_float32():
    arrays = batch(40_000, 4, 8, jnp.bfloat16, margin=0)
    arrays[3][:] = 0
    step = compiled(implementation="xla", memory_budget=50_000, reduction="sum")
    assert_keeps_the_signal(step(*arrays, np.float32(1)), arrays, 1, "sum")


EVERY_OPTION = {"label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.25}


@pytest.mark.parametrize(
    ("tokens", "classes", "dtype", "reduction", "budget", "weighted", "options", "implementation"),
    [
        (5, 2051, jnp.bfloat16, "mean", None, False, EVERY_OPTION, "kernel"),
        (11, 7, jnp.float32, "none", 600, True, EVERY_OPTION, "kernel"),
        (2051, 7, jnp.float32, "sum", 110_000, True, {"label_smoothing": 0.1}, "xla"),
        (30, 50, jnp.float16, "none", None, False, {"z_loss": 4.0}, "xla"),
        (30, 50, jnp.bfloat16, "mean", None, False, {"softcap": 1e6}, "xla"),
    ],
)
def test_options_and_overlapping_chunks(tokens, classes, dtype, reduction, budget, weighted, options, implementation):
    arrays = batch(tokens, 6, classes, dtype)
    rng = np.random.default_rng(1)
    if weighted:
        options = {**options, "weight": np.float32(rng.uniform(0.1, 1, classes) ** 6)}
    cotangent = np.float32(rng.normal(size=tokens if reduction == "none" else ()))
    loss = functools.partial(
        kernels.linear_cross_entropy,
        reduction=reduction,
        memory_budget=budget,
        implementation=implementation,
        **options,
    )
    observed = jax.jit(functools.partial(loss_and_gradients, loss))(*arrays, cotangent)
    assert_keeps_the_signal(observed, arrays, cotangent, reduction, **options)


def test_a_bias_masks_classes_and_a_label_out_of_range_spoils_its_own_token():
    x, w, b, y = batch(6, 4, 5, jnp.float16)
    b[1], y[:] = -np.inf, [0, 2, 5, -100, 3, 4]
    losses, of_input, _, _ = compiled(reduction="none")(x, w, b, y, np.ones(6, np.float32))
    sound = y != 5
    expected = reference(x[sound], w, b, y[sound], 1)
    np.testing.assert_allclose(losses[sound], expected[0], atol=2**-8)
    np.testing.assert_allclose(wide(of_input)[sound], expected[1], atol=2**-8)
    assert np.isnan(losses[2]) and np.isnan(of_input[2]).all()


@pytest.mark.parametrize("shape", [(0,), (2, 3)])
def test_the_mean_of_no_tokens_is_nan_with_zero_gradients(shape):
    x, w, b, y = jnp.ones((*shape, 4)), jnp.ones((5, 4)), jnp.ones(5), jnp.full(shape, -100)
    value, *gradients = compiled()(x, w, b, y, 1.0)
    assert np.isnan(value)
    assert not any(gradient.any() for gradient in gradients)


def textbook(x, w, y, linear_bias, weight):
    logits = 3 * jnp.tanh((x @ w.T + linear_bias) / 3)
    shares = weight * (0.9 * jax.nn.one_hot(y, len(w)) + 0.1 / len(w))
    z_losses = 0.25 * weight[y] * jax.nn.logsumexp(logits, axis=-1) ** 2
    return (jnp.sum(z_losses) - jnp.sum(shares * jax.nn.log_softmax(logits))) / jnp.sum(weight[y])


def assert_agrees(transform, loss):
    x, w, b, y = batch(4, 3, 6, jnp.float32)
    args = x, w, np.abs(y) % 6, b, np.float32([0.01, 0.02, 3, 0.5, 1, 2])
    observed, expected = (jax.jit(functools.partial(transform, function))(*args) for function in (loss, textbook))
    for got, wanted in zip(jax.tree.leaves(observed), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


def ours(x, w, y, linear_bias, weight, **options):
    return kernels.linear_cross_entropy(x, w, y, linear_bias=linear_bias, weight=weight, **EVERY_OPTION, **options)


TRANSFORMS = {
    "grad_of_class_weights_and_bias": lambda f, *args: jax.grad(f, (3, 4))(*args),
    "jvp": lambda f, x, w, *rest: jax.jvp(lambda x, w: f(x, w, *rest), (x, w), (x, w)),
    "grad_of_grad": lambda f, *args: jax.grad(lambda *a: jnp.sum(jax.grad(lambda *a: f(*a) ** 2)(*a) ** 2), 1)(*args),
    "grad_of_vmap_of_checkpoint": lambda f, x, *rest: jax.grad(
        lambda x, w: jnp.sum(jax.vmap(lambda x: jax.checkpoint(f)(x, w, *rest[1:]))(jnp.stack([x, -x])) ** 2), (0, 1)
    )(x, rest[0]),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformed_loss_agrees_with_the_textbook(transform):
    assert_agrees(TRANSFORMS[transform], functools.partial(ours, implementation="xla"))


@pytest.mark.parametrize(
    ("check_vma", "budget", "implementation"), [(True, None, "kernel"), (False, 80, "xla"), (True, 80, "xla")]
)
def test_a_sharded_vocabulary_gives_the_same_results(check_vma, budget, implementation):
    split = jax.P("classes")
    loss = jax.shard_map(
        functools.partial(ours, vocabulary_axis="classes", memory_budget=budget, implementation=implementation),
        mesh=jax.sharding.Mesh(jax.devices()[:2], ("classes",)),
        in_specs=(jax.P(), split, jax.P(), split, jax.P()),
        out_specs=jax.P(),
        check_vma=check_vma,
    )
    assert_agrees(lambda f, *args: jax.value_and_grad(f, (0, 1, 3))(*args), loss)


def test_sharded_tokens_give_the_same_results():
    def mean(x, w, y, b, weight):
        total, counted = jax.lax.psum((ours(x, w, y, b, weight, reduction="sum"), jnp.sum(weight[y])), "tokens")
        return total / counted

    split, mesh = jax.P("tokens"), jax.sharding.Mesh(jax.devices()[:2], ("tokens",))
    loss = jax.shard_map(mean, mesh=mesh, in_specs=(split, jax.P(), split, jax.P(), jax.P()), out_specs=jax.P())
    assert_agrees(lambda f, *args: jax.value_and_grad(f, (0, 1, 3))(*args), loss)


def test_a_plan_keeps_to_its_budget_and_repeats_little_work():
    rng = np.random.default_rng(0)
    for tokens, features, classes, mebibytes in (
        np.exp2(rng.uniform(0, [20, 13, 18, 13], (500, 4))).astype(int).tolist()
    ):
        budget, accumulator = (mebibytes + 2) * 2**20, 4 * classes * features
        plan = linear_plan.plan(tokens, features, classes, 2, budget=budget, accumulator_bytes=accumulator)
        assert 2 * plan.tokens * classes + (accumulator if plan.classes is None else 0) <= budget
        assert 2 * (plan.classes or 0) * tokens <= budget
        for size, total in ((plan.tokens, tokens), (plan.classes or classes, classes)):
            assert 1 <= size <= total <= -(-total // size) * size <= 1.5 * total
