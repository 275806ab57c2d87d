"""The clipped losses of reinforcement learning."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.exact import Real, exp, fsum, maximum, minimum, stored
from oracle.exact.number import select
from oracle.lazy import jnp
from oracle.ops import tokens
from oracle.ops.stable import Floats
from oracle.ops.tokens import LOG_PROBS, MASK, REF_LOG_PROBS, kept_tokens, sampled_tokens, spelled
from oracle.spec.case import GAP, Regime
from oracle.spec.domains import NON_NEGATIVE, POSITIVE, Integers, Interval
from oracle.spec.dtypes import Array
from oracle.spec.op import REDUCTION, Op, Option, Overload, Role, Tensor


def clipped(log_ratio: Real, advantages: Real, epsilon: Real, epsilon_high: Real | None, delta: Real | None) -> Real:
    """The clipped loss of tokens that share an advantage.

    Its sign lets only one bound bind. The other is compared too, since the slope of the usual formula is open there.
    """
    ratio, low, high = stored(exp(log_ratio)), 1 - epsilon, 1 + (epsilon if epsilon_high is None else epsilon_high)
    if advantages > 0:
        return -advantages * minimum(select(ratio.sign(low) < 0, low, high), ratio)
    capped = ratio if delta is None else minimum(ratio, delta)
    return -advantages * maximum(select(ratio.sign(high) > 0, high, low), capped)


def stable_clipped(
    log_ratio: Floats, advantages: Floats, epsilon: float, epsilon_high: float | None, delta: float | None
) -> Floats:
    # The bounds are applied to the logarithm, so that a ratio that is clipped never overflows.
    low, high, cap = log_bounds(epsilon, epsilon_high, delta)
    bounded = jnp.where(advantages >= 0, jnp.minimum(log_ratio, high), jnp.clip(log_ratio, low, cap))
    return -advantages * jnp.exp(bounded)


def log_bounds(epsilon: float, epsilon_high: float | None, delta: float | None) -> tuple[float, float, float]:
    """The log-ratios at which the lower clip, the upper clip and delta begin."""
    high = math.log1p(epsilon if epsilon_high is None else epsilon_high)
    return math.log1p(-epsilon) if epsilon < 1 else -math.inf, high, math.log(delta or math.inf)


def policy_loss(
    log_probs: Real,
    old_log_probs: Real,
    advantages: Real,
    mask: int | None,
    epsilon: Real,
    epsilon_high: Real | None,
    delta: Real | None,
) -> Real | int:
    """-min(r A, clip(r, 1 - epsilon, 1 + epsilon_high) A), with r = exp(log_probs - old_log_probs)

    Without epsilon_high, epsilon stands there. delta caps the r that is not clipped. A masked token counts for nothing.
    """
    return 0 if mask == 0 else clipped(log_probs - old_log_probs, advantages, epsilon, epsilon_high, delta)


def stable_policy_loss(
    log_probs: Floats,
    old_log_probs: Floats,
    advantages: Floats,
    mask: Floats | None,
    epsilon: float,
    epsilon_high: float | None,
    delta: float | None,
) -> Floats:
    kept = True if mask is None else mask != 0
    log_ratio = jnp.where(kept, log_probs - old_log_probs, 0)
    return jnp.where(kept, stable_clipped(log_ratio, advantages, epsilon, epsilon_high, delta), 0)


def rollouts(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """Tokens that the policy's last version sampled, with whitened advantages."""
    policy, old, reference = sampled_tokens(sampler.rng, regime, drawn["log_probs"].shape)
    advantages = sampler.rng.standard_normal(count)
    return {"log_probs": policy, "old_log_probs": old, "ref_log_probs": reference, "advantages": advantages}


def unlikely_padding(sampler: Any) -> Iterator[dict[str, Array]]:
    """Padding was never sampled, so each model may give it any log-probability. The first token is kept."""
    overload = sampler.scope.overload
    names = [each.name for each in sampler.data if each.domain == overload.main.domain]
    shape = (6, *sampler.core(overload.main))
    is_padding = np.broadcast_to(np.arange(shape[-1]) > 0, shape)
    for name in names:
        arrays = {each: sampler.ordinary(overload.tensors[each], shape[0]) for each in names}
        arrays[name] = np.where(is_padding, sampler.rng.choice([-20, -100, -1000], shape), arrays[name])
        yield {**arrays, "mask": (~is_padding).astype(np.int64), "advantages": np.resize([1.0, -1.0], shape[0])}


