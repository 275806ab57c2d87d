"""Lowering for CUDA needs no GPU and no CUDA libraries, and refuses much that the interpreter accepts."""

import functools

import jax
import jax.numpy as jnp
import pytest

from oracle import kernels_pallas as kernels


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def smoothed_cross_entropy(rows, classes):
    call = functools.partial(kernels.cross_entropy_value_and_grad, label_smoothing=0.1, overwrite_input=True)
    return call, [array(rows, classes), array(rows, dtype=jnp.int32), array(classes)]


CALLS = {
    "long_rows": smoothed_cross_entropy(16384, 50257),
    "short_rows": smoothed_cross_entropy(1024, 5),
    "warp_rows": smoothed_cross_entropy(9, 1000),
    "linear": (
        jax.grad(functools.partial(kernels.linear_cross_entropy, softcap=30.0, z_loss=1e-4), (0, 1)),
        [array(4096, 64), array(32000, 64), array(4096, dtype=jnp.int32)],
    ),
    "checkpoint": (jax.grad(jax.checkpoint(kernels.bce_with_logits)), [array(2**26)] * 2),
    "value_and_grad": (jax.value_and_grad(kernels.cross_entropy), [array(8, 4096), array(8, dtype=jnp.int32)]),
    "bce": (kernels.bce_value_and_grad, [array(5000, dtype=jnp.float32)] * 2),
    "hardshrink": (kernels.hardshrink_value_and_grad, [array(7, dtype=jnp.float16)]),
}


@pytest.mark.parametrize("name", CALLS)
def test_lowers_to_one_mosaic_kernel(name):
    call, arrays = CALLS[name]
    with kernels.configured(path=kernels.ExecutionPath.GPU):
        lowered = jax.jit(lambda *args: call(*args)).trace(*arrays).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("custom_call @mosaic_gpu") == 1
