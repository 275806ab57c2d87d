"""The cross-entropy kernel for short rows: many rows to a block, each swept by threads of one warp.

The rows are read once per sweep, from the cache after the first. This kernel takes any shape.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from . import mosaic
from .execution import Settings
from .mosaic import Layout
from .rows import Fold, Gradient, Rows, Terms, Window
from .softmax import CrossEntropy, Problem, Solution
from .tiles import Tile, map_tiles

_WINDOW_ENTRIES = 8 * mosaic.THREADS
# The interpreter's time goes by the block and not by the row, so a large batch gets taller windows there.
_MOST_INTERPRETED_BLOCKS = 8


def _window_width(classes: int) -> int:
    return min(1 << (classes.bit_length() - 1), 128)


class _ShortRows(Rows):
    def __init__(self, views: Tile, pivot: Array, layout: Layout, settings: Settings) -> None:
        self._views, self._layout, self._settings = views, layout, settings
        self.pivot, self.coarse = pivot, mosaic.is_coarse(views.inputs[0])
        rows, self._classes = views.inputs[0].shape
        self._width = _window_width(self._classes)
        self._shape = (rows, self._width)
        self._steps, left_over = divmod(self._classes, self._width)
        uniform = views.shared and views.shared[0].shape == (1,)
        self._uniform_share = views.shared[0][0] if uniform else None
        # The last window is moved back to fit. It is read before any gradient can overwrite its overlap.
        self._last = self._window(self._classes - self._width) if left_over else None
        (self.picked,) = self._sweep(Fold.MAX, lambda w: [jnp.where(self.is_pivot(w), w.logits, -jnp.inf)])

    def _matrix(self, values: Array) -> Array:
        return mosaic.laid_out(values, self._layout, self._settings)

    def _window(self, start: Array | int) -> Window:
        columns = pl.ds(start, self._width)
        smoothing = self._uniform_share
        if self._views.shared and smoothing is None:
            shares = mosaic.load(self._views.shared[0].at[columns], self._layout.reduce(0), self._settings)
            smoothing = self._matrix(lax.broadcast_in_dim(shares, self._shape, (1,)))
        classes = start + self._matrix(lax.broadcasted_iota(jnp.int32, self._shape, 1))
        logits = mosaic.load(self._views.inputs[0].at[:, columns], self._layout, self._settings)
        return Window(logits, classes, smoothing)

    def spread(self, per_row: Array) -> Array:
        return self._matrix(lax.broadcast_in_dim(per_row, self._shape, (0,)))

    def fold(self, how: Fold, terms: Terms) -> list[Array]:
        return self._sweep(how, lambda window: terms(self._hiding_pivot(window)))

    def _sweep(self, how: Fold, terms: Terms) -> list[Array]:
        folded = how.accumulate(self._steps, lambda step: terms(self._window(step * self._width)), self.coarse)
        if self._last is not None:
            unseen = self._last.classes >= self._steps * self._width
            folded = how.pairs(folded, how.masked(unseen, terms(self._last)))
        return [how.over_classes(self._matrix(term), self._settings.interpreted) for term in folded]

    def write(self, gradient: Gradient) -> None:
        output = self._views.outputs[0]

        def store(start: Array | int, window: Window) -> None:
            view = output.at[:, pl.ds(start, self._width)]
            mosaic.store(view, self._finished(gradient, window), self._settings)

        pl.loop(0, self._steps)(lambda step: store(step * self._width, self._window(step * self._width)))
        if self._last is not None:
            store(self._classes - self._width, self._last)


def run(algorithm: CrossEntropy, problem: Problem, overwrite: bool, settings: Settings) -> Solution:
    """Solves `problem` in one launch. With `overwrite`, the gradient takes the logits' buffer."""
    logits, count = problem.logits, algorithm.result_count(problem)
    per_row, tree = jax.tree.flatten((problem.targets, problem.cotangent))
    width = _window_width(logits.shape[1])
    tile = _WINDOW_ENTRIES // width
    if settings.interpreted:
        tile *= pl.cdiv(len(logits), tile * _MOST_INTERPRETED_BLOCKS)
    layout = mosaic.row_layout(min(width, 32))

    def body(views: Tile) -> None:
        loaded = [mosaic.load(ref, layout.reduce(1), settings) for ref in views.inputs[1:]]
        targets, cotangent = jax.tree.unflatten(tree, loaded)
        results = algorithm.solve(_ShortRows(views, targets.pivot, layout, settings), targets, cotangent)
        for output, result in zip(views.outputs[-count:], results, strict=True):
            mosaic.store(output, result, settings)

    gradients = [] if problem.cotangent is None else [jax.ShapeDtypeStruct(logits.shape, logits.dtype)]
    outputs = map_tiles(
        body,
        [logits, *per_row],
        jax.tree.leaves(problem.smoothing),
        [*gradients, *[jax.ShapeDtypeStruct(logits.shape[:1], jnp.float32)] * count],
        tile=tile,
        name="cross_entropy_short_rows",
        settings=settings,
        overwrite=overwrite,
    )
    return Solution(outputs[-count:], outputs[0] if gradients else None)
