"""Recorded JAX functions against JAX itself in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

from oracle.errors import OracleError
from tests.definitions.graph.evaluating import cotangent_for, evaluated

X, Y = np.random.default_rng(0).uniform(-0.9, 0.9, (2, 3, 4))
LABELS = np.array([2, 0, 2])


def together(*results):
    return jnp.concatenate([jnp.ravel(each).astype(float) for each in results])


def arithmetic(x, y, labels):
    powers = x**3, x**-2, jnp.abs(x) ** y, jnp.square(x), jnp.cbrt(x), lax.rsqrt(x + 1), jnp.sqrt(y + 1)
    rounded = jnp.floor(9 * x), jnp.ceil(9 * x), jnp.round(9 * x), lax.round(9 * x), x % y, labels // 2, -labels % 3
    return together(x + y, x - y, x * y, x / y, -x, jnp.sign(x), *powers, *rounded)


def smooth(x, y, labels):
    names = "exp exp2 expm1 log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh".split()  # noqa: SIM905
    others = special.erf, special.erfc, special.erfinv, special.gammaln, special.digamma, lax.logistic
    values = [function(x) for function in (*(getattr(jnp, name) for name in names), *others)]
    return together(*values, jnp.log(x + 1), jnp.arccosh(x + 2), jnp.arctan2(x, y))


def selection(x, y, labels):
    masks = x < y, x <= y, x == y, x != y, (x > 0) & ~(y >= 0), (x > 0) | (y > 0), (x > 0) ^ (y > 0), jnp.isfinite(x)
    chosen = jnp.where(x > 0, jnp.log(jnp.abs(x)), y), lax.select_n(labels, x[:, 0], x[:, 1], x[:, 2])
    return together(*masks, *chosen, jnp.maximum(x, y), jnp.minimum(x, y), lax.clamp(-0.5, x, 0.5))


def reductions(x, y, labels):
    whole = x.sum(0), x.prod(1), x.max(1), x.min(), (x > 0).any(0), (x > 0).all(1), x.argmax(1), x.argmin(0), x.var(1)
    running = [function(x, 1, reverse=True) for function in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)]
    ordered = jnp.sort(x, 0), jnp.argsort(x), *lax.top_k(x, 2)
    return together(*whole, *running, lax.cumlogsumexp(x, 0), *ordered)


def movement(x, y, labels):
    views = x.T, x[::-1, 1::2], x.reshape(2, 6), jnp.tile(x, (2, 1)), jnp.pad(x, 1, constant_values=y[0, 0])
    parts = jnp.stack([x, y], 1), *jnp.split(x, 2, 1), *jnp.unstack(y), jnp.tril(x), jax.nn.one_hot(labels, 4)
    indexed = x[labels], jnp.take_along_axis(x, labels[:, None], 1), lax.dynamic_slice(x, labels[:2], (2, 2))
    written = x.at[labels].add(y), x.at[labels[:2]].set(y[:2]), lax.dynamic_update_slice(x, y[:1], labels[:2])
    return together(*views, *parts, *indexed, *written, x @ y.T, jnp.einsum("ij,ik->ikj", x, y))


def layers(x, y, labels):
    normed = jax.nn.standardize(x), jnp.linalg.norm(x, axis=1), jax.nn.softmax(x), jax.nn.log_softmax(x, 0)
    units = jax.nn.gelu(x), jax.nn.softplus(x), jax.nn.relu(x), jax.nn.logsumexp(x), x * lax.stop_gradient(y)
    return together(*normed, *units)


def control(x, y, labels):
    last, rows = lax.scan(lambda carry, row: (carry * row + y[0], carry), y[1], x, reverse=True)
    branch = lax.cond(x[0, 0] > 0, jnp.exp, jnp.sin, y)
    mapped = jax.vmap(lambda row, label: lax.cond(label > 0, lambda: row[label], row.sum))(x, labels)
    counts = jax.vmap(lambda n: lax.while_loop(lambda k: k < 3 * n, lambda k: k + 2, 0))(labels)
    return together(last, rows, branch, mapped, counts, jax.checkpoint(jnp.sin)(x))


@pytest.mark.parametrize("function", [arithmetic, smooth, selection, reductions, movement, layers, control])
def test_each_primitive_matches_jax_in_value_and_gradient(function):
    def results(x, y):
        value, pull = jax.vjp(lambda x, y: function(x, y, jnp.asarray(LABELS)), x, y)
        return value, pull(cotangent_for(value.shape))

    with jax.enable_x64(True):
        expected, gradients = jax.jit(results)(X, Y)
    for exact in (False, True):
        value, slopes, _ = evaluated(function, "jax", [X, Y, LABELS], exact=exact)
        np.testing.assert_allclose(value, expected, rtol=1e-10, atol=1e-12)
        np.testing.assert_allclose(slopes, gradients, rtol=1e-9)


def test_a_while_loop_has_the_derivative_that_jax_cannot_take():
    def doubled(x):
        return lax.while_loop(lambda y: y < 10, lambda y: 2 * y, x)

    value, (slope,), _ = evaluated(doubled, "jax", [np.array(1.5)], exact=True)
    assert (value, slope) == (12, 8 * cotangent_for(()))


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x * jax.random.normal(jax.random.key(0)), r"random_seed at \S*test_jax_recorder.py:\d+ is random"),
        (lambda x: jnp.linalg.cholesky(x), r"cholesky at \S*test_jax_recorder.py:\d+ is not among"),
        (lambda x: x if x[0, 0] > 0 else -x, "cannot trace"),
    ],
)
def test_anything_else_is_refused_with_its_name_and_line(function, named):
    with pytest.raises(OracleError, match=named):
        evaluated(function, "jax", [np.eye(2)], exact=False)
