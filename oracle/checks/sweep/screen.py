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
STRIDE = 64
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
        found = {}
        for quantity, (exact, sensitivity) in self._knots(units, BLOCK, STRIDE).items():
            results = observed[quantity].reshape(-1, STRIDE)
            found[quantity] = _run(_clear_between, self.dtype, _gain(units), exact, sensitivity, results).ravel()
            if found[quantity].min() == SUSPECT:
                return None
        return found

    def parabolas(self, units: Units, count: int, stride: int) -> dict[Quantity, Sequence[Array]]:
        """What `errors_between` takes for `count` consecutive inputs, from the first two `units` on."""
        knots = self._knots(units, count, stride)
        return {quantity: _run(_parabolas, self.dtype, _gain(units), *each) for quantity, each in knots.items()}

    def _knots(self, units: Units, count: int, stride: int) -> Reference:
        """The reference at one in every `stride` of `count` consecutive inputs, and at three more."""
        name, length = self.swept[0], count // stride + 3
        first, second = units.arrays[name][:2]
        arrays = {key: np.broadcast_to(array[0], length) for key, array in units.arrays.items()}
        arrays[name] = first + (second - first) * stride * np.arange(length)
        return self.reference(units.updated(arrays), length)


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
    tolerance, observed = accurate_tolerance(exact, sensitivity, gain, 1, dtype, jnp), _widened(observed, jnp)
    accurate = is_accurate(observed, exact, tolerance, dtype, jnp)
    ulps = jnp.abs(observed - exact) / _ulp(exact, dtype, jnp)
    return jnp.where(accurate, jnp.where(jnp.isfinite(ulps), ulps, 0), SUSPECT).astype(jnp.float32)


def _parabolas(dtype: DType, gain: Any, knots: Any, sensitivity: Any) -> tuple[Any, ...]:
    """From each knot to the next: the parabola's three numbers, the tighter of the two knots' bounds, and the
    infinity that both overflow to, or else NaN.
    """
    count, slope = len(knots) - 3, jnp.diff(knots)
    bend, start, end = jnp.diff(slope), knots[:count], knots[1 : count + 1]
    smooth = jnp.abs(jnp.diff(bend)) <= _SMOOTH * _ulp(start, dtype, jnp)
    tolerance = accurate_tolerance(knots, sensitivity, gain, 1, dtype, jnp)
    one_sign = (start < 0) == (end < 0)
    bound = jnp.where(smooth & one_sign, jnp.minimum(tolerance[:count], tolerance[1 : count + 1]), -1)
    overflows = one_sign & (jnp.minimum(jnp.abs(start), jnp.abs(end)) > dtype.max)
    return start, slope[:count], bend[:count], bound, jnp.where(overflows, start * jnp.inf, jnp.nan)


def errors_between(dtype: DType, parabolas: Sequence[Any], steps: Any, observed: Any, xp: Any) -> Any:
    """The errors in ULPs of the `observed` results, or `SUSPECT`, as arrays of the library `xp`.

    Each row of them runs along one of the `parabolas`, in `steps` from 0 to 1.
    """
    start, slope, bend, bound, infinity = (each[:, None] for each in parabolas)
    exact, observed = start + steps * slope + steps * (steps - 1) / 2 * bend, _widened(observed, xp)
    error = xp.abs(observed - exact)
    ulps = xp.where(observed == infinity, 0, xp.where(error <= bound, error / _ulp(exact, dtype, xp), SUSPECT))
    return xp.asarray(ulps, dtype=xp.float32)


def _clear_between(dtype: DType, gain: Any, knots: Any, sensitivity: Any, observed: Any) -> Any:
    # Or else XLA would work the parabolas out again for every point.
    parabolas = jax.lax.optimization_barrier(_parabolas(dtype, gain, knots, sensitivity))
    return errors_between(dtype, parabolas, np.arange(STRIDE) / STRIDE, observed, jnp)


def _widened(values: Any, xp: Any) -> Any:
    """To float64. XLA's own cast would flush float32's subnormals."""
    if values.dtype == xp.float64:
        return values
    bits = values.view(xp.int32)
    size = bits & 0x7FFF_FFFF
    subnormal = xp.asarray(xp.where(bits < 0, -size, size), dtype=xp.float64) * 2.0**-149
    return xp.where(size < 1 << 23, subnormal, xp.asarray(values, dtype=xp.float64))


def _ulp(values: Any, dtype: DType, xp: Any) -> Any:
    """`DType.ulp`, in JAX or torch."""
    binade = (values.view(xp.int64) & 0x7FF0_0000_0000_0000).view(xp.float64)
    return xp.where(binade < dtype.tiny, dtype.tiny, binade * dtype.eps)
