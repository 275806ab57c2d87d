"""Launching a Mosaic GPU kernel, and all that differs between JAX versions or in the interpreter."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax import Array, lax
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams  # public only from jax 0.11
from jax._src.state.discharge import discharge_state
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import jaxpr_as_fun
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from .execution import Settings

# JAX has no public type for a reference or a view of one, nor for a register layout.
Ref: TypeAlias = Any
Layout: TypeAlias = Any

THREADS = 128
VECTOR_BYTES = 16

_BEFORE_0_11 = jax.__version_info__ < (0, 11)


def launch(
    body: Callable[..., None],
    inputs: Sequence[Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    name: str,
    blocks: int,
    settings: Settings,
    cluster: int = 1,
    scratch: Sequence[Any] = (),
    approximate: bool = False,
    overwrite: bool = False,
    ordered_stores: bool = True,
) -> list[Array]:
    """Runs `body(input_refs, output_refs, *scratch_refs)` in `blocks` clusters of `cluster` blocks.

    `approximate` picks the hardware's exp and log. With `overwrite`, the first output takes the buffer of
    the first input. A body in which no two threads touch the same writable entry can do without
    `ordered_stores`, which puts a barrier on each side of every store.
    """
    fresh = tuple(outputs[1:] if overwrite else outputs)

    def kernel(*refs: Ref) -> None:
        end = len(inputs) + len(fresh)
        shared = refs[:1] if overwrite else ()
        body(refs[: len(inputs)], shared + refs[len(inputs) : end], *refs[end:])

    call = plgpu.kernel(
        kernel,
        out_type=fresh,
        scratch_types=tuple(scratch),
        grid=(blocks,),
        grid_names=("block",),
        cluster=(cluster,) if cluster > 1 else (),
        cluster_names=("rank",) if cluster > 1 else (),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=approximate,
            unsafe_no_auto_barriers=not ordered_stores,
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup,
        ),
        interpret=InterpretGPUParams(detect_races=settings.detect_races) if settings.interpreted else None,
    )
    # JAX wraps the call in a batching rule that cannot take a mutable buffer. The losses have their own.
    if isinstance(call, jax.custom_batching.custom_vmap):
        call = call.fun
    if not overwrite:
        return list(call(*inputs))

    def in_place(first: Array, *others: Array) -> list[Array]:
        buffer = jax.new_ref(first, memory_space=plgpu.GMEM)
        results = call(buffer, *others)
        return [jax.freeze(buffer), *results]

    # Turns the buffer into an input-output alias now: JAX cannot do that later, from outside a custom_jvp.
    return list(jaxpr_as_fun(discharge_state(jax.make_jaxpr(in_place)(*inputs)))(*inputs))


def block_index() -> Array:
    return lax.axis_index("block")


def cluster_rank() -> Array:
    return lax.axis_index("rank")


def largest_cluster(settings: Settings) -> int:
    """8 is the largest portable cluster. The interpreter of jax 0.10 has no cluster barrier."""
    return 1 if settings.interpreted and _BEFORE_0_11 else 8


def synchronize_cluster(barrier: Ref, settings: Settings) -> None:
    """Waits for every block of the cluster, and makes their writes to global memory visible."""

    # Mosaic's cluster barrier releases and acquires at block scope only. Without the fences, a block could
    # pass it and still read a neighbour's old value.
    def fence(_context: object) -> None:
        llvm.inline_asm(
            ir.Type.parse("!llvm.void"), [], "fence.acq_rel.cluster;", "~{memory}", has_side_effects=True
        )

    if not settings.interpreted:
        plgpu.inline_mgpu()(fence)()
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)
    if not settings.interpreted:
        plgpu.inline_mgpu()(fence)()


def vector_layout(size: int, vector: int) -> Layout:
    """Each thread holds runs of `vector` neighbours."""
    return plgpu.Layout.WG_STRIDED((size,), vec_size=vector)


def row_layout(lanes: int) -> Layout:
    """`lanes` threads of one warp share each row of a matrix, so that reducing it needs no barrier."""
    rows = 32 // lanes
    tiling = mgpu.Tiling(((4 * rows, lanes), (rows, lanes), (1,)))
    layout = mgpu.TiledLayout(tiling, (-5,), (-3, -2), -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def laid_out(value: Array, layout: Layout, settings: Settings) -> Array:
    """Pins how `value` is spread over threads. The interpreter has no threads to spread it over."""
    pinned: Array = value if settings.interpreted else plgpu.layout_cast(value, layout)
    return pinned
