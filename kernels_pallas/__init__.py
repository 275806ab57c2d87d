"""Accurate losses for JAX, as Pallas GPU kernels with an equivalent plain-JAX path. See docs/kernels.md."""

from .classification import cross_entropy, cross_entropy_value_and_grad
from .execution import ExecutionPath, Settings, configured, execution_path
from .linear import linear_cross_entropy
from .pointwise import (
    bce,
    bce_value_and_grad,
    bce_with_logits,
    bce_with_logits_value_and_grad,
    hardshrink,
    hardshrink_value_and_grad,
)

__all__ = [
    "ExecutionPath",
    "Settings",
    "bce",
    "bce_value_and_grad",
    "bce_with_logits",
    "bce_with_logits_value_and_grad",
    "configured",
    "cross_entropy",
    "cross_entropy_value_and_grad",
    "execution_path",
    "hardshrink",
    "hardshrink_value_and_grad",
    "linear_cross_entropy",
]
