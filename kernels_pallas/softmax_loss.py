"""Cross-entropy per row as a differentiable loss: its plain-JAX path, its derivatives and its batching."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import derivatives, long_rows, short_rows, softmax
from .derivatives import Evaluation
from .elementary import Exponential, exponential
from .execution import ExecutionPath
from .softmax import IGNORED, Fold, Problem, Terms, Window

_LIFT = 2.0**20


class _WholeRows(softmax.Rows):
    """All logits as one window, for XLA to schedule."""

    coarse = False

    def __init__(self, problem: Problem) -> None:
        logits, smoothing = problem.logits, problem.smoothing
        self.classes = logits.shape[1]
        self.uniform_share = smoothing[0] if smoothing is not None and smoothing.size == 1 else None
        self._window = Window(logits, lax.broadcasted_iota(jnp.int32, logits.shape, 1), smoothing)
        self.gradient: Array | None = None

    def fold(self, how: Fold, terms: Terms) -> list[Array]:
        return [how.over_classes(term) for term in terms(self._window)]

    def write(self, gradient: Callable[[Window], Array]) -> None:
        self.gradient = gradient(self._window).astype(self._window.logits.dtype)

    def spread(self, per_row: Array) -> Array:
        return per_row[:, None]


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
        logits, label, label_share, *smoothing = args
        return self._solve(
            Problem(logits, label, label_share, smoothing[0] if smoothing else None, cotangent), overwrite
        )

    def _solve(self, problem: Problem, overwrite: bool) -> Evaluation:
        algorithm = functools.partial(softmax.cross_entropy, even=self.even)
        # With no rows, or a single class, a kernel has nothing to sweep.
        if self.settings.path is ExecutionPath.XLA or problem.logits.size == len(problem.logits):
            rows = _WholeRows(problem)
            losses = algorithm(rows, *problem.per_row)
            return Evaluation(losses, rows.gradient)

        @jax.custom_batching.custom_vmap
        def kernel(problem: Problem) -> Evaluation:
            if shape := long_rows.geometry(problem.logits, self.settings):
                return long_rows.run(algorithm, problem, shape, overwrite, self.settings)
            return short_rows.run(algorithm, problem, overwrite, self.settings)

        @kernel.def_vmap
        def batched(size: int, mapped: Any, problem: Problem) -> tuple[Evaluation, Any]:
            result = self._solve_batch(size, mapped[0], problem)
            return result, jax.tree.map(lambda _: True, result)

        result: Evaluation = kernel(problem)
        return result

    def _solve_batch(self, size: int, mapped: Any, problem: Problem) -> Evaluation:
        """A batch is more rows, unless each example has class weights of its own."""
        stacked = jax.tree.map(lambda a, has_axis: a if has_axis else lax.broadcast(a, (size,)), problem, mapped)
        result: Evaluation
        if mapped.smoothing:
            result = lax.map(lambda one: self._solve(one, False), stacked)
        else:
            rows = stacked.logits.shape[1]
            merged = jax.tree.map(lambda a: lax.collapse(a, 0, 2), stacked)._replace(smoothing=problem.smoothing)
            result = jax.tree.map(lambda a: a.reshape(size, rows, *a.shape[1:]), self._solve(merged, False))
        return result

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
