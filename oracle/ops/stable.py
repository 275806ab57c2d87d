"""Stable JAX building blocks whose first and second derivatives keep their tails too."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias

from oracle.lazy import jax, jnp
from oracle.spec.dtypes import DType

if TYPE_CHECKING:
    Floats: TypeAlias = jax.Array
else:
    Floats = Any


#: While a reference is traced: the dtype that `stored` rounds to, if any.
STORAGE: ContextVar[DType | None] = ContextVar("storage", default=None)


def stored(x: Floats) -> Floats:
    """`x`, marked as an intermediate that implementations hold in the dtype. Its overload has to say `stores`."""
    if (dtype := STORAGE.get()) is None:
        return x
    limits = jnp.finfo(dtype.numpy)
    return x + jax.lax.stop_gradient(jax.lax.reduce_precision(x, limits.nexp, limits.nmant) - x)


def softplus(x: Floats) -> Floats:
    # where(), not abs() and maximum(): their slopes at 0 do not add up, and this function is smooth there.
    positive = x > 0
    return jnp.where(positive, x, 0) + jnp.log1p(jnp.exp(jnp.where(positive, -x, x)))


def sigmoid(x: Floats) -> Floats:
    return jnp.exp(-softplus(-x))


def split_logsumexp(x: Floats) -> tuple[Floats, Floats, Floats]:
    """The maximum of each row, the row less its maximum, and the logsumexp of that."""
    is_top = jnp.arange(x.shape[-1]) == jnp.argmax(x, axis=-1, keepdims=True)
    top = jnp.where(is_top, x, 0).sum(axis=-1, keepdims=True)
    shifted = jnp.where(is_top, 0, x - top)
    # The top term is exactly 1; keeping it out of the sum keeps the others from rounding away.
    return top, shifted, jnp.log1p(jnp.where(is_top, 0, jnp.exp(shifted)).sum(axis=-1, keepdims=True))


def log_softmax(x: Floats) -> Floats:
    _, shifted, rest = split_logsumexp(x)
    return shifted - rest


def tempered_log_softmax(x: Floats, temperature: float) -> Floats:
    """The maximum is taken off before the division, which would round a common offset."""
    return log_softmax(split_logsumexp(x)[1] / temperature)


def times(weight: Floats | float, x: Floats) -> Floats:
    """weight * x, with 0 * -inf = 0."""
    return weight * jnp.where((weight == 0) & jnp.isinf(x), 0, x)


def one_hot(target: Floats, like: Floats) -> Floats:
    """A boolean mask of each row's class. A label out of range marks none."""
    return jnp.arange(like.shape[-1]) == target[..., None]


def pick(x: Floats, target: Floats) -> Floats:
    return jnp.where(one_hot(target, x), x, 0).sum(axis=-1)


def magnitude(x: Floats) -> Floats:
    """|x| with slope 1 at 0, so that formulas that are smooth there stay so."""
    return jnp.where(x < 0, -x, x)


def tanh(x: Floats) -> Floats:
    # The slope of jnp.tanh is 1 - tanh², which is 0 long before the true one is.
    small = magnitude(x) < 1
    return jnp.where(small, jnp.tanh(x), jnp.where(x < 0, -1, 1) * (1 - 2 * sigmoid(-2 * magnitude(x))))


def expm1_below_zero(x: Floats) -> Floats:
    """For x <= 0."""
    return expm1(jnp.where(x > 0, 0, x))


def log1mexp(x: Floats) -> Floats:
    """log(1 - exp x), for x < 0."""
    is_near_zero = x > -1
    near, far = jnp.where(is_near_zero, x, -1), jnp.where(is_near_zero, -1, x)
    return jnp.where(is_near_zero, jnp.log(-jnp.expm1(near)), jnp.log1p(-jnp.exp(far)))


def expm1(x: Floats) -> Floats:
    """With the tail of its slope, which jnp.expm1 loses as it takes the slope to be expm1 + 1."""
    return jnp.where(x > -1, jnp.expm1(x), jnp.exp(x) - 1)


def logaddexp(a: Floats, b: Floats) -> Floats:
    high, low = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    return high + jnp.log1p(jnp.exp(low - high))


def hinge(x: Floats) -> Floats:
    return jnp.where(x > 0, x, 0)


def norm(x: Floats, p: float = 2) -> Floats:
    """Along the last axis, scaled so that no power overflows. Its slope at 0 is 0."""
    largest = jax.lax.stop_gradient(jnp.abs(x).max(axis=-1))
    zero = largest == 0
    scaled = jnp.where(zero[..., None], 1, x / jnp.where(zero, 1, largest)[..., None])
    return largest * (magnitude(scaled) ** p).sum(axis=-1) ** (1 / p)
