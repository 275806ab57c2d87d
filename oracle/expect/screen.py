"""Bulk results from the vectorised JAX reference. They clear points; only exact arithmetic convicts one."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from oracle.expect.truth import Truth, nudges
from oracle.lazy import jax, jnp
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Overload, Scalar
from oracle.spec.quantity import VALUE, Mode, Quantity
from oracle.spec.units import COTANGENT, Units, direction

#: The relative step of a sensitivity: under half a float32 ULP, and far above float64's rounding.
_NUDGE = 2.0**-26


def screened_truth(units: Units, quantities: Sequence[Quantity], dtype: DType) -> Truth:
    function = _compiled(units.overload, tuple(units.options.items()), tuple(quantities))
    count = len(units)
    # Padded to a power of two, so that the dtypes share one compilation.
    units = units.take(np.arange(1 << (count - 1).bit_length()) % count)
    truth = Truth(units, quantities)

    def results(arrays: Mapping[str, Array]) -> list[Array]:
        return [np.asarray(result) for result in function(dict(arrays))]

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]), np.errstate(all="ignore"):
        centre = results(units.arrays)
        for quantity, value in zip(quantities, centre, strict=True):
            truth[quantity].value[:] = value
        for nudge in nudges(units):
            totals = [np.zeros(value.shape) for value in centre]
            for steps in nudge.steps:
                moves = (
                    {key: units.arrays[key] + way * step for key, step in steps.items()} for way in (_NUDGE, -_NUDGE)
                )
                up, down = (results({**units.arrays, **move}) for move in moves)
                for total, at, above, below in zip(totals, centre, up, down, strict=True):
                    # The smaller side: a step across a jump says nothing about the local slope.
                    change = np.fmin(np.abs(above - at), np.abs(below - at))
                    nudge.combine(total, np.where(np.isfinite(change), change, 0), out=total)
            for quantity, total in zip(quantities, totals, strict=True):
                truth[quantity].sensitivity[:] += total * (dtype.eps / _NUDGE)
    truth.matrix = truth.matrix[..., :count]
    return truth


@lru_cache(maxsize=16)
def _compiled(
    overload: Overload, options: tuple[tuple[str, Scalar], ...], quantities: tuple[Quantity, ...]
) -> Callable[[dict[str, Array]], list[Any]]:
    def results(arrays: dict[str, Any]) -> list[Any]:
        tensors = {name: arrays[name] for name in overload.tensors if name in arrays}

        def value(moved: dict[str, Any]) -> Any:
            assert overload.stable
            return overload.apply(overload.stable, {**dict(options), **tensors, **moved})

        def first_order(moved: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            output, pull = jax.vjp(value, moved)
            return output, pull(arrays.get(COTANGENT, jnp.ones_like(output)))[0]

        at = {quantity.arg: tensors[quantity.arg] for quantity in quantities if quantity.arg}
        output, grads = first_order(at)
        found = {VALUE: output} | {Quantity(Mode.GRAD, name): grad for name, grad in grads.items()}
        for name in dict.fromkeys(quantity.direction for quantity in quantities if quantity.direction):
            along = lambda x, name=name: first_order({**at, name: x})  # noqa: E731
            _, (slope, curves) = jax.jvp(along, (at[name],), (arrays[direction(name)],))
            found[Quantity(Mode.JVP, name)] = slope
            found |= {Quantity(Mode.HESS, arg, name): curve for arg, curve in curves.items()}
        return [found[quantity] for quantity in quantities]

    return jax.jit(results)
