"""Losses of language-model training."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.exact import Real, log, logsumexp, sigmoid, stored, tanh
from oracle.lazy import jnp
from oracle.ops import cross_entropy as plain
from oracle.ops import stable
from oracle.ops.cross_entropy import CLASS_INDEX, IGNORE_INDEX, LABEL_SMOOTHING, LOGITS, kept_weight
from oracle.ops.stable import Floats
from oracle.spec.case import Regime
from oracle.spec.domains import DISTRIBUTION, LOG_PROBABILITY, NON_NEGATIVE, POSITIVE, Interval
from oracle.spec.dtypes import Array
from oracle.spec.op import CLASS_WEIGHT, REDUCTION, Batching, Op, Option, Overload, Role, Tensor, invoke, plain_divisor


def of_projection(function: Any) -> Any:
    """The exact cross-entropy `function`, of logits W x + b in place of its input."""

    def projected(input: Real, linear_weight: Real, linear_bias: Real | None, **others: Any) -> Any:
        """cross_entropy(linear_weight @ x + linear_bias, y)"""
        logits = (linear_weight * input[None]).sum(-1)
        return invoke(function, {**others, "input": stored(logits if linear_bias is None else logits + linear_bias)})

    return projected


def of_stable_projection(function: Any) -> Any:
    """The stable cross-entropy `function`, of logits W x + b in place of its input."""

    def projected(input: Floats, linear_weight: Floats, linear_bias: Floats | None, **others: Any) -> Any:
        logits = input @ linear_weight[0].T
        logits = logits if linear_bias is None else logits + linear_bias
        return invoke(function, {**others, "input": stable.stored(logits)})

    return projected


def trained_head(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """Hidden states that lean towards their labels' rows of the weight, and rows that have a part in common."""
    rows, target = drawn["linear_weight"][0], drawn["target"]
    own = rows[target] if target.ndim == 1 else target @ rows
    learnt = {Regime.FRESH: 0, Regime.MID_TRAINING: 6, Regime.CONVERGED: 12}[regime]
    hidden = sampler.rng.standard_normal(own.shape) + learnt * own / np.linalg.norm(own, axis=-1, keepdims=True)
    return {"input": hidden, "linear_weight": (rows + rows[0] / 2)[None]}


FEATURES = (Tensor("input", core="D"), Tensor("linear_weight", core="CD", batching=Batching.SHARED))
BIAS = Tensor("linear_bias", core="C", batching=Batching.SHARED, optional=True)
_LINEAR = Overload(
    (*FEATURES, CLASS_INDEX, BIAS, CLASS_WEIGHT, REDUCTION, IGNORE_INDEX, LABEL_SMOOTHING),
    of_projection(plain.with_indices),
    of_stable_projection(plain.stable_indices),
    divisor=kept_weight,
    # Either many features or many classes: both at once are too expensive.
    sizes=lambda width: {"C": 3} if width < 1000 else {"C": width, "D": 2},
    ranks=range(2),
    widest=1031,
    workload=trained_head,
    workload_sizes=({"C": 129, "D": 32}, {"C": (1 << 17) + 131, "D": 8}),
    stores=True,
    label="class indices",
)
LINEAR_CROSS_ENTROPY = Op(
    "linear_cross_entropy",
    (
        _LINEAR,
        replace(
            _LINEAR,
            parameters=(
                *FEATURES,
                Tensor("target", DISTRIBUTION, "C", role=Role.LABEL),
                BIAS,
                CLASS_WEIGHT,
                REDUCTION,
                LABEL_SMOOTHING,
            ),
            definition=of_projection(plain.with_probabilities),
            stable=of_stable_projection(plain.stable_probabilities),
            divisor=plain_divisor,
            label="class probabilities",
        ),
    ),
    ("fused_linear_cross_entropy",),
)


def z_loss(
    input: Real, target: int, ignore_index: int, label_smoothing: Real, z_loss: Real, softcap: Real | None
) -> Real | int:
    """cross_entropy(u, y) + z_loss · logsumexp(u)², with u = softcap · tanh(x / softcap), or x without a cap"""
    if target == ignore_index:
        return 0
    capped = input if softcap is None else softcap * tanh(input / softcap)
    return plain.with_indices(capped, target, None, ignore_index, label_smoothing) + z_loss * logsumexp(capped) ** 2


def stable_z_loss(
    input: Floats, target: Floats, ignore_index: int, label_smoothing: float, z_loss: float, softcap: float | None
) -> Floats:
    capped = input if softcap is None else softcap * stable.tanh(input / softcap)
    top, _, rest = stable.split_logsumexp(capped)
    penalty = jnp.where(target == ignore_index, 0, z_loss * (top + rest)[..., 0] ** 2) if z_loss else 0
    return plain.stable_indices(capped, target, None, ignore_index, label_smoothing) + penalty


Z_LOSS = Op(
    "cross_entropy_z_loss",
    (
        Overload(
            (
                replace(LOGITS, relative_to=None),
                CLASS_INDEX,
                IGNORE_INDEX,
                REDUCTION,
                LABEL_SMOOTHING,
                Option("z_loss", 0.0, (0.25, 1e-4), NON_NEGATIVE),
                Option("softcap", None, (30.0, 2.0), POSITIVE),
            ),
            z_loss,
            stable_z_loss,
            divisor=lambda reduction, target, ignore_index, xp: kept_weight(reduction, target, None, ignore_index, xp),
        ),
    ),
    ("z_loss", "softcap_cross_entropy"),
)

SEQUENCES = ("policy_chosen_logps", "policy_rejected_logps", "reference_chosen_logps", "reference_rejected_logps")


def preference(given: dict[str, Any]) -> Any:
    chosen, rejected, reference_chosen, reference_rejected = (given[name] for name in SEQUENCES)
    return given["beta"] * ((chosen - reference_chosen) - (rejected - reference_rejected))


def dpo(label_smoothing: Real, **given: Real) -> Real:
    """-(1 - ε) log σ(h) - ε log σ(-h), with h = β ((π chosen - ref chosen) - (π rejected - ref rejected))"""
    h = preference(given)
    return -(1 - label_smoothing) * log(sigmoid(h)) - label_smoothing * log(sigmoid(-h))


def stable_dpo(label_smoothing: float, **given: Floats) -> Floats:
    h = preference(given)
    return (1 - label_smoothing) * stable.softplus(-h) + label_smoothing * stable.softplus(h)


def long_sequences(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """Log-probabilities of whole sequences, of which the policy has learnt to prefer the chosen ones."""
    reference = -sampler.rng.uniform(50, 1050, (2, count))
    preferred = {Regime.FRESH: 0, Regime.MID_TRAINING: 5, Regime.CONVERGED: 20}[regime]
    policy = reference + sampler.rng.normal([[preferred], [-preferred]], 2 + preferred / 2, (2, count))
    return dict(zip(SEQUENCES, [*policy, *reference], strict=True))


DPO = Op(
    "dpo_loss",
    (
        Overload(
            (
                *(Tensor(name, LOG_PROBABILITY) for name in SEQUENCES[:2]),
                *(Tensor(name, LOG_PROBABILITY, role=Role.CONSTANT) for name in SEQUENCES[2:]),
                Option("beta", 0.1, (0.5, 2.0), POSITIVE),
                Option("label_smoothing", 0.0, (0.25, 0.1), Interval(0, 0.5)),
                REDUCTION,
            ),
            dpo,
            stable_dpo,
            workload=long_sequences,
        ),
    ),
    ("dpo",),
)
