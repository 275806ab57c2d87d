"""Launching a Mosaic GPU kernel, and all that differs between JAX versions or in the interpreter."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
from jax import Array, lax
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams  # public only from jax 0.11
from jax._src.state.discharge import discharge_state
from jax.experimental.mosaic.gpu import warpgroup_barrier
from jax.experimental.mosaic.gpu.fragmented_array import TiledLayout, Tiling
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import jaxpr_as_fun
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from .execution import Settings

# JAX has no public type for a reference or a view of one, nor for a register layout.
Ref: TypeAlias = Any
Layout: TypeAlias = Any

THREADS = 128
VECTOR_BYTES = 16

# Named so as not to clash with an axis of the caller's mesh.
_BLOCK_AXIS, _RANK_AXIS = "loss_kernel_block", "loss_kernel_rank"

_BEFORE_0_11 = jax.__version_info__ < (0, 11)


def is_coarse(input: Array) -> bool:
    """Whether results have 16 bits, so that the hardware's approximate exp and log are more than enough."""
    return input.dtype.itemsize == 2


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
    overwrite: bool = False,
    ordered_stores: bool = True,
) -> list[Array]:
    """Runs `body(input_refs, output_refs, *scratch_refs)` in `blocks` clusters of `cluster` blocks.

    With `overwrite`, the first output takes the buffer of the first input. `ordered_stores` puts a barrier on each
    side of every store. Without it, a body in which two threads touch one entry must call `synchronize_block`.
    """
    fresh = tuple(outputs[1:] if overwrite else outputs)
    detect_races = settings.detect_races and not _shares_interpreter(settings)

    def kernel(*refs: Ref) -> None:
        end = len(inputs) + len(fresh)
        shared = refs[:1] if overwrite else ()
        body(refs[: len(inputs)], shared + refs[len(inputs) : end], *refs[end:])

    call = plgpu.kernel(
        kernel,
        out_type=fresh,
        scratch_types=tuple(scratch),
        grid=(blocks,),
        grid_names=(_BLOCK_AXIS,),
        cluster=(cluster,) if cluster > 1 else (),
        cluster_names=(_RANK_AXIS,) if cluster > 1 else (),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=is_coarse(inputs[0]),
            unsafe_no_auto_barriers=not ordered_stores,
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup,
        ),
        interpret=InterpretGPUParams(detect_races=detect_races) if settings.interpreted else None,
    )
    # JAX wraps the call in a batching rule that cannot take a mutable buffer. The losses have their own.
    if isinstance(call, jax.custom_batching.custom_vmap):
        call = call.fun

    def in_place(first: Array, *others: Array) -> list[Array]:
        buffer = jax.new_ref(first, memory_space=plgpu.GMEM)
        results = call(buffer, *others)
        return [jax.freeze(buffer), *results]

    # Turns the buffer into an input-output alias now: JAX cannot do that later, from outside a custom_jvp.
    run = jaxpr_as_fun(discharge_state(jax.make_jaxpr(in_place)(*inputs))) if overwrite else call
    # XLA would fuse the kernel with slices of its inputs and updates of its outputs. Where an update is cut from
    # another output, that fusion depends on itself, and compilation fails.
    results: list[Array] = lax.optimization_barrier(list(run(*lax.optimization_barrier(list(inputs)))))
    return results


def block_index() -> Array:
    return lax.axis_index(_BLOCK_AXIS)


def cluster_rank() -> Array:
    return lax.axis_index(_RANK_AXIS)


def _shares_interpreter(settings: Settings) -> bool:
    """Under `shard_map`, the first device to finish trips over the others' live barriers.

    It also resets their clocks, after which the race detector takes a thread's own write for another's.
    """
    return settings.interpreted and bool(jax.sharding.get_abstract_mesh().manual_axes)


def largest_cluster(settings: Settings) -> int:
    """8 is the largest portable cluster. The interpreter of jax 0.10 has no cluster barrier."""
    # An interpreted block keeps one of XLA's threads while it waits, so too few of them is a deadlock.
    threads = int(os.environ.get("PJRT_NPROC") or 0)
    interpretable = not _BEFORE_0_11 and threads >= 16
    return 8 if not _shares_interpreter(settings) and (interpretable or not settings.interpreted) else 1


def staging_area(length: int, dtypes: Sequence[DTypeLike], settings: Settings) -> dict[str, Any]:
    """The scratch that `staging` needs: a buffer in shared memory for each dtype."""
    barriers = [] if _shares_interpreter(settings) else [plgpu.Barrier(num_arrivals=len(dtypes))]
    return {"buffers": [plgpu.SMEM((length,), dtype) for dtype in dtypes], "barriers": barriers}


@contextlib.contextmanager
def staging(sources: Sequence[Ref], area: Any) -> Iterator[Sequence[Ref]]:
    """Copies contiguous sources to shared memory while the block runs. The buffers are ready after it."""
    buffers, barriers = area["buffers"], area["barriers"]
    for source, buffer in zip(sources, buffers, strict=True):
        if barriers:
            # The promise selects the plain bulk copy. The default is a tensor copy of at most 256 entries.
            plgpu.copy_gmem_to_smem(source, buffer, *barriers, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        else:
            buffer[...] = source[...]
    yield buffers
    for barrier in barriers:
        plgpu.barrier_wait(barrier)


def synchronize_block(settings: Settings) -> None:
    """Waits for every thread of the block, and makes their writes visible. An interpreted block has one thread."""

    def barrier(_context: object) -> None:
        warpgroup_barrier()

    if not settings.interpreted:
        plgpu.inline_mgpu()(barrier)()


def cluster_barrier() -> Any:
    """The scratch that `synchronize_cluster` needs."""
    return plgpu.ClusterBarrier(collective_axes=(_RANK_AXIS,))


def synchronize_cluster(barrier: Ref, settings: Settings) -> None:
    """Waits for every block of the cluster, and makes their writes to global memory visible."""

    # Mosaic's cluster barrier releases and acquires at block scope only. Without the fences, a block could
    # pass it and still read a neighbour's old value.
    def fence(_context: object) -> None:
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], "fence.acq_rel.cluster;", "~{memory}", has_side_effects=True)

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
    tiling = Tiling(((4 * rows, lanes), (rows, lanes), (1,)))
    layout = TiledLayout(tiling, (-5,), (-3, -2), -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def load(view: Ref, layout: Layout, settings: Settings) -> Array:
    """Reads global memory into a `row_layout`, which plain indexing allows only from shared memory."""
    if settings.interpreted:
        loaded: Array = view[...]
    else:
        index: list[Any] = [()] if _BEFORE_0_11 else []
        loaded = plgpu.load(view, *index, layout=layout, optimized=False)
    return loaded


def store(view: Ref, value: Array, settings: Settings) -> None:
    """Writes a `row_layout` to global memory. From jax 0.12, plain indexing refuses so narrow a store."""
    if settings.interpreted or not hasattr(plgpu, "store"):
        view[...] = value
    else:
        plgpu.store(view, value, optimized=False)


def laid_out(value: Array, layout: Layout, settings: Settings) -> Array:
    """Pins how `value` is spread over threads. The interpreter has no threads to spread it over."""
    pinned: Array = value if settings.interpreted else plgpu.layout_cast(value, layout)
    return pinned
