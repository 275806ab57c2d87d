"""Clear whole blocks against the JAX reference, with the grading rule fused into one pass over them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from oracle.checks.sweep.calls import Results, padded
from oracle.checks.sweep.plan import BLOCK
from oracle.expect.doubles import truth_in_float64
from oracle.expect.scale import unit_gain
from oracle.expect.screen import on_cpu, reference_results
from oracle.expect.tolerance import accurate_tolerance, is_accurate
from oracle.lazy import jax, jnp
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Overload, Scalar
from oracle.spec.quantity import Quantity
from oracle.spec.units import Units

#: For each quantity, the results and their sensitivity, as in `Known`.
Reference: TypeAlias = dict[Quantity, tuple[Array, Array]]

#: In place of an error in ULPs: the point is not plainly accurate.
SUSPECT = -1.0
#: Of evenly spaced float32 inputs, every this many get the reference itself, and those between get a parabola.
_STRIDE = 64
#: The parabolas stand in only where third differences, which bound their error, are below this many ULPs.
_SMOOTH = 2.0**-14


@dataclass(frozen=True)
class BlockScreen:
    dtype: DType
    swept: Sequence[str]
    quantities: Sequence[Quantity]

    def reference(self, units: Units, length: int | None = None) -> Reference:
        if units.overload.screens_itself:
            truth = truth_in_float64(replace(units, arrays=units.tensors), self.quantities, self.dtype)
            return {quantity: truth[quantity][:2] for quantity in self.quantities}
        length = length or _length(len(units))
        function = _reference(units.overload, tuple(units.options.items()), tuple(self.quantities))
        arrays = {name: padded(x, length) if name in self.swept else x[:1] for name, x in units.tensors.items()}
        found = _run(function, self.dtype, arrays)
        return {
            quantity: (q[: len(units)], s[: len(units)])
            for quantity, (q, s) in zip(self.quantities, found, strict=True)
        }

    def errors(self, units: Units, reference: Reference, observed: Results) -> Results:
        """Each accurate point's error in ULPs, and `SUSPECT` for the others."""
        length, gain, found = _length(len(units)), _gain(units), {}
        for quantity, (exact, sensitivity) in reference.items():
            arrays = (padded(array, length) for array in (exact, sensitivity, observed[quantity]))
            found[quantity] = _run(_clear, self.dtype, gain, *arrays)[: len(units)]
        return found

    def errors_if_plain(self, units: Units, observed: Results) -> Results | None:
        """The errors of consecutive inputs of one float32 binade, if all are plainly accurate, and otherwise None.

        The reference costs several times what the rest does, and over 64 ULPs most functions are a parabola to
        within float64's rounding.
        """
        if len(units) != BLOCK:
            return None
        name, count = self.swept[0], len(units) // _STRIDE
        first, second = units.arrays[name][:2]
        knots = units.take(slice(count + 3)).updated({name: first + (second - first) * _STRIDE * np.arange(count + 3)})
        gain, found = _gain(units), {}
        for quantity, (exact, sensitivity) in self.reference(knots, count + 3).items():
            results = observed[quantity]
            if np.isinf(results[0]) and self._overflow_throughout(exact, results):
                found[quantity] = np.zeros(len(results), np.float32)
                continue
            found[quantity] = _run(
                _clear_between, self.dtype, gain, exact, sensitivity, results.reshape(count, _STRIDE)
            ).ravel()
            if found[quantity].min() == SUSPECT:
                return None
        return found

    def _overflow_throughout(self, exact: Array, results: Array) -> bool:
        return bool((exact * np.sign(results[0]) > self.dtype.max).all() and (results == results[0]).all())


def _length(count: int) -> int:
    """Each length costs a compilation, which is more expensive than any padding."""
    return 1 << 16 if count <= 1 << 16 else BLOCK


def _gain(units: Units) -> float:
    return max(float(unit_gain(units.take(slice(1)))[0]), 1)


def _run(function: Callable[..., Any], dtype: DType, *arguments: Any) -> Any:
    return on_cpu(_jitted(function, dtype), *arguments)


@lru_cache(maxsize=32)
def _jitted(function: Callable[..., Any], dtype: DType) -> Any:
    # XLA stops at 256 bits unless it is asked, and the wider vectors halve the time.
    return jax.jit(partial(function, dtype), compiler_options={"xla_cpu_prefer_vector_width": 512})


@lru_cache(maxsize=16)
def _reference(
    overload: Overload, options: tuple[tuple[str, Scalar], ...], quantities: tuple[Quantity, ...]
) -> Callable[..., Any]:
    """Swept arrays have one length, and pinned ones have length 1."""

    def with_sensitivity(dtype: DType, arrays: Mapping[str, Any]) -> Any:
        tensors = dict(zip(arrays, jnp.broadcast_arrays(*arrays.values()), strict=True))
        values, changes = reference_results(overload, dict(options), quantities, tensors)
        return [(value, dtype.eps * change) for value, change in zip(values, changes, strict=True)]

    return with_sensitivity


def _clear(dtype: DType, gain: Any, exact: Any, sensitivity: Any, observed: Any) -> Any:
    # What is accurate does not depend on the op's scale, or on any convention.
    tolerance, observed = accurate_tolerance(exact, sensitivity, gain, 1, dtype, jnp), _widened(observed)
    accurate = is_accurate(observed, exact, tolerance, dtype, jnp)
    ulps = jnp.abs(observed - exact) / _ulp(exact, dtype)
    return jnp.where(accurate, jnp.where(jnp.isfinite(ulps), ulps, 0), SUSPECT).astype(jnp.float32)


def _clear_between(dtype: DType, gain: Any, knots: Any, sensitivity: Any, observed: Any) -> Any:
    """Each row of `observed` runs from one knot to the next, and is held to the tighter of their bounds."""
    count, slope = len(observed), jnp.diff(knots)
    bend = jnp.diff(slope)
    smooth = jnp.abs(jnp.diff(bend)) <= _SMOOTH * _ulp(knots[:count], dtype)
    tolerance = accurate_tolerance(knots, sensitivity, gain, 1, dtype, jnp)
    one_sign = (knots[:count] < 0) == (knots[1 : count + 1] < 0)
    bound = jnp.where(smooth & one_sign, jnp.minimum(tolerance[:count], tolerance[1 : count + 1]), -1)
    # Or else XLA would work these out again for every point.
    start, slope, bend, bound = (x[:count, None] for x in jax.lax.optimization_barrier((knots, slope, bend, bound)))
    part = np.arange(_STRIDE) / _STRIDE
    exact = start + part * slope + part * (part - 1) / 2 * bend
    error = jnp.abs(_widened(observed) - exact)
    return jnp.where(error <= bound, error / _ulp(exact, dtype), SUSPECT).astype(jnp.float32)


def _widened(values: Any) -> Any:
    """To float64. XLA's own cast would flush float32's subnormals."""
    if values.dtype == jnp.float64:
        return values
    bits = values.view(jnp.int32)
    size = bits & 0x7FFF_FFFF
    subnormal = jnp.where(bits < 0, -size, size).astype(jnp.float64) * 2.0**-149
    return jnp.where(size < 1 << 23, subnormal, values.astype(jnp.float64))


def _ulp(values: Any, dtype: DType) -> Any:
    """`DType.ulp`, in JAX."""
    binade = (values.view(jnp.int64) & 0x7FF0_0000_0000_0000).view(jnp.float64)
    return jnp.where(binade < dtype.tiny, dtype.tiny, binade * dtype.eps)
