"""Makes a loss differentiable to any order and in both modes, with its value and gradient from a kernel.

`jax.custom_vjp` would rule out forward mode. A `jax.custom_jvp` that multiplies a saved gradient by the
tangent would cost two more passes over memory. So the tangent is a linear primitive of its own, and its
transpose is the gradient kernel. Every other derivative is plain JAX.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .execution import ExecutionPath, Settings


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


def _required(result: Array | None, input: Array) -> Array:
    assert result is not None
    # A kernel's outputs do not inherit the mesh axes that its inputs vary over.
    return vary_together(result, input)[0]


def _jvp_in_one(function: Callable[..., Array], index: int, tangent: Array, args: Sequence[Array]) -> Array:
    def of_one(argument: Array) -> Array:
        return function(*args[:index], argument, *args[index + 1 :])

    result: Array = jax.jvp(of_one, (args[index],), (tangent,))[1]
    return result


def _add_up(terms: Sequence[Array], like: Array) -> Array:
    return functools.reduce(jnp.add, terms).astype(like.dtype) if terms else jnp.zeros_like(like)


def _perturbed(tangents: Sequence[Any]) -> list[tuple[int, Array]]:
    return [
        (index, tangent)
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero | ad.Zero) and tangent.dtype != jax.dtypes.float0
    ]


# forward(tangent, *args) is linear in the tangent, and backward(cotangent, *args) is its transpose.
_linear_p = Primitive("loss_tangent")
_linear_p.def_impl(lambda *args, forward, backward: forward(*args))
_linear_p.def_abstract_eval(lambda *args, forward, backward: jax.make_jaxpr(forward)(*args).out_avals[0])
mlir.register_lowering(_linear_p, mlir.lower_fun(_linear_p.impl, multiple_results=False))


def _linear_jvp(args: Sequence[Array], tangents: Sequence[Any], **maps: Any) -> tuple[Array, Array]:
    result = _linear_p.bind(*args, **maps)
    terms = [_jvp_in_one(maps["forward"], index, tangent, args) for index, tangent in _perturbed(tangents)]
    return result, _add_up(terms, result)


def _linear_transpose(cotangent: Any, _tangent: Any, *args: Array, **maps: Any) -> list[Array | None]:
    pulled_back = None if isinstance(cotangent, ad.Zero) else maps["backward"](cotangent, *args)
    return [pulled_back] + [None] * len(args)


def _linear_batch(args: Sequence[Array], axes: Sequence[int | None], **maps: Any) -> tuple[Array, int]:
    size = next(arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None)
    tangent = batching.bdim_at_front(args[0], axes[0], size)
    batched = {name: jax.vmap(function, (0, *axes[1:])) for name, function in maps.items()}
    return _linear_p.bind(tangent, *args[1:], **batched), 0


ad.primitive_jvps[_linear_p] = _linear_jvp
ad.primitive_transposes[_linear_p] = _linear_transpose
batching.primitive_batchers[_linear_p] = _linear_batch


def _value_tangent(loss: Loss, result: Array, args: Sequence[Array], tangents: Sequence[Any]) -> Array:
    shape, dtype = result.shape, result.dtype

    def forward(tangent: Array, input: Array, *others: Array) -> Array:
        ones, _ = vary_together(jnp.ones(shape, jnp.float32), input)
        slopes = _gradient(loss.in_plain_jax(), ones, input.astype(jnp.float32), *others)
        return loss.contract(slopes * tangent).astype(dtype)

    terms = [
        loss.value_tangent(index, tangent, *args)
        if index
        else _linear_p.bind(tangent, *args, forward=forward, backward=functools.partial(_gradient, loss))
        for index, tangent in _perturbed(tangents)
    ]
    return _add_up(terms, result)


def _gradient_tangent(loss: Loss, result: Array, args: Sequence[Array], tangents: Sequence[Any]) -> Array:
    """`args` is `(cotangent, input, *others)`."""
    terms = [
        loss.hessian_product(tangent, *args) if index == 1 else _jvp_in_one(loss.smooth_gradient, index, tangent, args)
        for index, tangent in _perturbed(tangents)
    ]
    return _add_up(terms, result)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _value(loss: Loss, *args: Array) -> Array:
    return _required(loss.evaluate(None, args, value=True).value, args[0])


@functools.partial(_value.defjvp, symbolic_zeros=True)
def _value_jvp(loss: Loss, args: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    result = _value(loss, *args)
    return result, _value_tangent(loss, result, args, tangents)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gradient(loss: Loss, cotangent: Array, *args: Array) -> Array:
    return _required(loss.evaluate(cotangent, args, value=False).gradient, args[0])


@functools.partial(_gradient.defjvp, symbolic_zeros=True)
def _gradient_jvp(loss: Loss, args: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    result = _gradient(loss, *args)
    return result, _gradient_tangent(loss, result, args, tangents)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _fused(loss: Loss, overwrite: bool, cotangent: Array, *args: Array) -> tuple[Array, Array]:
    result = loss.evaluate(cotangent, args, value=True, overwrite=overwrite)
    return _required(result.value, args[0]), _required(result.gradient, args[0])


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
    return _value(loss, *vary_together(*args))


def value_and_gradient(loss: Loss, cotangent: Array, *args: Array, overwrite: bool) -> tuple[Array, Array]:
    """Both in one pass. With `overwrite`, the gradient is written over the input."""
    return _fused(loss, overwrite, *vary_together(cotangent, *args))
