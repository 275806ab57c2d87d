"""A formula as a differentiable loss: its plain-JAX path, its derivatives and its batching."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import derivatives, pointwise_kernel
from .derivatives import Evaluation
from .execution import ExecutionPath
from .formulas import Formula


def _widened(*arrays: Array) -> list[Array]:
    return jnp.broadcast_arrays(*(array.astype(jnp.float32) for array in arrays))


@dataclasses.dataclass(frozen=True)
class PointwiseLoss(derivatives.Loss):
    """weight · formula(input, *parameters), of the arguments `(input, weight, *parameters)`.

    The value has the input's shape and dtype or, if `summed`, is a float32 scalar.
    """

    formula: Formula
    summed: bool

    def evaluate(
        self, cotangent: Array | None, args: Sequence[Array], *, value: bool, overwrite: bool = False
    ) -> Evaluation:
        if self.settings.path is ExecutionPath.XLA or args[0].size == 0:
            return self._evaluate_plainly(cotangent, args, value)

        @jax.custom_batching.custom_vmap
        def kernel(cotangent: Array | None, args: Sequence[Array]) -> Evaluation:
            return pointwise_kernel.run(
                self.formula,
                cotangent,
                args,
                value=value,
                summed=self.summed,
                overwrite=overwrite,
                settings=self.settings,
            )

        @kernel.def_vmap
        def batched(size: int, mapped: Any, *operands: Any) -> tuple[Evaluation, Any]:
            result = self._evaluate_batch(size, args[0].shape, mapped, operands, value)
            return result, jax.tree.map(lambda _: True, result)

        result: Evaluation = kernel(cotangent, tuple(args))
        return result

    def _evaluate_plainly(self, cotangent: Array | None, args: Sequence[Array], value: bool) -> Evaluation:
        dtype = args[0].dtype
        x, weight, *parameters = _widened(*args)
        losses = self.contract(self.formula.value(weight, x, *parameters)) if value else None
        return Evaluation(
            losses if losses is None or self.summed else losses.astype(dtype),
            None if cotangent is None else self.smooth_gradient(cotangent, *args).astype(dtype),
        )

    def _evaluate_batch(self, size: int, shape: tuple[int, ...], mapped: Any, operands: Any, value: bool) -> Evaluation:
        """A batch is one larger array, so that small examples do not each take a block."""

        def aligned(operand: Array, is_mapped: bool) -> Array:
            return jnp.expand_dims(operand, range(1, len(shape) + 2 - operand.ndim)) if is_mapped else operand

        cotangent, (input, *others) = jax.tree.map(aligned, operands, tuple(mapped))
        dtype = input.dtype
        # The terms of a sum must reach it in float32.
        summing = value and self.summed
        input = jnp.broadcast_to(input.astype(jnp.float32) if summing else input, (size, *shape))
        losses, gradient = dataclasses.replace(self, summed=False).evaluate(cotangent, (input, *others), value=value)
        return Evaluation(
            None if losses is None else jax.vmap(self.contract)(losses),
            None if gradient is None else gradient.astype(dtype),
        )

    def contract(self, terms: Array) -> Array:
        return jnp.sum(terms) if self.summed else terms

    def value_tangent(self, index: int, tangent: Array, *args: Array) -> Array:
        x, weight, *parameters = _widened(*args)
        if index == 1:
            unreduced = dataclasses.replace(self.in_plain_jax(), summed=False)
            partial = derivatives.value(unreduced, x, jnp.ones((), jnp.float32), *parameters)
        else:
            partial = self.formula.partials(weight, x, *parameters)[index - 2]
        return self.contract(partial * tangent)

    def hessian_product(self, tangent: Array, cotangent: Array, *args: Array) -> Array:
        scale, x, weight, *parameters = _widened(cotangent, *args)
        return self.formula.curvature(weight * scale, x, *parameters) * tangent

    def smooth_gradient(self, cotangent: Array, *args: Array) -> Array:
        scale, x, weight, *parameters = _widened(cotangent, *args)
        return self.formula.slope(weight * scale, x, *parameters)
