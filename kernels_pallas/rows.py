"""What cross-entropy needs from the place where its logits are held: a kernel's block, or plain JAX."""

import abc
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

#: The label, and the pivot, of a row that is ignored.
IGNORED = -1

_RUN = 8

TermsAt = Callable[[Array | int], Sequence[Array]]


class Window(NamedTuple):
    """Some classes of the rows. `smoothing` is their shares, or one share for all, or None."""

    logits: Array
    classes: Array
    smoothing: Array | None


class Fold(enum.Enum):
    """A way to reduce terms over classes."""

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


class Gradient(NamedTuple):
    """The gradient of the classes in a window, which need not be right for the pivot, and the pivot's own."""

    of_window: Callable[[Window], Array]
    of_pivot: Array


class Rows(abc.ABC):
    """Rows of logits, or one part of each. In every window, the logit of a row's pivot reads as −inf."""

    #: Whether the logits, and so the results, have only 16 bits.
    coarse: bool
    #: Each row's pivot: a class, or `IGNORED`, or a number past the last class if another device holds it.
    pivot: Array
    #: The pivot's true logit in float32, or −inf where there is none.
    picked: Array

    @abc.abstractmethod
    def fold(self, how: Fold, terms: Terms) -> list[Array]:
        """Folds each of the terms over the classes of this part, into one float32 per row."""

    @abc.abstractmethod
    def write(self, gradient: Gradient) -> None:
        """Stores the gradient of every class, or zeros in an ignored row."""

    @abc.abstractmethod
    def spread(self, per_row: Array) -> Array:
        """Makes one value per row broadcast against a window."""

    def exchange(self, own: Sequence[Array]) -> list[Sequence[Array]]:
        """Takes values per row from this part, and returns those of every part, in a fixed order."""
        return [own]

    def is_pivot(self, window: Window) -> Array:
        """Which entries of the window are their row's pivot."""
        return window.classes == self.spread(self.pivot)

    def _hiding_pivot(self, window: Window) -> Window:
        return window._replace(logits=jnp.where(self.is_pivot(window), -jnp.inf, window.logits))

    def _finished(self, gradient: Gradient, window: Window) -> Array:
        slopes = jnp.where(self.is_pivot(window), self.spread(gradient.of_pivot), gradient.of_window(window))
        ignored = jnp.broadcast_to(self.spread(self.pivot), slopes.shape) == IGNORED
        return jnp.where(ignored, 0, slopes).astype(window.logits.dtype)


class WholeRows(Rows):
    """All logits as one window, for XLA to schedule. `first` is the class of the first column."""

    def __init__(
        self, logits: Array, smoothing: Array | None, pivot: Array, first: Array | int = 0, coarse: bool = False
    ) -> None:
        self.pivot, self.coarse = pivot, coarse
        window = Window(logits, first + lax.broadcasted_iota(jnp.int32, logits.shape, 1), smoothing)
        self.picked = Fold.MAX.over_classes(jnp.where(self.is_pivot(window), logits, -jnp.inf))
        self._window = self._hiding_pivot(window)
        self.gradient: Array | None = None

    def fold(self, how: Fold, terms: Terms) -> list[Array]:
        return [how.over_classes(term) for term in terms(self._window)]

    def write(self, gradient: Gradient) -> None:
        self.gradient = self._finished(gradient, self._window)

    def spread(self, per_row: Array) -> Array:
        return per_row[:, None]
