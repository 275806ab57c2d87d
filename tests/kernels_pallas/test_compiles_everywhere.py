"""Every kernel compiles for sm_90 over a seeded range of shapes, dtypes, reductions, options and transformations.

The interpreter and the lowering both accept programs that XLA or the assembler then refuse. Set KERNELS_SEED to draw
another range.
"""

import functools
import os
import random
import re

import jax
import jax.numpy as jnp
import pytest

from oracle import kernels_pallas as kernels

from . import h100
from .exact import DTYPES

pytestmark = h100.needs_compiler


def pulled_back(loss):
    def run(x, *others):
        value, pull_back = jax.vjp(lambda x: loss(x, *others), x)
        return value, pull_back(value)

    return run


def summed(loss):
    return lambda *args: jnp.sum(loss(*args))


def batched(function):
    return lambda x, *others: jax.vmap(lambda x: function(x, *others))(jnp.stack([x, -x]))


def scanned(function):
    return lambda x, *others: jax.lax.map(lambda x: function(x, *others), jnp.stack([x, -x]))


def hessian_product(loss):
    return lambda x, *others: jax.jvp(lambda x: jax.grad(summed(loss))(x, *others), (x,), (x,))


TRANSFORMS = {
    "vjp": pulled_back,
    "value_and_grad": lambda loss: jax.value_and_grad(summed(loss)),
    "vmap_of_vjp": lambda loss: batched(pulled_back(loss)),
    "scan_of_grad": lambda loss: scanned(jax.grad(summed(loss))),
    "grad_of_checkpoint": lambda loss: jax.value_and_grad(jax.checkpoint(summed(loss))),
    "jvp_of_grad": hessian_product,
}


def length(rng, largest):
    """A power of two, a neighbour of one, or anything: tiles come out whole, nearly whole and ragged."""
    power = 2 ** rng.randint(1, largest.bit_length() - 1)
    return rng.choice([power, power + rng.choice([-1, 1, 8]), rng.randint(power // 2, power)])


def pointwise(name, rng, dtype):
    shape = rng.choice([(length(rng, 2**22),), (length(rng, 2**10), length(rng, 2**12))])
    if name == "hardshrink":
        return {}, [(shape, dtype)]
    weight = rng.choice([[], [(shape[-1:], dtype)], [(shape, jnp.float32)]])
    return {}, [(shape, dtype), (shape, dtype), *weight]


def cross_entropy(name, rng, dtype, long):
    rows, classes = length(rng, 2**12), 2047 + length(rng, 2**18) if long else 1 + length(rng, 2**10)
    weight = rng.choice([[], [((classes,), jnp.float32)]])
    options = {"label_smoothing": rng.choice([0, 0, 0.1, 1])}
    return options, [((rows, classes), dtype), ((rows,), jnp.int32), *weight]


def linear_cross_entropy(name, rng, dtype):
    tokens, features, classes = length(rng, 2**13), length(rng, 2**9), 1 + length(rng, 2**17)
    options = rng.choice([{}, {"label_smoothing": 0.1, "z_loss": 1e-4}, {"softcap": 30.0}])
    arrays = [((tokens, features), dtype), ((classes, features), dtype), ((tokens,), jnp.int32)]
    return {**options, "memory_budget": rng.choice([None, 2**22])}, arrays


KERNELS = {
    "bce_with_logits": ("bce_with_logits", pointwise),
    "bce": ("bce", pointwise),
    "hardshrink": ("hardshrink", pointwise),
    "short rows": ("cross_entropy", functools.partial(cross_entropy, long=False)),
    "long rows": ("cross_entropy", functools.partial(cross_entropy, long=True)),
    "linear_cross_entropy": ("linear_cross_entropy", linear_cross_entropy),
}


def drawn_calls():
    """Each kernel meets each transformation, in dtypes and reductions that are dealt out evenly."""
    for kernel, (name, draw) in KERNELS.items():
        rng = random.Random(f"{kernel} {os.environ.get('KERNELS_SEED', 0)}")
        transforms = [*TRANSFORMS, *(["fused"] if hasattr(kernels, f"{name}_value_and_grad") else [])]
        dtypes, reductions = (rng.sample(3 * values, 9) for values in (DTYPES, ["none", "mean", "sum"]))
        for transform, dtype, reduction in zip(transforms, dtypes, reductions, strict=False):
            options, arrays = draw(name, rng, dtype)
            if name != "hardshrink":
                options["reduction"] = reduction
            label = f"{kernel}, {transform}, {jnp.dtype(dtype)}, {[shape for shape, _ in arrays]}, {options}"
            yield pytest.param(name, transform, options, arrays, id=label)


@pytest.fixture
def assert_compiles(monkeypatch, capfd):
    # Printing the assembler's report alone takes half the time of dumping everything to a folder.
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def check(call, arrays):
        h100.executable(call, arrays)
        local_bytes = re.findall(r"(\d+) bytes (?:stack frame|spill)", "".join(capfd.readouterr()))
        assert set(local_bytes) == {"0"}

    return check


@pytest.mark.parametrize(("name", "transform", "options", "arrays"), list(drawn_calls()))
def test_a_drawn_call_compiles_without_spills(assert_compiles, name, transform, options, arrays):
    if transform == "fused":
        call = functools.partial(getattr(kernels, f"{name}_value_and_grad"), overwrite_input=True, **options)
    else:
        call = TRANSFORMS[transform](functools.partial(getattr(kernels, name), **options))
    assert_compiles(call, arrays)


# With these block sizes, the backward kernel's three operands make a tile of 5,120, which leaves an aligned remainder.
@pytest.mark.parametrize(("size", "dtype"), [(8192, jnp.bfloat16), (2**20, jnp.float16)])
def test_a_remainder_cut_from_one_output_can_be_written_into_another(assert_compiles, size, dtype):
    with kernels.configured(chunk=1024, block_bytes=32768):
        call = pulled_back(functools.partial(kernels.bce_with_logits, reduction="none"))
        assert_compiles(call, [((size,), dtype)] * 2)
