"""Exact results and the error that each is allowed: 4 eps (|q| + Σ |x dq/dx|) + the smallest normal."""

from typing import NamedTuple

import jax.numpy as jnp
import mpmath
import numpy as np

DTYPES = [jnp.float16, jnp.bfloat16, jnp.float32]

# Enough digits for the textbook formula to survive 1 + exp(-200).
mp = mpmath.mp.clone()
mp.dps = 130


class Exact(NamedTuple):
    value: np.ndarray
    sensitivity: np.ndarray

    def times(self, factor):
        return Exact(self.value * factor, self.sensitivity * np.abs(factor))

    def sum(self):
        return Exact(self.value.sum(), self.sensitivity.sum())


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_accurate(observed, exact, dtype):
    assert observed.dtype == dtype
    assert observed.shape == np.shape(exact.value)
    info = jnp.finfo(dtype)
    observed, value = np.atleast_1d(wide(observed), exact.value)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = wide(value.astype(dtype))
        allowed = 4 * float(info.eps) * (np.abs(value) + exact.sensitivity) + float(info.smallest_normal)
        good = (observed == rounded) | (np.isfinite(value) & (np.abs(observed - value) <= allowed))
    bad = np.argwhere(~good)[:5]
    assert good.all(), [(tuple(at), observed[tuple(at)], value[tuple(at)]) for at in bad]


def pointwise(formula, *arrays):
    """`formula` at each entry. An argument of exactly 0 or 1 is a hard label, and carries no error."""
    step = mp.mpf(2) ** -80

    def at(*numbers):
        args = [mp.mpf(float(number)) for number in numbers]
        value = formula(*args)
        moved = (
            formula(*args[:i], arg * (1 + step), *args[i + 1 :]) for i, arg in enumerate(args) if arg not in (0, 1)
        )
        return float(value), float(sum(abs(other - value) for other in moved) / step)

    return Exact(*np.vectorize(at)(*map(wide, arrays)))


class CrossEntropy(NamedTuple):
    losses: Exact
    gradient: Exact
    hessian_diagonal: Exact
    divisor: float


def cross_entropy(logits, labels, weight=None, smoothing=0.0):
    """Per row, in float64, with 1 − p summed from the other classes. A label of −100 is ignored."""
    x, labels = wide(logits), np.asarray(labels)
    classes = x.shape[1]
    weight = np.ones(classes) if weight is None else wide(weight)
    label_weights = (labels[:, None] == np.arange(classes)) * weight
    smoothed = (labels != -100)[:, None] * weight * smoothing / classes
    shares = (1 - smoothing) * label_weights + smoothed

    def others(terms):
        padded = np.pad(terms, [(0, 0), (1, 1)])
        return np.cumsum(padded, axis=1)[:, :-2] + np.cumsum(padded[:, ::-1], axis=1)[:, -3::-1]

    gap = x.max(axis=1, keepdims=True) - x
    e = np.exp(-gap)
    p = e / e.sum(axis=1, keepdims=True)
    surprise = gap + np.log1p(others(e).min(axis=1, keepdims=True))
    losses = (shares * np.where(shares == 0, 0, surprise)).sum(axis=1)
    gradient = p * others(shares) - others(p) * shares
    total = shares.sum(axis=1, keepdims=True)
    gap = np.where(np.isinf(gap), 0, gap)
    moved = total * p * (gap * others(p) + others(p * gap))
    return CrossEntropy(
        Exact(losses, np.abs(gap * gradient).sum(axis=1)),
        # The smoothing is an input too, and a rounded one.
        Exact(gradient, moved + smoothed * others(p)),
        Exact(total * p * others(p), moved * np.abs(1 - 2 * p)),
        label_weights.sum(),
    )
