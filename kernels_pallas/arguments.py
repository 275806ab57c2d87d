"""Checks on the public functions' arguments. They all run at trace time."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

Reduction = Literal["none", "mean", "sum"]

_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32)


def check_reduction(reduction: str) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"no reduction {reduction!r}; use 'none', 'mean' or 'sum'")


def as_input(input: ArrayLike) -> Array:
    array = jnp.asarray(input)
    if array.dtype not in _FLOATS:
        raise TypeError(f"input has dtype {array.dtype}; cast it to float16, bfloat16 or float32")
    return array


def as_factor(name: str, factor: ArrayLike, shape: tuple[int, ...]) -> Array:
    """A real array that broadcasts to `shape`, in a dtype that the kernels read."""
    array = jnp.asarray(factor)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} has dtype {array.dtype}; pass real numbers")
    sizes = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(own not in (1, wanted) for own, wanted in sizes):
        raise ValueError(f"{name} has shape {array.shape}; pass one that broadcasts to {shape}")
    return array if array.dtype in _FLOATS else array.astype(jnp.float32)


def as_constant(name: str, option: float) -> float:
    """Refuses a traced option, which would otherwise get a derivative of zero without a word."""
    if isinstance(option, jax.core.Tracer):
        raise TypeError(
            f"{name} is compiled into the kernel, so it cannot be traced or differentiated; "
            "pass a Python number, and mark it static under jax.jit"
        )
    return float(option)


def as_labels(target: ArrayLike) -> Array:
    """An array of class indices."""
    array = jnp.asarray(target)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"target has dtype {array.dtype}; pass integer class indices, not probabilities")
    return array


def as_class_weight(weight: ArrayLike | None, classes: int) -> Array | None:
    """One real number for each of `classes`, or None."""
    if weight is None:
        return None
    if (array := jnp.asarray(weight)).shape != (classes,):
        raise ValueError(f"weight has shape {array.shape}; pass one per class, ({classes},)")
    return as_factor("weight", array, (classes,))


def as_smoothing(label_smoothing: float) -> float:
    """A constant from 0 to 1."""
    if not 0 <= (number := as_constant("label_smoothing", label_smoothing)) <= 1:
        raise ValueError(f"label_smoothing is {number}; pass a number from 0 to 1")
    return number
