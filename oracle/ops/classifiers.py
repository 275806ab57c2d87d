"""Relatives of cross-entropy for multi-label, imbalanced and dense prediction."""

from dataclasses import replace
from typing import Any

from oracle.exact import Real, exp, fsum, log1p, log_softmax, sigmoid
from oracle.lazy import jnp
from oracle.ops import bce_with_logits as binary
from oracle.ops import stable
from oracle.ops.cross_entropy import CLASS_PROBABILITIES, LOGITS, stable_probabilities
from oracle.ops.stable import Floats
from oracle.spec.domains import DISTRIBUTION, LABEL, NON_NEGATIVE, POSITIVE, PROBABILITY, Interval
from oracle.spec.op import CLASS_WEIGHT, REDUCTION, Op, Option, Overload, Role, Tensor


def multilabel_soft_margin(input: Real, target: Real, weight: Real | None) -> Real:
    """-Σ w [y log σ(x) + (1 - y) log σ(-x)] / C"""
    return fsum(binary.definition(input, target, None) * (1 if weight is None else weight)) / len(input)


def stable_multilabel_soft_margin(input: Floats, target: Floats, weight: Floats | None) -> Floats:
    return (binary.stable(input, target, None) * (1 if weight is None else weight)).mean(axis=-1)


MULTILABEL_SOFT_MARGIN = Op(
    "multilabel_soft_margin_loss",
    (
        Overload(
            (
                Tensor("input", core="C"),
                Tensor("target", LABEL, "C", role=Role.LABEL),
                replace(CLASS_WEIGHT, grad=True),
                REDUCTION,
            ),
            multilabel_soft_margin,
            stable_multilabel_soft_margin,
        ),
    ),
)


def focal(input: Real, target: Real, alpha: Real | None, gamma: Real) -> Real:
    """a (1 - p)^γ · bce_with_logits(x, y), with p = y σ(x) + (1 - y) σ(-x) and a = α y + (1 - α) (1 - y)

    Without α, a is 1.
    """
    miss = target * sigmoid(-input) + (1 - target) * sigmoid(input)
    cross_entropy = target * log1p(exp(-input)) + (1 - target) * log1p(exp(input))
    focused: Real = balance(target, alpha) * miss**gamma * cross_entropy
    return focused


def balance(target: Any, alpha: Any) -> Any:
    return 1 if alpha is None else alpha * target + (1 - alpha) * (1 - target)


def stable_focal(input: Floats, target: Floats, alpha: float | None, gamma: float) -> Floats:
    miss = target * stable.sigmoid(-input) + (1 - target) * stable.sigmoid(input)
    # A power below 2 has no second derivative at a miss that has underflowed to 0.
    focus = jnp.where(miss > 0, jnp.where(miss > 0, miss, 1) ** gamma, gamma == 0)
    return balance(target, alpha) * focus * binary.stable(input, target, None)  # type: ignore[no-any-return]


FOCAL = Op(
    "sigmoid_focal_loss",
    (
        Overload(
            (
                Tensor("input"),
                Tensor("target", LABEL, role=Role.LABEL),
                Option("alpha", None, (0.25, 0.0, 1.0), PROBABILITY),
                Option("gamma", 2.0, (0.5, 0.0, 1.0, 5.0), NON_NEGATIVE),
                REDUCTION,
            ),
            focal,
            stable_focal,
        ),
    ),
    ("focal_loss",),
)


def poly(input: Real, target: Real, epsilon: Real) -> Real:
    """cross_entropy(x, y) + ε Σ y (1 - softmax(x))"""
    return -fsum(target * log_softmax(input)) + epsilon * fsum(target * (1 - exp(log_softmax(input))))


def stable_poly(input: Floats, target: Floats, epsilon: float) -> Floats:
    missed = -(target * stable.expm1_below_zero(stable.log_softmax(input))).sum(axis=-1)
    return stable_probabilities(input, target, None, 0.0) + epsilon * missed


POLY = Op(
    "poly_loss_cross_entropy",
    (
        Overload(
            (LOGITS, CLASS_PROBABILITIES, Option("epsilon", 2.0, (0.0, -1.0, 0.3), Interval(-1)), REDUCTION),
            poly,
            stable_poly,
        ),
    ),
    ("poly_loss",),
)


def dice_by_class(probabilities: Any, target: Any, smooth: Any, alpha: Any, beta: Any, axis: int) -> Any:
    overlap = (probabilities * target).sum(axis)
    errors = (alpha * probabilities * (1 - target) + beta * target * (1 - probabilities)).sum(axis)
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
                Option("alpha", 0.5, (0.25,), PROBABILITY),
                Option("beta", 0.5, (0.75,), PROBABILITY),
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
