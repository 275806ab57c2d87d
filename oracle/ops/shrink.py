"""The shrinkage activations."""

from oracle.domains import NON_NEGATIVE
from oracle.exact import Real
from oracle.lazy import jnp
from oracle.ops.backward import backward
from oracle.ops.stable import Floats
from oracle.spec import Form, Op, Option, Tensor


def hardshrink(input: Real, lambd: Real) -> Real | int:
    """x if |x| > λ, else 0"""
    return input if abs(input) > lambd else 0


def stable_hardshrink(input: Floats, lambd: float) -> Floats:
    return jnp.where(jnp.abs(input) <= lambd, 0, input)


def thresholds(lambd: float) -> tuple[float, ...]:
    return (-lambd, lambd)


LAMBD = Option("lambd", 0.5, (2.0, 0.0, 0.3, 85.0), NON_NEGATIVE)

HARDSHRINK = Op(
    "hardshrink",
    (Form((Tensor("input"), LAMBD), hardshrink, stable_hardshrink, thresholds),),
    aliases=("hardshrink.default",),
)
HARDSHRINK_BACKWARD = backward(HARDSHRINK, "hardshrink_backward", "grad_out self lambd")
