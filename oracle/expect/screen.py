"""Results from the vectorised float64 reference, for calls that exact arithmetic cannot afford.

The reference knows no conventions. So it clears points, and what it objects to goes on to exact arithmetic.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from oracle.compiling import remembered, unoptimized_options
from oracle.expect.doubles import truth_in_float64
from oracle.expect.sensitivity import steps
from oracle.expect.tolerance import ACCURATE_ROUNDINGS, REFERENCE_EPS
from oracle.expect.truth import Truth
from oracle.lazy import jax, jnp
from oracle.ops.stable import STORAGE
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Overload, Scalar
from oracle.spec.quantity import VALUE, Mode, Quantity
from oracle.spec.units import COTANGENT, Units, column, direction

#: Units of up to this many numbers are padded to a power of two, so that calls share their compilations.
_PADDED_UNIT = 64
#: Optimised machine code takes six times as long to build, and half as long to run. That pays from so many numbers.
_OPTIMIZED_SIZE = 1 << 23
_is_optimized: ContextVar[bool] = ContextVar("is_optimized", default=False)


@contextmanager
def screening(size: int) -> Iterator[None]:
    """A context in which the reference will go through `size` numbers, in calls of one shape."""
    token = _is_optimized.set(size > _OPTIMIZED_SIZE)
    try:
        yield
    finally:
        _is_optimized.reset(token)


def screened_truth(
    units: Units, quantities: Sequence[Quantity], dtype: DType, *, sensitive: bool = True, storing: bool = False
) -> Truth:
    """The reference's results of the `quantities` for each of the `units`.

    The sensitivities stay 0 unless `sensitive`. With `storing`, the intermediates that implementations hold in the
    `dtype` are rounded to it. A shared tensor's derivatives belong to no one unit, and come from `summed_gradient`.
    """
    if units.overload.screens_itself:
        return truth_in_float64(units, quantities, dtype, sensitive=sensitive, storing=storing)
    count, truth = len(units), Truth(units, quantities)
    if units.unit_size <= _PADDED_UNIT and count & (count - 1):
        units = units.take(np.arange(1 << count.bit_length()) % count)
    settings = (units.overload, formula_options(units), tuple(quantities), sensitive, dtype if storing else None)
    values, changes = on_cpu(_compiled(*settings, _is_optimized.get()), {key: units.once(key) for key in units.arrays})
    for quantity, value, change in zip(quantities, values, changes, strict=True):
        known = truth[quantity]
        known.value[:] = value[:count]
        if sensitive:
            known.sensitivity[:] = max(dtype.eps, REFERENCE_EPS) * change[:count]
        if dtype.eps < REFERENCE_EPS:
            # In float64, the reference's own error is the larger.
            known.sensitivity[:] += REFERENCE_EPS / ACCURATE_ROUNDINGS * np.abs(np.nan_to_num(known.value, posinf=0))
    return truth


def summed_gradient(units: Units, name: str, factors: Array, storage: DType | None = None) -> Array:
    """The gradient by the shared tensor `name` of the sum of the `units`' results, each times its one of the `factors`.

    Intermediates that implementations hold are rounded to the dtype `storage`, if there is one.
    """
    function = _compiled_sum(units.overload, formula_options(units), name, storage, _is_optimized.get())
    return np.asarray(on_cpu(function, {key: units.once(key) for key in units.arrays}, factors))


def on_cpu(function: Callable[..., Any], *arguments: Any) -> Any:
    """The results of a JAX `function` of the `arguments` as NumPy arrays, computed on the CPU in 64-bit mode."""
    with jax.enable_x64(True), jax.default_device(_cpu()), remembered():
        return jax.tree.map(np.asarray, function(*arguments))


@cache
def _cpu() -> Any:
    return jax.devices("cpu")[0]


def formula_options(units: Units) -> tuple[tuple[str, Scalar], ...]:
    """The `units`' options as a key, with the default reduction. It is applied around the unit, so it changes none."""
    options = {**units.options, **{k: v for k, v in units.overload.defaults.items() if k == "reduction"}}
    return tuple(options.items())


