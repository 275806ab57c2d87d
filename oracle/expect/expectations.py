"""From the truth about each unit to what a whole call should return: weights, cotangent, reduction, broadcasting.

A result whose elements each belong to one unit is kept as (units, *core). Any other is kept as (1, *shape).
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache

import numpy as np

from oracle.exact.state import called_in
from oracle.expect import tolerance
from oracle.expect.confirm import mpmath_results
from oracle.expect.doubles import term_sizes
from oracle.expect.scale import scales, small_norms, unit_gain
from oracle.expect.screen import screened_truth, summed_gradient
from oracle.expect.solution import Solution, essentials
from oracle.expect.tolerance import Expected
from oracle.expect.truth import ANY_FINITE, ANYTHING
from oracle.spec.case import TRAINING, Case
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Tensor
from oracle.spec.quantity import VALUE, Mode, Quantity
from oracle.spec.units import COTANGENT, Units, column, divisor, flatten, per_unit, unflatten

#: Cotangents and directions are drawn no smaller than 1/2, so a derivative is at most 4 times what they leave.
_HEADROOM = 4


def shaped_like(case: Case, quantity: Quantity) -> Tensor:
    """The argument of the `case`, or its output, whose shape the `quantity` has."""
    return case.overload.result if quantity.like_output else case.overload.tensors[quantity.arg]


def arrange(case: Case, quantity: Quantity, result: Array) -> Array:
    """The `case`'s `result` for the `quantity`, from the caller's shape to that of its `Expected`."""
    if not case.separable(quantity):
        return result[None]
    return np.asarray(flatten(shaped_like(case, quantity), result, case.batch, case.options))


def _added_up(case: Case, quantity: Quantity, parts: Array) -> Array:
    """The sum of the units' `parts` of a result, in the caller's shape."""
    tensor, shape = shaped_like(case, quantity), case.shape(quantity)
    if len(shape) == len(tensor.core):
        # NumPy adds in pairs only along a contiguous axis.
        summed = np.ascontiguousarray(np.moveaxis(parts, 0, -1)).sum(axis=-1, keepdims=True)
        return np.asarray(unflatten(tensor, np.moveaxis(summed, -1, 0), (), case.options))
    full = unflatten(tensor, parts, case.batch, case.options)
    padded = (1,) * (full.ndim - len(aligned := tensor.aligned(shape, case.batch))) + aligned
    axes = tuple(axis for axis, size in enumerate(padded) if size != full.shape[axis])
    return np.asarray(full.sum(axis=axes, keepdims=True)).reshape(shape)


def divisors_of(case: Case) -> Array:
    """What the `case` divides its units' results by: one number, or one for each unit."""
    overload, options, units = case.overload, case.options, case.units
    if case.piece and overload.reduction(options) != "none":
        return np.concatenate([np.broadcast_to(divisors_of(piece), len(piece.units)) for piece in case.pieces()])
    once = np.asarray(divisor(overload, units.tensors, options, case.batch), float)
    if case.copies == 1:
        return once
    # A divisor either counts something, and then grows with the copies, or does not.
    doubled = units.take(np.tile(np.arange(len(units)), 2)).tensors
    twice = np.asarray(divisor(overload, doubled, options, (2 * case.batch[0], *case.batch[1:])), float)
    return np.asarray(once + ((twice[: len(units)] if twice.ndim else twice) - once) * (case.copies - 1))


def _cotangents(case: Case, quantity: Quantity) -> Array:
    """The cotangent's factor in each unit's result. That of a row of outputs is already inside the truth."""
    return np.ones(()) if quantity.like_output or case.overload.output else case.units.arrays[COTANGENT]


