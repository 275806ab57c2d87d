"""Binary cross-entropy on logits."""

from dataclasses import replace

from oracle.exact import Real, log, sigmoid
from oracle.ops.stable import Floats, softplus
from oracle.spec.domains import LABEL
from oracle.spec.op import ELEMENT_WEIGHT, REDUCTION, Op, Overload, Role, Tensor


def definition(input: Real, target: Real, pos_weight: Real | None) -> Real:
    """-[p y log σ(x) + (1 - y) log σ(-x)], with p = pos_weight"""
    positive = target if pos_weight is None else pos_weight * target
    return -(positive * log(sigmoid(input)) + (1 - target) * log(sigmoid(-input)))


def stable(input: Floats, target: Floats, pos_weight: Floats | None) -> Floats:
    # Two terms of one sign: nothing cancels in either tail.
    positive = target if pos_weight is None else pos_weight * target
    return positive * softplus(-input) + (1 - target) * softplus(input)


POS_WEIGHT = replace(ELEMENT_WEIGHT, name="pos_weight", partial=True)

BCE_WITH_LOGITS = Op(
    "bce_with_logits",
    (
        Overload(
            (Tensor("input"), Tensor("target", LABEL, role=Role.LABEL), ELEMENT_WEIGHT, REDUCTION, POS_WEIGHT),
            definition,
            stable,
        ),
    ),
    aliases=("binary_cross_entropy_with_logits",),
)
