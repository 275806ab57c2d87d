"""ReLU and the other piecewise-linear activations. Each takes ATen's branch at its kinks."""

from oracle.exact import Real
from oracle.lazy import jnp
from oracle.ops.backward import backward
from oracle.ops.stable import Floats, hinge
from oracle.spec.domains import REAL
from oracle.spec.op import Op, Option, Overload, Rule, Tensor

INPUT = Tensor("input")


def relu(input: Real) -> Real | int:
    """max(x, 0)"""
    return input if input > 0 else 0


RELU = Op("relu", (Overload((INPUT,), relu, lambda input: hinge(input)),))


def leaky_relu(input: Real, negative_slope: Real) -> Real:
    """x if x > 0, else negative_slope · x"""
    return input if input > 0 else negative_slope * input


def stable_leaky_relu(input: Floats, negative_slope: float) -> Floats:
    return jnp.where(input > 0, input, negative_slope * input)


SLOPE = Option("negative_slope", 0.01, (0.25, 0.0, 3.0, -0.5), REAL)
LEAKY_RELU = Op("leaky_relu", (Overload((INPUT, SLOPE), leaky_relu, stable_leaky_relu),))
LEAKY_RELU_BACKWARD = backward(
    LEAKY_RELU,
    "leaky_relu_backward",
    "grad_output self negative_slope self_is_result",
    extra=(Option("self_is_result", False, (True,), required=True),),
    # The result has the input's sign only under a positive slope.
    rules=(
        Rule(
            "negative_slope >= 0 with self_is_result",
            lambda negative_slope, self_is_result: negative_slope >= 0 or not self_is_result,
            {"negative_slope": -0.5, "self_is_result": True},
        ),
    ),
)


def threshold(input: Real, threshold: Real, value: Real) -> Real:
    """x if x > threshold, else value"""
    return input if input > threshold else value


def stable_threshold(input: Floats, threshold: float, value: float) -> Floats:
    return jnp.where(input <= threshold, value, input)


THRESHOLD = Op(
    "threshold",
    (
        Overload(
            (
                INPUT,
                Option("threshold", 1.0, (0.0, -2.0, 0.3), REAL, required=True),
                Option("value", 0.0, (-3.0, 1.0, 0.1), REAL, required=True),
            ),
            threshold,
            stable_threshold,
            landmarks=lambda threshold: (threshold,),
        ),
    ),
)
THRESHOLD_BACKWARD = backward(THRESHOLD, "threshold_backward", "grad_output self threshold")


def hardtanh(input: Real, min_val: Real | int, max_val: Real | int) -> Real | int:
    """x clamped to [min_val, max_val]"""
    return min_val if input <= min_val else max_val if input >= max_val else input


def stable_hardtanh(input: Floats, min_val: float, max_val: float) -> Floats:
    return jnp.where(input <= min_val, min_val, jnp.where(input >= max_val, max_val, input))


HARDTANH = Op(
    "hardtanh",
    (
        Overload(
            (INPUT, Option("min_val", -1.0, (0.0, -0.3, -50.0, 0.25), REAL), Option("max_val", 1.0, (6.0, 0.7), REAL)),
            hardtanh,
            stable_hardtanh,
            landmarks=lambda min_val, max_val: (min_val, max_val),
            rules=(Rule("min_val <= max_val", lambda min_val, max_val: min_val <= max_val, {"min_val": 7.0}),),
        ),
    ),
    ("hard_tanh",),
)
HARDTANH_BACKWARD = backward(HARDTANH, "hardtanh_backward", "grad_output self min_val max_val")


def relu6(input: Real) -> Real | int:
    """x clamped to [0, 6]"""
    return hardtanh(input, 0, 6)


RELU6 = Op("relu6", (Overload((INPUT,), relu6, lambda input: stable_hardtanh(input, 0, 6), lambda: (6,)),))


def hardsigmoid(input: Real) -> Real | float:
    """relu6(x + 3) / 6"""
    # In this form the comparisons round, as they do in the many kernels that use it.
    return hardtanh(input / 6 + 0.5, 0, 1)


def stable_hardsigmoid(input: Floats) -> Floats:
    return stable_hardtanh(input + 3, 0, 6) / 6


def hardswish(input: Real) -> Real:
    """x · relu6(x + 3) / 6"""
    return input * hardsigmoid(input)


HARDSIGMOID = Op(
    "hardsigmoid", (Overload((INPUT,), hardsigmoid, stable_hardsigmoid, lambda: (-3, 3)),), ("hard_sigmoid",)
)
HARDSIGMOID_BACKWARD = backward(HARDSIGMOID, "hardsigmoid_backward", "grad_output self")
HARDSWISH = Op(
    "hardswish",
    (Overload((INPUT,), hardswish, lambda input: input * stable_hardsigmoid(input), lambda: (-3, 3)),),
    ("hard_swish", "hard_silu"),
)
HARDSWISH_BACKWARD = backward(HARDSWISH, "hardswish_backward", "grad_output self")
