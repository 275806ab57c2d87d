"""What post-training reads from a policy's logits, and how it estimates the distance from a reference."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.exact import Real, exp, expm1, fsum, log_softmax
from oracle.lazy import jnp
from oracle.ops import stable
from oracle.ops.cross_entropy import CLASS_INDEX
from oracle.ops.stable import Floats
from oracle.spec.case import Regime
from oracle.spec.domains import LOG_PROBABILITY, POSITIVE, Integers
from oracle.spec.dtypes import Array
from oracle.spec.op import REDUCTION, Op, Option, Overload, Role, Tensor

LOGITS = Tensor("input", core="C", relative_to="max", masked=True)
TEMPERATURE = Option("temperature", 1.0, (2.0, 0.7), POSITIVE, explored=False)
UNREDUCED = replace(REDUCTION, default="none", tries=("mean", "sum"))


def entropy(input: Real, temperature: Real) -> Real:
    """-Σ p log p, with p = softmax(x / temperature) along the last axis"""
    log_p = log_softmax(input / temperature)
    return -fsum(exp(log_p) * log_p)


def stable_entropy(input: Floats, temperature: float) -> Floats:
    log_p = stable.tempered_log_softmax(input, temperature)
    return -(jnp.exp(log_p) * jnp.where(log_p == -jnp.inf, 0, log_p)).sum(axis=-1)


def peaked_logits(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """Logits of which one has come to outweigh all the others."""
    if regime is not Regime.CONVERGED:
        return {}
    logits = drawn["input"]
    confident = np.logaddexp.reduce(logits, axis=-1, keepdims=True) + sampler.rng.uniform(2, 6, (count, 1))
    return {"input": np.where(logits == logits.max(axis=-1, keepdims=True), confident, logits)}


ENTROPY = Op(
    "entropy",
    (Overload((LOGITS, TEMPERATURE, UNREDUCED), entropy, stable_entropy, workload=peaked_logits),),
    ("entropy_from_logits",),
)


def token_log_probs(input: Real, target: int, temperature: Real) -> Real:
    """log softmax(x / temperature)[y], along the last axis"""
    return log_softmax(input / temperature)[target]


def stable_token_log_probs(input: Floats, target: Floats, temperature: float) -> Floats:
    return stable.pick(stable.tempered_log_softmax(input, temperature), target)


TOKEN_LOG_PROBS = Op(
    "token_log_probs",
    (
        Overload(
            (LOGITS, replace(CLASS_INDEX, synonyms=("index", "input_ids")), TEMPERATURE, UNREDUCED),
            token_log_probs,
            stable_token_log_probs,
        ),
    ),
    ("selective_log_softmax", "logprobs_from_logits"),
)


def spelled(*prefixes: str) -> tuple[str, ...]:
    """The names that libraries give to log-probabilities, after each of the `prefixes`."""
    names = ("log_probs", "log_prob", "logprobs", "logprob", "logps", "logp", "per_token_logps")
    return tuple(prefix + name for prefix in prefixes for name in names)


def is_binary(mask: Array) -> Array:
    """Where the `mask` holds 0 or 1."""
    return np.isin(mask, (0, 1))


LOG_PROBS = Tensor("log_probs", LOG_PROBABILITY, synonyms=spelled("", "new_", "pi_", "policy_"))
REF_LOG_PROBS = Tensor(
    "ref_log_probs",
    LOG_PROBABILITY,
    grad=False,
    role=Role.CONSTANT,
    synonyms=(*spelled("ref_", "reference_"), "ref", "log_probs_base"),
)
#: It holds integers, as a tokenizer's does, so that its sum is exact in every dtype.
MASK = Tensor(
    "mask",
    Integers("0 or 1", lambda rng, count: rng.permutation(count) % 4 != 1, is_binary),
    optional=True,
    role=Role.MASK,
    synonyms=("completion_mask", "response_mask", "action_mask", "loss_mask", "attention_mask"),
)


def kept_tokens(reduction: str, count: int, mask: Any) -> Any:
    """A mean is over the tokens that the mask keeps."""
    return 1 if reduction != "mean" else count if mask is None else mask.sum()


def sampled_tokens(rng: np.random.Generator, regime: Regime, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The log-probabilities that a policy, its last version and a reference give to tokens that were sampled."""
    step = {Regime.FRESH: 0.7, Regime.MID_TRAINING: 0.2, Regime.CONVERGED: 0.05}[regime]
    policy = -rng.exponential(2, shape)
    old, reference = -np.abs(policy + step * rng.standard_normal((2, *shape)))
    return policy, old, reference


def kl_estimator(log_probs: Real, ref_log_probs: Real, estimator: str) -> Real:
    """exp(d) - 1 - d for k3, d² / 2 for k2, and -d for k1, with d = ref_log_probs - log_probs"""
    d = ref_log_probs - log_probs
    return -d if estimator == "k1" else d**2 / 2 if estimator == "k2" else expm1(d) - d


def stable_kl_estimator(log_probs: Floats, ref_log_probs: Floats, estimator: str) -> Floats:
    d = ref_log_probs - log_probs
    if estimator != "k3":
        return -d if estimator == "k1" else d**2 / 2
    # Near 0 the difference cancels, and its series does not.
    is_small = jnp.abs(d) < 2.0**-7
    x = jnp.where(is_small, d, 0)
    series = x**2 / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6 * (1 + x / 7)))))
    return jnp.where(is_small, series, stable.expm1(d) - d)


def near_the_reference(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """A policy that the penalty keeps near its reference."""
    policy, _, reference = sampled_tokens(sampler.rng, regime, (count,))
    return {"log_probs": policy, "ref_log_probs": reference}


KL_ESTIMATOR = Op(
    "kl_estimator",
    (
        Overload(
            (
                replace(LOG_PROBS, relative_to="ref_log_probs"),
                REF_LOG_PROBS,
                Option("estimator", "k3", ("k1", "k2"), synonyms=("kl_estimator", "kl_penalty")),
                UNREDUCED,
            ),
            kl_estimator,
            stable_kl_estimator,
            workload=near_the_reference,
        ),
    ),
    ("approx_kl", "kl_penalty"),
)
