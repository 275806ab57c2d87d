"""Cross-entropy on logits, with class indices or class probabilities as the target."""

from dataclasses import replace
from typing import Any

from oracle.exact import Real, fsum, log_softmax
from oracle.lazy import jnp
from oracle.ops import stable
from oracle.ops.stable import Floats
from oracle.spec.domains import DISTRIBUTION, PROBABILITY, Classes
from oracle.spec.op import CLASS_WEIGHT, REDUCTION, Op, Option, Overload, Role, Tensor, class_axis


def over_all_classes(label_smoothing: Any, classes: int, smooth_over: str) -> Any:
    """The ε that gives the same labels when it is spread over all `classes`, the label's own among them."""
    return label_smoothing * classes / max(classes - 1, 1) if smooth_over == "others" else label_smoothing


def with_indices(
    input: Real, target: int, weight: Real | None, ignore_index: int, label_smoothing: Real, smooth_over: str = "all"
) -> Real | int:
    """-Σ w[c] q[c] log softmax(x)[c], with q = (1 - ε) y + ε / C; y is one-hot for a class index

    With smooth_over="others", a class index keeps 1 - ε, and each other class gets ε / (C - 1).
    """
    if target == ignore_index:
        return 0
    smoothing: Real = over_all_classes(label_smoothing, len(input), smooth_over)
    losses = -log_softmax(input) * (1 if weight is None else weight)
    return (1 - smoothing) * losses[target] + smoothing * fsum(losses) / len(input)


def with_probabilities(input: Real, target: Real, weight: Real | None, label_smoothing: Real) -> Real:
    smoothed = (1 - label_smoothing) * target + label_smoothing / len(input)
    return -fsum(smoothed * log_softmax(input) * (1 if weight is None else weight))


def stable_probabilities(input: Floats, target: Floats, weight: Floats | None, label_smoothing: float) -> Floats:
    smoothed = (1 - label_smoothing) * target + label_smoothing / input.shape[-1]
    return -stable.times(smoothed if weight is None else smoothed * weight, stable.log_softmax(input)).sum(axis=-1)


def stable_indices(
    input: Floats,
    target: Floats,
    weight: Floats | None,
    ignore_index: int,
    label_smoothing: float,
    smooth_over: str = "all",
) -> Floats:
    label_smoothing = over_all_classes(label_smoothing, input.shape[-1], smooth_over)
    kept = (target != ignore_index)[..., None]
    weights = jnp.where(kept, 1 if weight is None else weight, 0)
    return stable_probabilities(input, stable.one_hot(target, input), weights, label_smoothing)


def kept_weight(reduction: str, target: Any, weight: Any, ignore_index: int, xp: Any) -> Any:
    """The mean divides by the total weight of the targets that are not ignored."""
    if reduction != "mean":
        return 1
    kept = target != ignore_index
    if weight is None:
        return kept.sum()
    return (kept * xp.take_along_axis(weight, (target * kept)[:, None], axis=1)[:, 0]).sum()


LOGITS = Tensor("input", core="C", axes=class_axis, relative_to="max", masked=True)
CLASS_INDEX = Tensor("target", Classes(), role=Role.LABEL)
CLASS_PROBABILITIES = Tensor("target", DISTRIBUTION, "C", axes=class_axis, role=Role.LABEL)
IGNORE_INDEX = Option("ignore_index", -100, (0, 1, -1, 255), ignores=True)
LABEL_SMOOTHING = Option("label_smoothing", 0.0, (0.25, 0.1, 1.0), PROBABILITY)
SMOOTH_OVER = Option("smooth_over", "all", ("others",), stated=True)

CROSS_ENTROPY = Op(
    "cross_entropy",
    (
        Overload(
            (LOGITS, CLASS_INDEX, CLASS_WEIGHT, IGNORE_INDEX, REDUCTION, LABEL_SMOOTHING, SMOOTH_OVER),
            with_indices,
            stable_indices,
            divisor=kept_weight,
            label="class indices",
        ),
        Overload(
            (LOGITS, CLASS_PROBABILITIES, replace(CLASS_WEIGHT, grad=True), REDUCTION, LABEL_SMOOTHING),
            with_probabilities,
            stable_probabilities,
            label="class probabilities",
        ),
    ),
    aliases=("cross_entropy_loss",),
)
