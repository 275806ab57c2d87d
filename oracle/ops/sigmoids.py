"""The sigmoid and its relatives."""

from typing import Any

import numpy as np

from oracle import exact
from oracle.exact import Real, either, exp, log, maximum, minimum
from oracle.lazy import jnp
from oracle.ops import stable
from oracle.ops.backward import aten, backward, of_output
from oracle.ops.stable import Floats
from oracle.spec.domains import POSITIVE, PROBABILITY, REAL, Interval
from oracle.spec.op import Op, Option, Overload, Tensor

INPUT = Tensor("input")


def sigmoid(input: Real) -> Real:
    """σ(x) = 1 / (1 + exp(-x))"""
    return exact.sigmoid(input)


def sigmoid_backward(grad_output: Any, output: Any) -> Any:
    """grad_output · y (1 - y)"""
    return grad_output * output * (1 - output)


SIGMOID = Op("sigmoid", (Overload((INPUT,), sigmoid, lambda input: stable.sigmoid(input)),), ("expit",))
SIGMOID_BACKWARD = aten(
    "sigmoid_backward", of_output(Tensor("output", PROBABILITY), sigmoid_backward, sigmoid_backward)
)


def tanh(input: Real) -> Real:
    """tanh x"""
    return exact.tanh(input)


def tanh_backward(grad_output: Any, output: Any) -> Any:
    """grad_output · (1 - y) (1 + y)"""
    return grad_output * (1 - output) * (1 + output)


TANH = Op("tanh", (Overload((INPUT,), tanh, lambda input: stable.tanh(input)),))
TANH_BACKWARD = aten("tanh_backward", of_output(Tensor("output", Interval(-1, 1)), tanh_backward, tanh_backward))


def logsigmoid(input: Real) -> Real:
    """log σ(x)"""
    return log(exact.sigmoid(input))


LOGSIGMOID = Op(
    "logsigmoid", (Overload((INPUT,), logsigmoid, lambda input: -stable.softplus(-input)),), ("log_sigmoid",)
)
LOGSIGMOID_BACKWARD = backward(
    LOGSIGMOID,
    "log_sigmoid_backward",
    "grad_output self buffer",
    extra=(Tensor("buffer", PROBABILITY, derived=lambda self: np.exp(-np.abs(self))),),
    # The buffer moves with the input, and autograd does not know it.
    order=0,
)


def softplus(input: Real, beta: Real, threshold: Real) -> Real:
    """log(1 + exp(βx)) / β, or x where βx > threshold

    From the default threshold up, the cut-off is only a numerical device, so going without it is a convention.
    """
    smooth = log(1 + exp(beta * input)) / beta
    if beta * input > threshold:
        return either(input, smooth) if threshold >= 20 else input
    return smooth


def stable_softplus(input: Floats, beta: float, threshold: float) -> Floats:
    return jnp.where(beta * input > threshold, input, stable.softplus(beta * input) / beta)


SOFTPLUS = Op(
    "softplus",
    (
        Overload(
            (INPUT, Option("beta", 1.0, (2.0, 0.1, 50.0), POSITIVE), Option("threshold", 20.0, (5.0, 1.0), REAL)),
            softplus,
            stable_softplus,
            landmarks=lambda beta, threshold: (threshold / beta,),
        ),
    ),
)
SOFTPLUS_BACKWARD = backward(SOFTPLUS, "softplus_backward", "grad_output self beta threshold")


def softsign(input: Real) -> Real:
    """x / (1 + |x|)"""
    return input / (1 + abs(input))


def stable_softsign(input: Floats) -> Floats:
    # Far out, the quotient rule subtracts two nearly equal terms, and 1 - 1 / (1 + |x|) does not.
    size = stable.magnitude(input)
    return jnp.where(size < 1, input / (1 + size), jnp.where(input < 0, -1, 1) * (1 - 1 / (1 + size)))


SOFTSIGN = Op("softsign", (Overload((INPUT,), softsign, stable_softsign),), ("soft_sign",))


def logit(input: Real, eps: Real | None) -> Real:
    """log(p / (1 - p)), with p clamped to [eps, 1 - eps] if eps is given"""
    p = input if eps is None else minimum(1 - eps, maximum(eps, input))
    return log(p) - log(1 - p)


def stable_logit(input: Floats, eps: float | None) -> Floats:
    p = input if eps is None else jnp.where(input < eps, eps, jnp.where(input > 1 - eps, 1 - eps, input))
    # Around 1/2 the two logs cancel, while 2p - 1 is exact.
    middle = jnp.abs(p - 0.5) < 0.25
    return jnp.where(middle, 2 * jnp.arctanh(jnp.where(middle, 2 * p - 1, 0)), jnp.log(p) - jnp.log1p(-p))


LOGIT = Op(
    "logit",
    (
        Overload(
            (Tensor("input", PROBABILITY), Option("eps", None, (0.25, 2.0**-7, 2.0**-20), Interval(0, 0.5))),
            logit,
            stable_logit,
            landmarks=lambda eps: (0.5, 0, 1) if eps is None else (eps, 1 - eps),
        ),
    ),
)
LOGIT_BACKWARD = backward(LOGIT, "logit_backward", "grad_output self eps")
