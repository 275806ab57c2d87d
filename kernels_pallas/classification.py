"""The public cross-entropy functions. Argument names, defaults and meaning follow `torch.nn.functional`."""

import dataclasses
import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from . import derivatives, one_pass
from .arguments import Reduction, as_class_weight, as_factor, as_input, as_labels, as_smoothing, check_reduction
from .execution import Implementation, settings_for
from .shares import from_labels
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
        shares, row_weight = from_labels(
            self.target.ravel(), classes, self.weight, self.ignore_index, self.label_smoothing
        )
        args = [logits, *jax.tree.leaves(shares)]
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
    input, target = as_input(input), as_labels(target)
    axis = _class_axis(input)
    if input.ndim == 0 or input.shape[axis] == 0:
        raise ValueError(f"input has shape {input.shape}; pass (C,), (N, C) or (N, C, d1, ...) with C ≥ 1")
    if target.shape != (expected := input.shape[:axis] + input.shape[axis + 1 :]):
        raise ValueError(
            f"target has shape {target.shape}; for an input of shape {input.shape}, "
            f"whose classes lie along axis {axis}, pass shape {expected}"
        )
    weight, label_smoothing = as_class_weight(weight, input.shape[axis]), as_smoothing(label_smoothing)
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
    return one_pass.value(_call(input, target, weight, ignore_index, reduction, label_smoothing, implementation))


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
