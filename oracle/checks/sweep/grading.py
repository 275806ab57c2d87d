"""Grade a block, by the cheapest source that may judge each point.

The JAX reference clears most points. The rest get `compare`'s own expectations: from exact arithmetic wherever a
convention can apply, and from the reference only once exact arithmetic has borne it out on a sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from oracle.cases.plan import FIRST_ORDER
from oracle.checks.sweep.bracket import bracketed_truth, pointwise_truth
from oracle.checks.sweep.calls import Results
from oracle.checks.sweep.screen import SUSPECT, BlockScreen, Reference
from oracle.expect.exact_truth import exact_truth
from oracle.expect.expectations import Expectations
from oracle.expect.solution import Solution
from oracle.expect.truth import Truth
from oracle.expect.verdict import ACCURATE, GRADES
from oracle.judge.graded import Numbers
from oracle.spec.case import Case
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import invoke
from oracle.spec.quantity import Quantity
from oracle.spec.units import Units

#: Beyond the grades' ranks: no exact result was found, and no result was returned.
UNSETTLED, MISSED = len(GRADES), len(GRADES) + 1
#: So few points are quicker in exact arithmetic than by any other way.
_FEW = 256
#: Of each grade that the reference gives in a block, this many points and the worst are put to exact arithmetic.
_SAMPLE = 16
#: Within this many roundings of a landmark, a comparison can go either way.
_NEAR = 8


@dataclass
class Marks:
    """One quantity's results at each point of a block."""

    #: The error in ULPs; negative for a convention, and where there is no verdict.
    ulps: Array
    #: None if all are accurate.
    ranks: Array | None = None

    def put(self, index: Any, other: "Marks") -> None:
        if self.ranks is None:
            self.ranks, self.ulps = np.zeros(len(self.ulps), np.int8), self.ulps.astype(float)
        self.ranks[index], self.ulps[index] = other.ranks, other.ulps


Sheet: TypeAlias = dict[Quantity, Marks]