POLICY = replace(LOG_PROBS, relative_to="old_log_probs")
OLD_POLICY = replace(REF_LOG_PROBS, name="old_log_probs", synonyms=(*spelled("old_", "pi_old_"), "old"))
ADVANTAGES = Tensor("advantages", grad=False, role=Role.CONSTANT, synonyms=("advantage", "adv"))
_RANGE = Interval(0, 1, above=True)
_CLIP_NAMES = ("clip", "clip_eps", "clip_range", "cliprange", "clip_ratio", "clip_epsilon", "eps")
CLIPS = (
    Option(
        "epsilon",
        0.2,
        (0.5, 0.1),
        _RANGE,
        synonyms=(*(f"{name}_low" for name in ("epsilon", *_CLIP_NAMES)), *_CLIP_NAMES),
    ),
    Option("epsilon_high", None, (0.28, 1.0), _RANGE, synonyms=tuple(f"{name}_high" for name in _CLIP_NAMES)),
    Option("delta", None, (3.0,), Interval(2), synonyms=("clip_ratio_c", "dual_clip")),
)
POLICY_LOSS = Op(
    "ppo_policy_loss",
    (
        Overload(
            (POLICY, OLD_POLICY, ADVANTAGES, MASK, *CLIPS, REDUCTION),
            policy_loss,
            stable_policy_loss,
            landmarks=log_bounds,
            divisor=kept_tokens,
            cases=unlikely_padding,
            workload=rollouts,
        ),
    ),
    ("ppo_loss", "clipped_policy_loss"),
)


def value_loss(values: Real, old_values: Real, returns: Real, mask: int | None, clip_range: Real) -> Real | int:
    """max((v - R)², (clip(v, old - clip_range, old + clip_range) - R)²) / 2

    A masked token counts for nothing.
    """
    if mask == 0:
        return 0
    if abs(values - old_values) <= clip_range:
        return (values - returns) ** 2 / 2
    bound = old_values + (clip_range if values > old_values else -clip_range)
    return maximum((values - returns) ** 2, (bound - returns) ** 2) / 2


def stable_value_loss(
    values: Floats, old_values: Floats, returns: Floats, mask: Floats | None, clip_range: float
) -> Floats:
    step = values - old_values
    error, clipped_error = values - returns, old_values - returns + jnp.where(step > 0, clip_range, -clip_range)
    is_clipped = (jnp.abs(step) > clip_range) & (jnp.abs(clipped_error) > jnp.abs(error))
    return jnp.where(True if mask is None else mask != 0, jnp.where(is_clipped, clipped_error, error), 0) ** 2 / 2


