"""Graded results along lines and over grids. This runs the implementation, and draws nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from oracle.cases.lines import Axis, plain_unit, varied
from oracle.cases.plan import Plan
from oracle.errors import OracleError
from oracle.expect.verdict import CONVENTION, WRONG
from oracle.judge.graded import Graded
from oracle.judge.grader import Grader
from oracle.judge.profiling import drawn_quantities, first_elements, held
from oracle.run.job import NotOffered, grader_of
from oracle.run.request import Job, resolve_op
from oracle.spec.dtypes import Array
from oracle.spec.observation import Why
from oracle.spec.quantity import VALUE, Quantity
from oracle.spec.units import Units

#: The rank of a point that got no grade.
UNCHECKED = -1
#: How often a call that raises is halved to reach the points that do not.
_HALVINGS = 5


@dataclass(frozen=True)
class Trace:
    """One quantity at each point. A row of results is shown by its first element, and NaN stands for no number."""

    exact: Array
    observed: Array
    #: The error, and its largest `accurate` and `imprecise` sizes, in ULPs.
    ulps: Array
    accurate_tolerance: Array
    imprecise_tolerance: Array
    ranks: Array

    @classmethod
    def blank(cls, count: int) -> "Trace":
        exact, observed, ulps, accurate_tolerance, imprecise_tolerance = np.full((5, count), np.nan)
        return cls(exact, observed, ulps, accurate_tolerance, imprecise_tolerance, np.full(count, UNCHECKED))

    def take(self, index: Array | slice) -> "Trace":
        return Trace(*(field[index] for field in vars(self).values()))

    def put(self, places: Array, part: "Trace") -> None:
        for field, values in zip(vars(self).values(), vars(part).values(), strict=True):
            field[places] = values


@dataclass(frozen=True)
class Series:
    """What one backend gave."""

    backend: str
    #: A row for each axis, and a column for each point.
    points: Array
    labels: tuple[str, ...]
    #: The other arguments, as NAME=VALUE pairs.
    held: str
    #: By quantity.
    traces: dict[str, Trace]
    #: What has no number, and why.
    notes: tuple[str, ...]


class Tracer:
    """On the first overload of the op that the job's backend offers. Raises `NotOffered` if there is none."""

    def __init__(self, job: Job) -> None:
        self._job, self._grader = job, _first_offered(job)
        self.scope = self._grader.scope
        self.overload, self._plan = self.scope.overload, Plan(self.scope)
        self.unit = plain_unit(self._plan)
        self.axis = Axis(self.overload.main.name)
        self.quantities = drawn_quantities(self._plan.packed(self.unit))

    @np.errstate(all="ignore")
    def trace(self, along: dict[Axis, Array], quantities: Sequence[Quantity]) -> Series:
        """The numbers are ones that the dtype holds, and no point comes twice."""
        if pinned := [axis.name for axis in along if axis.name in self.scope.pins]:
            raise OracleError(f"{pinned[0]} is an axis of this plot, so it cannot be pinned; drop it from --set")
        units, points = varied(self.unit, along), np.array([*along.values()])
        places = {point: at for at, point in enumerate(map(tuple, points.T.tolist()))}
        traces, notes = {quantity.name: Trace.blank(len(units)) for quantity in quantities}, dict[str, None]()
        if not self._grader.adapter.differentiates:
            quantities, notes["only values are checked"] = [VALUE], None
        for outcome in self._outcomes(units, list(dict.fromkeys([VALUE, *quantities])), _HALVINGS):
            if (trace := traces.get(outcome.quantity.name)) is None:
                continue
            # A declared limit drops and repeats points, so each is found again by its numbers.
            found = zip(*(axis.read(outcome.case.units).tolist() for axis in along), strict=True)
            _enter(trace, np.array([places[point] for point in found], int), outcome)
            for trouble in [*outcome.defects.values(), *([outcome.failure.message] if outcome.failure else [])]:
                notes[f"{outcome.quantity.name}: {trouble}"] = None
        case = self._plan.packed(units.take([0]))
        if not self.scope.in_range(self._plan.packed(units)).all():
            notes["inputs outside the declared range are not checked"] = None
        labels = tuple(axis.label(self.overload) for axis in along)
        return Series(self._job.backend_name, points, labels, held(case, along), traces, tuple(notes))

    def _outcomes(self, units: Units, quantities: Sequence[Quantity], halvings: int) -> Iterator[Graded]:
        # The highest derivative's expectation rests on those below it, and the other arguments' are not needed.
        case = self.scope.fit(self._plan.packed(units, focus=max(quantities, key=lambda quantity: quantity.mode.order)))
        if case is None or not self._grader.adapter.supports(case):
            return
        outcomes = self._grader.examine(case, quantities)
        failure = outcomes[VALUE].failure
        if failure and failure.why is Why.RAISED and halvings and len(units) > 1:
            middle = math.ceil(len(units) / 2)
            for half in (slice(middle), slice(middle, None)):
                yield from self._outcomes(units.take(half), quantities, halvings - 1)
        else:
            yield from outcomes.values()


def _first_offered(job: Job) -> Grader:
    reasons = []
    for overload in resolve_op(job.op).overloads:
        try:
            return grader_of(job, overload)
        except NotOffered as reason:
            reasons.append(str(reason))
    raise NotOffered(reasons[0])


def _enter(trace: Trace, places: Array, outcome: Graded) -> None:
    numbers = outcome.numbers
    if numbers is None or not outcome.by_unit:
        trace.ranks[places] = WRONG if outcome.defects else UNCHECKED
        return
    expected = numbers.expected
    ulp = outcome.case.dtype.ulp(np.nan_to_num(expected.exact))
    ranks = np.where(np.isnan(expected.accurate_tolerance), UNCHECKED, numbers.grades)
    # A convention has no one right answer to be far from.
    ulps = np.where((ranks == CONVENTION) | (ranks == UNCHECKED), np.nan, numbers.error / ulp)
    found = Trace(
        expected.exact,
        numbers.observed,
        ulps,
        expected.accurate_tolerance / ulp,
        expected.imprecise_tolerance / ulp,
        ranks,
    )
    trace.put(places, Trace(*map(first_elements, vars(found).values())))
