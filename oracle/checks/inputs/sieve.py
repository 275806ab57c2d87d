"""One fused pass of the JAX reference over a chunk, which picks the few chunks that are worth the judge's time.

It knows no conventions and underrates the inputs' rounding, so it can doubt a sound result. It convicts none.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from oracle.expect.expectations import unit_gain, unit_scale
from oracle.expect.verdict import bands, summation_bands
from oracle.lazy import jax, jnp
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Overload, Scalar
from oracle.spec.quantity import VALUE, Mode, Quantity
from oracle.spec.units import COTANGENT, Units, column


class Excess(NamedTuple):
    """For each unit, its worst error as a multiple of the `accurate` bound and of the `imprecise` one."""

    accurate_tolerance: Array
    imprecise_tolerance: Array


@dataclass(frozen=True)
class Total:
    """The reference's sum over some units, and the sums of their bounds."""

    count: int = 0
    exact: float = 0.0
    magnitude: float = 0.0
    accurate_tolerance: float = 0.0
    imprecise_tolerance: float = 0.0

    @classmethod
    def of(cls, values: Array, divisors: Any) -> "Total":
        """`values` holds each unit's exact result and its two bounds."""
        exact, accurate_tolerance, imprecise_tolerance = values / divisors
        return cls(
            len(exact),
            *(
                float(part.sum())
                for part in (exact, np.abs(exact), np.abs(accurate_tolerance), np.abs(imprecise_tolerance))
            ),
        )

    def __add__(self, other: "Total") -> "Total":
        return Total(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def excess(self, observed: float, dtype: DType) -> Excess:
        """None where the sum is open: it overflows, holds a NaN or is the mean of nothing."""
        if not self.magnitude <= dtype.max:
            return Excess(np.zeros(1), np.zeros(1))
        pairwise, serial = summation_bands(self.count, np.asarray(self.magnitude), dtype)
        error = np.nan_to_num(np.abs([observed - self.exact]), nan=np.inf, posinf=np.inf)
        return Excess(
            error / (self.accurate_tolerance + pairwise + dtype.tiny),
            error / (self.imprecise_tolerance + serial + dtype.tiny),
        )


def sift(
    units: Units, dtype: DType, observed: Mapping[Quantity, Array], factors: Mapping[Quantity, Array]
) -> tuple[dict[Quantity, Excess], Array]:
    """The excess of each observed (units, *core) result, which is the unit's times its factor; and `Total`'s values."""
    gain, quantities = unit_gain(units), tuple(observed)
    scales = [unit_scale(units, order) * gain for order in (0, 1)]
    function = _compiled(units.overload, tuple(units.options.items()), quantities, dtype, units.width)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        found, values = function(
            dict(units.arrays),
            [observed[each] for each in quantities],
            [factors[each] for each in quantities],
            scales,
            gain,
        )
        return {
            quantity: Excess(*map(np.asarray, pair)) for quantity, pair in zip(quantities, found, strict=True)
        }, np.asarray(values)


@lru_cache(maxsize=16)
def _compiled(
    overload: Overload,
    options: tuple[tuple[str, Scalar], ...],
    quantities: tuple[Quantity, ...],
    dtype: DType,
    width: int,
) -> Callable[..., Any]:
    # The share of a result, or of its scale, that summing a row may cost.
    pairwise, serial = summation_bands(width, np.ones(()), dtype) if width > 4 else (0, 0)

    def expected(exact: Any, slope: Any, scale: Any, gain: Any) -> tuple[Any, Any]:
        sensitivity = dtype.eps * jnp.where(jnp.isfinite(slope), jnp.abs(slope), 0)
        scale, size = column(scale, exact), jnp.where(jnp.isfinite(exact), jnp.abs(exact), 0)
        accurate_tolerance, imprecise_tolerance = bands(
            exact, sensitivity, scale, column(jnp.maximum(gain, 1), exact), dtype, jnp
        )
        return accurate_tolerance + pairwise * size, imprecise_tolerance + serial * jnp.maximum(size, scale)

    def run(arrays: dict[str, Any], observed: list[Any], factors: list[Any], scales: list[Any], gain: Any) -> Any:
        exact, slopes = _reference(overload, dict(options), quantities, arrays)
        found = []
        for quantity, result, factor in zip(quantities, observed, factors, strict=True):
            factor = column(factor, result)
            wanted = exact[quantity] * factor
            error = jnp.where(result == wanted, 0, jnp.abs(result - wanted))
            bounds = expected(exact[quantity], slopes[quantity], scales[quantity.mode.order], gain)
            underflow = dtype.tiny * jnp.maximum(1 - jnp.abs(factor), 0)
            ratios = (error / (bound * jnp.abs(factor) + underflow) for bound in bounds)
            found.append([jnp.where(jnp.isnan(x), jnp.inf, x).reshape(len(x), -1).max(axis=1) for x in ratios])
        values = [exact[VALUE], *expected(exact[VALUE], slopes[VALUE], scales[0], gain)]
        return found, jnp.zeros((3, 0)) if overload.output else jnp.stack(values)

    return jax.jit(run)


def _reference(
    overload: Overload, options: dict[str, Scalar], quantities: tuple[Quantity, ...], arrays: dict[str, Any]
) -> Any:
    """The results, and their change when each element of the main tensor moves by its own size, up or down."""
    tensors, main = {name: arrays[name] for name in overload.tensors if name in arrays}, overload.main

    def value(moved: dict[str, Any]) -> Any:
        assert overload.stable
        return overload.apply(overload.stable, {**options, **tensors, **moved})

    def results(x: Any) -> list[Any]:
        at = {quantity.arg: tensors[quantity.arg] for quantity in quantities if quantity.arg} | {main.name: x}
        output, pull = jax.vjp(value, at)
        (grads,) = pull(arrays[COTANGENT] if overload.output else jnp.ones_like(output))
        return [output, *(grads[quantity.arg] for quantity in quantities if quantity.mode is Mode.GRAD)]

    x = tensors[main.name]
    origin = (
        0
        if main.relative_to is None
        else x.max(axis=-1, keepdims=True)
        if main.relative_to == "max"
        else tensors[main.relative_to]
    )
    signs = np.random.default_rng(0).choice([-1.0, 1.0], x.shape[1:])
    step = jnp.where(jnp.isfinite(x - origin), x - origin, 0) * signs
    order = [VALUE, *(quantity for quantity in quantities if quantity.mode is Mode.GRAD)]
    return (dict(zip(order, part, strict=True)) for part in jax.jvp(results, (x,), (step,)))
