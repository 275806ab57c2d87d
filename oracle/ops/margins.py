"""Margin losses on scores."""

from typing import Any

import numpy as np

from oracle.exact import Real, exp, fsum, log, maximum
from oracle.lazy import jnp
from oracle.ops.backward import backward
from oracle.ops.cross_entropy import CLASS_INDEX
from oracle.ops.stable import Floats, hinge, one_hot, pick, softplus
from oracle.spec.domains import HARD_LABEL, REAL, SIGN, Integers
from oracle.spec.dtypes import Array
from oracle.spec.op import CLASS_WEIGHT, REDUCTION, Op, Option, Overload, Role, Tensor

SIGNED = (Tensor("input"), Tensor("target", SIGN, role=Role.LABEL))
MARGIN = Option("margin", 1.0, (2.0, 0.3, 0.0), REAL)


def soft_margin(input: Real, target: Real) -> Real:
    """log(1 + exp(-y x)), with y = ±1"""
    return log(1 + exp(-target * input))


SOFT_MARGIN = Op(
    "soft_margin_loss", (Overload((*SIGNED, REDUCTION), soft_margin, lambda input, target: softplus(-target * input)),)
)
SOFT_MARGIN_BACKWARD = backward(SOFT_MARGIN, "soft_margin_loss_backward", "grad_output self target reduction")


def hinge_loss(input: Real, target: Real) -> Real:
    """max(1 - y x, 0), with y = ±1"""
    return maximum(1 - target * input, 0)


HINGE = Op(
    "hinge_loss",
    (Overload((*SIGNED, REDUCTION), hinge_loss, lambda input, target: hinge(1 - target * input), lambda: (1, -1)),),
)


def hinge_embedding(input: Real, target: Real, margin: Real) -> Real:
    """x if y = 1; max(margin - x, 0) if y = -1"""
    return input if target == 1 else maximum(margin - input, 0)


def stable_hinge_embedding(input: Floats, target: Floats, margin: float) -> Floats:
    return jnp.where(target == 1, input, hinge(margin - input))


HINGE_EMBEDDING = Op(
    "hinge_embedding_loss",
    (Overload((*SIGNED, MARGIN, REDUCTION), hinge_embedding, stable_hinge_embedding, lambda margin: (margin,)),),
)


def margin_ranking(input1: Real, input2: Real, target: Real, margin: Real) -> Real:
    """max(margin - y (x1 - x2), 0), with y = ±1"""
    return maximum(margin - target * (input1 - input2), 0)


MARGIN_RANKING = Op(
    "margin_ranking_loss",
    (
        Overload(
            (
                Tensor("input1", relative_to="input2"),
                Tensor("input2"),
                SIGNED[1],
                Option("margin", 0.0, (1.0, 0.3, -2.0), REAL),
                REDUCTION,
            ),
            margin_ranking,
            lambda input1, input2, target, margin: hinge(margin - target * (input1 - input2)),
            lambda margin: (-margin, margin),
        ),
    ),
)

SCORES = Tensor("input", core="C", relative_to="max")


def multi_margin(input: Real, target: int, p: int, margin: Real, weight: Real | None) -> Real | int:
    """w[y] Σ max(margin - x[y] + x[i], 0)^p / C, over i ≠ y"""
    others = [index for index in range(len(input)) if index != target]
    total = fsum(maximum(margin + (input[others] - input[target]), 0) ** p) if others else input[target] * 0
    return total * (1 if weight is None else weight[target]) / len(input)


def stable_multi_margin(input: Floats, target: Floats, p: int, margin: float, weight: Floats | None) -> Floats:
    terms = jnp.where(one_hot(target, input), 0, hinge(margin + (input - pick(input, target)[..., None])) ** p)
    return terms.mean(axis=-1) * (1 if weight is None else pick(weight, target))


MULTI_MARGIN = Op(
    "multi_margin_loss",
    (
        Overload(
            (SCORES, CLASS_INDEX, Option("p", 1, (2,), closed=True), MARGIN, CLASS_WEIGHT, REDUCTION),
            multi_margin,
            stable_multi_margin,
            landmarks=lambda margin: (-margin, margin),
            ranks=range(2),
        ),
    ),
)
MULTI_MARGIN_BACKWARD = backward(
    MULTI_MARGIN, "multi_margin_loss_backward", "grad_output self target p margin weight reduction"
)


def multilabel_margin(input: Real, target: list[int]) -> Real:
    """Σ max(1 - x[j] + x[i], 0) / C, over the labels j before the first -1 and the other classes i"""
    labels = target[: [*target, -1].index(-1)]
    others = [index for index in range(len(input)) if index not in labels]
    return fsum(fsum(maximum(1 + (input[others] - input[j]), 0)) for j in labels if others) / len(input)


def label_counts(target: Any, xp: Any = np) -> Any:
    """How often each class is listed before the first -1."""
    listed = xp.cumsum(target < 0, axis=-1) == 0
    return ((target[..., None] == xp.arange(target.shape[-1])) & listed[..., None]).sum(axis=-2)


def stable_multilabel_margin(input: Floats, target: Floats) -> Floats:
    counts = label_counts(target, jnp)
    pairs = counts[..., :, None] * (counts[..., None, :] == 0)
    terms: Floats = pairs * hinge(1 + (input[..., None, :] - input[..., :, None]))
    return terms.sum(axis=(-2, -1)) / input.shape[-1]


def draw_label_lists(rng: np.random.Generator, count: int, C: int) -> Array:
    """A few lists, some with stale labels after their -1. Each distinct one is a pass of exact arithmetic."""
    lists = rng.permuted(np.tile(np.arange(C), (6, 1)), axis=1)
    for row, length in zip(lists, (1, 2, 1, C - 1, 0, C), strict=True):
        row[length : length + 1 if length % 2 else None] = -1
    return lists[np.arange(count) % len(lists)]


LABEL_LISTS = Integers("class indices, ended by -1", draw_label_lists, lambda target, C: (target >= -1) & (target < C))
MULTILABEL_MARGIN = Op(
    "multilabel_margin_loss",
    (
        Overload(
            (SCORES, Tensor("target", LABEL_LISTS, "C", role=Role.LABEL), REDUCTION),
            multilabel_margin,
            stable_multilabel_margin,
            landmarks=lambda: (-1, 1),
            sizes=lambda width: {"C": width},
            ranks=range(2),
            widest=17,
        ),
    ),
    ("multilabel_margin_loss_forward",),
)
MULTILABEL_MARGIN_BACKWARD = backward(
    MULTILABEL_MARGIN,
    "multilabel_margin_loss_backward",
    "grad_output self target reduction is_target",
    extra=(Tensor("is_target", HARD_LABEL, "C", derived=lambda target: label_counts(target) > 0),),
)
