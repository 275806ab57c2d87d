"""From the truth about each unit to what a whole call should return: weights, cotangent, reduction, broadcasting.

A result whose elements each belong to one unit is kept as (units, *core). Any other is kept as (1, *shape).
"""

import math
from collections.abc import Callable, Collection
from functools import cache, cached_property, lru_cache, partial

import numpy as np

from oracle.expect.confirm import mpmath_results
from oracle.expect.solution import Solution, essentials
from oracle.expect.truth import ANYTHING
from oracle.expect.verdict import Expected, bands, summation_bands
from oracle.spec.case import Case
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import invoke
from oracle.spec.quantity import VALUE, Mode, Quantity
from oracle.spec.units import COTANGENT, Units, column, divisor, flatten, per_unit, unflatten

#: Cotangents and directions are drawn no smaller than 1/2, so a derivative is at most 4 times what they leave.
_HEADROOM = 4


def arrange(case: Case, quantity: Quantity, result: Array) -> Array:
    """A result in the caller's shape, laid out like its `Expected`."""
    if not case.separable(quantity):
        return result[None]
    tensor = case.overload.result if quantity.like_output else case.overload.tensors[quantity.arg]
    return np.asarray(flatten(tensor, result, case.batch, case.options))


def _total(case: Case, quantity: Quantity, parts: Array) -> Array:
    """Add up the units' parts of a result, in the caller's shape."""
    tensor = case.overload.result if quantity.like_output else case.overload.tensors[quantity.arg]
    shape = case.shape(quantity)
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
    overload, options = case.overload, case.options
    if case.piece is None or overload.reduction(options) == "none":
        return np.asarray(divisor(overload, case.units.tensors, options, case.batch), float)
    parts = [np.broadcast_to(_divisors(piece), len(piece.units)) for piece in case.pieces()]
    return np.concatenate(parts)


def _cotangents(case: Case, quantity: Quantity) -> Array:
    """The cotangent's factor in each unit's result. That of a row of outputs is already inside the truth."""
    return np.ones(()) if quantity.like_output or case.overload.output else case.units.arrays[COTANGENT]


@lru_cache(maxsize=1)
def exact_result(case: Case, quantity: Quantity) -> Array:
    """The result from mpmath, in the caller's shape, rounded to float64 only at the end."""
    units = essentials(case.units, [quantity])
    first, place = units.distinct()
    parts = mpmath_results(units.take(first), [quantity])[quantity][place]
    divisors = _divisors(case)
    if not divisors.all():
        return np.full(case.shape(quantity), np.nan)
    with np.errstate(all="ignore"):
        parts = parts * column(_cotangents(case, quantity), parts) / column(divisors, parts)
        return _total(case, quantity, parts).astype(float)


def unit_scale(units: Units, order: int) -> Array:
    """The size of a typical result of each unit, before its weights."""
    size = np.abs(np.where(np.isfinite(units.position), units.position, 0))
    if units.overload.scale is None:
        return np.maximum(1, size) if order == 0 else np.ones(len(units))
    given = {**dict.fromkeys(units.overload.tensors), **units.tensors, **units.options}
    scale = invoke(units.overload.scale, {**given, "order": order, "size": size})
    return np.asarray(np.nan_to_num(np.broadcast_to(scale, len(units)), nan=0))


