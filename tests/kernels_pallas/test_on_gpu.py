"""Sizes that only a GPU can run. The other accuracy tests run compiled too, when there is one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oracle import kernels_pallas as kernels

from . import exact
from .exact import assert_accurate

pytestmark = pytest.mark.skipif("kernels.execution_path() != 'gpu'", reason="needs a Hopper or Blackwell GPU")


@functools.partial(jax.jit, static_argnums=(0, 1))
def logits_and_labels(rows, classes):
    # Rank one and rough, so that rows differ and no float32 copy is needed.
    left, right = (jax.random.normal(jax.random.key(size), (size,)) for size in (rows, classes))
    logits = (4 * jnp.sin(100 * left[:, None] * right)).astype(jnp.bfloat16)
    return logits, jax.random.randint(jax.random.key(0), (rows,), 0, classes)


@pytest.mark.parametrize(
    ("rows", "classes"),
    [(8192, 128256), (4096, 32000), (256, 262144), (17000, 128256), (43008, 50257), (2**20 + 3, 10)],
)
def test_cross_entropy_is_accurate_and_repeatable_in_a_donated_buffer(rows, classes):
    x, y = logits_and_labels(rows, classes)
    sample = [*range(8), rows // 2, *range(rows - 8, rows)]
    expected = exact.cross_entropy(np.stack([x[row] for row in sample]), np.asarray(y)[sample])
    call = functools.partial(kernels.cross_entropy_value_and_grad, reduction="none")
    first = call(x, y)
    address = x.unsafe_buffer_pointer()
    losses, gradient = jax.jit(functools.partial(call, overwrite_input=True), donate_argnums=0)(x, y)
    assert gradient.unsafe_buffer_pointer() == address
    assert jnp.array_equal(losses, first[0])
    assert jnp.array_equal(gradient, first[1])
    assert_accurate(np.asarray(losses)[sample], expected.losses, jnp.bfloat16)
    assert_accurate(np.stack([gradient[row] for row in sample]), expected.gradient, jnp.bfloat16)


@pytest.mark.parametrize("shape", [(8192, 8192), (42737, 50257)])
def test_bce_with_logits_reaches_the_last_entry(shape):
    x, _ = logits_and_labels(*shape)
    y = (x > 1).astype(x.dtype)
    (value, slope), (plain_value, plain_slope) = (
        kernels.bce_with_logits_value_and_grad(x, y, implementation=how) for how in ("kernel", "xla")
    )
    eps = float(jnp.finfo(x.dtype).eps)
    assert abs(value - plain_value) <= eps * plain_value
    assert jax.jit(lambda a, b: jnp.all(abs(a - b) <= 2 * eps * abs(b)))(slope, plain_slope)


@pytest.mark.parametrize("budget", [None, 2**26], ids=["accumulated", "two sweeps"])
def test_linear_cross_entropy_agrees_with_float32_at_a_real_vocabulary(budget):
    keys = jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(keys[0], (5000, 256), jnp.bfloat16)
    w = jax.random.normal(keys[1], (50257, 256), jnp.bfloat16) / 16
    y = jax.random.randint(keys[2], (5000,), 0, 50257)

    def plain(x, w):
        logits = jnp.matmul(x, w.T, precision="highest")
        return -jnp.mean(jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], axis=1))

    ours = functools.partial(kernels.linear_cross_entropy, target=y, memory_budget=budget)
    observed = jax.jit(jax.value_and_grad(ours, (0, 1)))(x, w)
    expected = jax.jit(jax.value_and_grad(plain, (0, 1)))(x.astype(jnp.float32), w.astype(jnp.float32))
    for got, wanted in zip(jax.tree.leaves(observed), jax.tree.leaves(expected), strict=True):
        assert jnp.linalg.norm(got - wanted) <= float(jnp.finfo(x.dtype).eps) * jnp.linalg.norm(wanted)
