"""The pointwise losses as formulas on float32 arrays. The kernel and the plain-JAX path both run these."""

import abc
import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from .elementary import Exponential, exponential, log1p_ratio, reciprocal, weighted


@dataclasses.dataclass(frozen=True)
class Formula(abc.ABC):
    """f(x, *parameters), entry by entry.

    Each method returns its result times `scale`, which is the weight times the cotangent. Applying it
    inside saves a result that would underflow or overflow before it was scaled. `value` and `slope` run in
    the kernel, so they may use only what Mosaic can lower.
    """

    name: ClassVar[str]

    @abc.abstractmethod
    def value(self, scale: Array, x: Array, *parameters: Array, coarse: bool = False) -> Array:
        """f"""

    @abc.abstractmethod
    def slope(self, scale: Array, x: Array, *parameters: Array, coarse: bool = False) -> Array:
        """∂f/∂x"""

    @abc.abstractmethod
    def curvature(self, scale: Array, x: Array, *parameters: Array) -> Array:
        """∂²f/∂x²"""

    @abc.abstractmethod
    def partials(self, scale: Array, x: Array, *parameters: Array) -> tuple[Array, ...]:
        """∂f/∂p for each parameter p"""


def _fold(x: Array, coarse: bool = False) -> tuple[Array, Array, Exponential]:
    """x < 0, |x| and exp(−|x|)."""
    negative = x < 0
    # where(), not abs(): abs has slope 0 at 0, and the loss is smooth there.
    size = jnp.where(negative, -x, x)
    return negative, size, exponential(-size, coarse)


@dataclasses.dataclass(frozen=True)
class BceWithLogits(Formula):
    """−[w y log σ(x) + (1 − y) log σ(−x)], with target y and positive weight w."""

    name = "bce_with_logits"

    def value(self, scale: Array, x: Array, *parameters: Array, coarse: bool = False) -> Array:
        y, w = parameters
        negative, size, e = _fold(x, coarse)
        mistaken = jnp.where(negative, w * y, 1 - y)
        # Both terms are positive, so nothing cancels.
        softplus = e.times(scale * (w * y + (1 - y))) * log1p_ratio(e.value, coarse)
        return weighted(scale * mistaken, size) + softplus

    def slope(self, scale: Array, x: Array, *parameters: Array, coarse: bool = False) -> Array:
        y, w = parameters
        negative, _, e = _fold(x, coarse)
        down, up = -scale * (w * y), scale * (1 - y)
        numerator = jnp.where(negative, down, up) + e.times(jnp.where(negative, up, down))
        return numerator * reciprocal(1 + e.value, coarse)

    def curvature(self, scale: Array, x: Array, *parameters: Array) -> Array:
        y, w = parameters
        _, _, e = _fold(x)
        return e.times(scale * (w * y + (1 - y))) / jnp.square(1 + e.value)

    def partials(self, scale: Array, x: Array, *parameters: Array) -> tuple[Array, ...]:
        y, w = parameters
        negative, _, e = _fold(x)
        ratio = log1p_ratio(e.value)
        # The two softplus terms differ by exactly x. Subtracting them would lose a small x.
        by_target = e.times(scale * (w - 1)) * ratio - weighted(scale * jnp.where(negative, w, 1), x)
        by_weight = e.times(scale * y) * ratio - weighted(scale * y, jnp.where(negative, x, 0))
        return by_target, by_weight


_LOG_FLOOR = -100.0


def _logs(p: Array, coarse: bool = False) -> tuple[Array, Array]:
    """log p and log(1 − p), clamped. NaN outside [0, 1]."""
    low = p < 0.5
    smaller, larger = jnp.where(low, p, 1 - p), jnp.where(low, 1 - p, p)
    log_smaller = jnp.maximum(jnp.log(smaller), _LOG_FLOOR)
    # The smaller of the two is exact, and the larger is 1 / (1 + odds).
    odds = smaller / larger
    log_larger = -odds * log1p_ratio(odds, coarse)
    return jnp.where(low, log_smaller, log_larger), jnp.where(low, log_larger, log_smaller)


def _over_unclamped(numerator: Array, p: Array) -> Array:
    """numerator / p where log p is above its floor, 0 where it is clamped, and NaN for p < 0."""
    # exp(−100) is subnormal, so where subnormals are flushed this compares with 0.
    clamped = p <= 3.720075976020836e-44
    return jnp.where(p < 0, jnp.nan, jnp.where(clamped, 0, numerator / jnp.where(clamped, 1, p)))


@dataclasses.dataclass(frozen=True)
class Bce(Formula):
    """−[y max(log x, −100) + (1 − y) max(log(1 − x), −100)], with target y."""

    name = "bce"

    def value(self, scale: Array, x: Array, *parameters: Array, coarse: bool = False) -> Array:
        (y,) = parameters
        log_x, log_complement = _logs(x, coarse)
        return scale * y * -log_x + scale * (1 - y) * -log_complement

    def slope(self, scale: Array, x: Array, *parameters: Array, coarse: bool = False) -> Array:
        (y,) = parameters
        return _over_unclamped(scale * (1 - y), 1 - x) - _over_unclamped(scale * y, x)

    def curvature(self, scale: Array, x: Array, *parameters: Array) -> Array:
        (y,) = parameters
        # Divided twice, since x² underflows long before y / x² overflows.
        up, down = _over_unclamped(scale * (1 - y), 1 - x), _over_unclamped(scale * y, x)
        return _over_unclamped(up, 1 - x) + _over_unclamped(down, x)

    def partials(self, scale: Array, x: Array, *parameters: Array) -> tuple[Array, ...]:
        log_x, log_complement = _logs(x)
        return (scale * (log_complement - log_x),)


@dataclasses.dataclass(frozen=True)
class Hardshrink(Formula):
    """0 where |x| ≤ lambd, and x elsewhere."""

    name = "hardshrink"
    lambd: float

    def value(self, scale: Array, x: Array, *parameters: Array, coarse: bool = False) -> Array:
        return jnp.where(jnp.abs(x) <= self.lambd, 0, scale * x)

    def slope(self, scale: Array, x: Array, *parameters: Array, coarse: bool = False) -> Array:
        return jnp.where(jnp.abs(x) <= self.lambd, 0, scale)

    def curvature(self, scale: Array, x: Array, *parameters: Array) -> Array:
        return jnp.zeros_like(x)

    def partials(self, scale: Array, x: Array, *parameters: Array) -> tuple[Array, ...]:
        return ()