def reference_results(
    overload: Overload,
    options: Mapping[str, Scalar],
    quantities: Sequence[Quantity],
    arrays: Mapping[str, Any],
    *,
    sensitive: bool = True,
) -> tuple[list[Any], list[Any]]:
    """To be traced: each of the `quantities` on the (units, *core) `arrays`, and its sensitivity divided by eps.

    The sensitivities are None unless `sensitive`.
    """
    results = partial(_results, overload, options, quantities)
    if not sensitive or not (moves := steps(overload, arrays, jnp)):
        values = results(arrays)
        return values, [jnp.zeros_like(value) if sensitive else None for value in values]
    at = {key: arrays[key] for move in moves for key in move}
    values, change = jax.linearize(lambda moved: results({**arrays, **moved}), at)
    stacked = {key: jnp.stack([move.get(key, jnp.zeros_like(x)) for move in moves]) for key, x in at.items()}
    changes = jax.vmap(change)(stacked)
    return values, [jnp.where(jnp.isfinite(each), jnp.abs(each), 0).sum(axis=0) for each in changes]


def _value(overload: Overload, options: Mapping[str, Scalar], arrays: Mapping[str, Any]) -> Any:
    assert overload.stable
    return overload.apply(overload.stable, {**options, **{k: x for k, x in arrays.items() if k in overload.tensors}})


def _results(
    overload: Overload, options: Mapping[str, Scalar], quantities: Sequence[Quantity], arrays: Mapping[str, Any]
) -> list[Any]:
    def first_order(moved: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        output, pull = jax.vjp(lambda moved: _value(overload, options, {**arrays, **moved}), moved)
        return output, pull(arrays.get(COTANGENT, jnp.ones_like(output)))[0]

    at = {name: arrays[name] for quantity in quantities for name in (quantity.arg, quantity.along) if name}
    output, gradients = first_order(at)
    found = {VALUE: output} | {Quantity(Mode.GRAD, name): gradient for name, gradient in gradients.items()}
    for name in dict.fromkeys(quantity.direction for quantity in quantities if quantity.direction):
        along = lambda x, name=name: first_order({**at, name: x})  # noqa: E731
        _, (slope, curves) = jax.jvp(along, (at[name],), (arrays[direction(name)],))
        found[Quantity(Mode.JVP, name)] = slope
        found |= {Quantity(Mode.HESS, arg, name): curve for arg, curve in curves.items()}
    return [found[quantity] for quantity in quantities]


def _jitted(storage: DType | None, function: Callable[..., Any], is_optimized: bool) -> Callable[..., Any]:
    def traced(*arguments: Any) -> Any:
        token = STORAGE.set(storage)
        try:
            return function(*arguments)
        finally:
            STORAGE.reset(token)

    return jax.jit(traced, compiler_options=None if is_optimized else unoptimized_options())


@lru_cache(maxsize=32)
def _compiled(
    overload: Overload,
    options: tuple[tuple[str, Scalar], ...],
    quantities: tuple[Quantity, ...],
    sensitive: bool,
    storage: DType | None,
    is_optimized: bool,
) -> Callable[..., Any]:
    return _jitted(
        storage, partial(reference_results, overload, dict(options), quantities, sensitive=sensitive), is_optimized
    )


@lru_cache(maxsize=16)
def _compiled_sum(
    overload: Overload, options: tuple[tuple[str, Scalar], ...], name: str, storage: DType | None, is_optimized: bool
) -> Callable[..., Any]:
    def gradient(arrays: Mapping[str, Any], factors: Any) -> Any:
        output, pull = jax.vjp(lambda x: _value(overload, dict(options), {**arrays, name: x}), arrays[name])
        return pull(arrays.get(COTANGENT, jnp.ones_like(output)) * column(factors, output))[0]

    return _jitted(storage, gradient, is_optimized)
