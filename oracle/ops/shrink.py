"""The shrinkage activations."""

import math
from dataclasses import replace

from oracle.exact import Real, tanh
from oracle.lazy import jnp
from oracle.ops import stable
from oracle.ops.backward import backward
from oracle.ops.stable import Floats, hinge
from oracle.spec.domains import NON_NEGATIVE, REAL
from oracle.spec.op import Op, Option, Overload, Tensor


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
    (Overload((Tensor("input"), replace(LAMBD, domain=REAL)), hardshrink, stable_hardshrink, thresholds),),
    aliases=("hardshrink.default",),
)
HARDSHRINK_BACKWARD = backward(HARDSHRINK, "hardshrink_backward", "grad_out self lambd")


def softshrink(input: Real, lambd: Real) -> Real | int:
    """x - λ if x > λ, x + λ if x < -λ, else 0"""
    return input - lambd if input > lambd else input + lambd if input < -lambd else 0


def stable_softshrink(input: Floats, lambd: float) -> Floats:
    return hinge(input - lambd) - hinge(-input - lambd)


def tanhshrink(input: Real) -> Real:
    """x - tanh x"""
    return input - tanh(input)


def stable_tanhshrink(input: Floats) -> Floats:
    # Near 0, (x cosh x - sinh x) / cosh x, whose series has terms of one sign.
    small = jnp.abs(input) < 1
    x = jnp.where(small, input, 0)
    series = sum(2 * n * x ** (2 * n + 1) / float(math.factorial(2 * n + 1)) for n in range(10, 0, -1))
    return jnp.where(small, series / jnp.cosh(x), input - stable.tanh(input))


SOFTSHRINK = Op("softshrink", (Overload((Tensor("input"), LAMBD), softshrink, stable_softshrink, thresholds),))
SOFTSHRINK_BACKWARD = backward(SOFTSHRINK, "softshrink_backward", "grad_output self lambd")
TANHSHRINK = Op("tanhshrink", (Overload((Tensor("input"),), tanhshrink, stable_tanhshrink),))