def critic(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """Values that have come near to the returns, and have moved a little since the rollout."""
    error, step = GAP[regime] * sampler.rng.standard_normal((2, count))
    return {"old_values": drawn["returns"] + error, "values": drawn["returns"] + error + step / 2}


VALUE_LOSS = Op(
    "ppo_value_loss",
    (
        Overload(
            (
                Tensor("values", relative_to="old_values", synonyms=("vpred", "phi_values")),
                Tensor("old_values", grad=False, role=Role.CONSTANT, synonyms=("phi_old_values",)),
                Tensor("returns", grad=False, relative_to="old_values", role=Role.LABEL),
                MASK,
                Option(
                    "clip_range",
                    0.2,
                    (0.5, 2.0),
                    POSITIVE,
                    synonyms=("cliprange_value", "value_clip_range", "epsilon", *_CLIP_NAMES),
                ),
                REDUCTION,
            ),
            value_loss,
            stable_value_loss,
            landmarks=lambda clip_range: (-clip_range, clip_range),
            divisor=kept_tokens,
            workload=critic,
        ),
    ),
    ("clipped_value_loss",),
)


def grpo(
    log_probs: Real,
    old_log_probs: Real,
    ref_log_probs: Real | None,
    advantages: Real,
    mask: list[int],
    beta: Real,
    loss_type: str,
    importance_sampling_level: str,
    **options: Any,
) -> Real | int:
    """ppo_policy_loss + β · kl_estimator(k3) for each token that the mask keeps, with one advantage for each sequence

    loss_type "grpo" takes each sequence's mean and then the batch's. "bnpo" and "dapo" take the mean of all kept
    tokens, and "dr_grpo" divides their sum by the batch size times max_completion_length, or times T without that.
    At the importance_sampling_level "sequence", each token has the mean log-ratio of its sequence.
    """
    if not (kept := [at for at, is_kept in enumerate(mask) if is_kept]):
        return 0
    log_ratio = log_probs[kept] - old_log_probs[kept]
    if importance_sampling_level == "sequence":
        log_ratio = (fsum(log_ratio) / len(kept)).fitted(log_ratio.shape)
    losses = clipped(log_ratio, advantages, *(options[each.name] for each in CLIPS))
    if ref_log_probs is not None:
        losses = losses + beta * stored(tokens.kl_estimator(log_probs[kept], ref_log_probs[kept], "k3"))
    return fsum(losses) / (len(kept) if loss_type == "grpo" else 1)


def stable_grpo(
    log_probs: Floats,
    old_log_probs: Floats,
    ref_log_probs: Floats | None,
    advantages: Floats,
    mask: Floats,
    beta: float,
    loss_type: str,
    importance_sampling_level: str,
    **options: Any,
) -> Floats:
    kept, length = mask != 0, jnp.maximum(mask.sum(axis=-1), 1)
    policy = jnp.where(kept, log_probs, 0)
    log_ratio = policy - jnp.where(kept, old_log_probs, 0)
    if importance_sampling_level == "sequence":
        log_ratio = (log_ratio.sum(axis=-1) / length)[..., None]
    losses = stable_clipped(log_ratio, advantages[..., None], *(options[each.name] for each in CLIPS))
    if ref_log_probs is not None and beta:
        losses = losses + beta * tokens.stable_kl_estimator(policy, jnp.where(kept, ref_log_probs, 0), "k3")
    return jnp.where(kept, losses, 0).sum(axis=-1) / (length if loss_type == "grpo" else 1)


def grpo_divisor(reduction: str, count: int, mask: Any, loss_type: str, max_completion_length: float | None) -> Any:
    """What the mean of the sequences' losses divides by."""
    if reduction == "mean" and loss_type == "dr_grpo":
        return count * (max_completion_length or mask.shape[-1])
    return kept_tokens(reduction, count, None if loss_type == "grpo" else mask)


def completions(rng: np.random.Generator, count: int, T: int) -> Array:
    """Masks of completions of any length. Some are empty, as after truncation, and some have a tool's reply inside."""
    turn, at = np.arange(count)[:, None] % 8, np.arange(T)
    lengths = np.where(turn == 0, T, np.where(turn == 5, 0, rng.integers(1, T + 1, (count, 1))))
    return np.asarray((at < lengths) & ~((turn == 2) & (at > T // 4) & (at <= T // 2)))


GRPO = Op(
    "grpo_loss",
    (
        Overload(
            (
                replace(POLICY, core="T"),
                replace(OLD_POLICY, core="T"),
                replace(REF_LOG_PROBS, core="T", optional=True),
                ADVANTAGES,
                replace(MASK, domain=Integers("0 or 1", completions, tokens.is_binary), core="T", optional=False),
                Option("beta", 0.04, (0.5, 0.0), NON_NEGATIVE, explored=False, synonyms=("kl_coef", "kl_coeff")),
                *(replace(each, explored=False) for each in CLIPS),
                Option("loss_type", "grpo", ("bnpo", "dr_grpo", "dapo")),
                Option("max_completion_length", None, (20000,), POSITIVE, explored=False),
                Option("importance_sampling_level", "token", ("sequence",)),
                REDUCTION,
            ),
            grpo,
            stable_grpo,
            divisor=grpo_divisor,
            ranks=range(1, 2),
            widest=1 << 12,
            cases=unlikely_padding,
            workload=rollouts,
            workload_sizes=({"T": 65}, {"T": (1 << 12) + 131}),
        ),
    ),
    ("grpo",),
)
