"""The cross-entropy kernel for long rows: one read and one write of the logits.

A row is split into segments, one for each block of a cluster. A block copies its segment to shared memory
and sweeps it there three times: for the maximum, the sums and the gradient. The blocks combine their
partial results through a few words of global memory.

A bulk copy must start on a 16-byte boundary, and a row of 50,257 logits does not. So a segment has three
parts, of which the head and the tail are held in registers and overlap the aligned middle:

    |-- head --|
       |------------- middle, in chunks -------------|
                                              |---- tail ----|
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from . import mosaic, softmax
from .derivatives import Evaluation
from .execution import MAX_BLOCK_BYTES, Settings
from .mosaic import Ref
from .softmax import Fold, Problem, Terms, Window
from .tiles import needs_wide_offsets, round_up

# One barrier for each fold, and one word for each term: the maximum, then up to five sums.
_FOLDS, _WORDS = 2, 6


@dataclasses.dataclass(frozen=True)
class Geometry:
    """How rows are cut up. Lengths are in entries."""

    classes: int
    #: Entries in 16 bytes.
    vector: int
    #: The logits are viewed in this shape, whose rows do start on a boundary.
    view: tuple[int, ...]
    cluster: int
    #: The length of every segment but the last, which takes what is left.
    segment: int
    middle: int
    tail: int

    @property
    def aligned(self) -> bool:
        return self.classes % self.vector == 0


def geometry(logits: Array, settings: Settings) -> Geometry | None:
    """None where this kernel cannot take the shape."""
    rows, classes = logits.shape
    itemsize, shortest = logits.dtype.itemsize, 2 * settings.chunk
    vector = mosaic.VECTOR_BYTES // itemsize
    group = vector // math.gcd(vector, classes)
    view = (rows * classes,) if rows % group else (rows // group, group * classes)
    if classes < shortest or needs_wide_offsets(view[-1]):
        return None

    cluster = 1
    while (
        cluster < mosaic.largest_cluster(settings)
        and classes * itemsize > cluster * settings.block_bytes
        and classes >= 2 * cluster * shortest
    ):
        cluster *= 2
    segment = classes // cluster // vector * vector
    longest = classes - (cluster - 1) * segment
    aligned = group == 1
    middle = (segment if aligned else segment - vector) // settings.chunk * settings.chunk
    tail = round_up(longest - middle, mosaic.THREADS * (vector if aligned else 1))
    if middle * itemsize > MAX_BLOCK_BYTES and not settings.interpreted:
        return None
    return Geometry(classes, vector, view, cluster, segment, middle, tail)


class _Edge(NamedTuple):
    """A head or a tail, and which of its entries lie outside the middle."""

    offset: Array
    window: Window
    outside: Array


class _Refs(NamedTuple):
    logits: Ref
    smoothing: Ref | None
    gradient: Ref | None
    exchange: Ref
    staging: Any
    exchanged: Ref | None = None


class _Segment(softmax.Rows):
    """One block's part of one row. Offsets count along the last axis of the view."""

    def __init__(self, refs: _Refs, shape: Geometry, settings: Settings) -> None:
        self._refs, self._shape, self._settings = refs, shape, settings
        self.classes, self.coarse = shape.classes, mosaic.is_coarse(refs.logits)
        self.row = mosaic.block_index()
        self.rank = mosaic.cluster_rank() if shape.cluster > 1 else jnp.int32(0)
        self._folds = self._words = 0

        group = shape.view[-1] // shape.classes
        self._leading = (lax.div(self.row, group),) if len(shape.view) == 2 else ()
        self._origin = lax.rem(self.row, group) * shape.classes
        begin = self._origin + self.rank * shape.segment
        end = jnp.where(self.rank == shape.cluster - 1, self._origin + shape.classes, begin + shape.segment)
        self._start = (begin + (shape.vector - 1)) & -shape.vector
        uniform = refs.smoothing is not None and refs.smoothing.shape == (1,)
        self.uniform_share = refs.smoothing[0] if refs.smoothing is not None and uniform else None

        with mosaic.staging([refs.logits.at[self._span(self._start, shape.middle)]], refs.staging) as (self._middle,):
            # The edges are read before any gradient can overwrite them.
            self._edges = []
            first = self._start - self._origin
            if not shape.aligned:
                head = self._edge(begin, mosaic.THREADS)
                self._edges.append(_Edge(begin, head, head.classes < first))
            if shape.tail:
                tail = self._edge(end - shape.tail, shape.tail)
                self._edges.append(_Edge(end - shape.tail, tail, tail.classes >= first + shape.middle))

    def _span(self, offset: Array, width: int) -> tuple[Any, ...]:
        return (*self._leading, pl.ds(offset, width))

    def _window(self, logits: Array, offset: Array, vector: int) -> Window:
        (width,) = logits.shape
        pin = functools.partial(mosaic.laid_out, layout=mosaic.vector_layout(width, vector), settings=self._settings)
        first = offset - self._origin
        smoothing = self.uniform_share
        if self._refs.smoothing is not None and smoothing is None:
            smoothing = pin(self._refs.smoothing[pl.ds(first, width)])
        return Window(pin(logits), first + pin(lax.iota(jnp.int32, width)), smoothing)

    def _edge(self, offset: Array, width: int) -> Window:
        vector = self._shape.vector if self._shape.aligned else 1
        return self._window(self._refs.logits[self._span(offset, width)], offset, vector)

    def _chunk(self, step: Array | int) -> Window:
        at = step * self._settings.chunk
        return self._window(self._middle[pl.ds(at, self._settings.chunk)], self._start + at, self._shape.vector)

    def spread(self, per_row: Array) -> Array:
        return per_row

    def pick(self, label: Array) -> Array:
        logit: Array = self._refs.logits[(*self._leading, self._origin + jnp.maximum(label, 0))]
        return logit.astype(jnp.float32)

    def fold(self, how: Fold, terms: Terms) -> list[Array]:
        steps = self._shape.middle // self._settings.chunk
        parts = [
            how.accumulate(steps, lambda step: terms(self._chunk(step)), self.coarse),
            *(how.masked(edge.outside, terms(edge.window)) for edge in self._edges),
        ]
        own = functools.reduce(
            how.pairs, ([how.over_classes(term, self._settings.interpreted) for term in part] for part in parts)
        )
        return own if self._refs.exchanged is None else self._across_cluster(how, own, self._refs.exchanged)

    def _across_cluster(self, how: Fold, own: Sequence[Array], barriers: Ref) -> list[Array]:
        words = range(self._words, self._words + len(own))
        for word, partial in zip(words, own, strict=True):
            self._refs.exchange[self.row, word, self.rank] = partial
        mosaic.synchronize_cluster(barriers.at[self._folds], self._settings)
        self._folds, self._words = self._folds + 1, words.stop
        # Every block folds in the order of the ranks, so all get the same bits on every run.
        ranks = range(self._shape.cluster)
        return [functools.reduce(how.pair, (self._refs.exchange[self.row, word, k] for k in ranks)) for word in words]

    def write(self, gradient: Callable[[Window], Array]) -> None:
        output, chunk = self._refs.gradient, self._settings.chunk
        assert output is not None

        def store(offset: Array, window: Window) -> None:
            output[self._span(offset, window.logits.size)] = gradient(window).astype(output.dtype)

        pl.loop(0, self._shape.middle // chunk)(lambda step: store(self._start + step * chunk, self._chunk(step)))
        for edge in self._edges:
            store(edge.offset, edge.window)


def run(
    algorithm: softmax.Algorithm, problem: Problem, shape: Geometry, overwrite: bool, settings: Settings
) -> Evaluation:
    logits = problem.logits
    rows = len(logits)

    def body(inputs: Sequence[Ref], outputs: Sequence[Ref], *scratch: Ref) -> None:
        *gradient, losses, exchange = outputs
        smoothing = None if problem.smoothing is None else inputs[-1]
        per_row = [ref[mosaic.block_index()] for ref in inputs[1 : 1 + len(problem.per_row)]]
        segment = _Segment(
            _Refs(inputs[0], smoothing, gradient[0] if gradient else None, exchange, *scratch),
            shape,
            settings,
        )
        loss = algorithm(segment, *per_row)

        @pl.when(segment.rank == 0)
        def _() -> None:
            losses[segment.row] = loss

    # The caller's own x64 setting must not widen the kernel's constants.
    with jax.enable_x64(False):
        *gradient, losses, _ = mosaic.launch(
            body,
            [logits.reshape(shape.view), *problem.per_row, *problem.per_class],
            [
                *([] if problem.cotangent is None else [jax.ShapeDtypeStruct(shape.view, logits.dtype)]),
                jax.ShapeDtypeStruct((rows,), jnp.float32),
                jax.ShapeDtypeStruct((rows, _WORDS, shape.cluster), jnp.float32),
            ],
            name="cross_entropy_long_rows",
            blocks=rows,
            cluster=shape.cluster,
            scratch=[
                mosaic.staging_area(shape.middle, [logits.dtype], settings),
                *([mosaic.cluster_barriers(_FOLDS)] if shape.cluster > 1 else []),
            ],
            settings=settings,
            overwrite=overwrite,
        )
    return Evaluation(losses, gradient[0].reshape(logits.shape) if gradient else None)