def unit_gain(units: Units, without: Collection[str] = ()) -> Array:
    """The product of each unit's weights. One that only weighs a part of the result, counts as at least 1."""
    gain = np.ones(len(units))
    for name, array in units.reals.items():
        tensor = units.overload.tensors[name]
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

    def __getitem__(self, quantity: Quantity) -> Expected:
        with np.errstate(all="ignore"):
            return self._of_call(quantity, self._of_units(quantity))

    def _of_units(self, quantity: Quantity) -> Expected:
        """For the distinct units, before the cotangent and the reduction."""
        dtype, units, truth = self.case.dtype, self.solution.units, self.solution.truth
        exact, sensitivity, open_offset, open_radius = truth[quantity]
        # The derivative by a weight does not grow with that weight.
        own = {name for name in (quantity.arg, quantity.along) if name and units.overload.tensors[name].factor}
        gain = column(unit_gain(units, own) if own else self._gain, exact)
        scale = column(self._scale(quantity.mode.order), exact) * gain
        accurate_tolerance, imprecise_tolerance = bands(exact, sensitivity, scale, np.maximum(gain, 1), dtype)
        if (terms := max(units.sizes.values(), default=1)) > 4:
            pairwise, serial = summation_bands(terms, np.abs(exact), dtype)
            accurate_tolerance, imprecise_tolerance = (
                accurate_tolerance + pairwise,
                imprecise_tolerance + np.maximum(serial, summation_bands(terms, scale, dtype)[1]),
            )
        limit = dtype.max * np.where((gain > 0) & (gain < 1), gain, 1)
        # The op's natural variables are out of the dtype's range, as the logits of a projection can be.
        open_radius = np.where(column(self._out_of_range, exact), ANYTHING, open_radius)
        if quantity == VALUE:
            return Expected(
                exact,
                accurate_tolerance,
                imprecise_tolerance,
                open_offset,
                open_radius,
                np.abs(exact) + accurate_tolerance > limit,
            )
        # The products with the cotangent and the direction round too.
        imprecise_tolerance = imprecise_tolerance + 2 * dtype.eps * np.where(np.isfinite(exact), np.abs(exact), 0)
        if quantity.direction and units.width > 1:
            # A row's products with the direction may each be flushed, where the arithmetic has float32's range.
            flushed = 2 * units.width * min(dtype.tiny, DType.FLOAT32.tiny) * np.maximum(gain, 1)
            at_risk = (np.abs(exact) >= dtype.tiny) & (np.abs(exact) * dtype.eps < flushed)
            open_radius = np.where(at_risk, np.maximum(open_radius, flushed), open_radius)
        overflows = np.abs(exact) + sensitivity / dtype.eps > limit / _HEADROOM
        unbounded = per_unit(np.abs(truth[VALUE].value) > dtype.max, np.logical_and, True)
        for name in {quantity.arg, quantity.along} - {""} if quantity.mode is not Mode.GRAD else ():
            slopes = truth[Quantity(Mode.GRAD, name)].value
            unbounded = unbounded | per_unit(np.abs(slopes) > dtype.max, np.logical_or, False)
        open_radius = np.where(column(unbounded, exact) | (np.abs(exact) > dtype.max), ANYTHING, open_radius)
        return Expected(exact, accurate_tolerance, imprecise_tolerance, open_offset, open_radius, overflows)

    def _of_call(self, quantity: Quantity, unit: Expected) -> Expected:
        case, dtype = self.case, self.case.dtype
        fields = [
            unit.exact,
            unit.accurate_tolerance,
            unit.imprecise_tolerance,
            unit.open_offset,
            unit.open_radius,
            unit.overflows,
        ]
        if self._repeats:
            fields = [field[self.solution.place] for field in fields]
        exact, accurate_tolerance, imprecise_tolerance, open_offset, open_radius, overflows = fields
        factor = column(np.asarray(_cotangents(case, quantity) / self._divisors), exact)
        if factor.ndim == 0 or factor.size != 1 or factor.item() != 1:
            size = np.abs(factor)
            exact, open_offset, open_radius = (
                exact * factor,
                open_offset * factor,
                np.where(open_radius == ANYTHING, open_radius, open_radius * size),
            )
            # The result is rounded to the dtype after it is scaled, so it keeps a whole allowance for underflow.
            underflow = dtype.tiny * np.maximum(1 - size, 0)
            accurate_tolerance, imprecise_tolerance = (
                accurate_tolerance * size + underflow * case.separable(quantity),
                imprecise_tolerance * size + underflow * case.separable(quantity),
            )
        if not case.separable(quantity) or case.copies > 1:
            terms = len(case.units) * math.prod(case.units.core(quantity)) // max(1, math.prod(case.shape(quantity)))
            magnitude, exact, accurate_tolerance, imprecise_tolerance, open_offset, open_radius, overflows = (
                _total(case, quantity, np.asarray(part, float))[None]
                for part in (
                    np.abs(exact),
                    exact,
                    accurate_tolerance,
                    imprecise_tolerance,
                    open_offset,
                    open_radius,
                    overflows,
                )
            )
            pairwise, serial = summation_bands(terms * case.copies, magnitude, dtype)
            accurate_tolerance, imprecise_tolerance = (
                accurate_tolerance + pairwise + dtype.tiny,
                imprecise_tolerance + serial + dtype.tiny,
            )
            overflows = (overflows > 0) | (magnitude > dtype.max)
        if not self._divisors.all():
            # The mean of nothing.
            void = column(self._divisors == 0, exact) if case.separable(quantity) else np.ones((), bool)
            exact, open_radius = np.where(void, np.nan, exact), np.where(void, ANYTHING, open_radius)
            accurate_tolerance, imprecise_tolerance = (
                np.where(void, 0, accurate_tolerance),
                np.where(void, 0, imprecise_tolerance),
            )
        return Expected(exact, accurate_tolerance, imprecise_tolerance, open_offset, open_radius, overflows)
