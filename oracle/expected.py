"""From the truth about each unit to what a whole call should return: weights, cotangent, reduction, broadcasting.

A result whose elements each belong to one unit is kept as (units, *core). Any other is kept as (1, *shape).
"""

import math
from collections.abc import Callable, Collection
from functools import cache, cached_property, lru_cache, partial

import numpy as np

from oracle.case import Case
from oracle.dtypes import Array, DType
from oracle.exact.confirm import mpmath_results
from oracle.probe import VALUE, Kind, Probe
from oracle.solve import Solution, essentials
from oracle.spec import invoke
from oracle.truth import ANYTHING
from oracle.units import COTANGENT, Units, column, divisor, flatten, per_unit, unflatten
from oracle.verdict import Expected, bands, summation_bands

#: Cotangents and directions are drawn no smaller than 1/2, so a derivative is at most 4 times what they leave.
_HEADROOM = 4


def arrange(case: Case, probe: Probe, result: Array) -> Array:
    """A result in the caller's shape, laid out like its `Expected`."""
    if not case.separable(probe):
        return result[None]
    tensor = case.form.result if probe.like_output else case.form.tensors[probe.arg]
    return np.asarray(flatten(tensor, result, case.batch, case.options))


def _total(case: Case, probe: Probe, parts: Array) -> Array:
    """Add up the units' parts of a result, in the caller's shape."""
    tensor = case.form.result if probe.like_output else case.form.tensors[probe.arg]
    shape = case.shape(probe)
    if len(shape) == len(tensor.core):
        # Along a contiguous axis, where NumPy adds pairwise.
        summed = np.ascontiguousarray(np.moveaxis(parts, 0, -1)).sum(axis=-1, keepdims=True)
        return np.asarray(unflatten(tensor, np.moveaxis(summed, -1, 0), (), case.options))
    full = unflatten(tensor, parts, case.batch, case.options)
    padded = (1,) * (full.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != full.shape[axis])
    return np.asarray(full.sum(axis=axes, keepdims=True)).reshape(shape)


def _divisors(case: Case) -> Array:
    """One number, or one per unit."""
    form, options = case.form, case.options
    if case.piece is None or form.reduction(options) == "none":
        return np.asarray(divisor(form, case.units.tensors, options, case.batch), float)
    parts = [np.broadcast_to(_divisors(piece), len(piece.units)) for piece in case.pieces()]
    return np.concatenate(parts)


def _cotangents(case: Case, probe: Probe) -> Array:
    """The cotangent's factor in each unit's result. That of a row of outputs is already inside the truth."""
    return np.ones(()) if probe.like_output or case.form.output else case.units.arrays[COTANGENT]


@lru_cache(maxsize=1)
def exact_result(case: Case, probe: Probe) -> Array:
    """The result from mpmath, in the caller's shape, rounded to float64 only at the end."""
    units = essentials(case.units, [probe])
    first, place = units.distinct()
    parts = mpmath_results(units.take(first), [probe])[probe][place]
    divisors = _divisors(case)
    if not divisors.all():
        return np.full(case.shape(probe), np.nan)
    with np.errstate(all="ignore"):
        parts = parts * column(_cotangents(case, probe), parts) / column(divisors, parts)
        return _total(case, probe, parts).astype(float)


def unit_scale(units: Units, order: int) -> Array:
    """The size of a typical result of each unit, before its weights."""
    size = np.abs(np.where(np.isfinite(units.position), units.position, 0))
    if units.form.scale is None:
        return np.maximum(1, size) if order == 0 else np.ones(len(units))
    given = {**dict.fromkeys(units.form.tensors), **units.tensors, **units.options}
    scale = invoke(units.form.scale, {**given, "order": order, "size": size})
    return np.asarray(np.nan_to_num(np.broadcast_to(scale, len(units)), nan=0))


def unit_gain(units: Units, without: Collection[str] = ()) -> Array:
    """The product of each unit's weights. One that only weighs a part of the result, counts as at least 1."""
    gain = np.ones(len(units))
    for name, array in units.reals.items():
        tensor = units.form.tensors[name]
        if tensor.factor and name not in without:
            gain = gain * np.maximum(per_unit(np.abs(array), np.maximum, 0), tensor.partial)
    return gain


