"""The one kernel for all pointwise losses: value, gradient or both, in a single pass."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from . import mosaic
from .derivatives import Evaluation
from .execution import Settings
from .formulas import Formula
from .tiles import Tile, map_tiles, round_up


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
    chunk = settings.chunk
    tile = round_up(min(settings.tile, input.size), chunk)
    steps = tile // chunk
    layout = mosaic.vector_layout(chunk, mosaic.VECTOR_BYTES // input.dtype.itemsize)
    coarse = input.dtype != jnp.float32

    runs = [_period(operand, input.shape) for operand in (*args, *([] if cotangent is None else [cotangent]))]
    streamed = [run for run in runs if run.size == input.size]
    # A broadcast operand is read through a window on one period and a bit, and is never expanded.
    repeated = [
        run if run.size == 1 else jnp.resize(run, run.size + tile) for run in runs if run.size < input.size
    ]

    def body(views: Tile) -> Array | None:
        def load(step: Array | int) -> list[Array]:
            streams, repeats = iter(views.inputs), iter(views.shared)

            def operand(period: int) -> Array:
                if period == input.size:
                    window = next(streams)[pl.ds(step * chunk, chunk)]
                elif period == 1:
                    return jnp.asarray(next(repeats)[0])
                else:
                    # Written as a multiple, so that the compiler can see how the window is aligned.
                    unit = math.gcd(tile, period)
                    offset = (views.start // unit) % (period // unit) * unit
                    window = next(repeats)[pl.ds(offset + step * chunk, chunk)]
                return mosaic.laid_out(window, layout, settings)

            return [operand(run.size) for run in runs]

        def advance(step: Array, carry: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            operands, total = carry
            # Asking for the next chunk first keeps memory busy during the arithmetic.
            following = load(jnp.minimum(step + 1, steps - 1)) if steps > 1 else operands
            x, weight, *rest = (jnp.broadcast_to(operand.astype(jnp.float32), chunk) for operand in operands)
            parameters = rest[: len(args) - 2]
            results = []
            if cotangent is not None:
                results.append(formula.slope(weight * rest[-1], x, *parameters, coarse=coarse))
            if value:
                losses = formula.value(weight, x, *parameters, coarse=coarse)
                if not summed:
                    results.append(losses)
                elif views.length < tile:
                    total += jnp.where(step * chunk + lax.iota(jnp.int32, chunk) < views.length, losses, 0)
                else:
                    total += losses
            for output, result in zip(views.outputs, results, strict=True):
                output[pl.ds(step * chunk, chunk)] = mosaic.laid_out(
                    result.astype(input.dtype), layout, settings
                )
            return following, total

        zeros = mosaic.laid_out(jnp.zeros(chunk, jnp.float32), layout, settings)
        _, total = lax.fori_loop(0, steps, advance, (load(0), zeros))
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
        approximate=formula.approximate,
        overwrite=overwrite,
        total=value and summed,
    )
    return Evaluation(
        results[-1].reshape(() if summed else input.shape) if value else None,
        None if cotangent is None else results[0].reshape(input.shape),
    )
