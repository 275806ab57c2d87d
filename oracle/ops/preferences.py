"""Losses on the log-probabilities of whole answers, of which people have preferred some."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.exact import Real, anything, expm1, log, sigmoid
from oracle.lazy import jnp
from oracle.ops import stable
from oracle.ops.stable import Floats
from oracle.ops.tokens import LOG_PROBS, REF_LOG_PROBS
from oracle.spec.case import Regime
from oracle.spec.domains import LOG_PROBABILITY, NON_NEGATIVE, POSITIVE, Integers, Interval
from oracle.spec.dtypes import Array
from oracle.spec.op import REDUCTION, Batching, Op, Option, Overload, Role, Tensor

SEQUENCES = ("policy_chosen_logps", "policy_rejected_logps", "reference_chosen_logps", "reference_rejected_logps")
POLICY = tuple(Tensor(name, LOG_PROBABILITY, synonyms=(name.removeprefix("policy_"),)) for name in SEQUENCES[:2])
REFERENCE = tuple(
    Tensor(name, LOG_PROBABILITY, role=Role.CONSTANT, synonyms=(name.replace("reference", "ref"),))
    for name in SEQUENCES[2:]
)
BETA = Option("beta", 0.1, (0.5, 2.0), POSITIVE)
LABEL_SMOOTHING = Option("label_smoothing", 0.0, (0.25, 0.1), Interval(0, 0.5))
#: By how much the policy has learnt to prefer a chosen answer.
PREFERRED = {Regime.FRESH: 0, Regime.MID_TRAINING: 5, Regime.CONVERGED: 20}


def preference(given: dict[str, Any]) -> Any:
    """By how much more than the reference the policy prefers the chosen answer."""
    chosen, rejected, reference_chosen, reference_rejected = (given[name] for name in SEQUENCES)
    return (chosen - reference_chosen) - (rejected - reference_rejected)


def logistic(h: Real, label_smoothing: Real) -> Real:
    """The loss of the logit `h` that the chosen answer is the better one."""
    return -(1 - label_smoothing) * log(sigmoid(h)) - label_smoothing * log(sigmoid(-h))


def stable_logistic(h: Floats, label_smoothing: float) -> Floats:
    return (1 - label_smoothing) * stable.softplus(-h) + label_smoothing * stable.softplus(h)


def dpo(beta: Real, label_smoothing: Real, **given: Real) -> Real:
    """-(1 - ε) log σ(h) - ε log σ(-h), with h = β ((π chosen - ref chosen) - (π rejected - ref rejected))"""
    return logistic(beta * preference(given), label_smoothing)


def stable_dpo(beta: float, label_smoothing: float, **given: Floats) -> Floats:
    return stable_logistic(beta * preference(given), label_smoothing)


def long_sequences(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """Log-probabilities of whole sequences, of which the policy has learnt to prefer the chosen ones."""
    reference, preferred = -sampler.rng.uniform(50, 1050, (2, count)), PREFERRED[regime]
    policy = reference + sampler.rng.normal([[preferred], [-preferred]], 2 + preferred / 2, (2, count))
    return dict(zip(SEQUENCES, [*policy, *reference], strict=True))


DPO = Op(
    "dpo_loss",
    (Overload((*POLICY, *REFERENCE, BETA, LABEL_SMOOTHING, REDUCTION), dpo, stable_dpo, workload=long_sequences),),
    ("dpo",),
)


def token_means(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """Log-probabilities for each token. Those of the chosen answers near 0 as the policy learns them."""
    reference, learnt = -sampler.rng.uniform(0.5, 3, (2, count)), PREFERRED[regime] / 5
    policy = reference * np.exp(sampler.rng.normal([[-learnt], [learnt / 8]], 0.2, (2, count)))
    return dict(zip(SEQUENCES, [*policy, *reference], strict=True))


def ipo(beta: Any, **given: Any) -> Any:
    """(h - 1 / 2β)², with h = (π chosen - ref chosen) - (π rejected - ref rejected)"""
    return (preference(given) - 1 / (2 * beta)) ** 2


IPO = Op("ipo_loss", (Overload((*POLICY, *REFERENCE, BETA, REDUCTION), ipo, ipo, workload=token_means),), ("ipo",))


def simpo(
    policy_chosen_logps: Real, policy_rejected_logps: Real, beta: Real, gamma: Real, label_smoothing: Real
) -> Real:
    """-(1 - ε) log σ(h) - ε log σ(-h), with h = β (π chosen - π rejected) - γ"""
    return logistic(beta * (policy_chosen_logps - policy_rejected_logps) - gamma, label_smoothing)


def stable_simpo(
    policy_chosen_logps: Floats, policy_rejected_logps: Floats, beta: float, gamma: float, label_smoothing: float
) -> Floats:
    return stable_logistic(beta * (policy_chosen_logps - policy_rejected_logps) - gamma, label_smoothing)


MARGIN = Option("gamma", 0.5, (1.5, 0.0), NON_NEGATIVE, synonyms=("simpo_gamma",))
SIMPO = Op(
    "simpo_loss",
    (Overload((*POLICY, BETA, MARGIN, LABEL_SMOOTHING, REDUCTION), simpo, stable_simpo, workload=token_means),),
    ("simpo",),
)


def orpo(policy_chosen_logps: Real, policy_rejected_logps: Real, beta: Real) -> Real:
    """-β log σ(log odds(π chosen) - log odds(π rejected)), with odds(π) = exp(π) / (1 - exp(π))

    This is the odds-ratio term alone. Training adds the cross-entropy of the chosen answer.
    """
    if policy_chosen_logps == 0 or policy_rejected_logps == 0:
        return anything()
    chosen, rejected = (x - log(-expm1(x)) for x in (policy_chosen_logps, policy_rejected_logps))
    return -beta * log(sigmoid(chosen - rejected))


def stable_orpo(policy_chosen_logps: Floats, policy_rejected_logps: Floats, beta: float) -> Floats:
    chosen, rejected = (x - stable.log1mexp(x) for x in (policy_chosen_logps, policy_rejected_logps))
    # Near 0 the chosen log-odds have a pole that the loss lacks, and its terms would cancel in the second derivative.
    is_likely = (policy_chosen_logps > -1) & (rejected < chosen)
    odds_ratio = jnp.expm1(-jnp.where(is_likely, policy_chosen_logps, -1)) * jnp.exp(jnp.where(is_likely, rejected, 0))
    return beta * jnp.where(is_likely, jnp.log1p(odds_ratio), stable.softplus(rejected - chosen))


ORPO = Op(
    "orpo_loss",
    (Overload((*POLICY, replace(BETA, tries=(1.0, 0.5)), REDUCTION), orpo, stable_orpo, workload=token_means),),
    ("orpo",),
)


def kto(
    log_probs: Real,
    ref_log_probs: Real,
    target: int,
    kl: Real | None,
    beta: Real,
    desirable_weight: Real,
    undesirable_weight: Real,
) -> Real:
    """desirable_weight (1 - σ(h)) if y = 1, else undesirable_weight (1 - σ(-h)), with h = β (π - ref - kl)"""
    h = beta * (log_probs - ref_log_probs - (0 if kl is None else kl))
    return desirable_weight * sigmoid(-h) if target else undesirable_weight * sigmoid(h)


def stable_kto(
    log_probs: Floats,
    ref_log_probs: Floats,
    target: Floats,
    kl: Floats | None,
    beta: float,
    desirable_weight: float,
    undesirable_weight: float,
) -> Floats:
    h = beta * (log_probs - ref_log_probs - (0 if kl is None else kl))
    return jnp.where(target != 0, desirable_weight * stable.sigmoid(-h), undesirable_weight * stable.sigmoid(h))


def rated_sequences(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """Sequences of which the policy has learnt to prefer the desirable ones."""
    pairs, is_desirable = long_sequences(sampler, regime, count, drawn), sampler.rng.random(count) < 0.5
    policy, reference = (np.where(is_desirable, pairs[a], pairs[b]) for a, b in (SEQUENCES[:2], SEQUENCES[2:]))
    return {"log_probs": policy, "ref_log_probs": reference, "target": is_desirable.astype(np.int64)}


RATINGS = Integers("0 or 1", lambda rng, count: rng.permutation(count) % 2, lambda target: np.isin(target, (0, 1)))
KTO = Op(
    "kto_loss",
    (
        Overload(
            (
                replace(LOG_PROBS, relative_to="ref_log_probs"),
                REF_LOG_PROBS,
                Tensor("target", RATINGS, role=Role.LABEL, synonyms=("preference_labels", "desirable")),
                Tensor("kl", NON_NEGATIVE, "", Batching.SHARED, optional=True, grad=False, role=Role.CONSTANT),
                BETA,
                Option("desirable_weight", 1.0, (1.5,), POSITIVE, explored=False),
                Option("undesirable_weight", 1.0, (0.25,), POSITIVE, explored=False),
                REDUCTION,
            ),
            kto,
            stable_kto,
            workload=rated_sequences,
        ),
    ),
    ("kto",),
)
