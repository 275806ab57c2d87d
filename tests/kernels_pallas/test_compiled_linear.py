"""The memory and the work of `linear_cross_entropy` at the size of a real model, read from its sm_90 program."""

import functools

import jax
import jax.numpy as jnp
import pytest

from oracle import kernels_pallas as kernels

from . import h100

pytestmark = h100.needs_compiler

TOKENS, FEATURES, CLASSES = 8192, 4096, 128256
MATMUL = TOKENS * FEATURES * CLASSES
GIB = 2**30
ARRAYS = ((TOKENS, FEATURES), jnp.bfloat16), ((CLASSES, FEATURES), jnp.bfloat16), ((TOKENS,), jnp.int32)
SMALL_BUDGET = 320 * 2**20


@functools.cache
def training_step(tokens=TOKENS, dtype=jnp.bfloat16, trained=(0, 1), **options):
    """The loss is scaled by a number that is known only at run time."""

    def loss(x, w, y, scale):
        return scale * jnp.sum(kernels.linear_cross_entropy(x, w, y, **options))

    arrays = ((tokens, FEATURES), dtype), ((CLASSES, FEATURES), dtype), ((tokens,), jnp.int32), ((), jnp.float32)
    return h100.checked(jax.value_and_grad(loss, trained) if trained else loss, *arrays)


def bytes_with_gradients(program, tokens=TOKENS):
    return program.temporary_bytes + 2 * FEATURES * (tokens + CLASSES)


def test_by_default_it_takes_three_matmuls_and_one_kernel_between_them():
    program = training_step()
    assert program.multiplications == 3 * MATMUL
    assert bytes_with_gradients(program) <= 3.1 * GIB
    chunk = 2048 * CLASSES
    on_logits = [step for step in program.instructions() if chunk in (step.entries, *step.operand_entries)]
    assert sorted("mosaic_gpu" in step.text for step in on_logits) == [False, False, False, True]
    assert {step.runs for step in on_logits} == {TOKENS // 2048}
    # The accumulator is cleared once, added to by the matmul itself, and rounded once.
    on_weight = [step for step in program.instructions() if step.entries >= CLASSES * FEATURES]
    assert sum(step.runs for step in on_weight if "__cublas" not in step.text) == 2
    assert program.kernels[0].instructions_per_entry(itemsize=2) <= 16


def test_temporaries_do_not_grow_with_the_tokens():
    more = 8 * TOKENS
    program = training_step(more)
    assert program.multiplications == 3 * more * FEATURES * CLASSES
    # A token keeps a few words, where its features take 8 KiB and its logits 250 KiB.
    assert program.temporary_bytes <= training_step().temporary_bytes + 64 * more


def test_a_small_budget_costs_one_more_matmul():
    program = training_step(memory_budget=SMALL_BUDGET)
    assert 4 * MATMUL <= program.multiplications <= 4.02 * MATMUL
    assert program.temporary_bytes <= SMALL_BUDGET
    assert bytes_with_gradients(program) <= 1.4 * GIB


@pytest.mark.parametrize(
    ("options", "matmuls", "gibibytes"),
    [
        ({"dtype": jnp.float16, "label_smoothing": 0.1, "softcap": 30.0, "z_loss": 1e-4}, 3, 2.06),
        ({"reduction": "none"}, 4, 0.56),
        ({"trained": (0,)}, 2, 0.56),
        ({"trained": ()}, 1, 0.56),
    ],
    ids=["every option", "per token", "frozen weight", "value"],
)
def test_other_calls_do_only_the_work_that_they_need(options, matmuls, gibibytes):
    program = training_step(**options)
    assert matmuls * MATMUL <= program.multiplications <= (matmuls + 0.02) * MATMUL
    assert program.temporary_bytes <= gibibytes * GIB


def test_a_checkpoint_repeats_only_the_logits():
    program = h100.checked(jax.value_and_grad(jax.checkpoint(kernels.linear_cross_entropy), (0, 1)), *ARRAYS)
    assert program.multiplications == 4 * MATMUL


def test_the_code_for_a_sharded_vocabulary_keeps_the_same_bounds():
    loss = jax.shard_map(
        functools.partial(kernels.linear_cross_entropy, vocabulary_axis="device"),
        mesh=h100.mesh().abstract_mesh,
        in_specs=(jax.P(), jax.P("device"), jax.P()),
        out_specs=jax.P(),
    )
    program = h100.checked(jax.value_and_grad(loss, (0, 1)), *ARRAYS)
    assert program.multiplications == 3 * MATMUL
    assert bytes_with_gradients(program) <= 3.1 * GIB
