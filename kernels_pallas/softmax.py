"""Cross-entropy of rows of logits, written once for both kernels and for plain JAX.

Each class j of a row has a share a_j of the loss: the label's share, plus the smoothing's. With p the softmax
and A the sum of the shares,

    loss = −Σ a_j log p_j,    ∂loss/∂x_j = A p_j − a_j.

Both cancel when one class has nearly all of the probability and nearly all of the shares. Only the class with
the largest share can do that, and it is known before any logit is read. That class is the row's *pivot*. Its
term is left out of every sum and put back in scalar arithmetic, so the loops over the classes need no special case.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .elementary import expm1, exponential, log1p_ratio, soft_cap, weighted
from .rows import IGNORED, Fold, Gradient, Rows, Window
from .shares import Targets

# The sum is kept this much too large, so that terms too small to be normal numbers still count.
_LIFT_BITS = 40
_LIFT = 2.0**_LIFT_BITS
_LOG2_E = math.log2(math.e)
_LOWEST = float(np.finfo(np.float32).min)


class Problem(NamedTuple):
    """Logits of shape (rows, classes). With a cotangent for each row, the gradient is wanted too."""

    logits: Array
    targets: Targets
    #: One share per class, or one for all.
    smoothing: Array | None
    cotangent: Array | None


class Solution(NamedTuple):
    """What `CrossEntropy.solve` returns for each row, and the gradient if there was a cotangent."""

    per_row: Sequence[Array]
    gradient: Array | None


class Summary(NamedTuple):
    """All that the loss and the gradient need to know of a row, or of a part of one.

    The sums leave out the pivot. In them, g is a logit less `maximum`, after any soft cap.
    """

    #: The pivot's logit, before any soft cap.
    picked: Array
    maximum: Array
    #: Σ exp(g), times `_LIFT`.
    lifted: Array
    #: With smoothing, Σ a and −Σ a g / 2. That is halved because the gap between two finite logits can overflow.
    shares: Array | None = None
    half_gaps: Array | None = None
    #: With even shares, Σ a (exp(g) − 1).
    deficit: Array | None = None

    def sums_about(self, maximum: Array) -> list[Array]:
        """The sums, as if they had been taken about a larger maximum. Those of a row's parts can then be added."""
        drop = self.maximum - maximum
        factor = exponential(drop)
        sums = [factor.times(self.lifted)]
        if self.shares is not None and self.half_gaps is not None:
            sums += [self.shares, self.half_gaps + self.shares * (0.5 * maximum - 0.5 * self.maximum)]
            if self.deficit is not None:
                sums.append(factor.times(self.deficit) + self.shares * expm1(drop))
        return sums

    @property
    def rest(self) -> Array:
        """Σ exp(g)"""
        return self.lifted * (1 / _LIFT)

    def times_rest(self, factor: Array) -> Array:
        """factor · Σ exp(g), even where the sum alone would be flushed to zero."""
        return jnp.where(self.lifted < 1, (factor * self.lifted) * (1 / _LIFT), factor * self.rest)


def _merged(picked: Array, parts: Sequence[Summary]) -> Summary:
    if len(parts) == 1:
        return parts[0]
    maximum = functools.reduce(jnp.maximum, (part.maximum for part in parts))
    return Summary(picked, maximum, *functools.reduce(Fold.SUM.pairs, (part.sums_about(maximum) for part in parts)))