class Expectations:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.solution = Solution(case)
        self._repeats = len(self.solution.units) < len(case.units)

    @cached_property
    def _divisors(self) -> Array:
        return _divisors(self.case)

    @cached_property
    def _gain(self) -> Array:
        return unit_gain(self.solution.units)

    @cached_property
    def _scale(self) -> Callable[[int], Array]:
        return cache(partial(unit_scale, self.solution.units))

    @cached_property
    def _out_of_range(self) -> Array:
        return np.asarray(self._scale(0) > self.case.dtype.max)

    def __getitem__(self, probe: Probe) -> Expected:
        with np.errstate(all="ignore"):
            return self._of_call(probe, self._of_units(probe))

    def _of_units(self, probe: Probe) -> Expected:
        """For the distinct units, before the cotangent and the reduction."""
        dtype, units, truth = self.case.dtype, self.solution.units, self.solution.truth
        exact, slack, shift, reach = truth[probe]
        # The derivative by a weight does not grow with that weight.
        own = {name for name in (probe.arg, probe.along) if name and units.form.tensors[name].factor}
        gain = column(unit_gain(units, own) if own else self._gain, exact)
        scale = column(self._scale(probe.kind.order), exact) * gain
        tight, loose = bands(exact, slack, scale, np.maximum(gain, 1), dtype)
        if (terms := max(units.sizes.values(), default=1)) > 4:
            pairwise, serial = summation_bands(terms, np.abs(exact), dtype)
            tight, loose = (
                tight + pairwise,
                loose + np.maximum(serial, summation_bands(terms, scale, dtype)[1]),
            )
        limit = dtype.max * np.where((gain > 0) & (gain < 1), gain, 1)
        # The op's natural variables are out of the dtype's range, as the logits of a projection can be.
        reach = np.where(column(self._out_of_range, exact), ANYTHING, reach)
        if probe == VALUE:
            return Expected(exact, tight, loose, shift, reach, np.abs(exact) + tight > limit)
        # The products with the cotangent and the direction round too.
        loose = loose + 2 * dtype.eps * np.where(np.isfinite(exact), np.abs(exact), 0)
        if probe.direction and units.width > 1:
            # A row's products with the direction may each be flushed, where the arithmetic has float32's range.
            flushed = 2 * units.width * min(dtype.tiny, DType.FLOAT32.tiny) * np.maximum(gain, 1)
            at_risk = (np.abs(exact) >= dtype.tiny) & (np.abs(exact) * dtype.eps < flushed)
            reach = np.where(at_risk, np.maximum(reach, flushed), reach)
        overflows = np.abs(exact) + slack / dtype.eps > limit / _HEADROOM
        unbounded = per_unit(np.abs(truth[VALUE].value) > dtype.max, np.logical_and, True)
        for name in {probe.arg, probe.along} - {""} if probe.kind is not Kind.GRAD else ():
            slopes = truth[Probe(Kind.GRAD, name)].value
            unbounded = unbounded | per_unit(np.abs(slopes) > dtype.max, np.logical_or, False)
        reach = np.where(column(unbounded, exact) | (np.abs(exact) > dtype.max), ANYTHING, reach)
        return Expected(exact, tight, loose, shift, reach, overflows)

    def _of_call(self, probe: Probe, unit: Expected) -> Expected:
        case, dtype = self.case, self.case.dtype
        fields = [unit.exact, unit.tight, unit.loose, unit.shift, unit.reach, unit.overflows]
        if self._repeats:
            fields = [field[self.solution.place] for field in fields]
        exact, tight, loose, shift, reach, overflows = fields
        factor = column(np.asarray(_cotangents(case, probe) / self._divisors), exact)
        if factor.ndim == 0 or factor.size != 1 or factor.item() != 1:
            size = np.abs(factor)
            exact, shift, reach = (
                exact * factor,
                shift * factor,
                np.where(reach == ANYTHING, reach, reach * size),
            )
            # The result is rounded to the dtype after it is scaled, so it keeps a whole allowance for underflow.
            underflow = dtype.tiny * np.maximum(1 - size, 0)
            tight, loose = (
                tight * size + underflow * case.separable(probe),
                loose * size + underflow * case.separable(probe),
            )
        if not case.separable(probe) or case.copies > 1:
            terms = len(case.units) * math.prod(case.units.core(probe)) // max(1, math.prod(case.shape(probe)))
            magnitude, exact, tight, loose, shift, reach, overflows = (
                _total(case, probe, np.asarray(part, float))[None]
                for part in (np.abs(exact), exact, tight, loose, shift, reach, overflows)
            )
            pairwise, serial = summation_bands(terms * case.copies, magnitude, dtype)
            tight, loose = tight + pairwise + dtype.tiny, loose + serial + dtype.tiny
            overflows = (overflows > 0) | (magnitude > dtype.max)
        if not self._divisors.all():
            # The mean of nothing.
            void = column(self._divisors == 0, exact) if case.separable(probe) else np.ones((), bool)
            exact, reach = np.where(void, np.nan, exact), np.where(void, ANYTHING, reach)
            tight, loose = np.where(void, 0, tight), np.where(void, 0, loose)
        return Expected(exact, tight, loose, shift, reach, overflows)
