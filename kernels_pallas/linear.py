"""The public `linear_cross_entropy`. Argument names and meaning follow `torch.nn.functional`, where it has them."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from . import linear_loss
from .arguments import Reduction, as_class_weight, as_constant, as_input, as_labels, as_smoothing, check_reduction
from .execution import Implementation, settings_for
from .linear_loss import LinearLoss
from .linear_sweeps import Batch, Sweeps
from .shares import from_labels


def _as_layer(input: Array, linear_weight: ArrayLike, linear_bias: ArrayLike | None) -> tuple[Array, Array | None]:
    weight, bias = jnp.asarray(linear_weight), None if linear_bias is None else jnp.asarray(linear_bias)
    if input.ndim == 0:
        raise ValueError("input has shape (); pass (..., D), with the features last")
    if weight.ndim != 2 or weight.shape[1] != input.shape[-1] or len(weight) == 0:
        raise ValueError(
            f"linear_weight has shape {weight.shape}; pass one row for each class, (C, {input.shape[-1]}) with C ≥ 1"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"linear_bias has shape {bias.shape}; pass one per class, {weight.shape[:1]}")
    for name, array in (("linear_weight", weight), ("linear_bias", bias)):
        if array is not None and array.dtype != input.dtype:
            raise TypeError(f"{name} has dtype {array.dtype}; cast it to the input's, {input.dtype}")
    return weight, bias


def _devices_along(vocabulary_axis: str | None) -> int:
    if vocabulary_axis is None:
        return 1
    try:
        return lax.axis_size(vocabulary_axis)
    except NameError:
        raise ValueError(
            f"vocabulary_axis={vocabulary_axis!r} is not an axis here; call this inside a jax.shard_map over that axis"
        ) from None


@functools.partial(jax.jit, static_argnames=["loss", "classes", "ignore_index", "reduction", "smoothing", "z_loss"])
def _reduced(
    input: Array,
    layer: tuple[Array, Array | None],
    target: Array,
    weight: Array | None,
    *,
    loss: LinearLoss,
    classes: int,
    ignore_index: int,
    reduction: Reduction,
    smoothing: float,
    z_loss: float,
) -> Array:
    shares, row_weight = from_labels(target.ravel(), classes, weight, ignore_index, smoothing)
    batch = Batch(input.reshape(target.size, input.shape[-1]), *layer, shares, z_loss * row_weight if z_loss else None)
    if reduction != "mean":
        return linear_loss.value(loss, batch, jnp.float32(1)).reshape(target.shape if reduction == "none" else ())
    # The mean of nothing is NaN, and its gradient is zero.
    counted = jnp.sum(row_weight)
    divisor = jnp.where(counted == 0, 1, counted)
    return jnp.where(counted == 0, jnp.nan, linear_loss.value(loss, batch, lax.stop_gradient(1 / divisor)) / divisor)


def linear_cross_entropy(
    input: ArrayLike,
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    memory_budget: int | None = None,
    vocabulary_axis: str | None = None,
    implementation: Implementation = "auto",
) -> Array:
    """The cross-entropy of the logits `input @ linear_weight.T + linear_bias`, which are made a chunk at a time.

    Args:
        input: The features of each token, of shape (..., D), in float16, bfloat16 or float32.
        linear_weight: One row for each class, of shape (C, D), in the input's dtype.
        target: The class index of each token, of shape (...). One that is out of range gives NaN.
        linear_bias: One for each class, in the input's dtype. −inf masks a class, unless there is a soft cap.
        weight: The weight of each class in the loss.
        ignore_index: A token with this target has no loss, and does not count in the mean.
        reduction: "mean", "sum", or "none" for the loss of each token.
        label_smoothing: The part of each label, from 0 to 1, that is spread over all classes.
        softcap: Replaces each logit x with softcap · tanh(x / softcap).
        z_loss: Adds z_loss · logsumexp(logits)² to each token's loss, times the weight of its label.
        memory_budget: The bytes that chunks and accumulators may take, beside the arguments and their gradients.
            The default has room for a float32 copy of the weight's gradient, which saves one matmul in four.
        vocabulary_axis: Inside `jax.shard_map`, the mesh axis over which the rows of `linear_weight` and
            `linear_bias` are split. `target` and `weight` still refer to the whole vocabulary.
        implementation: "auto", "kernel" or "xla"; see `execution_path`.

    Returns:
        The loss in float32: a scalar, or an array of the target's shape.
    """
    check_reduction(reduction)
    input, target = as_input(input), as_labels(target)
    layer = _as_layer(input, linear_weight, linear_bias)
    if target.shape != input.shape[:-1]:
        raise ValueError(f"target has shape {target.shape}; pass one class for each token, {input.shape[:-1]}")
    if softcap is not None and not 0 < (softcap := as_constant("softcap", softcap)) < math.inf:
        raise ValueError(f"softcap is {softcap}; pass a positive number, or None for no cap")
    if not 0 <= (z_loss := as_constant("z_loss", z_loss)) < math.inf:
        raise ValueError(f"z_loss is {z_loss}; pass a finite number of 0 or more")
    if memory_budget is not None:
        if not 0 < (budget := as_constant("memory_budget", memory_budget)) < math.inf:
            raise ValueError(f"memory_budget is {memory_budget}; pass a positive number of bytes, or None")
        memory_budget = int(budget)
    classes = len(layer[0]) * _devices_along(vocabulary_axis)
    # A GPU would otherwise round float32 operands to 11 bits. A caller who has chosen a precision keeps it.
    full_precision = input.dtype == jnp.float32 and jax.default_matmul_precision.value is None
    sweeps = Sweeps(
        settings_for(implementation), softcap, vocabulary_axis, lax.Precision.HIGHEST if full_precision else None
    )
    result: Array = _reduced(
        input,
        layer,
        target,
        as_class_weight(weight, classes),
        loss=LinearLoss(sweeps, reduction != "none", memory_budget),
        classes=classes,
        ignore_index=operator.index(ignore_index),
        reduction=reduction,
        smoothing=as_smoothing(label_smoothing),
        z_loss=z_loss,
    )
    return result
