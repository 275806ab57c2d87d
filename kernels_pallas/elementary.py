"""Elementary functions in float32, in forms that Mosaic can lower and that keep their accuracy in the tails.

`coarse` asks only for what a 16-bit result needs, in fewer instructions.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_DEEP = 64.0


class Exponential(NamedTuple):
    """exp(x) as two factors: c·exp(x) can be a normal number where exp(x) alone is flushed to zero."""

    head: Array
    tail: Array

    @property
    def value(self) -> Array:
        return self.head * self.tail

    def times(self, factor: Array | float) -> Array:
        return self.head * (self.tail * factor)


def exponential(x: Array, coarse: bool = False) -> Exponential:
    """exp(x) for x ≤ 0."""
    if coarse:
        root = jnp.exp(0.5 * x)
        return Exponential(root, root)
    deep = x < -_DEEP
    tail = jnp.where(deep, np.float32(math.exp(-_DEEP)), np.float32(1))
    return Exponential(jnp.exp(jnp.where(deep, x + _DEEP, x)), tail)


def expm1(x: Array, coarse: bool = False) -> Array:
    """exp(x) − 1 for x ≤ 0, by its series near 0: Mosaic has no expm1."""
    degree, reach = (4, 1 / 8) if coarse else (10, 1)
    series = 1 + x * (1 / degree)
    for n in range(degree - 1, 1, -1):
        series = 1 + x * (1 / n) * series
    return jnp.where(x > -reach, x * series, jnp.exp(x) - 1)


class SoftCap(NamedTuple):
    value: Array
    slope: Array


def soft_cap(x: Array, cap: float, coarse: bool = False) -> SoftCap:
    """cap · tanh(x / cap), and its derivative. The hardware's own tanh is good to only 11 bits."""
    exponent = jnp.abs(x) * (-2 / cap)
    e = jnp.exp(exponent)
    inverse = reciprocal(1 + e, coarse)
    size = expm1(exponent, coarse) * inverse * -cap
    return SoftCap(jnp.where(x < 0, -size, size), 4 * e * jnp.square(inverse))


@functools.cache
def _log1p_coefficients(degree: int) -> tuple[float, ...]:
    # The constant term is pinned to 1, so that a tiny argument comes back unchanged.
    fit = np.polynomial.Chebyshev.interpolate(lambda x: (np.log1p(x) / x - 1) / x, degree - 1, domain=[0, 1])
    return (1.0, *map(float, fit.convert(kind=np.polynomial.Polynomial).coef))


def log1p_ratio(x: Array, coarse: bool = False) -> Array:
    """log(1 + x) / x for x in [0, 1], as a polynomial: Mosaic has no log1p."""
    *lower, second, highest = _log1p_coefficients(6 if coarse else 10)
    result = highest * x + second
    for coefficient in reversed(lower):
        result = result * x + coefficient
    return result


def reciprocal(x: Array, coarse: bool = False) -> Array:
    """1 / x for x > 0. The hardware's rsqrt is one instruction, and its division is five."""
    return jnp.square(lax.rsqrt(x)) if coarse else 1 / x


def weighted(weight: Array | float, term: Array) -> Array:
    """weight · term, where a zero weight cancels even an infinite term."""
    return weight * jnp.where(jnp.broadcast_to(weight, term.shape) == 0, np.float32(0), term)
