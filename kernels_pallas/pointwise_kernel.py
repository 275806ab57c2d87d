"""The one kernel for all pointwise losses: value, gradient or both, in a single pass."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from . import mosaic
from .derivatives import Evaluation
from .execution import Settings
from .formulas import Formula
from .mosaic import Ref
from .tiles import Tile, map_tiles, needs_wide_offsets, round_up

# The fastest block sizes that were timed on an H100.
_CHUNK, _BLOCK_BYTES = 2048, 16 * 1024


def _period(operand: Array, shape: tuple[int, ...]) -> Array:
    """The flat run of values whose repetition is `operand` broadcast to `shape`."""
    first = next((axis for axis, size in enumerate(operand.shape) if size != 1), operand.ndim)
    trailing = operand.shape[first:]
    return jnp.broadcast_to(operand.reshape(trailing), shape[len(shape) - len(trailing) :]).ravel()


def run(
    formula: Formula,
    cotangent: Array | None,
    args: Sequence[Array],
    *,
    value: bool,
    summed: bool,
    overwrite: bool,
    settings: Settings,
) -> Evaluation:
    """`args` is `(input, weight, *parameters)`, and everything broadcasts to the input's shape."""
    input = args[0]
    runs = [_period(operand, input.shape) for operand in (*args, *([] if cotangent is None else [cotangent]))]
    streamed = [run for run in runs if run.size == input.size]

    chunk, block_bytes = settings.chunk or _CHUNK, settings.block_bytes or _BLOCK_BYTES
    chunk_bytes = chunk * sum(run.dtype.itemsize for run in streamed)
    tile = min(max(1, block_bytes // chunk_bytes) * chunk, round_up(input.size, chunk))
    layout = mosaic.vector_layout(chunk, mosaic.VECTOR_BYTES // input.dtype.itemsize)
    coarse = mosaic.is_coarse(input)
    # A broadcast operand is read through a window on one period and a bit, and is never expanded.
    repeated = [run if run.size == 1 else jnp.resize(run, (run.size + tile,)) for run in runs if run.size < input.size]
    # Bulk copies keep a whole tile in flight without using registers, but their offsets have only 32 bits.
    staged = not needs_wide_offsets(input.size)
    scratch = [mosaic.staging_area(tile, [run.dtype for run in streamed], settings)] if staged else []

    def window(ref: Ref, start: Array | int = 0) -> Callable[[Array], Array]:
        return lambda at: mosaic.laid_out(ref[pl.ds(start + at, chunk)], layout, settings).astype(jnp.float32)

    def reader(period: int, start: Array, streams: Iterator[Ref], repeats: Iterator[Ref]) -> Callable[[Array], Array]:
        if period == input.size:
            return window(next(streams))
        if period == 1:
            constant = next(repeats)[0].astype(jnp.float32)
            return lambda _: jnp.full(chunk, constant)
        # Written as a multiple, so that the compiler can see how the window is aligned.
        unit = math.gcd(tile, period)
        return window(next(repeats), (start // unit) % (period // unit) * unit)

    def body(views: Tile) -> Array | None:
        with mosaic.staging(views.inputs, *views.scratch) if staged else nullcontext(views.inputs) as sources:
            streams, repeats = iter(sources), iter(views.shared)
            readers = [reader(run.size, views.start, streams, repeats) for run in runs]

        def advance(step: Array, total: Array) -> Array:
            at = step * chunk
            x, weight, *rest = (read(at) for read in readers)
            parameters = rest[: len(args) - 2]
            results = []
            if cotangent is not None:
                results.append(formula.slope(weight * rest[-1], x, *parameters, coarse=coarse))
            if value:
                losses = formula.value(weight, x, *parameters, coarse=coarse)
                if not summed:
                    results.append(losses)
                elif views.length % chunk:
                    total += jnp.where(at + lax.iota(jnp.int32, chunk) < views.length, losses, 0)
                else:
                    total += losses
            for output, result in zip(views.outputs, results, strict=True):
                output[pl.ds(at, chunk)] = mosaic.laid_out(result.astype(input.dtype), layout, settings)
            return total

        zeros = mosaic.laid_out(jnp.zeros(chunk, jnp.float32), layout, settings)
        total = lax.fori_loop(0, pl.cdiv(views.length, chunk), advance, zeros)
        return jnp.sum(total) if value and summed else None

    elementwise_outputs = (cotangent is not None) + (value and not summed)
    results = map_tiles(
        body,
        streamed,
        repeated,
        [jax.ShapeDtypeStruct((input.size,), input.dtype)] * elementwise_outputs,
        tile=tile,
        name=formula.name,
        settings=settings,
        overwrite=overwrite,
        total=value and summed,
        scratch=scratch,
        ordered_stores=False,
    )
    return Evaluation(
        results[-1].reshape(() if summed else input.shape) if value else None,
        None if cotangent is None else results[0].reshape(input.shape),
    )
