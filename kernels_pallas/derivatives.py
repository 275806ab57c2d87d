"""Makes a loss differentiable to any order and in both modes, with its value and gradient from a kernel.

`jax.custom_vjp` would rule out forward mode. A `jax.custom_jvp` that multiplies a saved gradient by the
tangent would cost two more passes over memory. So the tangent is a linear primitive of its own, and its
transpose is the gradient kernel. Every other derivative is plain JAX.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from . import prunable
from .execution import ExecutionPath, Settings

Result = TypeVar("Result")


class Evaluation(NamedTuple):
    value: Array | None
    gradient: Array | None


@dataclasses.dataclass(frozen=True)
class Loss(abc.ABC):
    """A function of `(input, *others)`. An instance holds the static options, and is hashable."""

    settings: Settings

    @abc.abstractmethod
    def evaluate(
        self, cotangent: Array | None, args: Sequence[Array], *, value: bool, overwrite: bool = False
    ) -> Evaluation:
        """The value if it is asked for, and the input's gradient if there is a cotangent."""

    @abc.abstractmethod
    def contract(self, terms: Array) -> Array:
        """Sums terms of the input's shape to the value's shape."""

    @abc.abstractmethod
    def value_tangent(self, index: int, tangent: Array, *args: Array) -> Array:
        """The value's derivative along a tangent of `args[index]`, for an index above 0."""

    @abc.abstractmethod
    def hessian_product(self, tangent: Array, cotangent: Array, *args: Array) -> Array:
        """The gradient's derivative along a tangent of the input."""

    @abc.abstractmethod
    def smooth_gradient(self, cotangent: Array, *args: Array) -> Array:
        """The gradient, in a form whose autodiff is right for the cotangent and the other arguments."""

    def in_plain_jax(self) -> Self:
        return dataclasses.replace(self, settings=Settings(path=ExecutionPath.XLA))


def vary_together(*arrays: Array) -> list[Array]:
    """Under `shard_map`, marks each array as varying over every mesh axis that any of them varies over."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = frozenset().union(*varying)
    return [
        lax.pcast(array, tuple(union - own), to="varying") if union - own else array
        for array, own in zip(arrays, varying, strict=True)
    ]


def _evaluate(
    loss: Loss, cotangent: Array | None, args: Sequence[Array], *, value: bool, overwrite: bool = False
) -> list[Array]:
    """The value if it is asked for, then the input's gradient if there is a cotangent."""
    count = len(args)

    def results(wanted: prunable.Wanted, *operands: Array) -> list[Array]:
        value, gradient = wanted
        evaluation = loss.evaluate(
            operands[count] if gradient else None, operands[:count], value=value, overwrite=overwrite and gradient
        )
        kept = [result for result, keep in zip(evaluation, wanted, strict=True) if keep and result is not None]
        # A kernel's outputs do not inherit the mesh axes that its inputs vary over.
        return vary_together(*kept, operands[0])[:-1]

    wanted, operands = (value, cotangent is not None), args if cotangent is None else (*args, cotangent)
    if loss.settings.path is ExecutionPath.XLA:
        return results(wanted, *operands)
    return prunable.call(results, wanted, *operands)


def perturbed(tangents: Sequence[Any]) -> dict[int, Array]:
    """The tangents that are not known to be zero, by their position."""
    return {
        index: tangent
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero | ad.Zero) and tangent.dtype != jax.dtypes.float0
    }


def of_some(function: Callable[..., Result], args: Sequence[Any], positions: Iterable[int]) -> Callable[..., Result]:
    """`function` of the arguments at `positions` alone, with the others fixed at their values in `args`."""

    def restricted(*moved: Array) -> Result:
        replaced = dict(zip(positions, moved, strict=True))
        return function(*(replaced.get(index, arg) for index, arg in enumerate(args)))

    return restricted


def tangent_of(function: Callable[..., Result], args: Sequence[Any], tangents: Mapping[int, Array]) -> Result:
    """The derivative of `function(*args)` along tangents of some arguments, given by position.

    The other arguments are constants. A tangent of zeros for them could meet an infinite slope, and give NaN.
    """
    moved = [args[index] for index in tangents]
    result: Result = jax.jvp(of_some(function, args, tangents), moved, list(tangents.values()))[1]
    return result


def add_up(terms: Sequence[Array], like: Array) -> Array:
    """The sum of any number of terms, with the dtype and shape of `like`."""
    return functools.reduce(jnp.add, terms).astype(like.dtype) if terms else jnp.zeros_like(like)


# Its first `count` operands are tangents. forward(*tangents, *args) is linear in them, and
# backward(cotangent, *args) is its transpose, which returns a list.
_linear_p = Primitive("loss_tangent")
_linear_p.def_impl(lambda *args, forward, **_: forward(*args))
_linear_p.def_abstract_eval(lambda *args, forward, **_: jax.make_jaxpr(forward)(*args).out_avals[0])
mlir.register_lowering(_linear_p, mlir.lower_fun(_linear_p.impl, multiple_results=False))


