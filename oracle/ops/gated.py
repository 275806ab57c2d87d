"""Activations that multiply their input by a gate."""

import math
from dataclasses import replace

from oracle.exact import Real, erfc, exp, log, pi, sigmoid, sqrt, tanh
from oracle.lazy import jax, jnp
from oracle.ops import stable
from oracle.ops.backward import backward
from oracle.ops.stable import Floats
from oracle.spec.op import Op, Option, Overload, Tensor, along_dim, selector

INPUT = Tensor("input")
CUBIC = 0.044715


def gelu(input: Real) -> Real:
    """x Φ(x); with approximate="tanh", x (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2"""
    return input * erfc(-input / sqrt(2)) / 2


def stable_gelu(input: Floats) -> Floats:
    return input * jax.scipy.special.erfc(-input / math.sqrt(2)) / 2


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
        Overload((INPUT, selector("approximate", "tanh")), tanh_gelu, stable_tanh_gelu, label="tanh"),
    ),
)
GELU_BACKWARD = backward(GELU, "gelu_backward", "grad_output self approximate")


def silu(input: Real) -> Real:
    """x σ(x)"""
    return input * sigmoid(input)


SILU = Op("silu", (Overload((INPUT,), silu, lambda input: input * stable.sigmoid(input)),), ("swish",))
SILU_BACKWARD = backward(SILU, "silu_backward", "grad_output self")


def mish(input: Real) -> Real:
    """x tanh(log(1 + exp x))"""
    return input * tanh(log(1 + exp(input)))


MISH = Op("mish", (Overload((INPUT,), mish, lambda input: input * stable.tanh(stable.softplus(input))),))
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
            output="H",
            sizes=lambda width: {"C": width + width % 2, "H": (width + 1) // 2},
        ),
    ),
)
GLU_BACKWARD = backward(GLU, "glu_backward", "grad_output self dim")


def swiglu(gate: Real, up: Real) -> Real:
    """silu(gate) · up"""
    return silu(gate) * up


def geglu(gate: Real, up: Real) -> Real:
    """gelu(gate, approximate) · up"""
    return gelu(gate) * up


PROJECTIONS = (Tensor("gate", synonyms=("g_proj", "gate_proj")), Tensor("up", synonyms=("up_proj", "value")))
_SWIGLU = Overload(
    PROJECTIONS,
    swiglu,
    lambda gate, up: gate * stable.sigmoid(gate) * up,
    # The two projections stay independent all through training.
    workload=lambda sampler, regime, count, drawn: {},
)
SWIGLU = Op("swiglu", (_SWIGLU,), ("silu_mul", "silu_and_mul"))
GEGLU = Op(
    "geglu",
    (
        replace(
            _SWIGLU,
            parameters=(*PROJECTIONS, selector("approximate", "none", default=True)),
            definition=geglu,
            stable=lambda gate, up: stable_gelu(gate) * up,
            label="exact",
        ),
        replace(
            _SWIGLU,
            parameters=(*PROJECTIONS, selector("approximate", "tanh")),
            definition=lambda gate, up: tanh_gelu(gate) * up,
            stable=lambda gate, up: stable_tanh_gelu(gate) * up,
            label="tanh",
        ),
    ),
    ("gelu_mul", "gelu_and_mul"),
)
