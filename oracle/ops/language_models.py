"""Losses of language-model training."""

from dataclasses import replace
from typing import Any

import numpy as np

from oracle.exact import Real, log, logsumexp, sigmoid, stored, tanh
from oracle.lazy import jnp
from oracle.ops import cross_entropy as plain
from oracle.ops import stable
from oracle.ops.cross_entropy import CLASS_INDEX, IGNORE_INDEX, LABEL_SMOOTHING, LOGITS, kept_weight
from oracle.ops.stable import Floats
from oracle.spec.domains import DISTRIBUTION, LOG_PROBABILITY, NON_NEGATIVE, POSITIVE, Interval
from oracle.spec.dtypes import Array
from oracle.spec.op import CLASS_WEIGHT, REDUCTION, Batching, Op, Option, Overload, Tensor, invoke, plain_divisor


def of_projection(function: Any, axis: int) -> Any:
    """A cross-entropy, of logits W x + b in place of its input."""

    def projected(input: Any, linear_weight: Any, linear_bias: Any, **others: Any) -> Any:
        """cross_entropy(linear_weight @ x + linear_bias, y)"""
        logits = (linear_weight * input[(slice(None),) * axis + (None,)]).sum(-1)
        logits = logits if linear_bias is None else logits + linear_bias
        return invoke(function, {**others, "input": stored(logits) if isinstance(logits, Real) else logits})

    return projected


def projection_scale(order: int, input: Array, linear_weight: Array) -> Any:
    if order:
        return np.maximum(np.maximum(1, np.abs(input).max(axis=1)), np.abs(linear_weight).max(axis=(1, 2))) ** order
    return np.maximum(1, np.abs(linear_weight * input[:, None]).sum(axis=2).max(axis=1))


FEATURES = (Tensor("input", core="D"), Tensor("linear_weight", core="CD", batching=Batching.SHARED))
BIAS = Tensor("linear_bias", core="C", batching=Batching.SHARED, optional=True)
_LINEAR = Overload(
    (*FEATURES, CLASS_INDEX, BIAS, CLASS_WEIGHT, REDUCTION, IGNORE_INDEX, LABEL_SMOOTHING),
    of_projection(plain.with_indices, 0),
    of_projection(plain.stable_indices, 1),
    divisor=kept_weight,
    scale=projection_scale,
    # Either many features or many classes: both at once are too expensive.
    sizes=lambda width: {"C": 3} if width < 1000 else {"C": width, "D": 2},
    ranks=range(2),
    widest=1031,
    label="class indices",
)
LINEAR_CROSS_ENTROPY = Op(
    "linear_cross_entropy",
    (
        _LINEAR,
        replace(
            _LINEAR,
            parameters=(*FEATURES, Tensor("target", DISTRIBUTION, "C"), BIAS, CLASS_WEIGHT, REDUCTION, LABEL_SMOOTHING),
            definition=of_projection(plain.with_probabilities, 0),
            stable=of_projection(plain.stable_probabilities, 1),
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


def z_loss_scale(order: int, size: Array, z_loss: float, softcap: float | None) -> Any:
    """Capped logits are rounded before the softmax sees them, and so is the logsumexp: every derivative feels it."""
    logits = np.maximum(1, np.minimum(size, softcap or np.inf))
    # A cap below 1 also bends more sharply than the softmax does.
    bend = max(1, 1 / softcap) if softcap and order == 2 else 1
    return ((logits if softcap or not order else 1) + z_loss * logits**2) * bend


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
            scale=z_loss_scale,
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


DPO = Op(
    "dpo_loss",
    (
        Overload(
            (
                *(Tensor(name, LOG_PROBABILITY) for name in SEQUENCES),
                Option("beta", 0.1, (0.5, 2.0), POSITIVE),
                Option("label_smoothing", 0.0, (0.25, 0.1), Interval(0, 0.5)),
                REDUCTION,
            ),
            dpo,
            stable_dpo,
            scale=lambda order, size, beta: beta**order if order else np.maximum(1, beta * size),
        ),
    ),
    ("dpo",),
)
