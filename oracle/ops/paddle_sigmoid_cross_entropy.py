"""Paddle's fused binary cross-entropy on logits, as the raw operator defines it."""

from typing import Any

from oracle.exact import Real, log, sigmoid
from oracle.lazy import jnp
from oracle.ops.stable import Floats, softplus
from oracle.spec.domains import LABEL, WEIGHT
from oracle.spec.op import Op, Option, Overload, Role, Tensor

#: `normalize` counts the labels that are further than this from `ignore_index`.
IGNORED_WITHIN = 1e-6
COUNT_FLOOR = 1e-5


def definition(input: Real, target: Real, pos_weight: Real | None, ignore_index: int) -> Real | int:
    """(1 - y) x - w log σ(x), with w = pos_weight or 1; 0 where y = ignore_index

    This is the raw operator's w. Paddle's public wrapper passes 1 + (pos_weight - 1) y for it.
    """
    if target == ignore_index:
        return 0
    positive = target if pos_weight is None else pos_weight - 1 + target
    # The same sum, with x = log σ(x) - log σ(-x).
    return -(positive * log(sigmoid(input)) + (1 - target) * log(sigmoid(-input)))


def stable(input: Floats, target: Floats, pos_weight: Floats | None, ignore_index: int) -> Floats:
    positive = target if pos_weight is None else pos_weight - 1 + target
    return jnp.where(target == ignore_index, 0, positive * softplus(-input) + (1 - target) * softplus(input))


def divisor(reduction: str, count: int, target: Any, normalize: bool, ignore_index: int, xp: Any) -> Any:
    """The mean is over all elements, ignored or not, and comes on top of `normalize`."""
    kept = xp.maximum((abs(target - ignore_index) > IGNORED_WITHIN).sum(), COUNT_FLOOR) if normalize else 1
    return kept * (count if reduction in ("mean", "mean_all") else 1)


SIGMOID_CROSS_ENTROPY = Op(
    "sigmoid_cross_entropy_with_logits",
    (
        Overload(
            (
                Tensor("input"),
                Tensor("target", LABEL, grad=False, role=Role.LABEL),
                Tensor("pos_weight", WEIGHT, optional=True, grad=False, partial=True, role=Role.WEIGHT),
                Option("normalize", False, (True,)),
                Option("ignore_index", -100, (-1, 255, 0), ignores=True),
                # `mean_all` is Paddle's name for the mean.
                Option("reduction", "none", ("mean_all", "sum", "mean")),
            ),
            definition,
            stable,
            divisor=divisor,
        ),
    ),
)
