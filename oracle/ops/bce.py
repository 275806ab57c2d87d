"""Binary cross-entropy on probabilities."""

import math

import numpy as np

from oracle.exact import Real, either, log, maximum
from oracle.lazy import jnp
from oracle.ops.backward import backward
from oracle.ops.stable import Floats
from oracle.spec.domains import LABEL, PROBABILITY
from oracle.spec.op import ELEMENT_WEIGHT, REDUCTION, Op, Overload, Role, Tensor

LOG_FLOOR = -100
#: ATen's backward op floors p(1 - p) at this. Its CPU kernel holds the constant as a float32, in every dtype.
VARIANCE_FLOOR = 1e-12


def definition(input: Real, target: Real) -> Real:
    """-[y max(log p, -100) + (1 - y) max(log(1 - p), -100)]"""
    return -(target * maximum(log(input), LOG_FLOOR) + (1 - target) * maximum(log(1 - input), LOG_FLOOR))


def stable(input: Floats, target: Floats) -> Floats:
    # The inner where() keeps log(0) out of the branch that is not taken, whose slope would be 0 * inf.
    low, high = input <= math.exp(LOG_FLOOR), input >= 1
    log_p = jnp.where(low, LOG_FLOOR, jnp.log(jnp.where(low, 1, input)))
    log_q = jnp.where(high, LOG_FLOOR, jnp.log1p(-jnp.where(high, 0, input)))
    return -(target * log_p + (1 - target) * log_q)


def backward_definition(grad_output: Real, self: Real, target: Real) -> Real:
    """grad_output · (p - y) / max(p (1 - p), 1e-12)"""
    variance = self * (1 - self)
    if variance < 2 * VARIANCE_FLOOR:
        variance = maximum(variance, either(VARIANCE_FLOOR, float(np.float32(VARIANCE_FLOOR))))
    return grad_output * (self - target) / variance


def backward_stable(grad_output: Floats, self: Floats, target: Floats) -> Floats:
    return grad_output * (self - target) / jnp.maximum(self * (1 - self), VARIANCE_FLOOR)


BCE = Op(
    "bce",
    (
        Overload(
            (Tensor("input", PROBABILITY), Tensor("target", LABEL, role=Role.LABEL), ELEMENT_WEIGHT, REDUCTION),
            definition,
            stable,
            landmarks=lambda: (0.5, 0, 1, math.exp(LOG_FLOOR)),
        ),
    ),
    aliases=("binary_cross_entropy",),
)

# The floor is this operator's contract, so it is not the derivative of the forward op.
BCE_BACKWARD = backward(
    BCE,
    "binary_cross_entropy_backward",
    "grad_output self target weight reduction",
    definition=backward_definition,
    stable=backward_stable,
    landmarks=lambda: (0.5, 0, 1, VARIANCE_FLOOR, 1 - VARIANCE_FLOOR),
    # torch differentiates it by a formula for the unfloored gradient, and only for a double backward pass.
    order=0,
)
