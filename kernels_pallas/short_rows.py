"""The cross-entropy kernel for short rows: many rows to a block, each swept by threads of one warp.

The rows are read once per sweep, from the cache after the first. This kernel takes any shape.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from . import mosaic, softmax
from .derivatives import Evaluation
from .execution import Settings
from .mosaic import Ref
from .softmax import Fold, Problem, Terms, Window
from .tiles import Tile, map_tiles

_WINDOW_ENTRIES = 8 * mosaic.THREADS


def _window_shape(classes: int) -> tuple[int, int]:
    width = min(1 << (classes.bit_length() - 1), 128)
    return _WINDOW_ENTRIES // width, width


class _ShortRows(softmax.Rows):
    def __init__(self, views: Tile, settings: Settings) -> None:
        self._views, self._settings = views, settings
        self.classes = views.inputs[0].shape[1]
        self.coarse = mosaic.is_coarse(views.inputs[0])
        self._shape = _window_shape(self.classes)
        self._width = self._shape[1]
        self._layout = mosaic.row_layout(min(self._width, 32))
        self._steps, left_over = divmod(self.classes, self._width)
        uniform = views.shared and views.shared[0].shape == (1,)
        self.uniform_share = views.shared[0][0] if uniform else None
        # The last window is moved back to fit. It is read before any gradient can overwrite its overlap.
        self._last = self._window(self.classes - self._width) if left_over else None

    def load_per_row(self, ref: Ref) -> Array:
        return mosaic.load(ref, self._layout.reduce(1), self._settings)

    def _matrix(self, values: Array) -> Array:
        return mosaic.laid_out(values, self._layout, self._settings)

    def _window(self, start: Array | int) -> Window:
        columns = pl.ds(start, self._width)
        smoothing = self.uniform_share
        if self._views.shared and smoothing is None:
            shares = mosaic.load(self._views.shared[0].at[columns], self._layout.reduce(0), self._settings)
            smoothing = self._matrix(lax.broadcast_in_dim(shares, self._shape, (1,)))
        classes = start + self._matrix(lax.broadcasted_iota(jnp.int32, self._shape, 1))
        logits = mosaic.load(self._views.inputs[0].at[:, columns], self._layout, self._settings)
        return Window(logits, classes, smoothing)

    def spread(self, per_row: Array) -> Array:
        return self._matrix(lax.broadcast_in_dim(per_row, self._shape, (0,)))

    def fold(self, how: Fold, terms: Terms) -> list[Array]:
        folded = how.accumulate(self._steps, lambda step: terms(self._window(step * self._width)), self.coarse)
        if self._last is not None:
            unseen = self._last.classes >= self._steps * self._width
            folded = how.pairs(folded, how.masked(unseen, terms(self._last)))
        return [how.over_classes(self._matrix(term), self._settings.interpreted) for term in folded]

    def write(self, gradient: Callable[[Window], Array]) -> None:
        output = self._views.outputs[0]

        def store(start: Array | int, window: Window) -> None:
            view = output.at[:, pl.ds(start, self._width)]
            mosaic.store(view, gradient(window).astype(output.dtype), self._settings)

        pl.loop(0, self._steps)(lambda step: store(step * self._width, self._window(step * self._width)))
        if self._last is not None:
            store(self.classes - self._width, self._last)


def run(algorithm: softmax.Algorithm, problem: Problem, overwrite: bool, settings: Settings) -> Evaluation:
    logits = problem.logits

    def body(views: Tile) -> None:
        rows = _ShortRows(views, settings)
        per_row = map(rows.load_per_row, views.inputs[1:])
        losses = algorithm(rows, *per_row)
        mosaic.store(views.outputs[-1], losses, settings)

    gradients = [] if problem.cotangent is None else [jax.ShapeDtypeStruct(logits.shape, logits.dtype)]
    *gradient, losses = map_tiles(
        body,
        [logits, *problem.per_row],
        problem.per_class,
        [*gradients, jax.ShapeDtypeStruct(logits.shape[:1], jnp.float32)],
        tile=_window_shape(logits.shape[1])[0],
        name="cross_entropy_short_rows",
        settings=settings,
        overwrite=overwrite,
    )
    return Evaluation(losses, gradient[0] if gradient else None)
