"""Gives `jax.value_and_grad` of a reduced loss the cost of the fused kernel.

Autodiff needs the value before it knows the cotangent, so it would read the input twice. But the cotangent of a
training loss is usually the constant 1. So the forward pass also computes the gradient for that cotangent, and
the backward pass hands it over if the guess was right. If not, the gradient kernel runs with the true cotangent,
which it applies before rounding, and the unused guess is pruned from the forward kernel.
"""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Literal, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.typing import ArrayLike

from .derivatives import add_up, perturbed, tangent_of, vary_together


class Call(Protocol):
    """The checked arguments of a loss, as a pytree whose first leaf is the input."""

    @property
    def reduction(self) -> str: ...

    def value(self) -> Array: ...

    def value_and_grad(self, cotangent: ArrayLike, overwrite: bool) -> tuple[Array, Array]: ...


def _is_known_to_be_one(cotangent: Any) -> bool:
    """Whether this is the constant 1, perhaps after a cast, or after `shard_map` has marked it as varying."""
    if not isinstance(cotangent, partial_eval.DynamicJaxprTracer):
        return not isinstance(cotangent, jax.core.Tracer | ad.Zero) and bool(cotangent == 1)
    origin = cotangent.parent
    if origin is not None:
        return origin.primitive.name in ("convert_element_type", "pvary") and _is_known_to_be_one(origin.in_tracers[0])
    return isinstance(cotangent.val, Literal) and _is_known_to_be_one(cotangent.val.val)


def _transpose(cotangent: Any, _value_tangent: Any, input_tangent: Any, gradient: Array) -> list[Any]:
    if ad.is_undefined_primal(input_tangent) and _is_known_to_be_one(cotangent):
        return [None, gradient, None]
    return [cotangent, None, None]


# Of (the value's tangent, the input's tangent, the gradient), it returns the first. Only its transpose differs.
_shortcut_p = Primitive("loss_gradient_shortcut")
_shortcut_p.def_impl(lambda value_tangent, *_: value_tangent)
_shortcut_p.def_abstract_eval(_shortcut_p.impl)
mlir.register_lowering(_shortcut_p, lambda _context, value_tangent, *_: [value_tangent])
ad.primitive_jvps[_shortcut_p] = lambda args, tangents: (args[0], tangents[0])
batching.primitive_batchers[_shortcut_p] = lambda args, axes: (args[0], axes[0])
ad.primitive_transposes[_shortcut_p] = _transpose


def _plain_value(tree: Any, *leaves: Array) -> Array:
    call: Call = tree.unflatten(leaves)
    return call.value()


_value = jax.custom_jvp(_plain_value, nondiff_argnums=(0,))


@functools.partial(_value.defjvp, symbolic_zeros=True)
def _value_jvp(tree: Any, leaves: Sequence[Array], tangents: Sequence[SymbolicZero | Array]) -> tuple[Array, Array]:
    result, gradient = tree.unflatten(leaves).value_and_grad(1.0, overwrite=False)
    terms = []
    for index, tangent in perturbed(tangents).items():
        term = tangent_of(functools.partial(_plain_value, tree), leaves, {index: tangent})
        terms.append(term if index else _shortcut_p.bind(term, tangent, gradient))
    return result, add_up(terms, result)


def value(call: Call) -> Array:
    """`call.value()`, with the gradient guessed beside it where that can save a pass."""
    (input, *others), tree = jax.tree.flatten(call)
    # Only a tracer of autodiff has a primal. Behind an inner jit or scan, the cotangent will not be a constant,
    # and outside any jit, a wrong guess could not be pruned.
    differentiated_under_jit = isinstance(getattr(input, "primal", None), jax.core.Tracer)
    if call.reduction == "none" or not differentiated_under_jit:
        return call.value()
    result: Array = _value(tree, vary_together(input, *others)[0], *others)
    return result
