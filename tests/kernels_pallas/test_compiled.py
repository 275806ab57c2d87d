"""What the sm_90 machine code must look like if it is to reach the memory floor."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest

from oracle import kernels_pallas as kernels

from . import h100
from .exact import DTYPES
from .h100 import checked as build

pytestmark = h100.needs_compiler


def logits_and_labels(rows, classes, dtype=jnp.bfloat16):
    return ((rows, classes), dtype), ((rows,), jnp.int32)


def assert_streams_through_shared_memory(kernel):
    """The loops read shared memory only, and everything that they move is 16 bytes wide."""
    assert set(re.findall(r"\b(?:ld|st)\.[\w.]+", kernel.loops)) == {"ld.shared.v4.b32", "st.global.v4.b32"}
    assert "cp.async" not in kernel.loops
    # Registers leave room for five blocks on a multiprocessor, so that some can copy while others compute.
    assert kernel.registers <= 96


def assert_lean_cross_entropy(program, rows, classes, cluster):
    (kernel,) = program.kernels
    assert program.passes(rows * classes) == 2
    assert program.temporary_bytes <= 128 * rows
    assert_streams_through_shared_memory(kernel)
    (copied,) = kernel.bulk_bytes
    assert 0.999 <= cluster * copied / (2 * classes) <= 1
    # The maximum, the sum and the gradient. An H100 can issue about 40 instructions in the time a logit takes to move.
    assert len(kernel.sweeps) == 3
    assert kernel.instructions_per_entry(itemsize=2) <= 16
    assert not re.search(r"\bF?SEL\b|\bFSETP\b", str(kernel.sweeps))
    # An exchange is one barrier between two fences.
    assert kernel.ptx.count("fence.acq_rel.cluster") == (2 if cluster > 1 else 0)


TIMED_SHAPES = [(8192, 128256, 4), (4096, 32000, 1), (16384, 50257, 2), (256, 262144, 8)]


@pytest.mark.parametrize(("rows", "classes", "cluster"), [*TIMED_SHAPES, (32768, 128256, 4), (65536, 50257, 2)])
def test_fused_cross_entropy_reads_and_writes_the_logits_once_in_place(rows, classes, cluster):
    call = functools.partial(kernels.cross_entropy_value_and_grad, overwrite_input=True)
    program = build(call, *logits_and_labels(rows, classes), donate=0)
    assert_lean_cross_entropy(program, rows, classes, cluster)
    assert program.aliased_bytes == 2 * rows * classes


@pytest.mark.parametrize(("rows", "classes", "cluster"), TIMED_SHAPES)
def test_value_and_grad_costs_what_the_fused_call_does(rows, classes, cluster):
    program = build(jax.value_and_grad(kernels.cross_entropy), *logits_and_labels(rows, classes))
    assert_lean_cross_entropy(program, rows, classes, cluster)


def test_class_weights_without_smoothing_add_nothing_to_the_loops():
    arrays = *logits_and_labels(8192, 128256), ((128256,), jnp.float32)
    assert_lean_cross_entropy(build(jax.value_and_grad(kernels.cross_entropy), *arrays), 8192, 128256, 4)


def scaled(x, y):
    return 1024 * kernels.cross_entropy(x, y)


def with_another_term(x, y):
    return kernels.cross_entropy(x, y).astype(jnp.float32) + jnp.mean(y)


@pytest.mark.parametrize(
    ("call", "passes"),
    [
        pytest.param(kernels.cross_entropy, 1, id="value"),
        pytest.param(lambda x, y: kernels.cross_entropy_value_and_grad(x, y)[0], 1, id="fused, gradient unused"),
        pytest.param(jax.vmap(kernels.cross_entropy_value_and_grad), 2, id="vmap"),
        pytest.param(jax.grad(kernels.cross_entropy), 2, id="grad"),
        pytest.param(jax.value_and_grad(with_another_term), 2, id="value_and_grad, with another term"),
        pytest.param(jax.grad(scaled), 2, id="grad, scaled"),
        pytest.param(jax.value_and_grad(scaled), 3, id="value_and_grad, scaled"),
        pytest.param(jax.value_and_grad(lambda x, y: kernels.cross_entropy(x, y) ** 2), 3, id="traced cotangent"),
        pytest.param(jax.value_and_grad(jax.jit(kernels.cross_entropy)), 3, id="inner jit"),
    ],
)
def test_passes_over_the_logits_without_donation(call, passes):
    program = build(call, *logits_and_labels(8192, 128256))
    assert program.passes(8192 * 128256) == passes
    assert program.temporary_bytes <= 512 * 8192


@pytest.mark.parametrize(("dtype", "fused"), [*((dtype, True) for dtype in DTYPES), (jnp.bfloat16, False)])
def test_bce_with_logits_makes_three_passes(dtype, fused):
    in_place = functools.partial(kernels.bce_with_logits_value_and_grad, overwrite_input=True)
    call = in_place if fused else jax.value_and_grad(kernels.bce_with_logits)
    program = build(call, ((2**26,), dtype), ((2**26,), dtype), donate=0 if fused else ())
    (kernel,) = program.kernels
    assert program.passes(2**26) == 3
    assert program.aliased_bytes == (2**26 * jnp.dtype(dtype).itemsize if fused else 0)
    assert program.temporary_bytes <= 2**26 // 256
    assert kernel.bulk_bytes == [8192, 8192]
    if dtype == jnp.float32:
        # One chunk fills the block, so there is no loop.
        assert "st.global.v4.b32" in kernel.ptx and "ld.global.v" not in kernel.ptx
    else:
        assert_streams_through_shared_memory(kernel)


@pytest.mark.parametrize(
    ("rows", "classes", "dtype"),
    [
        (1001, 50257, jnp.float32),
        (64, 262144, jnp.float32),
        (4096, 32000, jnp.float16),
        (65537, 50257, jnp.bfloat16),
        (2**20 + 1, 2, jnp.float16),
        (2**18, 10, jnp.float32),
        (2**16, 37, jnp.bfloat16),
        (4096, 1000, jnp.float32),
    ],
)
def test_weighted_smoothed_cross_entropy_needs_no_copy_of_the_logits(rows, classes, dtype):
    call = functools.partial(kernels.cross_entropy_value_and_grad, label_smoothing=0.1, overwrite_input=True)
    program = build(call, *logits_and_labels(rows, classes, dtype), ((classes,), jnp.float32), donate=0)
    # A short row has seven words: its five targets, its cotangent and its loss.
    assert program.temporary_bytes <= (256 if classes > 2048 else 28) * rows + 16 * classes + 2**20


@pytest.mark.parametrize(
    ("call", "shapes", "dtype"),
    [
        (kernels.bce_with_logits_value_and_grad, [(2**31 + 77,)] * 2, jnp.bfloat16),
        (jax.value_and_grad(kernels.bce_with_logits), [(5000, 1001)] * 2 + [(1001,)], jnp.float16),
        (jax.value_and_grad(kernels.bce), [(5000, 1000)] * 2 + [(1000,)], jnp.float32),
        (functools.partial(kernels.bce_value_and_grad, reduction="none"), [(2**22,)] * 2, jnp.bfloat16),
        (kernels.hardshrink_value_and_grad, [(2**22 + 1,)], jnp.float16),
    ],
)
def test_ragged_and_broadcast_pointwise_operands_are_not_copied(call, shapes, dtype):
    program = build(call, *((shape, dtype) for shape in shapes))
    assert program.temporary_bytes <= math.prod(shapes[0]) // 16


def test_compiles_under_shard_map_in_x64_mode():
    loss = jax.shard_map(
        lambda x, y: jax.lax.pmean(kernels.cross_entropy(x, y), "device"),
        mesh=h100.mesh().abstract_mesh,
        in_specs=jax.P("device"),
        out_specs=jax.P(),
    )
    with jax.enable_x64(True):
        program = build(jax.grad(loss), ((64, 32000), jnp.bfloat16), ((64,), jnp.int64))
    assert program.passes(64 * 32000) == 2
    assert ".f64" not in program.kernels[0].ptx
