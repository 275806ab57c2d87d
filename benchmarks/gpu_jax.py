"""Times the kernels, the peers in JAX and other block sizes. Run by gpu.py."""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from gpu_work import (
    AUTODIFF,
    BEST_XLA,
    COPY,
    FUSED,
    LINEAR,
    MATMULS,
    OPTAX,
    SEARCH,
    SMALL,
    Contender,
    Work,
    report,
    works,
)
from jax import Array

from oracle import kernels_pallas as kernels

Step = Callable[..., Any]

SMALL_BUDGET = 320 * 2**20


def optax_cross_entropy(logits: Array, labels: Array) -> Array:
    # optax computes in its input's dtype, so a training step widens the logits first.
    return jnp.mean(optax.losses.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels))


def optax_bce_with_logits(logits: Array, target: Array) -> Array:
    return jnp.mean(optax.losses.sigmoid_binary_cross_entropy(logits.astype(jnp.float32), target))


def hand_written_cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    """Gathers before it widens and writes its gradient out, so that XLA keeps no float32 copy."""
    picked = jnp.take_along_axis(logits, labels[:, None], axis=1).astype(jnp.float32)
    log_sum = jax.nn.logsumexp(logits.astype(jnp.float32), axis=1, keepdims=True)
    gradient = jnp.exp(logits - log_sum) - (labels[:, None] == jnp.arange(logits.shape[1]))
    return jnp.mean(log_sum - picked), (gradient / len(labels)).astype(logits.dtype)


def three_matmuls(features: Array, weight: Array, _labels: Array) -> tuple[Array, Array]:
    """Those of a linear layer and its two gradients, with nothing between them."""
    # The barrier keeps XLA from multiplying in another order.
    logits = jax.lax.optimization_barrier(features @ weight.T)
    return logits @ weight, logits.T @ features


@functools.partial(jax.jit, static_argnums=0)
def inputs(work: Work) -> tuple[Array, ...]:
    if work.op == LINEAR:
        tokens, features, classes = work.shape
        return (
            jax.random.normal(jax.random.key(0), (tokens, features), jnp.bfloat16),
            jax.random.normal(jax.random.key(1), (classes, features), jnp.bfloat16) * features**-0.5,
            jax.random.randint(jax.random.key(2), (tokens,), 0, classes),
        )
    logits = jax.random.normal(jax.random.key(0), work.shape, jnp.bfloat16)
    if work.op == "cross_entropy":
        return logits, jax.random.randint(jax.random.key(1), work.shape[:1], 0, work.shape[1])
    return logits, jax.random.bernoulli(jax.random.key(1), 0.5, work.shape).astype(jnp.bfloat16)


def contender(step: Step, arguments: tuple[Array, ...], **settings: int) -> Contender:
    with kernels.configured(**settings):
        # A new function each time, or jit would hand back the trace of the last settings.
        compiled = jax.jit(lambda *args: step(*args)).lower(*arguments).compile()
    memory = compiled.memory_analysis()
    notes = [f"{name}={size}" for name, size in settings.items()]
    if memory is not None and not settings:
        notes.append(f"{(memory.temp_size_in_bytes + memory.output_size_in_bytes) / 2**30:.2f} GiB with its results")
    return Contender(lambda: compiled(*arguments), jax.block_until_ready, ", ".join(notes))


def fused(work: Work) -> Step:
    return functools.partial(getattr(kernels, f"{work.op}_value_and_grad"), implementation="kernel")


def steps(work: Work) -> dict[str, Step]:
    loss = functools.partial(getattr(kernels, work.op), implementation="kernel")
    if work.op == LINEAR:
        small = functools.partial(loss, memory_budget=SMALL_BUDGET)
        return {
            AUTODIFF: jax.value_and_grad(loss, (0, 1)),
            SMALL: jax.value_and_grad(small, (0, 1)),
            MATMULS: three_matmuls,
        }
    ours = {FUSED: fused(work), AUTODIFF: jax.value_and_grad(loss)}
    if work.op == "cross_entropy":
        return {**ours, OPTAX: jax.value_and_grad(optax_cross_entropy), BEST_XLA: hand_written_cross_entropy}
    return {**ours, OPTAX: jax.value_and_grad(optax_bce_with_logits)}


def main(rehearsal: bool) -> None:
    every = works(rehearsal)
    report(every[0], COPY, lambda: contender(lambda x, _: -x, inputs(every[0])), rehearsal)
    for work in every:
        arguments = inputs(work)
        for name, step in steps(work).items():
            report(work, name, functools.partial(contender, step, arguments), rehearsal)
    # The search comes last, since it is what a deadline should cut.
    sizes = [(2048, 8)] if rehearsal else list(itertools.product([1024, 2048], [16, 32, 64]))
    for work in (work for work in every if SEARCH in work.contenders):
        arguments = inputs(work)
        for chunk, kibibytes in sizes:
            prepare = functools.partial(contender, fused(work), arguments, chunk=chunk, block_bytes=1024 * kibibytes)
            report(work, SEARCH, prepare, rehearsal)


if __name__ == "__main__":
    main("--rehearse" in sys.argv)
