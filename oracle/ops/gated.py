"""Activations that multiply their input by a gate."""

import math

import numpy as np

from oracle.exact import Real, erfc, exp, log, pi, sigmoid, sqrt, tanh
from oracle.lazy import jax, jnp
from oracle.ops import stable
from oracle.ops.backward import backward
from oracle.ops.stable import Floats
from oracle.spec.dtypes import Array
from oracle.spec.op import Op, Option, Overload, Tensor, along_dim, product_gain, selector

INPUT = Tensor("input")
CUBIC = 0.044715


def cubic_scale(order: int, size: Array) -> Array:
    """A gate of a cubic saturates by x = 8, and each derivative brings down the cubic's slope."""
    return np.clip(size / 2, 1, 4) ** (2 * order - 1) if order else np.maximum(1, size)


def gelu(input: Real) -> Real:
    """x Φ(x); with approximate="tanh", x (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2"""
    return input * erfc(-input / sqrt(2)) / 2


def stable_gelu(input: Floats) -> Floats:
    return input * jax.scipy.special.erfc(-input / math.sqrt(2)) / 2


def gate_scale(order: int, size: Array) -> Array:
    return product_gain(size) ** order if order else np.maximum(1, size)


def tanh_gelu(input: Real) -> Real:
    """x (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2"""
    return input * (1 + tanh(sqrt(2 / pi()) * (input + CUBIC * input**3))) / 2


def stable_tanh_gelu(input: Floats) -> Floats:
    # (1 + tanh u) / 2 = σ(2u). The gate is exactly 0 or 1 long before the cube can overflow.
    x = jnp.clip(input, -100, 100)
    return input * stable.sigmoid(2 * math.sqrt(2 / math.pi) * (x + CUBIC * x**3))


GELU = Op(
    "gelu",
    (
        Overload((INPUT, selector("approximate", "none", default=True)), gelu, stable_gelu, label="exact"),
        Overload(
            (INPUT, selector("approximate", "tanh")), tanh_gelu, stable_tanh_gelu, scale=cubic_scale, label="tanh"
        ),
    ),
)
GELU_BACKWARD = backward(GELU, "gelu_backward", "grad_output self approximate")


def silu(input: Real) -> Real:
    """x σ(x)"""
    return input * sigmoid(input)


SILU = Op(
    "silu", (Overload((INPUT,), silu, lambda input: input * stable.sigmoid(input), scale=gate_scale),), ("swish",)
)
SILU_BACKWARD = backward(SILU, "silu_backward", "grad_output self")


def mish(input: Real) -> Real:
    """x tanh(log(1 + exp x))"""
    return input * tanh(log(1 + exp(input)))


MISH = Op(
    "mish", (Overload((INPUT,), mish, lambda input: input * stable.tanh(stable.softplus(input)), scale=gate_scale),)
)
MISH_BACKWARD = backward(MISH, "mish_backward", "grad_output self")


def glu(input: Real) -> Real:
    """a σ(b), where a and b are the two halves of the input along dim"""
    half = len(input) // 2
    return input[:half] * sigmoid(input[half:])


def stable_glu(input: Floats) -> Floats:
    a, b = jnp.split(input, 2, axis=-1)
    return a * stable.sigmoid(b)


GLU = Op(
    "glu",
    (
        Overload(
            (Tensor("input", core="C", axes=along_dim), Option("dim", -1, (0, 1, -2))),
            glu,
            stable_glu,
            scale=lambda input: np.maximum(1, np.abs(input[:, : input.shape[1] // 2]).max(axis=1)),
            output="H",
            sizes=lambda width: {"C": width + width % 2, "H": (width + 1) // 2},
        ),
    ),
)
GLU_BACKWARD = backward(GLU, "glu_backward", "grad_output self dim")
