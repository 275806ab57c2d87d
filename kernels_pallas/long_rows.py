"""The cross-entropy kernel for long rows: one read and one write of the logits.

A row is split into segments, one for each block of a cluster. A block copies its segment to shared memory,
writes −inf over the pivot's logit there, and sweeps it three times: for the maximum, the sums and the gradient.
No sweep compares or selects. Before the last, the blocks exchange their summaries through a few words of global
memory. The pivot's gradient is one scalar store at the end.

A bulk copy must start on a 16-byte boundary, and a row of 50,257 logits does not. Such a segment also has a narrow
head and tail, which are held in registers. They overlap the aligned middle, as its own ragged last chunk does:

    |head|
      |-- chunk --|-- chunk --|-- chunk --|
                                    |-- ragged --|
                                              |tail|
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

from . import mosaic
from .execution import MAX_BLOCK_BYTES, Settings
from .mosaic import Ref
from .rows import IGNORED, Fold, Gradient, Rows, Terms, Window
from .softmax import CrossEntropy, Problem, Solution
from .tiles import needs_wide_offsets

# The fastest block sizes that were timed on an H100, with a prototype of this kernel.
_CHUNK, _BLOCK_BYTES = 1024, 64 * 1024
#: The width of a head or a tail: one entry for each thread.
EDGE = mosaic.THREADS


@dataclasses.dataclass(frozen=True)
class Geometry:
    """How rows are cut up. Lengths are in entries."""

    classes: int
    #: Entries in 16 bytes.
    vector: int
    #: The logits are viewed in this shape, whose rows do start on a boundary.
    view: tuple[int, ...]
    cluster: int
    chunk: int

    @property
    def segment(self) -> int:
        """The length of every segment but the last, which takes what is left."""
        return self.classes // self.cluster // self.vector * self.vector

    @property
    def has_head(self) -> bool:
        return self.classes % self.vector != 0

    @property
    def middle(self) -> int:
        return self.segment - self.vector if self.has_head else self.segment

    @property
    def has_tail(self) -> bool:
        return self.cluster * self.middle < self.classes


def geometry(logits: Array, settings: Settings) -> Geometry | None:
    """How to cut up these logits, or None where this kernel cannot take their shape."""
    rows, classes = logits.shape
    chunk, block_bytes = settings.chunk or _CHUNK, settings.block_bytes or _BLOCK_BYTES
    itemsize, shortest = logits.dtype.itemsize, 2 * chunk
    vector = mosaic.VECTOR_BYTES // itemsize
    group = vector // math.gcd(vector, classes)
    view = (rows * classes,) if rows % group else (rows // group, group * classes)
    if classes < shortest or needs_wide_offsets(view[-1]):
        return None

    cluster = 1
    while (
        cluster < mosaic.largest_cluster(settings)
        and classes * itemsize > cluster * block_bytes
        and classes >= 2 * cluster * shortest
    ):
        cluster *= 2
    shape = Geometry(classes, vector, view, cluster, chunk)
    return shape if shape.middle * itemsize <= MAX_BLOCK_BYTES or settings.interpreted else None


class _Overlap(NamedTuple):
    """A window that overlaps another, and which of its entries no other window counts."""

    offset: Array
    window: Window
    own: Array


class _Refs(NamedTuple):
    logits: Ref
    smoothing: Ref | None
    gradient: Ref | None
    exchange: Ref
    staging: Any
    exchanged: Ref | None = None


class _Segment(Rows):
    """One block's part of one row. Offsets count along the last axis of the view."""

    def __init__(self, refs: _Refs, pivot: Array, shape: Geometry, settings: Settings) -> None:
        self._refs, self._shape, self._settings = refs, shape, settings
        self.pivot, self.coarse = pivot, mosaic.is_coarse(refs.logits)
        self.row = mosaic.block_index()
        self.rank = mosaic.cluster_rank() if shape.cluster > 1 else jnp.int32(0)

        group = shape.view[-1] // shape.classes
        self._leading = (lax.div(self.row, group),) if len(shape.view) == 2 else ()
        self._origin = lax.rem(self.row, group) * shape.classes
        begin = self._origin + self.rank * shape.segment
        end = jnp.where(self.rank == shape.cluster - 1, self._origin + shape.classes, begin + shape.segment)
        self._start = (begin + (shape.vector - 1)) & -shape.vector
        self._pivot_offset = self._origin + pivot
        self._holds_pivot = (self._pivot_offset >= begin) & (self._pivot_offset < end)
        uniform = refs.smoothing is not None and refs.smoothing.shape == (1,)
        self._uniform_share = refs.smoothing[0] if refs.smoothing is not None and uniform else None

        # All that comes straight from global memory is read now, before any block can overwrite it with a gradient.
        with mosaic.staging([refs.logits.at[self._span(self._start, shape.middle)]], refs.staging) as (self._middle,):
            nearest = jnp.minimum(jnp.maximum(pivot, 0), shape.classes - 1)
            logit = refs.logits[(*self._leading, self._origin + nearest)].astype(jnp.float32)
            self.picked = jnp.where(nearest == pivot, logit, -jnp.inf)
            first = self._start - self._origin
            self._edges = []
            if shape.has_head:
                self._edges.append(self._edge(begin, lambda classes: classes < first))
            if shape.has_tail:
                self._edges.append(self._edge(end - EDGE, lambda classes: classes >= first + shape.middle))
        at = self._pivot_offset - self._start

        @pl.when((at >= 0) & (at < shape.middle))
        def _() -> None:
            self._middle[at] = jnp.array(-jnp.inf, refs.logits.dtype)

        mosaic.synchronize_block(settings)

    def _span(self, offset: Array, width: int) -> tuple[Any, ...]:
        return (*self._leading, pl.ds(offset, width))

    def _pinned(self, values: Array) -> Array:
        vector = 1 if values.size == EDGE else self._shape.vector
        return mosaic.laid_out(values, mosaic.vector_layout(values.size, vector), self._settings)

    def _window(self, logits: Array, offset: Array) -> Window:
        first = offset - self._origin
        smoothing = self._uniform_share
        if self._refs.smoothing is not None and smoothing is None:
            smoothing = self._pinned(self._refs.smoothing[pl.ds(first, logits.size)])
        return Window(self._pinned(logits), first + self._pinned(lax.iota(jnp.int32, logits.size)), smoothing)

    def _edge(self, offset: Array, is_own: Callable[[Array], Array]) -> _Overlap:
        window = self._window(self._refs.logits[self._span(offset, EDGE)], offset)
        return _Overlap(offset, self._hiding_pivot(window), is_own(window.classes))

    def _chunk(self, at: Array | int) -> Window:
        return self._window(self._middle[pl.ds(at, self._shape.chunk)], self._start + at)

    def _ragged(self) -> list[_Overlap]:
        """The middle's last chunk, moved back to fit, unless whole chunks fill the middle."""
        middle, chunk = self._shape.middle, self._shape.chunk
        if middle % chunk == 0:
            return []
        own = self._pinned(lax.iota(jnp.int32, chunk)) >= chunk - middle % chunk
        return [_Overlap(self._start + (middle - chunk), self._chunk(middle - chunk), own)]

    def spread(self, per_row: Array) -> Array:
        return per_row

    def fold(self, how: Fold, terms: Terms) -> list[Array]:
        def own_terms(overlaps: Sequence[_Overlap]) -> list[list[Array]]:
            return [how.masked(overlap.own, terms(overlap.window)) for overlap in overlaps]

        def folded(windows: Sequence[list[Array]]) -> list[Array]:
            return [how.over_classes(term, self._settings.interpreted) for term in functools.reduce(how.pairs, windows)]

        chunk = self._shape.chunk
        whole = how.accumulate(self._shape.middle // chunk, lambda step: terms(self._chunk(step * chunk)), self.coarse)
        middle = folded([whole, *own_terms(self._ragged())])
        return how.pairs(middle, folded(own_terms(self._edges))) if self._edges else middle

    def exchange(self, own: Sequence[Array]) -> list[Sequence[Array]]:
        if self._refs.exchanged is None:
            return [own]
        words = self._refs.exchange
        for word, value in enumerate(own):
            words[self.row, word, self.rank] = value
        mosaic.synchronize_cluster(self._refs.exchanged, self._settings)
        return [[words[self.row, word, rank] for word in range(len(own))] for rank in range(self._shape.cluster)]

    def write(self, gradient: Gradient) -> None:
        output, chunk = self._refs.gradient, self._shape.chunk
        assert output is not None

        def store_chunks(slopes_at: Callable[[Array], Array]) -> None:
            @pl.loop(0, self._shape.middle // chunk)
            def _(step: Array) -> None:
                slopes = self._pinned(slopes_at(step * chunk).astype(output.dtype))
                output[self._span(self._start + step * chunk, chunk)] = slopes

        # An ignored row may hold NaN, so it has a loop of its own, and the other needs no select.
        lax.cond(
            self.pivot == IGNORED,
            lambda: store_chunks(lambda _: jnp.zeros(chunk, output.dtype)),
            lambda: store_chunks(lambda at: gradient.of_window(self._chunk(at))),
        )
        # Each later store covers entries that other threads have written, so a barrier comes before it.
        for offset, window, _ in (*self._ragged(), *self._edges):
            slopes = self._pinned(self._finished(gradient, window))
            mosaic.synchronize_block(self._settings)
            output[self._span(offset, slopes.size)] = slopes
        mosaic.synchronize_block(self._settings)

        @pl.when(self._holds_pivot)
        def store_pivot() -> None:
            output[(*self._leading, self._pivot_offset)] = gradient.of_pivot.astype(output.dtype)


def run(algorithm: CrossEntropy, problem: Problem, shape: Geometry, overwrite: bool, settings: Settings) -> Solution:
    """Solves `problem` in one launch. With `overwrite`, the gradient takes the logits' buffer."""
    logits, count = problem.logits, algorithm.result_count(problem)
    rows = len(logits)
    per_row, tree = jax.tree.flatten((problem.targets, problem.cotangent))
    gradients = [] if problem.cotangent is None else [jax.ShapeDtypeStruct(shape.view, logits.dtype)]
    # Every block reads the pivot's logit for itself, and exchanges the rest of its summary.
    words = algorithm.summary_size(problem.smoothing is not None) - 1

    def body(inputs: Sequence[Ref], outputs: Sequence[Ref], *scratch: Ref) -> None:
        loaded = [ref[mosaic.block_index()] for ref in inputs[1 : 1 + len(per_row)]]
        targets, cotangent = jax.tree.unflatten(tree, loaded)
        smoothing = None if problem.smoothing is None else inputs[-1]
        refs = _Refs(inputs[0], smoothing, outputs[0] if gradients else None, outputs[-1 - count], *scratch)
        segment = _Segment(refs, targets.pivot, shape, settings)
        results = algorithm.solve(segment, targets, cotangent)

        @pl.when(segment.rank == 0)
        def _() -> None:
            for output, result in zip(outputs[-count:], results, strict=True):
                output[segment.row] = result

    # The caller's own x64 setting must not widen the kernel's constants.
    with jax.enable_x64(False):
        outputs = mosaic.launch(
            body,
            [logits.reshape(shape.view), *per_row, *jax.tree.leaves(problem.smoothing)],
            [
                *gradients,
                jax.ShapeDtypeStruct((rows, words, shape.cluster), jnp.float32),
                *[jax.ShapeDtypeStruct((rows,), jnp.float32)] * count,
            ],
            name="cross_entropy_long_rows",
            blocks=rows,
            cluster=shape.cluster,
            scratch=[
                mosaic.staging_area(shape.middle, [logits.dtype], settings),
                *([mosaic.cluster_barrier()] if shape.cluster > 1 else []),
            ],
            settings=settings,
            overwrite=overwrite,
            ordered_stores=False,
        )
    return Solution(outputs[-count:], outputs[0].reshape(logits.shape) if gradients else None)
