"""Each loss under JAX's transformations, against autodiff of its textbook formula at moderate inputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oracle import kernels_pallas as kernels

rng = np.random.default_rng(0)
X, V = np.float32(rng.uniform(0.1, 0.9, (2, 4, 3)))
SOFT, LABELS, WEIGHT = np.float32(rng.random((4, 3))), np.int32([0, 2, 1, 2]), np.float32([0.5, 1.5, 2])


def textbook_bce_with_logits(x, y, w):
    return -jnp.mean(w * (w[0] * y * jax.nn.log_sigmoid(x) + (1 - y) * jax.nn.log_sigmoid(-x)))


def textbook_cross_entropy(x, y, w):
    shares = w * (0.75 * jax.nn.one_hot(y, 3) + 0.25 / 3)
    return -jnp.sum(shares * jax.nn.log_softmax(x)) / jnp.sum(w[y])


# The loss of (input, target, weight, implementation); its textbook form; its target.
LOSSES = {
    "bce_with_logits": (
        lambda x, y, w, **how: kernels.bce_with_logits(x, y, w, pos_weight=w[0], **how),
        textbook_bce_with_logits,
        SOFT,
    ),
    "cross_entropy": (
        functools.partial(kernels.cross_entropy, label_smoothing=0.25),
        textbook_cross_entropy,
        LABELS,
    ),
    "bce": (kernels.bce, lambda x, y, w: -jnp.mean(w * (y * jnp.log(x) + (1 - y) * jnp.log1p(-x))), SOFT),
    "hardshrink": (
        lambda x, y, w, **how: jnp.sum(w * y * kernels.hardshrink(x, **how) ** 2),
        lambda x, y, w: jnp.sum(w * y * jnp.where(x > 0.5, x, 0) ** 2),
        SOFT,
    ),
}
# The other two are further formulas in the first one's template.
ONE_PER_TEMPLATE = ["bce_with_logits", "cross_entropy"]


def inexact(y):
    return (0, 1, 2) if jnp.issubdtype(y.dtype, jnp.floating) else (0, 2)


def sharded(loss):
    """Splits the batch over two devices where there are two."""
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("batch",))
    specs = (jax.P("batch"), jax.P("batch"), jax.P())
    return jax.shard_map(
        lambda *args: jax.lax.pmean(loss(*args), "batch"), mesh=mesh, in_specs=specs, out_specs=jax.P()
    )


TRANSFORMS = {
    "grad": lambda f, x, y, w: jax.value_and_grad(f, inexact(y))(x, y, w),
    "jvp_of_jvp": lambda f, x, y, w: jax.jvp(lambda x: jax.jvp(lambda x: f(x, y, w), (x,), (V,)), (x,), (V,)),
    "grad_of_jvp": lambda f, x, y, w: jax.grad(lambda x: jax.jvp(lambda x, w: f(x, y, w), (x, w), (V, V[0]))[1])(x),
    "grad_of_grad": lambda f, x, y, w: jax.grad(
        lambda *args: jnp.vdot(jax.grad(lambda x: f(x, *args[1:]) ** 2)(args[0]), V), inexact(y)
    )(x, y, w),
    "vmap_of_grad": lambda f, x, y, w: jax.vmap(jax.value_and_grad(f), (1, 0, None))(x.T, y, w),
    "grad_of_vmap": lambda f, x, y, w: jax.grad(lambda x: jax.vmap(f, (None, None, 0))(x, y, V) @ V[:, 0])(x),
    "shard_map": lambda f, x, y, w: jax.value_and_grad(sharded(f), (0, 2))(x, y, w),
}


def assert_agrees(transform, name, implementation):
    loss, textbook, y = LOSSES[name]
    observed, expected = (
        jax.jit(functools.partial(transform, f))(X, y, WEIGHT)
        for f in (functools.partial(loss, implementation=implementation), textbook)
    )
    for got, wanted in zip(jax.tree.leaves(observed), jax.tree.leaves(expected), strict=True):
        assert got.dtype == jnp.float32
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("name", ONE_PER_TEMPLATE)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformed_kernel_agrees_with_the_textbook(transform, name):
    assert_agrees(TRANSFORMS[transform], name, "kernel")


@pytest.mark.parametrize("name", ["bce", "hardshrink"])
def test_further_formulas_have_second_derivatives(name):
    assert_agrees(TRANSFORMS["grad_of_grad"], name, "kernel")


@pytest.mark.parametrize("name", ONE_PER_TEMPLATE)
def test_plain_path_has_hessians_under_checkpoint(name):
    assert_agrees(lambda f, *args: jax.hessian(jax.checkpoint(f), (0, 2))(*args), name, "xla")


def test_pointwise_kernel_keeps_its_dtype_in_x64_mode():
    with jax.enable_x64(True):
        assert_agrees(TRANSFORMS["grad"], "bce_with_logits", "kernel")
