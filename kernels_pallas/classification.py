"""The public cross-entropy functions. Argument names, defaults and meaning follow `torch.nn.functional`."""

import dataclasses
import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from . import derivatives
from .arguments import Reduction, as_constant, as_factor, as_input, check_reduction
from .execution import Implementation, settings_for
from .softmax import IGNORED
from .softmax_loss import SoftmaxLoss


def _class_axis(input: Array) -> int:
    return min(1, input.ndim - 1)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["input", "target", "weight"],
    meta_fields=["loss", "ignore_index", "reduction", "label_smoothing"],
)
@dataclasses.dataclass(frozen=True)
class _Call:
    """Checked arguments. It is a pytree, so that a call outside `jax.jit` is compiled once per shape."""

    input: Array
    target: Array
    weight: Array | None
    loss: SoftmaxLoss
    ignore_index: int
    reduction: Reduction
    label_smoothing: float

    def _rows(self) -> tuple[list[Array], Array]:
        """The arguments of the loss per row, and the divisor of its sum."""
        classes = self.input.shape[_class_axis(self.input)]
        logits = jnp.moveaxis(self.input, _class_axis(self.input), -1).reshape(math.prod(self.target.shape), classes)
        # Labels are judged before they are narrowed, so that 2^32 does not pass for 0.
        target = self.target.ravel()
        limits = jnp.iinfo(target.dtype)
        representable = limits.min <= self.ignore_index <= limits.max
        ignored = target == target.dtype.type(self.ignore_index) if representable else jnp.zeros(target.shape, bool)
        counted = (target >= 0) & (target <= min(classes - 1, limits.max)) & ~ignored
        label = jnp.where(counted, target, 0).astype(jnp.int32)

        weight = jnp.ones(1, jnp.float32) if self.weight is None else self.weight.astype(jnp.float32)
        row_weight = jnp.where(counted, weight[0] if self.weight is None else weight[label], 0)
        # A label out of range reads class 0, and its NaN share spoils that row alone.
        label_share = jnp.where(counted | ignored, (1 - self.label_smoothing) * row_weight, jnp.nan)
        args = [logits, jnp.where(ignored, IGNORED, label), label_share]
        if self.label_smoothing:
            args.append(self.label_smoothing / classes * weight)
        return args, jnp.sum(row_weight) if self.reduction == "mean" else jnp.float32(1)

    def _reduced(self, losses: Array, divisor: Array) -> Array:
        result = losses.reshape(self.target.shape) if self.reduction == "none" else jnp.sum(losses) / divisor
        return result.astype(self.input.dtype)

    @jax.jit
    def value(self) -> Array:
        args, divisor = self._rows()
        return self._reduced(derivatives.value(self.loss, *args), divisor)

    @functools.partial(jax.jit, static_argnames="overwrite")
    def value_and_grad(self, cotangent: ArrayLike, overwrite: bool) -> tuple[Array, Array]:
        args, divisor = self._rows()
        cotangent = as_factor("cotangent", cotangent, self.target.shape if self.reduction == "none" else ())
        per_row = jnp.broadcast_to(cotangent.astype(jnp.float32) / divisor, self.target.shape).ravel()
        losses, gradient = derivatives.value_and_gradient(self.loss, per_row, *args, overwrite=overwrite)
        gradient = gradient.reshape(*self.target.shape, gradient.shape[1])
        return self._reduced(losses, divisor), jnp.moveaxis(gradient, -1, _class_axis(self.input))


def _call(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None,
    ignore_index: int,
    reduction: Reduction,
    label_smoothing: float,
    implementation: Implementation,
) -> _Call:
    check_reduction(reduction)
    input, target = as_input(input), jnp.asarray(target)
    axis = _class_axis(input)
    if input.ndim == 0 or input.shape[axis] == 0:
        raise ValueError(f"input has shape {input.shape}; pass (C,), (N, C) or (N, C, d1, ...) with C ≥ 1")
    if not jnp.issubdtype(target.dtype, jnp.integer):
        raise TypeError(f"target has dtype {target.dtype}; pass integer class indices, not probabilities")
    if target.shape != (expected := input.shape[:axis] + input.shape[axis + 1 :]):
        raise ValueError(
            f"target has shape {target.shape}; for an input of shape {input.shape}, "
            f"whose classes lie along axis {axis}, pass shape {expected}"
        )
    if weight is not None:
        if jnp.shape(weight := jnp.asarray(weight)) != (input.shape[axis],):
            raise ValueError(f"weight has shape {jnp.shape(weight)}; pass one per class, ({input.shape[axis]},)")
        weight = as_factor("weight", weight, (input.shape[axis],))
    if not 0 <= (label_smoothing := as_constant("label_smoothing", label_smoothing)) <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}; pass a number from 0 to 1")
    loss = SoftmaxLoss(settings_for(implementation), even=label_smoothing == 1 and weight is None)
    return _Call(input, target, weight, loss, operator.index(ignore_index), reduction, label_smoothing)


def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    implementation: Implementation = "auto",
) -> Array:
    """−weight[target] · log softmax(input)[target], for logits of shape (C,), (N, C) or (N, C, d1, ...).

    A logit of −inf masks its class. A label that is out of range gives NaN for its row.
    """
    result: Array = _call(input, target, weight, ignore_index, reduction, label_smoothing, implementation).value()
    return result


def cross_entropy_value_and_grad(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    implementation: Implementation = "auto",
    cotangent: ArrayLike = 1.0,
    overwrite_input: bool = False,
) -> tuple[Array, Array]:
    """`cross_entropy`, and the gradient of `sum(cotangent * loss)` for the input, in one pass."""
    call = _call(input, target, weight, ignore_index, reduction, label_smoothing, implementation)
    result: tuple[Array, Array] = call.value_and_grad(cotangent, overwrite=overwrite_input)
    return result
