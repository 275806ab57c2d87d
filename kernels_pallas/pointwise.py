"""The public pointwise functions. Argument names, defaults and meaning follow `torch.nn.functional`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from . import derivatives, one_pass
from .arguments import Reduction, as_constant, as_factor, as_input, check_reduction
from .execution import Implementation, settings_for
from .formulas import Bce, BceWithLogits, Formula, Hardshrink
from .pointwise_loss import PointwiseLoss


@functools.partial(jax.tree_util.register_dataclass, data_fields=["args"], meta_fields=["loss", "reduction"])
@dataclasses.dataclass(frozen=True)
class _Call:
    """Checked arguments. It is a pytree, so that a call outside `jax.jit` is compiled once per shape."""

    loss: PointwiseLoss
    reduction: Reduction
    args: tuple[Array, ...]

    def _averaged(self, total: Array) -> Array:
        return total / np.float32(self.args[0].size) if self.reduction == "mean" else total

    @jax.jit
    def value(self) -> Array:
        return self._averaged(derivatives.value(self.loss, *self.args)).astype(self.args[0].dtype)

    @functools.partial(jax.jit, static_argnames="overwrite")
    def value_and_grad(self, cotangent: ArrayLike, overwrite: bool) -> tuple[Array, Array]:
        input = self.args[0]
        cotangent = as_factor("cotangent", cotangent, input.shape if self.reduction == "none" else ())
        if self.reduction == "mean":
            cotangent = self._averaged(cotangent.astype(jnp.float32))
        total, gradient = derivatives.value_and_gradient(self.loss, cotangent, *self.args, overwrite=overwrite)
        return self._averaged(total).astype(input.dtype), gradient


def _call(
    formula: Formula,
    reduction: Reduction,
    implementation: Implementation,
    input: Array,
    **factors: ArrayLike | None,
) -> _Call:
    """`factors` are the weight and then the formula's parameters. One that is missing is 1."""
    check_reduction(reduction)
    others = (as_factor(name, 1.0 if factor is None else factor, input.shape) for name, factor in factors.items())
    return _Call(PointwiseLoss(settings_for(implementation), formula, reduction != "none"), reduction, (input, *others))


def _binary_call(
    formula: Formula,
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None,
    reduction: Reduction,
    implementation: Implementation,
    **extra: ArrayLike | None,
) -> _Call:
    input, target = as_input(input), jnp.asarray(target)
    if target.shape != input.shape:
        raise ValueError(f"target has shape {target.shape}; give it the input's shape, {input.shape}")
    return _call(formula, reduction, implementation, input, weight=weight, target=target, **extra)


def _hardshrink_call(input: ArrayLike, lambd: float, implementation: Implementation) -> _Call:
    input = as_input(input)
    # As in torch, the threshold is compared in the input's dtype.
    with np.errstate(over="ignore"):
        threshold = float(np.asarray(as_constant("lambd", lambd)).astype(input.dtype))
    return _call(Hardshrink(threshold), "none", implementation, input, weight=None)


def bce_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    pos_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    implementation: Implementation = "auto",
) -> Array:
    """−weight · [pos_weight · target · log σ(input) + (1 − target) · log σ(−input)]"""
    call = _binary_call(BceWithLogits(), input, target, weight, reduction, implementation, pos_weight=pos_weight)
    return one_pass.value(call)


def bce_with_logits_value_and_grad(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    pos_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    implementation: Implementation = "auto",
    cotangent: ArrayLike = 1.0,
    overwrite_input: bool = False,
) -> tuple[Array, Array]:
    """`bce_with_logits`, and the gradient of `sum(cotangent * loss)` for the input, in one pass."""
    call = _binary_call(BceWithLogits(), input, target, weight, reduction, implementation, pos_weight=pos_weight)
    result: tuple[Array, Array] = call.value_and_grad(cotangent, overwrite=overwrite_input)
    return result


def bce(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    reduction: Reduction = "mean",
    implementation: Implementation = "auto",
) -> Array:
    """−weight · [target · log(input) + (1 − target) · log(1 − input)], with each log clamped at −100."""
    return one_pass.value(_binary_call(Bce(), input, target, weight, reduction, implementation))


def bce_value_and_grad(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    reduction: Reduction = "mean",
    implementation: Implementation = "auto",
    cotangent: ArrayLike = 1.0,
    overwrite_input: bool = False,
) -> tuple[Array, Array]:
    """`bce`, and the gradient of `sum(cotangent * loss)` for the input, in one pass."""
    call = _binary_call(Bce(), input, target, weight, reduction, implementation)
    result: tuple[Array, Array] = call.value_and_grad(cotangent, overwrite=overwrite_input)
    return result


def hardshrink(input: ArrayLike, lambd: float = 0.5, *, implementation: Implementation = "auto") -> Array:
    """0 where |input| ≤ lambd, and the input elsewhere."""
    result: Array = _hardshrink_call(input, lambd, implementation).value()
    return result


def hardshrink_value_and_grad(
    input: ArrayLike,
    lambd: float = 0.5,
    *,
    implementation: Implementation = "auto",
    cotangent: ArrayLike = 1.0,
    overwrite_input: bool = False,
) -> tuple[Array, Array]:
    """`hardshrink`, and the gradient of `sum(cotangent * result)` for the input, in one pass."""
    call = _hardshrink_call(input, lambd, implementation)
    result: tuple[Array, Array] = call.value_and_grad(cotangent, overwrite=overwrite_input)
    return result
