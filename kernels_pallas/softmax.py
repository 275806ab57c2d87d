"""Cross-entropy of rows of logits, written once for both kernels and for plain JAX.

Each class j of a row has a share a_j of the loss: the label's share, plus the smoothing's. With p the softmax
and A the sum of the shares,

    loss = −Σ a_j log p_j,    ∂loss/∂x_j = A p_j − a_j.

The usual Σ exp(x_j − max) rounds to 1 when one class dominates, and the loss and that class's gradient are
lost with it. Here the maximum's own term, which is exactly 1, is left out of the sum.
"""

import abc
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .elementary import expm1, exponential, log1p_ratio, reciprocal, weighted

#: The label of a row that is ignored.
IGNORED = -1

# The sum is kept this much too large, so that terms too small to be normal numbers still count.
_LIFT = 2.0**40
_RUN = 8

TermsAt = Callable[[Array | int], Sequence[Array]]


class Problem(NamedTuple):
    """Logits of shape (rows, classes). `smoothing` has one entry per class, or one for all."""

    logits: Array
    label: Array
    label_share: Array
    smoothing: Array | None
    cotangent: Array | None

    @property
    def per_row(self) -> list[Array]:
        return [self.label, self.label_share, *([] if self.cotangent is None else [self.cotangent])]

    @property
    def per_class(self) -> list[Array]:
        return [] if self.smoothing is None else [self.smoothing]


class Window(NamedTuple):
    """Some classes of the rows. `smoothing` is their shares, or one share for all, or None."""

    logits: Array
    classes: Array
    smoothing: Array | None


class Fold(enum.Enum):
    SUM = enum.auto()
    MAX = enum.auto()

    @property
    def identity(self) -> float:
        return 0.0 if self is Fold.SUM else -float("inf")

    def pair(self, left: Array, right: Array) -> Array:
        return left + right if self is Fold.SUM else jnp.maximum(left, right)

    def over_classes(self, terms: Array, interpreted: bool = False) -> Array:
        terms = terms.astype(jnp.float32)
        # A GPU folds across threads as a tree. Left to itself, the interpreter would add in a line, and drift.
        while interpreted and terms.shape[-1] % 2 == 0:
            terms = self.pair(*jnp.split(terms, 2, axis=-1))
        return (jnp.sum if self is Fold.SUM else jnp.max)(terms, axis=-1)

    def pairs(self, lefts: Sequence[Array], rights: Sequence[Array]) -> list[Array]:
        return [self.pair(left, right) for left, right in zip(lefts, rights, strict=True)]

    def masked(self, keep: Array, terms: Sequence[Array]) -> list[Array]:
        return [jnp.where(keep, term, self.identity) for term in terms]

    def accumulate(self, steps: int, terms_at: TermsAt, coarse: bool) -> list[Array]:
        """Folds the terms of all steps entry by entry, which needs no exchange between threads."""
        if self is Fold.SUM and not coarse and steps > _RUN:
            # Near-equal terms all round the same way, so a long running sum drifts. Runs are summed first.
            def run(start: Array | int, length: int) -> list[Array]:
                return self.accumulate(length, lambda step: terms_at(start + step), coarse)

            runs, left_over = divmod(steps, _RUN)
            total = self.accumulate(runs, lambda index: run(index * _RUN, _RUN), coarse)
            return self.pairs(total, run(runs * _RUN, left_over)) if left_over else total
        folded = list(terms_at(0))
        if steps > 1:
            folded = lax.fori_loop(1, steps, lambda step, sofar: self.pairs(sofar, terms_at(step)), folded)
        return folded


Terms = Callable[[Window], Sequence[Array]]


class Rows(abc.ABC):
    """Where the logits are held, and how they are swept."""

    classes: int
    #: Whether the logits, and so the results, have only 16 bits.
    coarse: bool
    #: The smoothing's share of each class, where that is the same for all.
    uniform_share: Array | None

    @abc.abstractmethod
    def fold(self, how: Fold, terms: Terms) -> list[Array]:
        """Folds each of the terms over all classes, into one float32 per row."""

    @abc.abstractmethod
    def write(self, gradient: Callable[[Window], Array]) -> None:
        """Stores the gradient of every class."""

    @abc.abstractmethod
    def spread(self, per_row: Array) -> Array:
        """Makes one value per row broadcast against a window."""

    def pick(self, label: Array) -> Array:
        """Each row's logit for its label, in float32."""
        wanted = self.spread(label)
        return self.fold(Fold.MAX, lambda w: [jnp.where(w.classes == wanted, w.logits, -jnp.inf)])[0]


