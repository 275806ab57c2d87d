"""Relatives of cross-entropy for multi-label, imbalanced and dense prediction."""

from dataclasses import replace
from typing import Any

from oracle.exact import Real, exp, fsum, log1p, log_softmax, sigmoid
from oracle.exact.number import real
from oracle.lazy import jnp
from oracle.ops import bce_with_logits as binary
from oracle.ops import stable
from oracle.ops.cross_entropy import CLASS_INDEX, CLASS_PROBABILITIES, IGNORE_INDEX, LOGITS, stable_probabilities
from oracle.ops.stable import Floats
from oracle.spec.domains import LABEL, NON_NEGATIVE, PROBABILITY, Interval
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


def focal(input: Real, target: Real, alpha: Real | None, gamma: Real, soft_labels: str) -> Real:
    """a (1 - p)^γ · bce_with_logits(x, y), with p = y σ(x) + (1 - y) σ(-x) and a = α y + (1 - α) (1 - y)

    Without α, a is 1. Libraries agree on hard labels only. With soft_labels="mixed", the loss is y times that of the
    label 1, plus 1 - y times that of the label 0. With "signed", p = σ((2y - 1) x).
    """
    if soft_labels == "mixed":
        positive, negative = (focal(input, real(label), alpha, gamma, "blended") for label in (1, 0))
        return target * positive + (1 - target) * negative
    if soft_labels == "signed":
        miss = sigmoid((1 - 2 * target) * input)
    else:
        miss = target * sigmoid(-input) + (1 - target) * sigmoid(input)
    cross_entropy = target * log1p(exp(-input)) + (1 - target) * log1p(exp(input))
    focused: Real = balance(target, alpha) * miss**gamma * cross_entropy
    return focused


def balance(target: Any, alpha: Any) -> Any:
    return 1 if alpha is None else alpha * target + (1 - alpha) * (1 - target)


def stable_focal(input: Floats, target: Floats, alpha: float | None, gamma: float, soft_labels: str) -> Floats:
    if soft_labels == "mixed":
        positive, negative = (stable_focal(input, jnp.full_like(target, x), alpha, gamma, "blended") for x in (1, 0))
        return target * positive + (1 - target) * negative
    if soft_labels == "signed":
        miss = stable.sigmoid((1 - 2 * target) * input)
    else:
        miss = target * stable.sigmoid(-input) + (1 - target) * stable.sigmoid(input)
    focused: Floats = balance(target, alpha) * focus(miss, gamma) * binary.stable(input, target, None)
    return focused


def focus(miss: Floats, gamma: float) -> Floats:
    # A power below 2 has no second derivative at a miss that has underflowed to 0.
    return jnp.where(miss > 0, jnp.where(miss > 0, miss, 1) ** gamma, gamma == 0)


FOCUSING = (
    Option("alpha", None, (0.25, 0.0, 1.0), PROBABILITY),
    Option("gamma", 2.0, (0.5, 0.0, 1.0, 5.0), NON_NEGATIVE),
)
FOCAL = Op(
    "sigmoid_focal_loss",
    (
        Overload(
            (
                Tensor("input"),
                Tensor("target", LABEL, role=Role.LABEL),
                *FOCUSING,
                REDUCTION,
                Option("soft_labels", "blended", ("mixed", "signed"), stated=True),
            ),
            focal,
            stable_focal,
        ),
    ),
    ("focal_loss",),
)


def softmax_focal(
    input: Real, target: int, alpha: Real | None, gamma: Real, weight: Real | None, ignore_index: int, alpha_for: str
) -> Real | int:
    """-a w[y] (1 - p)^γ log p, with p = softmax(x)[y]

    a is 1 - α for class 0 and α for the others, or α for all with alpha_for="all". Without α, it is 1.
    The mean is over the rows that are not ignored, or over all rows and classes with mean_over="elements".
    """
    rivals = [each for each in range(len(input)) if each != target]
    if target == ignore_index or not rivals:
        return 0
    odds_against = fsum(exp(input[rivals] - input[target]))
    factor = balance(int(target != 0 or alpha_for == "all"), alpha) * (1 if weight is None else weight[target])
    focused: Real = factor * (odds_against / (1 + odds_against)) ** gamma * log1p(odds_against)
    return focused


def stable_softmax_focal(
    input: Floats,
    target: Floats,
    alpha: float | None,
    gamma: float,
    weight: Floats | None,
    ignore_index: int,
    alpha_for: str,
) -> Floats:
    log_p = jnp.where(target == ignore_index, 0, stable.pick(stable.log_softmax(input), target))
    factor = balance(jnp.where((target != 0) | (alpha_for == "all"), 1.0, 0.0), alpha)
    factor = factor if weight is None else factor * stable.pick(weight, target)
    focused: Floats = -factor * focus(-stable.expm1(log_p), gamma) * log_p
    return focused


def focal_divisor(reduction: str, input: Any, target: Any, ignore_index: int, mean_over: str) -> Any:
    """What the mean of the softmax focal loss divides by."""
    if reduction != "mean":
        return 1
    return input.size if mean_over == "elements" else (target != ignore_index).sum()


SOFTMAX_FOCAL = Op(
    "softmax_focal_loss",
    (
        Overload(
            (
                LOGITS,
                CLASS_INDEX,
                *FOCUSING,
                REDUCTION,
                CLASS_WEIGHT,
                IGNORE_INDEX,
                Option("alpha_for", "foreground", ("all",), stated=True),
                Option("mean_over", "rows", ("elements",), stated=True),
            ),
            softmax_focal,
            stable_softmax_focal,
            divisor=focal_divisor,
        ),
    ),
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
