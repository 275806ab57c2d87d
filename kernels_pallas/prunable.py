"""A call whose unused results are never computed.

XLA sees a kernel as a black box, and cannot remove one of its outputs. This primitive lets JAX's dead-code
elimination ask for a kernel with fewer outputs instead.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir, partial_eval

#: `function(wanted, *args)` returns those of its possible results whose entry in `wanted` is true.
Function = Callable[..., Sequence[Array]]
Wanted = tuple[bool, ...]


def _run(*args: Array, function: Function, wanted: Wanted) -> Sequence[Array]:
    return function(wanted, *args)


def _types_and_effects(*args: Any, function: Function, wanted: Wanted) -> tuple[Any, Any]:
    traced = jax.make_jaxpr(functools.partial(function, wanted))(*args)
    return traced.out_avals, traced.effects


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, function: Function, wanted: Wanted) -> tuple[Any, Any]:
    def batched(wanted: Wanted, *args: Array) -> Sequence[Array]:
        return jax.vmap(functools.partial(function, wanted), tuple(axes))(*args)

    return call(batched, wanted, *args), [0] * sum(wanted)


def _prune(used: Sequence[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
    # From jax 0.12, one more argument comes before the equation.
    equation: JaxprEqn = others[-1]
    if not any(used):
        return [False] * len(equation.invars), None
    remaining = iter(used)
    wanted = tuple(before and next(remaining) for before in equation.params["wanted"])
    outputs = list(itertools.compress(equation.outvars, used))
    return [True] * len(equation.invars), equation.replace(
        outvars=outputs, params={**equation.params, "wanted": wanted}
    )


_call_p = Primitive("loss_kernel")
_call_p.multiple_results = True
_call_p.def_impl(_run)
_call_p.def_effectful_abstract_eval(_types_and_effects)
mlir.register_lowering(_call_p, mlir.lower_fun(_run))
batching.primitive_batchers[_call_p] = _batch
partial_eval.dce_rules[_call_p] = _prune


def call(function: Function, wanted: Wanted, *args: Array) -> list[Array]:
    """`function(wanted, *args)`. Under `jax.jit`, results that nothing uses are taken out of `wanted`."""
    # jit keeps the trace that gave the results' types, so that lowering need not trace the kernel again.
    return list(_call_p.bind(*args, function=jax.jit(function, static_argnums=0), wanted=wanted))
