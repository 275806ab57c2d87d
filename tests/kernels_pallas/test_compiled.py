"""What the sm_90 machine code must look like if it is to reach the memory floor."""

import functools
import importlib.util
import math
import os
import re

import jax
import jax.numpy as jnp
import pytest

from oracle import kernels_pallas as kernels

from . import h100
from .exact import DTYPES

pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("jax_cuda13_plugin") and "CUDA_ROOT" in os.environ),
    reason="compiling for sm_90 needs JAX's CUDA plugin and a toolkit at CUDA_ROOT; run .ci/kernels",
)


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def checked(function, *arrays, donate=()):
        program = h100.build(function, arrays, tmp_path, donate)
        assert program.kernels
        for kernel in program.kernels:
            assert ".target sm_90" in kernel.ptx
            assert kernel.local_bytes == 0
            assert not re.search(r"\b(atom|red)\.", kernel.ptx), "atomics would make the sums vary between runs"
        return program

    return checked


def logits_and_labels(rows, classes, dtype=jnp.bfloat16):
    return ((rows, classes), dtype), ((rows,), jnp.int32)


def assert_streams_through_shared_memory(kernel):
    """The loops read shared memory only, and everything that they move is 16 bytes wide."""
    assert set(re.findall(r"\b(?:ld|st)\.[\w.]+", kernel.loops)) == {"ld.shared.v4.b32", "st.global.v4.b32"}
    assert "cp.async" not in kernel.loops
    # Five blocks to a multiprocessor, so that some copy while others compute.
    assert kernel.registers <= 96


@pytest.mark.parametrize(
    ("rows", "classes", "cluster"),
    [
        (8192, 128256, 8),
        (4096, 32000, 2),
        (16384, 50257, 4),
        (256, 262144, 8),
        (32768, 128256, 8),
        (65536, 50257, 4),
    ],
)
def test_fused_cross_entropy_reads_and_writes_the_logits_once_in_place(build, rows, classes, cluster):
    call = functools.partial(kernels.cross_entropy_value_and_grad, overwrite_input=True)
    program = build(call, *logits_and_labels(rows, classes), donate=0)
    (kernel,) = program.kernels
    assert program.passes(rows * classes) == 2
    assert program.aliased_bytes == 2 * rows * classes
    assert program.temporary_bytes <= 256 * rows
    assert_streams_through_shared_memory(kernel)
    (copied,) = kernel.bulk_bytes
    assert 0.95 <= cluster * copied / (2 * classes) <= 1
    assert kernel.ptx.count("fence.acq_rel.cluster") == 4


@pytest.mark.parametrize(
    ("call", "passes"),
    [
        (kernels.cross_entropy, 1),
        (kernels.cross_entropy_value_and_grad, 2),
        (jax.grad(kernels.cross_entropy), 2),
        (jax.value_and_grad(kernels.cross_entropy), 3),
        (jax.vmap(kernels.cross_entropy_value_and_grad), 2),
    ],
    ids=["value", "fused", "grad", "value_and_grad", "vmap"],
)
def test_passes_over_the_logits_without_donation(build, call, passes):
    program = build(call, *logits_and_labels(8192, 128256))
    assert program.passes(8192 * 128256) == passes
    assert program.temporary_bytes <= 512 * 8192


@pytest.mark.parametrize("dtype", DTYPES)
def test_fused_bce_with_logits_makes_three_passes(build, dtype):
    call = functools.partial(kernels.bce_with_logits_value_and_grad, overwrite_input=True)
    program = build(call, ((2**26,), dtype), ((2**26,), dtype), donate=0)
    (kernel,) = program.kernels
    assert program.passes(2**26) == 3
    assert program.aliased_bytes == 2**26 * jnp.dtype(dtype).itemsize
    assert program.temporary_bytes <= 2**26 // 512
    assert kernel.bulk_bytes == [16384, 16384]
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
def test_weighted_smoothed_cross_entropy_needs_no_copy_of_the_logits(build, rows, classes, dtype):
    call = functools.partial(kernels.cross_entropy_value_and_grad, label_smoothing=0.1, overwrite_input=True)
    program = build(call, *logits_and_labels(rows, classes, dtype), ((classes,), jnp.float32), donate=0)
    assert program.temporary_bytes <= (256 if classes > 2048 else 24) * rows + 16 * classes + 2**20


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
def test_ragged_and_broadcast_pointwise_operands_are_not_copied(build, call, shapes, dtype):
    program = build(call, *((shape, dtype) for shape in shapes))
    assert program.temporary_bytes <= math.prod(shapes[0]) // 16


def test_compiles_under_shard_map_in_x64_mode(build):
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
