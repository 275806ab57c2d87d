"""ELU and its scaled forms."""

from dataclasses import replace

from oracle.exact import Real, exp
from oracle.lazy import jnp
from oracle.ops.backward import aten, backward
from oracle.ops.stable import Floats, expm1
from oracle.spec.domains import POSITIVE, REAL
from oracle.spec.op import Op, Option, Overload, Rule, Tensor, selector

INPUT = Tensor("input")
ALPHA = Option("alpha", 1.0, (2.0, 0.3, 0.0), REAL)
SELU_ALPHA, SELU_SCALE = 1.6732632423543772848170429916717, 1.0507009873554804934193349852946


def general(input: Real, alpha: Real | float, scale: Real | float, input_scale: Real | float) -> Real:
    """scale · (x if x > 0, else α (exp(input_scale · x) - 1))"""
    return scale * (input if input > 0 else alpha * (exp(input_scale * input) - 1))


def stable(input: Floats, alpha: float, scale: float, input_scale: float) -> Floats:
    return scale * jnp.where(input > 0, input, alpha * expm1(input_scale * jnp.where(input > 0, 0, input)))


def elu(input: Real, alpha: Real) -> Real:
    """x if x > 0, else α (exp(x) - 1)"""
    return general(input, alpha, 1, 1)


def celu(input: Real, alpha: Real) -> Real:
    """x if x > 0, else α (exp(x / α) - 1)"""
    return general(input, alpha, 1, 1 / alpha)


def selu(input: Real) -> Real:
    """1.0507… · (x if x > 0, else 1.6733… (exp(x) - 1))"""
    return general(input, SELU_ALPHA, SELU_SCALE, 1)


ELU = Op("elu", (Overload((INPUT, ALPHA), elu, lambda input, alpha: stable(input, alpha, 1, 1)),))
CELU = Op(
    "celu",
    (
        Overload(
            (INPUT, Option("alpha", 1.0, (2.0, 0.3), REAL)),
            celu,
            lambda input, alpha: stable(input, alpha, 1, 1 / alpha),
            rules=(Rule("alpha != 0", lambda alpha: alpha != 0, {"alpha": 0.0}),),
        ),
    ),
)
SELU = Op("selu", (Overload((INPUT,), selu, lambda input: stable(input, SELU_ALPHA, SELU_SCALE, 1)),))

SCALES = (Option("scale", 1.0, (1.5,), POSITIVE), Option("input_scale", 1.0, (0.5,), POSITIVE))
(_OF_INPUT,) = backward(
    Overload((INPUT, ALPHA, *SCALES), general, stable),
    "elu_backward",
    "grad_output alpha scale input_scale is_result self_or_result",
    input="self_or_result",
    extra=(selector("is_result", False),),
    label="from the input",
).overloads


def from_result(grad_output: Real, alpha: Real, scale: Real, input_scale: Real, self_or_result: Real) -> Real:
    return grad_output * (scale if self_or_result > 0 else input_scale * (self_or_result + alpha * scale))


def stable_from_result(
    grad_output: Floats, alpha: float, scale: float, input_scale: float, self_or_result: Floats
) -> Floats:
    return grad_output * jnp.where(self_or_result > 0, scale, input_scale * (self_or_result + alpha * scale))


_OF_RESULT = replace(
    _OF_INPUT,
    parameters=tuple(selector("is_result", True) if x.name == "is_result" else x for x in _OF_INPUT.parameters),
    definition=from_result,
    stable=stable_from_result,
    # The result has the input's sign only under a positive alpha.
    rules=(Rule("alpha >= 0 with is_result", lambda alpha: alpha >= 0, {"alpha": -0.5}),),
    label="from the result",
)
ELU_BACKWARD = aten("elu_backward", _OF_INPUT, _OF_RESULT)