@dataclass(frozen=True)
class BlockGrader:
    dtype: DType
    swept: Sequence[str]
    quantities: Sequence[Quantity]
    #: Whether blocks hold the consecutive inputs of one binade.
    dense: bool
    #: False if the op has no reference that may be relied on.
    screens: bool
    _fixed_spots: list[Array] = field(default_factory=list)

    @cached_property
    def screen(self) -> BlockScreen:
        return BlockScreen(self.dtype, self.swept, self.quantities)

    def __call__(self, units: Units, observed: Results) -> Sheet:
        """In each swept tensor, the units are all finite, all infinite or all NaN."""
        leading = [units.arrays[name][0] for name in self.swept]
        if np.isnan(leading).any():
            # Every NaN has the same truth.
            one = units.take(slice(1))
            return self._marked(one, exact_truth(one, self.quantities, self.dtype), observed)
        if np.isinf(leading).any() or len(units) <= _FEW or not self.screens:
            return self._exactly(units, observed)
        ties = self._ties(units)
        if self.dense and not len(ties) and (errors := self.screen.errors_if_plain(units, observed)):
            return {quantity: Marks(each) for quantity, each in errors.items()}
        reference = self.screen.reference(units)
        sheet = {quantity: Marks(each) for quantity, each in self.screen.errors(units, reference, observed).items()}
        suspects = np.flatnonzero(np.any([marks.ulps == SUSPECT for marks in sheet.values()], axis=0))
        delicate = self._delicate(units.take(suspects)) | (len(suspects) <= _FEW)
        accused = {quantity: observed[quantity] for quantity, marks in sheet.items() if marks.ulps.min() == SUSPECT}
        doubtful = self._try_reference(units, accused, reference, suspects[~delicate], sheet)
        exact = np.zeros(len(units), bool)
        exact[ties] = exact[suspects[delicate]] = exact[doubtful] = True
        if len(index := np.flatnonzero(exact)):
            _fill(sheet, index, self._exactly(units.take(index), _taken(observed, index)))
        return sheet

    def _try_reference(
        self, units: Units, observed: Results, reference: Reference, index: Array, sheet: Sheet
    ) -> Array:
        """Enter the reference's grades of the units at `index`. Returns those that it cannot be trusted with."""
        if not len(index):
            return index
        part, results = units.take(index), _taken(observed, index)
        truth = Truth(part, self.quantities)
        for quantity, (exact, sensitivity) in reference.items():
            truth[quantity].value[:], truth[quantity].sensitivity[:] = exact[index], sensitivity[index]
        graded = self._marked(part, truth, results)
        blind = np.isnan(truth.matrix[0]).any(axis=0)
        if len(sample := _sample(graded, ~blind)):
            confirmed = self._marked(
                part.take(sample), exact_truth(part.take(sample), self.quantities, self.dtype), _taken(results, sample)
            )
            if any(np.any(np.take(graded[quantity].ranks, sample) != confirmed[quantity].ranks) for quantity in graded):  # type: ignore[arg-type]
                return index
        _fill(sheet, index, graded)
        return np.asarray(index[blind])

    def _exactly(self, units: Units, observed: Results) -> Sheet:
        solve = bracketed_truth if self.dense and len(units) > _FEW else pointwise_truth
        return self._marked(units, solve(units, self.quantities, self.dtype), observed)

    def _marked(self, units: Units, truth: Truth, observed: Results) -> Sheet:
        case = Case.of(units, self.dtype, modes=FIRST_ORDER)
        expectations = Expectations(case, Solution.given(units, self.dtype, truth))
        graded = {q: Numbers.graded(np.asarray(x, float), expectations[q], self.dtype) for q, x in observed.items()}
        return {q: Marks(x.ulps, np.where(x.unsettled, np.int8(UNSETTLED), x.grades)) for q, x in graded.items()}

    def _spots(self, units: Units) -> list[Array]:
        """The values of the main tensor at which the op may have a kink or a jump: one for all units, or one each."""
        overload = units.overload
        others = {
            name: x if name in self.swept else x[:1] for name, x in units.reals.items() if name != overload.main.name
        }
        origin = others.get(overload.main.relative_to or "", np.zeros(1))
        marks = [0, *invoke(overload.landmarks, units.options)]
        ends = [np.array([getattr(overload.main.domain, end)]) for end in ("low", "high")]
        equals = [
            x for name, x in others.items() if not (overload.tensors[name].factor or overload.tensors[name].derived)
        ]
        return [self.dtype.round(spot) for spot in (*(origin + mark for mark in marks), *ends, *equals)]

    def spots_between(self, units: Units) -> list[Array]:
        """In a sweep of one tensor, the possible kinks and jumps from the first of the `units` to the last."""
        inputs = units.arrays[self.swept[0]]
        self._fixed_spots[:] = self._fixed_spots or self._spots(units)
        return [spot for spot in self._fixed_spots if inputs[0] <= spot[0] <= inputs[-1]]

    def _ties(self, units: Units) -> Array:
        """The reference takes one side there, so it could pass a convention off as accurate."""
        inputs = units.arrays[self.swept[0]]
        spots = self._spots(units) if len(self.swept) > 1 else self.spots_between(units)
        return np.flatnonzero(np.any([inputs == spot for spot in spots], axis=0))

    def _delicate(self, units: Units) -> Array:
        """Where a convention can apply, of which the reference knows nothing."""
        inputs, found = units.arrays[self.swept[0]], np.zeros(len(units), bool)
        if not len(units):
            return found
        for name, array in units.reals.items():
            found |= (np.abs(array) < self.dtype.tiny) & ((array != 0) | (name in self.swept))
            if name in self.swept:
                found |= np.isin(array, getattr(units.overload.tensors[name].domain, "hard", ()))
        size = np.maximum(np.abs(inputs), np.abs(inputs - units.position))
        for spot in self._spots(units):
            found |= np.abs(inputs - spot) <= _NEAR * self.dtype.eps * size
        return found


def _sample(sheet: Sheet, among: Array) -> Array:
    chosen = [np.arange(0)]
    for marks in sheet.values():
        for rank in range(ACCURATE + 1, len(GRADES)):
            if len(rows := np.flatnonzero((marks.ranks == rank) & among)):
                chosen += [rows[np.linspace(0, len(rows) - 1, _SAMPLE).astype(int)], rows[[marks.ulps[rows].argmax()]]]
    return np.unique(np.concatenate(chosen))


def _taken(results: Results, index: Array) -> Results:
    return {quantity: array[index] for quantity, array in results.items()}


def _fill(sheet: Sheet, index: Array, part: Sheet) -> None:
    for quantity, marks in part.items():
        sheet[quantity].put(index, marks)
