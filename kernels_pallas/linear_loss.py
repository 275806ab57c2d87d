"""Makes the sweeps of `linear_cross_entropy` differentiable.

The value and its reverse-mode gradients for the input, the weight and the bias come from the sweeps. Every other
derivative is that of the plain formula, which holds all the logits.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import derivatives, linear_plan
from .derivatives import add_up, linear_map, of_some, perturbed, tangent_of, vary_together
from .linear_sweeps import Batch, Saved, Sweeps, Trained
from .rows import IGNORED
from .softmax_loss import SoftmaxLoss

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class LinearLoss:
    """The float32 loss of a `Batch`: one for each token or, if `summed`, their sum."""

    sweeps: Sweeps
    summed: bool
    memory_budget: int | None

    def contract(self, losses: Array) -> Array:
        """From one loss per token to the value's shape."""
        return jnp.sum(losses) if self.summed else losses

    def plan(self, batch: Batch, trained: Trained) -> linear_plan.Plan:
        """The chunks for this batch and these gradients."""
        classes, features = batch.linear_weight.shape
        words = (classes * features if trained.linear_weight else 0) + (classes if trained.linear_bias else 0)
        return linear_plan.plan(
            len(batch.input),
            features,
            classes,
            batch.input.dtype.itemsize,
            budget=self.memory_budget,
            accumulator_bytes=4 * words if self.summed or not words else None,
        )

    def plain(self, batch: Batch) -> Array:
        """The same value from all the logits at once, in float32, for autodiff to differentiate."""
        sweeps, (input, linear_weight) = self.sweeps, (side.astype(jnp.float32) for side in batch[:2])
        logits = jnp.einsum("nd,cd->nc", input, linear_weight, precision=lax.Precision.HIGHEST)
        if batch.linear_bias is not None:
            logits += batch.linear_bias
        if sweeps.vocabulary_axis is not None:
            logits = lax.all_gather(logits, sweeps.vocabulary_axis, axis=1, tiled=True)
        logits = jnp.where(batch.shares.label[:, None] == IGNORED, 0, logits)
        if sweeps.softcap is not None:
            logits = sweeps.softcap * jnp.tanh(logits / sweeps.softcap)
        per_row = SoftmaxLoss(sweeps.settings, even=False).in_plain_jax()
        losses = derivatives.value(per_row, logits, *jax.tree.leaves(batch.shares))
        if batch.z_share is not None:
            losses += batch.z_share * jnp.square(jax.nn.logsumexp(logits, axis=1))
        return self.contract(losses)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _standing_for(plain: Callable[..., Result], result: Result, *args: Array) -> Result:
    """`result`, which equals `plain(*args)` but was computed another way, with the derivatives of the latter."""
    return result


@functools.partial(_standing_for.defjvp, symbolic_zeros=True)
def _standing_for_jvp(plain: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    return _standing_for(plain, *primals), tangent_of(plain, primals[1:], perturbed(tangents[1:]))


def _plain(loss: LinearLoss, tree: Any, *leaves: Array) -> Array:
    return loss.plain(tree.unflatten(leaves))


def _trained_tangent(
    loss: LinearLoss, batch: Batch, trained: Trained, saved: Saved, tangents: dict[int, Array]
) -> Array:
    """The value's derivative along tangents of the trained arguments, with the backward pass as its transpose."""
    (leaves, tree), (saved_leaves, saved_tree) = jax.tree.flatten(batch), jax.tree.flatten(saved)
    # The functions below outlive this trace, so they get its arrays as operands and close over none of them.
    plain, plan = functools.partial(_plain, loss, tree), loss.plan(batch, trained)
    positions, count = list(tangents), len(leaves)

    def forward(*operands: Array) -> Array:
        return tangent_of(plain, operands[len(positions) :][:count], dict(zip(positions, operands, strict=False)))

    def plain_gradients(cotangent: Array, *leaves: Array) -> list[Array]:
        _, pull_back = jax.vjp(of_some(plain, leaves, positions), *(leaves[index] for index in positions))
        return list(pull_back(cotangent))

    def backward(cotangent: Array, *operands: Array) -> list[Array]:
        total, *constants = lax.stop_gradient([cotangent, *operands])
        if (axis := loss.sweeps.vocabulary_axis) is not None:
            # Every device returns the whole loss, and each of those copies depends on this device's classes.
            total = lax.psum(total, axis)
        batch, saved = jax.tree.unflatten(tree, constants[:count]), jax.tree.unflatten(saved_tree, constants[count:])
        gradients = jax.tree.leaves(loss.sweeps.backward(batch, plan, trained, saved, total))
        return list(_standing_for(plain_gradients, gradients, cotangent, *operands[:count]))

    return linear_map(forward, backward, list(tangents.values()), [*leaves, *saved_leaves])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _value(loss: LinearLoss, tree: Any, likely_cotangent: Array, *leaves: Array) -> Array:
    batch = tree.unflatten(leaves)
    return loss.contract(loss.sweeps.forward(batch, loss.plan(batch, Trained()), Trained(), likely_cotangent)[0])


@functools.partial(_value.defjvp, symbolic_zeros=True)
def _value_jvp(loss: LinearLoss, tree: Any, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    leaves, moved = primals[1:], perturbed(tangents[1:])
    batch, plain = tree.unflatten(leaves), functools.partial(_plain, loss, tree)
    trainable = len(jax.tree.leaves(batch[:3]))
    trained = Trained(*(index in moved for index in range(trainable)))
    likely_cotangent, constant = lax.stop_gradient((primals[0], batch))
    losses, saved = loss.sweeps.forward(constant, loss.plan(batch, trained), trained, likely_cotangent)
    result = _standing_for(plain, loss.contract(losses), *leaves)

    terms = [tangent_of(plain, leaves, {index: tangent}) for index, tangent in moved.items() if index >= trainable]
    if any(trained):
        of_trained = {index: tangent for index, tangent in moved.items() if index < trainable}
        terms.append(_trained_tangent(loss, batch, trained, saved, of_trained))
    return result, add_up(terms, result)


def value(loss: LinearLoss, batch: Batch, likely_cotangent: Array) -> Array:
    """The loss of `batch`, differentiable in each of its real arrays. `likely_cotangent` only saves a rounding."""
    leaves, tree = jax.tree.flatten(batch)
    likely_cotangent, *leaves = vary_together(likely_cotangent, *leaves)
    # With no tokens or no features, there is nothing to cut into chunks.
    result = _value(loss, tree, likely_cotangent, *leaves) if batch.input.size else _plain(loss, tree, *leaves)
    axis = loss.sweeps.vocabulary_axis
    return result if axis is None else lax.pmean(result, axis)
