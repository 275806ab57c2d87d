"""Losses of the overlap between a predicted mask and the true one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from oracle.exact import Real, exp, fsum
from oracle.lazy import jnp
from oracle.ops import stable
from oracle.ops.stable import Floats
from oracle.spec.case import Regime
from oracle.spec.domains import DISTRIBUTION, LABEL, POSITIVE, PROBABILITY
from oracle.spec.dtypes import Array
from oracle.spec.op import CLASS_WEIGHT, REDUCTION, Op, Option, Overload, Role, Tensor

ERROR_WEIGHTS = (Option("alpha", 0.5, (0.25,), PROBABILITY), Option("beta", 0.5, (0.75,), PROBABILITY))


def soft_counts(probabilities: Any, target: Any, alpha: Any, beta: Any, axis: int) -> tuple[Any, Any]:
    """TP, and α FP + β FN, along the `axis`."""
    errors = alpha * probabilities * (1 - target) + beta * target * (1 - probabilities)
    return (probabilities * target).sum(axis), errors.sum(axis)


def dice_by_class(probabilities: Any, target: Any, smooth: Any, alpha: Any, beta: Any, axis: int) -> Any:
    overlap, errors = soft_counts(probabilities, target, alpha, beta, axis)
    return errors / (overlap + errors + smooth)


def dice(
    input: Real, target: Real, weight: Real | None, smooth: Real, alpha: Real, beta: Real, ignore_background: bool
) -> Real:
    """The mean over classes of w (1 - (TP + smooth) / (TP + α FP + β FN + smooth))

    TP, FP and FN are soft counts over one sample's S positions, from p = softmax(x) over its C classes.
    ignore_background leaves class 0 out.
    """
    probabilities = exp(input) / exp(input).sum(-1)[:, None]
    losses = dice_by_class(probabilities, target, smooth, alpha, beta, 0) * (1 if weight is None else weight)
    return fsum(losses[int(ignore_background) :]) / (len(losses) - ignore_background)


def stable_dice(
    input: Floats,
    target: Floats,
    weight: Floats | None,
    smooth: float,
    alpha: float,
    beta: float,
    ignore_background: bool,
) -> Any:
    losses = dice_by_class(jnp.exp(stable.log_softmax(input)), target, smooth, alpha, beta, -2)
    return (losses * (1 if weight is None else weight))[..., int(ignore_background) :].mean(axis=-1)


DICE = Op(
    "dice_loss",
    (
        Overload(
            (
                Tensor("input", core="SC", relative_to="max"),
                Tensor("target", DISTRIBUTION, "SC", role=Role.LABEL),
                CLASS_WEIGHT,
                Option("smooth", 1.0, (0.25, 100.0, 2.0**-7), POSITIVE),
                *ERROR_WEIGHTS,
                Option("ignore_background", False, (True,)),
                REDUCTION,
            ),
            dice,
            stable_dice,
            sizes=lambda width: {"S": 2, "C": max(width, 2)},
            ranks=range(1, 2),
            widest=129,
        ),
    ),
)


def tversky(input: Any, target: Any, alpha: Any, beta: Any, smooth: Any, smooth_dr: Any) -> Any:
    """1 - (TP + smooth) / (TP + α FP + β FN + smooth_dr)

    TP, FP and FN are soft counts over the last axis, from the probabilities p. Without smooth_dr, smooth stands there.
    """
    below = smooth if smooth_dr is None else smooth_dr
    overlap, errors = soft_counts(input, target, alpha, beta, -1)
    return (errors + (below - smooth)) / (overlap + errors + below)


def small_objects(sampler: Any, regime: Regime, count: int, drawn: Mapping[str, Array]) -> dict[str, Array]:
    """Masks that cover from a hundredth to a half of their positions, and probabilities that have learnt them."""
    rng, shape = sampler.rng, drawn["input"].shape
    inside = rng.random(shape) < 10 ** rng.uniform(-2, -0.3, (count, 1))
    learnt = {Regime.FRESH: 0, Regime.MID_TRAINING: 2, Regime.CONVERGED: 5}[regime]
    logits = np.where(inside, learnt, -learnt) + rng.standard_normal(shape)
    return {"input": 1 / (1 + np.exp(-logits)), "target": inside.astype(float)}


TVERSKY = Op(
    "tversky_loss",
    (
        Overload(
            (
                Tensor("input", PROBABILITY, "S"),
                Tensor("target", LABEL, "S", role=Role.LABEL),
                *ERROR_WEIGHTS,
                Option("smooth", 1e-5, (1.0, 0.25), POSITIVE, synonyms=("smooth_nr", "eps")),
                Option("smooth_dr", None, (2.0**-7, 1.0), POSITIVE),
                REDUCTION,
            ),
            tversky,
            tversky,
            ranks=range(1, 3),
            workload=small_objects,
        ),
    ),
    ("tversky",),
)