def _linear_jvp(args: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    return _linear_p.bind(*args, **params), tangent_of(params["forward"], args, perturbed(tangents))


def _linear_transpose(cotangent: Any, *operands: Any, count: int, **maps: Any) -> list[Array | None]:
    args = operands[count:]
    pulled_back = [None] * count if isinstance(cotangent, ad.Zero) else maps["backward"](cotangent, *args)
    return [*pulled_back, *[None] * len(args)]


def _linear_batch(operands: Sequence[Array], axes: Sequence[int | None], count: int, **maps: Any) -> tuple[Array, int]:
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
    tangents = [batching.bdim_at_front(operands[index], axes[index], size) for index in range(count)]
    forward = jax.vmap(maps["forward"], (*[0] * count, *axes[count:]))
    backward = jax.vmap(maps["backward"], (0, *axes[count:]))
    return linear_map(forward, backward, tangents, operands[count:]), 0


ad.primitive_jvps[_linear_p] = _linear_jvp
ad.primitive_transposes[_linear_p] = _linear_transpose
batching.primitive_batchers[_linear_p] = _linear_batch


def linear_map(
    forward: Callable[..., Array],
    backward: Callable[..., list[Array]],
    tangents: Sequence[Array],
    args: Sequence[Array],
) -> Array:
    """`forward(*tangents, *args)`, which reverse mode transposes by calling `backward(cotangent, *args)`."""
    result: Array = _linear_p.bind(*tangents, *args, count=len(tangents), forward=forward, backward=backward)
    return result


def _value_tangent(loss: Loss, result: Array, args: Sequence[Array], tangents: Sequence[Any]) -> Array:
    shape, dtype = result.shape, result.dtype

    def forward(tangent: Array, input: Array, *others: Array) -> Array:
        ones, _ = vary_together(jnp.ones(shape, jnp.float32), input)
        slopes = _gradient(loss.in_plain_jax(), ones, input.astype(jnp.float32), *others)
        return loss.contract(slopes * tangent).astype(dtype)

    def backward(cotangent: Array, *args: Array) -> list[Array]:
        return [_gradient(loss, cotangent, *args)]

    terms = [
        loss.value_tangent(index, tangent, *args) if index else linear_map(forward, backward, [tangent], args)
        for index, tangent in perturbed(tangents).items()
    ]
    return add_up(terms, result)


def _gradient_tangent(loss: Loss, result: Array, args: Sequence[Array], tangents: Sequence[Any]) -> Array:
    """`args` is `(cotangent, input, *others)`."""
    terms = [
        loss.hessian_product(tangent, *args) if index == 1 else tangent_of(loss.smooth_gradient, args, {index: tangent})
        for index, tangent in perturbed(tangents).items()
    ]
    return add_up(terms, result)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _value(loss: Loss, *args: Array) -> Array:
    return _evaluate(loss, None, args, value=True)[0]


@functools.partial(_value.defjvp, symbolic_zeros=True)
def _value_jvp(loss: Loss, args: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    result = _value(loss, *args)
    return result, _value_tangent(loss, result, args, tangents)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gradient(loss: Loss, cotangent: Array, *args: Array) -> Array:
    return _evaluate(loss, cotangent, args, value=False)[0]


@functools.partial(_gradient.defjvp, symbolic_zeros=True)
def _gradient_jvp(loss: Loss, args: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    result = _gradient(loss, *args)
    return result, _gradient_tangent(loss, result, args, tangents)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _fused(loss: Loss, overwrite: bool, cotangent: Array, *args: Array) -> tuple[Array, Array]:
    result, gradient = _evaluate(loss, cotangent, args, value=True, overwrite=overwrite)
    return result, gradient


@functools.partial(_fused.defjvp, symbolic_zeros=True)
def _fused_jvp(
    loss: Loss, _overwrite: bool, args: Sequence[Array], tangents: Sequence[Any]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    # The derivatives still need the input, so it is not overwritten.
    result, gradient = _fused(loss, False, *args)
    return (result, gradient), (
        _value_tangent(loss, result, args[1:], tangents[1:]),
        _gradient_tangent(loss, gradient, args, tangents),
    )


def value(loss: Loss, *args: Array) -> Array:
    """The loss of `args`, differentiable in each of them."""
    return _value(loss, *vary_together(*args))


def value_and_gradient(loss: Loss, cotangent: Array, *args: Array, overwrite: bool) -> tuple[Array, Array]:
    """Both in one pass. With `overwrite`, the gradient is written over the input."""
    return _fused(loss, overwrite, *vary_together(cotangent, *args))
