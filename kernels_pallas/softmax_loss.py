"""Cross-entropy per row as a differentiable loss."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from . import derivatives, row_kernels
from .derivatives import Evaluation
from .elementary import Exponential, exponential
from .rows import IGNORED
from .shares import Shares, targets
from .softmax import CrossEntropy, Problem

_LIFT = 2.0**20


class _Softmax(NamedTuple):
    """The softmax about its largest logit, whose term is a constant 1. Autodiff of this cancels nothing."""

    top: Array
    gap: Array
    e: Exponential
    rest: Array

    def times(self, factor: Array | float) -> Array:
        return self.e.times(factor / (1 + self.rest))


def _less_top(top: Array, values: Array) -> Array:
    return jnp.where(top, 0, values - jnp.sum(jnp.where(top, values, 0), axis=1, keepdims=True))


def _softmax(logits: Array, label: Array) -> _Softmax:
    # An ignored row may hold anything, and must not spread a NaN.
    x = jnp.where(label[:, None] == IGNORED, 0, logits.astype(jnp.float32))
    top = jnp.argmax(x, axis=1, keepdims=True) == jnp.arange(x.shape[1])
    gap = _less_top(top, x)
    e = exponential(gap)
    return _Softmax(top, gap, e, jnp.sum(jnp.where(top, 0, e.value), axis=1, keepdims=True))


def _shares(logits: Array, label: Array, label_share: Array, smoothing: Array | float = 0.0) -> Array:
    shares = jnp.where(label[:, None] == jnp.arange(logits.shape[1]), label_share[:, None], 0) + smoothing
    return jnp.where(label[:, None] == IGNORED, 0, shares)


@dataclasses.dataclass(frozen=True)
class SoftmaxLoss(derivatives.Loss):
    """A float32 loss per row, of the arguments `(logits, label, label_share)` and perhaps `smoothing`."""

    #: Whether all classes have the same share, the label included.
    even: bool

    def evaluate(
        self, cotangent: Array | None, args: Sequence[Array], *, value: bool, overwrite: bool = False
    ) -> Evaluation:
        logits, shares = args[0], Shares(*args[1:])
        problem = Problem(logits, targets(shares, logits.shape[1]), shares.smoothing, cotangent)
        (losses,), gradient = row_kernels.solve(CrossEntropy(even=self.even), problem, self.settings, overwrite)
        return Evaluation(losses, gradient)

    def contract(self, terms: Array) -> Array:
        return jnp.sum(terms, axis=1)

    def value_tangent(self, index: int, tangent: Array, *args: Array) -> Array:
        logits, label = args[:2]
        p = _softmax(logits, label)
        surprise = jnp.where(label[:, None] == IGNORED, 0, jnp.log1p(p.rest) - p.gap)
        if index == 2:
            return self.contract(jnp.where(label[:, None] == jnp.arange(logits.shape[1]), surprise, 0)) * tangent
        return self.contract(surprise * tangent)

    def hessian_product(self, tangent: Array, cotangent: Array, *args: Array) -> Array:
        p = _softmax(*args[:2])
        scale = cotangent[:, None] * jnp.sum(_shares(*args), axis=1, keepdims=True)
        # Lifted, because terms too small to be normal numbers can add up to one that is not.
        pull = p.times(scale * _LIFT) * _less_top(p.top, tangent.astype(jnp.float32))
        return (pull - p.times(1.0) * jnp.sum(pull, axis=1, keepdims=True)) / _LIFT

    def smooth_gradient(self, cotangent: Array, *args: Array) -> Array:
        p = _softmax(*args[:2])
        shares = cotangent[:, None] * _shares(*args)
        lower = jnp.where(p.top, 0, p.times(jnp.sum(shares, axis=1, keepdims=True)) - shares)
        # A row's gradient sums to zero, which gives the top class's without cancellation.
        return jnp.where(p.top, -jnp.sum(lower, axis=1, keepdims=True), lower)
