"""Graded results along lines and over grids. This runs the implementation, and draws nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from oracle.cases.lines import Axis, plain_unit, varied
from oracle.cases.plan import Plan
from oracle.errors import OracleError
from oracle.expect.verdict import WRONG
from oracle.judge.bisect import bisected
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
#: How many more calls one that raises may take, to reach the points that do not.
_RETRIES = 64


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
        for outcome in self._graded(units, list(dict.fromkeys([VALUE, *quantities]))):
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

    def _graded(self, units: Units, quantities: Sequence[Quantity]) -> Iterator[Graded]:
        def attempt(part: Units) -> dict[Quantity, Graded]:
            # The highest derivative's expectation rests on those below it, and the other arguments' are not needed.
            case = self.scope.fit(self._plan.packed(part, focus=max(quantities, key=lambda each: each.mode.order)))
            return self._grader.examine(case, quantities) if case and self._grader.adapter.supports(case) else {}

        def halves(part: Units, results: dict[Quantity, Graded]) -> list[Units]:
            failure = results[VALUE].failure if results else None
            is_raised = failure is not None and failure.why is Why.RAISED and len(part) > 1
            return [part.take(half) for half in np.array_split(np.arange(len(part)), 2)] if is_raised else []

        for _, results in bisected(units, attempt(units), attempt, halves, _RETRIES):
            yield from results.values()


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
    expected, ulp = numbers.expected, numbers.ulp
    ranks, ulps = (
        np.where(numbers.unsettled, UNCHECKED, numbers.grades),
        np.where(numbers.ulps < 0, np.nan, numbers.ulps),
    )
    found = Trace(
        expected.exact,
        numbers.observed,
        ulps,
        expected.accurate_tolerance / ulp,
        expected.imprecise_tolerance / ulp,
        ranks,
    )
    trace.put(places, Trace(*map(first_elements, vars(found).values())))