#: `cross_entropy`, with its static option bound. A kernel calls it with its rows and `Problem.per_row`.
Algorithm = Callable[..., Array]


def cross_entropy(rows: Rows, label: Array, label_share: Array, cotangent: Array | None = None, *, even: bool) -> Array:
    """Each row's loss. With a cotangent, also writes the gradient.

    `even` says that all classes have the same share, the label included. Then equal logits are the minimum,
    and a small gradient near it needs a form of its own.
    """
    uniform_share, coarse = rows.uniform_share, rows.coarse
    picked = rows.pick(label)
    (maximum,) = rows.fold(Fold.MAX, lambda window: [window.logits])

    def gaps(window: Window) -> Array:
        return window.logits.astype(jnp.float32) - rows.spread(maximum)

    def terms(window: Window) -> list[Array]:
        gap = gaps(window)
        top = gap == 0
        sums = [jnp.where(top, 0, exponential(gap, coarse).times(_LIFT)), top.astype(jnp.float32)]
        if window.smoothing is not None:
            # Halved, because the gap between two finite logits can overflow.
            half_gap = rows.spread(0.5 * maximum) - 0.5 * window.logits.astype(jnp.float32)
            sums.append(weighted(window.smoothing, half_gap))
            if uniform_share is None:
                sums += [jnp.where(top, window.smoothing, 0), jnp.where(top, 0, window.smoothing)]
            elif even:
                sums.append(expm1(gap))
        return sums

    lifted, ties, *smoothed = rows.fold(Fold.SUM, terms)
    rest = lifted * (1 / _LIFT) + (ties - 1)

    def times_rest(factor: Array) -> Array:
        return jnp.where(rest < 1 / _LIFT, (factor * lifted) * (1 / _LIFT), factor * rest)

    # The shares of the classes at the maximum and of those below it are never added and subtracted again.
    label_on_top = picked - maximum == 0
    top_share, lower_share = jnp.where(label_on_top, label_share, 0), jnp.where(label_on_top, 0, label_share)
    half_gaps = weighted(label_share, 0.5 * maximum - 0.5 * picked)
    if smoothed:
        half_gaps += smoothed[0]
        top_share += smoothed[1] if uniform_share is None else uniform_share * ties
        lower_share += smoothed[2] if uniform_share is None else uniform_share * (rows.classes - ties)
    total_share = top_share + lower_share

    if cotangent is not None:
        inverse = reciprocal(1 + rest)
        scale = cotangent * total_share * inverse
        top_gradient = (cotangent * lower_share - times_rest(cotangent * top_share)) * inverse
        # Tied maxima have p ≤ 1/2 and need no special form. No gap is positive, so 1 matches none.
        top_gap = jnp.where(ties == 1, jnp.float32(0), jnp.float32(1))

        def gradient(window: Window) -> Array:
            gap = gaps(window)
            result = exponential(gap, coarse).times(rows.spread(scale))
            result -= jnp.where(window.classes == rows.spread(label), rows.spread(cotangent * label_share), 0)
            if window.smoothing is not None:
                result -= rows.spread(cotangent) * window.smoothing
            result = jnp.where(gap == rows.spread(top_gap), rows.spread(top_gradient), result)
            if even:
                # p − 1/C is (e − mean e) / Σ e, and the ones in e and its mean cancel on paper.
                mean = jnp.broadcast_to(rows.spread(smoothed[1] * (1 / rows.classes)), gap.shape)
                result = jnp.where(mean > -0.5, rows.spread(scale) * (expm1(gap) - mean), result)
            return jnp.where(jnp.broadcast_to(rows.spread(label), gap.shape) == IGNORED, 0, result)

        rows.write(gradient)

    log_sum = jnp.where(
        rest < 1, times_rest(total_share) * log1p_ratio(jnp.minimum(rest, 1)), total_share * jnp.log(1 + rest)
    )
    return jnp.where(label == IGNORED, 0, 2 * half_gaps + log_sum)
