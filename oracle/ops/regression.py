"""Losses of the difference d = input - target."""

import math
from dataclasses import replace
from typing import Any

from oracle.exact import Real, cosh, log
from oracle.lazy import jnp
from oracle.ops.backward import backward
from oracle.ops.stable import Floats, magnitude, softplus
from oracle.spec.domains import NON_NEGATIVE, POSITIVE
from oracle.spec.op import ELEMENT_WEIGHT, REDUCTION, Batching, Op, Option, Overload, Role, Tensor

PAIR = (Tensor("input", relative_to="target"), Tensor("target", batching=Batching.USUALLY_FULL, role=Role.LABEL))
WEIGHT = replace(ELEMENT_WEIGHT, batching=Batching.FULL)


def total_weight(reduction: str, count: int, weight: Any) -> Any:
    """A weighted mean divides by the sum of the weights here, and by the count in huber_loss."""
    return 1 if reduction != "mean" else count if weight is None else weight.sum()


def l1(input: Real, target: Real) -> Real:
    """|d|"""
    return abs(input - target)


def squared(input: Any, target: Any) -> Any:
    """d²"""
    return (input - target) ** 2


def stable_l1(input: Floats, target: Floats) -> Floats:
    return jnp.sign(input - target) * (input - target)


L1 = Op("l1_loss", (Overload((*PAIR, REDUCTION, WEIGHT), l1, stable_l1, divisor=total_weight),))
MSE = Op(
    "mse_loss", (Overload((*PAIR, REDUCTION, WEIGHT), squared, squared, divisor=total_weight),), ("squared_error",)
)
MSE_BACKWARD = backward(MSE, "mse_loss_backward", "grad_output self target reduction")


def huber(input: Real, target: Real, delta: Real) -> Real:
    """d² / 2 if |d| < δ, else δ (|d| - δ / 2)"""
    size = abs(input - target)
    return size**2 / 2 if size < delta else delta * (size - delta / 2)


def stable_huber(input: Floats, target: Floats, delta: float) -> Floats:
    size = magnitude(input - target)
    return jnp.where(size < delta, jnp.minimum(size, 2 * delta) ** 2 / 2, delta * (size - delta / 2))


HUBER = Op(
    "huber_loss",
    (
        Overload(
            (*PAIR, REDUCTION, Option("delta", 1.0, (2.0, 0.3, 50.0), POSITIVE), WEIGHT),
            huber,
            stable_huber,
            landmarks=lambda delta: (-delta, delta),
        ),
    ),
)
HUBER_BACKWARD = backward(HUBER, "huber_loss_backward", "grad_output self target reduction delta")


def smooth_l1(input: Real, target: Real, beta: Real) -> Real:
    """d² / 2β if |d| < β, else |d| - β / 2"""
    size = abs(input - target)
    return size**2 / (2 * beta) if size < beta else size - beta / 2


def stable_smooth_l1(input: Floats, target: Floats, beta: float) -> Floats:
    return stable_huber(input, target, beta) / beta if beta else stable_l1(input, target)


BETA = Option("beta", 1.0, (2.0, 0.0, 0.3, 50.0, 1e-3), NON_NEGATIVE)
SMOOTH_L1 = Op(
    "smooth_l1_loss",
    (Overload((*PAIR, REDUCTION, BETA), smooth_l1, stable_smooth_l1, landmarks=lambda beta: (-beta, beta)),),
)
SMOOTH_L1_BACKWARD = backward(
    SMOOTH_L1,
    "smooth_l1_loss_backward",
    "grad_output self target reduction beta",
    # torch hands beta = 0 to l1_loss, so this op never sees it.
    extra=(Option("beta", 1.0, (2.0, 0.3, 50.0), POSITIVE, required=True),),
)


def log_cosh(input: Real, target: Real) -> Real:
    """log cosh d"""
    return log(cosh(input - target))


def stable_log_cosh(input: Floats, target: Floats) -> Floats:
    size = magnitude(input - target)
    near = jnp.log1p(2 * jnp.sinh(jnp.where(size < 1, size, 0) / 2) ** 2)
    return jnp.where(size < 1, near, size + softplus(-2 * size) - math.log(2))


LOG_COSH = Op("log_cosh", (Overload((*PAIR, REDUCTION), log_cosh, stable_log_cosh),))