@lru_cache(maxsize=1)
def exact_result(case: Case, quantity: Quantity) -> Array:
    """The `quantity` of the `case` in high precision, in the caller's shape, rounded to float64 only at the end."""
    units = essentials(case.units, [quantity])
    first, place = units.distinct()
    with called_in(case.dtype):
        parts = mpmath_results(units.take(first), [quantity])[quantity][place]
    if not (divisors := divisors_of(case)).all():
        return np.full(case.shape(quantity), np.nan)
    with np.errstate(all="ignore"):
        parts = parts * column(_cotangents(case, quantity), parts) / column(divisors, parts)
        copies = case.copies if case.is_summed(quantity) else 1
        return np.asarray(_added_up(case, quantity, parts) * copies).astype(float)


@dataclass(frozen=True)
class Total:
    """The sums of what is expected of some terms. Those of the parts of a batch add up."""

    terms: int
    exact: Array
    magnitude: Array
    accurate_tolerance: Array
    imprecise_tolerance: Array
    open_offset: Array
    open_radius: Array
    overflows: Array

    def __add__(self, other: "Total") -> "Total":
        return Total(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    def times(self, copies: int) -> "Total":
        """The total of so many `copies` of the terms."""
        return Total(*(getattr(self, each.name) * copies for each in fields(self)))

    def expected(self, dtype: DType) -> Expected:
        """What a sound sum of the terms is in the `dtype`."""
        pairwise, blocked = tolerance.sum_errors(self.terms, dtype)
        size = np.where(np.isfinite(self.magnitude), self.magnitude, 0)
        return Expected(
            self.exact,
            self.accurate_tolerance + pairwise * size + dtype.tiny,
            self.imprecise_tolerance + blocked * size + dtype.tiny,
            self.open_offset,
            self.open_radius,
            (self.overflows > 0) | (self.magnitude > dtype.max),
            self.magnitude if self.exact.ndim == 1 else None,
        )


class Expectations:
    """What each quantity of one call should be."""

    def __init__(self, case: Case, solution: Solution | None = None) -> None:
        self.case, self.solution = case, solution or Solution.of(case)

    @cached_property
    def _divisors(self) -> Array:
        return divisors_of(self.case)

    def __contains__(self, quantity: Quantity) -> bool:
        """Whether the `quantity` can be judged. A screened sum over the rows can be only on a workload, by its norm."""
        is_normwise = self.case.regime is not None and quantity.mode is Mode.GRAD
        return quantity in self.solution.truth.quantities or is_normwise

    def __getitem__(self, quantity: Quantity) -> Expected:
        case = self.case
        with np.errstate(all="ignore"):
            if case.separable(quantity) and quantity in self.solution.truth.quantities:
                expected = self._terms(quantity, self._divisors)
            else:
                copies = case.copies if case.is_summed(quantity) else 1
                expected = self.total(quantity, self._divisors).times(copies).expected(case.dtype)
        if self._divisors.all():
            return expected
        # The mean of nothing may be anything.
        void = column(self._divisors == 0, expected.exact) if case.separable(quantity) else np.ones((), bool)
        blanks = {"exact": np.nan, "accurate_tolerance": 0, "imprecise_tolerance": 0, "open_radius": ANYTHING}
        return replace(expected, **{name: np.where(void, x, getattr(expected, name)) for name, x in blanks.items()})

    def total(self, quantity: Quantity, divisors: Array) -> Total:
        """The sum of the units' parts of the `quantity`, each divided by its one of the `divisors`."""
        case = self.case
        if quantity not in self.solution.truth.quantities:
            exact = self._summed_gradient(quantity, divisors)
            nothing, any_finite = np.zeros(exact.shape), np.full(exact.shape, math.sqrt(ANY_FINITE))
            return Total(len(case.units), exact, np.abs(exact), any_finite, any_finite, nothing, nothing, nothing)
        exact, *others = _arrays(self._terms(quantity, divisors))
        sums = (_added_up(case, quantity, np.asarray(x, float))[None] for x in (exact, np.abs(exact), *others))
        return Total(exact.size // max(1, math.prod(case.shape(quantity))), *sums)

    def as_stored(self, quantity: Quantity, divisors: Array | None = None) -> Array | None:
        """The `quantity` if the intermediates that implementations hold are rounded to the dtype. None if there are
        none.

        `divisors` take the place of the call's own.
        """
        case, solution = self.case, self.solution
        if not case.overload.stores:
            return None
        copies = case.copies if case.is_summed(quantity) else 1
        divisors = self._divisors if divisors is None else divisors
        if not quantity.like_output and case.shared(quantity.arg):
            return self._summed_gradient(quantity, divisors, case.dtype) * copies
        truth = screened_truth(solution.units, [quantity], case.dtype, sensitive=False, storing=True)
        parts = truth[quantity].value[solution.place]
        parts = parts * column(np.asarray(_cotangents(case, quantity) / divisors), parts)
        return parts if case.separable(quantity) else _added_up(case, quantity, parts)[None] * copies

    def _summed_gradient(self, quantity: Quantity, divisors: Array, storage: DType | None = None) -> Array:
        solution = self.solution
        factors = np.broadcast_to(_cotangents(self.case, quantity) / divisors, len(solution.place))
        return summed_gradient(solution.units, quantity.arg, np.bincount(solution.place, factors), storage)

    def _terms(self, quantity: Quantity, divisors: Array) -> Expected:
        """For each unit of the call, after its cotangent and its divisor."""
        case, unit = self.case, self._of_units(quantity)
        if len(self.solution.units) < len(case.units):
            unit = Expected(*(field[self.solution.place] for field in _arrays(unit)))
        factor = column(np.asarray(_cotangents(case, quantity) / divisors), unit.exact)
        if factor.size == 1 and factor.item() == 1:
            return unit
        size = np.abs(factor)
        # The result is rounded to the dtype after it is scaled, so it keeps a whole allowance for underflow.
        underflow = case.dtype.tiny * np.maximum(1 - size, 0) if case.separable(quantity) else 0
        has_conventions = unit.open_radius.any()
        return Expected(
            unit.exact * factor,
            unit.accurate_tolerance * size + underflow,
            unit.imprecise_tolerance * size + underflow,
            unit.open_offset * factor if has_conventions else unit.open_offset,
            np.where(unit.open_radius == ANYTHING, ANYTHING, unit.open_radius * size)
            if has_conventions
            else unit.open_radius,
            unit.overflows,
        )

    def _of_units(self, quantity: Quantity) -> Expected:
        """For the distinct units, before the cotangent and the reduction."""
        dtype, units, truth = self.case.dtype, self.solution.units, self.solution.truth
        exact, sensitivity, open_offset, open_radius = truth[quantity]
        gain, terms = column(unit_gain(units, quantity), exact), max(units.sizes.values(), default=1)
        accurate = tolerance.accurate_tolerance(exact, sensitivity, gain, terms, dtype)
        is_first_look, never = not self.solution.sensitive, np.broadcast_to(False, exact.shape)
        if is_first_look and self.case.regime not in TRAINING:
            # A first look at a large call only asks whether all is accurate.
            return Expected(exact, accurate, accurate, open_offset, open_radius, never)
        scale = scales(units, truth.quantities, dtype)[quantity] * gain
        if (sizes := self._term_sizes.get(Quantity(Mode.GRAD, quantity.arg))) is not None:
            scale = np.maximum(
                scale, sizes if quantity.mode is Mode.GRAD else column(per_unit(sizes, np.maximum, 0), exact)
            )
        drift = np.zeros(())
        if self._offsets.any():
            offset, position = column(self._offsets, exact), column(units.position, exact)
            drift = tolerance.input_drift(offset, position, exact, sensitivity, scale, dtype)
        elif quantity == VALUE:
            drift = tolerance.term_drift(column(_shared_sizes(units), exact), scale, dtype)
        imprecise = tolerance.imprecise_tolerance(
            exact, sensitivity, gain, terms, dtype, order=quantity.mode.order, scale=scale, drift=drift
        )
        # The points of a generated workload are only kept from being wrong. Its norm judges the rest.
        accurate = imprecise if self.case.regime in TRAINING else accurate
        if is_first_look:
            return Expected(exact, accurate, imprecise, open_offset, open_radius, never)
        limit = dtype.max * np.where((gain > 0) & (gain < 1), gain, 1)
        if quantity == VALUE:
            return Expected(exact, accurate, imprecise, open_offset, open_radius, np.abs(exact) + accurate > limit)
        overflows = np.abs(exact) + sensitivity / dtype.eps > limit / _HEADROOM
        return Expected(exact, accurate, imprecise, open_offset, self._open_derivatives(quantity, gain), overflows)

    def _open_derivatives(self, quantity: Quantity, gain: Array) -> Array:
        """The derivative's open radius, with what the dtype's range leaves open."""
        dtype, truth, width = self.case.dtype, self.solution.truth, self.solution.units.width
        exact, _, _, radius = truth[quantity]
        if quantity.direction and width > 1:
            # A row's products with the direction may each be flushed, where the arithmetic has float32's range.
            flushed = 2 * width * min(dtype.tiny, DType.FLOAT32.tiny) * np.maximum(gain, 1)
            at_risk = (np.abs(exact) >= dtype.tiny) & (np.abs(exact) * dtype.eps < flushed)
            radius = np.where(at_risk, np.maximum(radius, flushed), radius)
        unbounded = per_unit(np.abs(truth[VALUE].value) > dtype.max, np.logical_and, True)
        for name in (quantity.arg, quantity.along) if quantity.mode is not Mode.GRAD else ():
            if (gradient := Quantity(Mode.GRAD, name)) in truth.quantities:
                unbounded = unbounded | per_unit(np.abs(truth[gradient].value) > dtype.max, np.logical_or, False)
        return np.where(column(unbounded, exact) | (np.abs(exact) > dtype.max), ANYTHING, radius)

    @cached_property
    def _term_sizes(self) -> dict[Quantity, Array]:
        solution = self.solution
        return term_sizes(solution.units, solution.truth.quantities, solution.dtype) if self.case.overload.whole else {}

    @cached_property
    def _offsets(self) -> Array:
        return _common_offsets(self.solution.units)


def _arrays(expected: Expected) -> list[Array]:
    """The fields that have an entry for each element, in order."""
    return [getattr(expected, each.name) for each in fields(expected) if each.name != "magnitude"]


def _common_offsets(units: Units) -> Array:
    """For each unit, the size of the raw numbers that an implementation may subtract from each other.

    They are a pointwise tensor's origin, and the maximum of a row of logits. In any other row, each number may be one.
    Where the op divides by a small norm, they count in units of that, and a layer's matrix multiplies them.
    """
    offsets, projection = np.zeros(len(units)), np.ones(1)
    # A bare formula of several numbers may subtract them, though it declares no origin.
    is_unrelated = units.overload.stable is None and len(units.reals) > 1
    for name in units.reals:
        tensor, array = units.overload.tensors[name], units.once(name)
        if tensor.relative_to == "max" or (tensor.masked and tensor.core):
            array = array.max(axis=-1, initial=-np.inf)
        elif tensor.relative_to and not tensor.core:
            array = units.arrays[tensor.relative_to]
        elif not (tensor.core or is_unrelated) or tensor.factor or not tensor.continuous:
            continue
        offset = per_unit(np.where(np.isfinite(array), np.abs(array), 0), np.maximum, 0)
        if len(tensor.core) == 2 and units.is_shared(name):
            projection = np.maximum(projection, offset)
        offsets = np.maximum(offsets, offset / small_norms(units, name))
    return offsets * projection


def _shared_sizes(units: Units) -> Array:
    """For each unit of a pointwise op, the size that its input and its target both reach. For any other op, 0."""
    main, labels = units.overload.main, units.overload.labels
    if labels is None or labels.name not in units.reals or main.core or labels.core:
        return np.zeros(1)
    return np.asarray(np.nan_to_num(np.minimum(*(np.abs(units.arrays[x.name]) for x in (main, labels))), posinf=0))
