"""Runs a kernel body over equal tiles of arrays whose length need not be a multiple of the tile."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from . import mosaic
from .execution import Settings
from .mosaic import Ref


class Tile(NamedTuple):
    """One block's views. Along the first axis, entries from `length` on are padding."""

    start: Array
    length: int
    inputs: Sequence[Ref]
    shared: Sequence[Ref]
    outputs: Sequence[Ref]
    scratch: Sequence[Ref]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def needs_wide_offsets(length: int) -> bool:
    return length > 2**31 - 1


def map_tiles(
    body: Callable[[Tile], Array | None],
    inputs: Sequence[Array],
    shared: Sequence[Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    tile: int,
    name: str,
    settings: Settings,
    overwrite: bool,
    total: bool = False,
    scratch: Sequence[Any] = (),
    ordered_stores: bool = True,
) -> list[Array]:
    """Tiles `inputs` and `outputs` along their first axis. Every block sees all of `shared`.

    With `total`, `body` returns a float32 scalar, and the sum over the blocks follows the outputs.

    The hardware does not guard an access out of bounds, and a last tile moved back to fit would race with
    its neighbour. So the last block works on a padded copy of the remainder.
    """
    length = len(inputs[0])
    whole, remainder = divmod(length, tile)
    blocks = whole + bool(remainder)
    wide = needs_wide_offsets(length)

    def padded(array: Array) -> Array:
        return jnp.pad(array[whole * tile :], [(0, tile - remainder)] + [(0, 0)] * (array.ndim - 1))

    operands = [*(inputs if whole else ()), *(map(padded, inputs) if remainder else ()), *shared]
    results = [
        *(outputs if whole else ()),
        *([jax.ShapeDtypeStruct((blocks,), jnp.float32)] if total else ()),
        *(jax.ShapeDtypeStruct((tile, *out.shape[1:]), out.dtype) for out in outputs if remainder),
    ]
    first_padded_input, total_at = (len(inputs), len(outputs)) if whole else (0, 0)
    first_shared, first_padded_output = len(operands) - len(shared), total_at + total

    def kernel(ins: Sequence[Ref], outs: Sequence[Ref], *buffers: Ref) -> None:
        block = mosaic.block_index()
        start = block.astype(jnp.int64 if wide else jnp.int32) * tile

        def run(count: int, sources: Sequence[Ref], targets: Sequence[Ref]) -> None:
            partial = body(Tile(start, count, sources, ins[first_shared:], targets, buffers))
            if total:
                outs[total_at][block] = partial

        def run_whole() -> None:
            views = [ref.at[pl.ds(start, tile)] for ref in (*ins[:first_padded_input], *outs[:total_at])]
            run(tile, views[:first_padded_input], views[first_padded_input:])

        def run_remainder() -> None:
            run(remainder, ins[first_padded_input:first_shared], outs[first_padded_output:])

        if whole and remainder:
            lax.cond(block < whole, run_whole, run_remainder)
        else:
            (run_whole if whole else run_remainder)()

    # The caller's own x64 setting must not widen the kernel's constants.
    with jax.enable_x64(wide):
        arrays = mosaic.launch(
            kernel,
            operands,
            results,
            name=name,
            blocks=blocks,
            settings=settings,
            scratch=scratch,
            overwrite=overwrite and whole > 0,
            ordered_stores=ordered_stores,
        )
        joined = arrays[:total_at]
        if remainder:
            ends = [array[:remainder] for array in arrays[first_padded_output:]]
            joined = [
                lax.dynamic_update_slice_in_dim(joined[i], end, whole * tile, axis=0) if whole else end
                for i, end in enumerate(ends)
            ]
    return [*joined, jnp.sum(arrays[total_at])] if total else joined