def _shares_in(window: Window, rows: Rows, targets: Targets) -> Array:
    """The share of each class in a window of smoothed rows. It need not be right for the pivot."""
    assert window.smoothing is not None
    if targets.label is None or targets.label_share is None:
        return window.smoothing
    is_label = window.classes == rows.spread(targets.label)
    return window.smoothing + jnp.where(is_label, rows.spread(targets.label_share), 0)


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    """The algorithm, with the options that are compiled into it."""

    #: Whether all classes have the same share, the label included. Then equal logits are the minimum, and a small
    #: gradient near it needs a form of its own.
    even: bool = False
    #: Each logit x stands for softcap · tanh(x / softcap).
    softcap: float | None = None
    #: Whether `solve` returns the fields of each row's `Summary`, and not its loss.
    returns_summary: bool = False

    def summary_size(self, smoothed: bool) -> int:
        """How many fields of a `Summary` are not None."""
        if not smoothed:
            return 3
        return 6 if self.even else 5

    def result_count(self, problem: Problem) -> int:
        """How many arrays `solve` returns."""
        return self.summary_size(problem.smoothing is not None) if self.returns_summary else 1

    def solve(self, rows: Rows, targets: Targets, cotangent: Array | None) -> list[Array]:
        """Each row's loss or summary. With a cotangent, also writes the gradient."""
        summary = self._summarize(rows, targets)
        if cotangent is not None:
            rows.write(self.gradient(rows, summary, targets, cotangent))
        if self.returns_summary:
            return [field for field in summary if field is not None]
        return [self.losses(summary, targets)]

    def _capped(self, logits: Array) -> Array:
        return logits if self.softcap is None else soft_cap(logits, self.softcap).value

    def _summarize(self, rows: Rows, targets: Targets) -> Summary:
        """Each part sums about its own maximum, so that the parts exchange only once."""
        (largest,) = rows.fold(Fold.MAX, lambda window: [window.logits])
        # Kept finite, so that a part whose classes are all masked sums to 0 and not to NaN.
        maximum = self._capped(jnp.maximum(jnp.maximum(largest, rows.picked), _LOWEST))

        def terms(window: Window) -> list[Array]:
            logits = window.logits.astype(jnp.float32)
            if self.softcap is not None:
                # The cap would make the pivot's −inf finite.
                logits = jnp.where(rows.is_pivot(window), -jnp.inf, soft_cap(logits, self.softcap, rows.coarse).value)
            gap = logits - rows.spread(maximum)
            sums = [jnp.exp2(gap * _LOG2_E + _LIFT_BITS) if rows.coarse else exponential(gap).times(_LIFT)]
            if window.smoothing is not None:
                shares = jnp.where(rows.is_pivot(window), 0, _shares_in(window, rows, targets))
                sums += [shares, weighted(shares, rows.spread(0.5 * maximum) - 0.5 * logits)]
                if self.even:
                    sums.append(shares * expm1(gap))
            return sums

        parts = rows.exchange([maximum, *rows.fold(Fold.SUM, terms)])
        return _merged(rows.picked, [Summary(rows.picked, *part) for part in parts])

    def _pivot_gap(self, summary: Summary) -> Array:
        return self._capped(summary.picked) - summary.maximum

    def _times_log_sum(self, factor: Array, summary: Summary) -> Array:
        """factor · log Σ exp(g), with the pivot's term put back."""
        gap, rest = self._pivot_gap(summary), summary.rest
        small = summary.times_rest(factor) * log1p_ratio(jnp.minimum(rest, 1))
        return jnp.where((gap == 0) & (rest < 1), small, factor * jnp.log(rest + jnp.exp(gap)))

    def _logsumexp(self, summary: Summary) -> Array:
        return summary.maximum + self._times_log_sum(jnp.ones_like(summary.maximum), summary)

    def losses(self, summary: Summary, targets: Targets) -> Array:
        """The loss of each whole row, from its summary."""
        half_gaps = weighted(targets.pivot_share, 0.5 * summary.maximum - 0.5 * self._capped(summary.picked))
        if summary.half_gaps is not None:
            half_gaps += summary.half_gaps
        losses = 2 * half_gaps + self._times_log_sum(targets.total_share, summary)
        if targets.z_share is not None:
            losses += targets.z_share * jnp.square(self._logsumexp(summary))
        return jnp.where(targets.pivot == IGNORED, 0, losses)

    def gradient(self, rows: Rows, summary: Summary, targets: Targets, cotangent: Array) -> Gradient:
        """The gradient for any classes of the rows, from the summary of each whole row."""
        pivot_gap = self._pivot_gap(summary)
        pivot_term = exponential(pivot_gap)
        unit = cotangent / (summary.rest + pivot_term.value)
        # The pivot's gradient is (A − a) p − a (1 − p), and neither difference is formed by subtracting.
        other_share = jnp.zeros_like(unit) if targets.other_share is None else targets.other_share
        if targets.z_share is not None:
            other_share += 2 * targets.z_share * self._logsumexp(summary)
        scale = unit * (targets.pivot_share + other_share)
        of_pivot = pivot_term.times(unit * other_share) - summary.times_rest(unit * targets.pivot_share)

        if summary.deficit is not None:
            # p − 1/C is (e − mean e) / Σ e, and the ones in e and its mean cancel on paper.
            mean_deficit = (summary.deficit + targets.pivot_share * expm1(pivot_gap)) / targets.total_share
            of_pivot = jnp.where(mean_deficit > -0.5, scale * (expm1(pivot_gap) - mean_deficit), of_pivot)
        if self.softcap is not None:
            of_pivot *= soft_cap(summary.picked, self.softcap).slope
        # The scale goes into the exponent, which is free, and saves a term that would underflow before it was scaled.
        scale_bits, sign = jnp.log(jnp.abs(scale)) * _LOG2_E, jnp.where(scale < 0, np.float32(-1), np.float32(1))

        def of_window(window: Window) -> Array:
            logits = window.logits.astype(jnp.float32)
            capped = None if self.softcap is None else soft_cap(logits, self.softcap, rows.coarse)
            gap = (logits if capped is None else capped.value) - rows.spread(summary.maximum)
            if rows.coarse:
                slopes = jnp.exp2(gap * _LOG2_E + rows.spread(scale_bits)) * rows.spread(sign)
            else:
                slopes = exponential(gap).times(rows.spread(scale))
            if window.smoothing is not None:
                slopes -= rows.spread(cotangent) * _shares_in(window, rows, targets)
            if summary.deficit is not None:
                mean = jnp.broadcast_to(rows.spread(mean_deficit), gap.shape)
                slopes = jnp.where(mean > -0.5, rows.spread(scale) * (expm1(gap) - mean), slopes)
            return slopes if capped is None else slopes * capped.slope

        return Gradient(of_window, of_pivot)
