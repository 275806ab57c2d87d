"""Take one implementation of one overload through its whole plan, in one dtype."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.cases.lines import close_up_units
from oracle.cases.options import combinations, further_values, options, pairs, plain_cotangents
from oracle.cases.plan import FIRST_ORDER, Plan
from oracle.cases.shapes import accumulations, buckets, structures
from oracle.cases.variants import variants
from oracle.expect.verdict import Verdict
from oracle.judge.calls import call
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grader import LONG, SHORT, Grader
from oracle.judge.landmarks import landmark_results
from oracle.judge.profiling import close_up
from oracle.judge.tally import Tally
from oracle.judge.witness import arguments, script
from oracle.report.causes import Cause
from oracle.report.results import Finding, LandmarkResult, Result
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import STANDARD
from oracle.spec.observation import Cost, Reading, Why
from oracle.spec.quantity import VALUE, Mode, Quantity, quantities_of

#: How often a packed case that raises is halved to reach the points that do not.
_HALVINGS = 6
_PADDED = 2048
_COMMON_LIMITS: tuple[dict[str, Any], ...] = (
    *({"ndim": (ndim,)} for ndim in (2, 3, 4)),
    {"multiple": 128},
    {"ndim": (2,), "multiple": 128},
)


class Judge:
    def __init__(self, grader: Grader, tally: Tally, modes: Sequence[Mode], *, secondary: bool = False) -> None:
        """A `secondary` overload of the op may be missing from an implementation altogether."""
        self._grader, self._tally, self._secondary = grader, tally, secondary
        self._scope, self._adapter, self._plan = grader.scope, grader.adapter, Plan(grader.scope)
        self._crashed = False
        overload = self._scope.overload
        given = {*overload.required, *self._scope.free, *self._scope.always, *self._scope.pins}
        self._every = quantities_of(overload, overload.tensors)
        self._offered = list(quantities_of(overload, given, modes if self._adapter.differentiates else (Mode.VALUE,)))
        for quantity in self._every:
            tally.account(quantity.name)
            if quantity not in self._offered:
                why = f"takes no {quantity.arg}" if quantity.arg not in given else "only values are checked"
                tally.leave_out(quantity.name, quantity.name, why)

    def run(self, template: Result, *, lead: bool) -> list[LandmarkResult]:
        """The `lead` dtype gets every case. Where each shape costs a compilation, the others share them out."""
        if not self.open():
            return []
        for case in map(self._padded, self._plan.numerics()):
            self.judge(replace(case, unoptimized=self._adapter.skips_optimizing and case.variant is not Variant.PLAIN))
        seen = self._landmarks(template, whole=lead or self._adapter.cost is Cost.NOTHING)
        self._run_all(replace(case, unoptimized=self._adapter.skips_optimizing) for case in self._variety(lead))
        if lead:
            self._close_up()
        return seen

    def _variety(self, lead: bool) -> Iterator[Case]:
        """The cases with a shape or options of their own: simplest first, where a fault is easiest to read."""
        plan, cost = self._plan, self._adapter.cost
        turn = STANDARD.index(self._scope.dtype) if self._scope.dtype in STANDARD else 0
        step = {Cost.NOTHING: 1, Cost.JIT: 1 if lead else 4, Cost.BUILD: 6 if lead else 24}[cost]
        shapes = (
            case if cost is Cost.NOTHING or case.settings - {"reduction"} else replace(case, modes=FIRST_ORDER)
            for case in structures(plan)
        )
        # An option moves the numerics, which differ from dtype to dtype.
        every, shared = ((), options(plan)) if cost is Cost.BUILD else (options(plan), ())
        yield from every
        yield from itertools.islice(itertools.chain(shared, combinations(plan), shapes), turn % step, None, step)
        if lead and cost is not Cost.BUILD:
            yield from plain_cotangents(plan)
            yield from further_values(plan)
            yield from pairs(plan)
            yield from itertools.islice(buckets(plan), 0, None, 1 if cost is Cost.NOTHING else 3)
        yield from accumulations(plan)
        for case in variants(plan):
            mixed = cost is Cost.JIT and case.variant.mixed and not case.settings - {"reduction"}
            if lead or cost is Cost.NOTHING or mixed:
                yield case

    def open(self, case: Case | None = None) -> bool:
        """Learn from an ordinary call what is offered. False if there is no point in going on."""
        case = case or self._scope.fit(self._padded(self._plan.plain()))
        if case is None:
            self._leave_out_all(self._scope.overload.label or "every case", "outside the declared limits")
            return False
        outcomes = self._grader.examine(case, self._quantities(case))
        value = outcomes[VALUE]
        if (
            value.failure
            and value.failure.why is not Why.CRASHED
            and (self._secondary or value.failure.why is Why.REFUSED)
        ):
            self._leave_out_all(self._scope.overload.label if self._secondary else "this dtype", value.failure.message)
            return False
        if value.numbers is None:
            self._tally.record(self._grader, value)
            self._leave_out_all("every other case", f"an ordinary call fails{self._remedy(value)}")
            return False
        for quantity, outcome in outcomes.items():
            if quantity in self._offered and (why := self._not_offered(outcome)):
                if self._essential(quantity) and outcome.failure:
                    outcome.defects = outcome.defects or {Cause.NO_GRADIENT: outcome.failure.message}
                    self._tally.record(self._grader, outcome)
                # Without an argument's gradient, its other derivatives mean nothing.
                for each in [
                    each
                    for each in self._offered
                    if each == quantity or (quantity.mode is Mode.GRAD and quantity.arg in (each.arg, each.along))
                ]:
                    self._offered.remove(each)
                    self._tally.leave_out(each.name, _named(each), why)
        return True

    def _remedy(self, failed: Graded) -> str:
        """The first of some common limits under which the call goes through."""
        if failed.failure is None or failed.failure.why is not Why.RAISED:
            return ""
        for limits in _COMMON_LIMITS:
            scope = replace(self._scope, limits=replace(self._scope.limits, **limits))
            case = scope.fit(Plan(scope).plain())
            if case and isinstance(call(self._adapter, case, [VALUE]).results[VALUE], Reading):
                flags = (f" --limit {name}={np.squeeze(value)}" for name, value in limits.items())
                return f"; declare{''.join(flags)}"
        return ""

    def _padded(self, case: Case) -> Case:
        """Where each shape costs a compilation, the packed cases repeat their units up to one common length."""
        count = len(case.units)
        if self._adapter.cost is Cost.NOTHING or case.piece or len(case.batch) != 1 or not 0 < count < _PADDED:
            return case
        if case.overload.reduction(case.options) != "none" or case.units.width > 8:
            return case
        return replace(case, arrays=case.with_units(case.units.take(np.arange(_PADDED) % count)).arrays)

    def _essential(self, quantity: Quantity) -> bool:
        return quantity == Quantity(Mode.GRAD, self._scope.overload.main.name) and not self._scope.overload.backward

    def _not_offered(self, outcome: Graded) -> str | None:
        if outcome.failure:
            return None if outcome.failure.why is Why.CRASHED else outcome.failure.message
        numbers, quantity = outcome.numbers, outcome.quantity
        stopped = (
            quantity.mode is Mode.GRAD and not self._essential(quantity) and numbers and not numbers.observed.any()
        )
        if stopped and numbers and np.any(np.abs(numbers.expected.exact) > numbers.expected.accurate_tolerance):
            return f"no gradient flows to {quantity.arg}"
        return None

    def _leave_out_all(self, what: str, why: str) -> None:
        for quantity in self._every:
            self._tally.leave_out(quantity.name, what, why)

    def _quantities(self, case: Case) -> list[Quantity]:
        return [quantity for quantity in case.quantities if quantity in self._offered]

    def _run_all(self, cases: Iterable[Case]) -> None:
        for case in cases:
            self.judge(case)

    def judge(self, planned: Case, halvings: int = _HALVINGS) -> dict[Quantity, Graded]:
        if self._crashed or not self._adapter.supports(planned):
            return {}
        if limit := self._scope.excess(planned):
            declared = getattr(self._scope.limits, limit)
            shown = ", ".join(map(str, declared)) if isinstance(declared, tuple) else declared
            self._leave_out_all(f"cases outside {limit}={shown}", "a declared limit")
        case = self._scope.fit(planned)
        if case is None or (not len(case.units) and len(planned.units)):
            return {}
        outcomes = self._grader.examine(case, self._quantities(case))
        for quantity, outcome in outcomes.items():
            if outcome.failure and not outcome.defects:
                what = f"some of {_named(quantity)}" if outcome.failure.why is Why.ABSENT else _circumstance(case)
                self._tally.leave_out(quantity.name, what, outcome.failure.message)
            self._tally.record(self._grader, outcome)
        failure = outcomes[VALUE].failure
        if failure and failure.why is Why.CRASHED:
            self._crashed = True
            self._leave_out_all("the remaining cases", "not run after a crash")
        packed = (
            case.variant is Variant.PLAIN and len(case.batch) == 1 and case.separable(VALUE) and len(case.units) > 1
        )
        if failure and not self._crashed and packed and halvings and self._depends_on_values(case):
            # Rejected points tend to be neighbours, so sorted halves soon leave them behind.
            order = np.argsort(np.abs(case.units.position), kind="stable")
            for half in np.array_split(order, 2):
                self.judge(self._plan.packed(case.units.take(half), modes=case.modes, bulk=case.bulk), halvings - 1)
        return outcomes

    def _depends_on_values(self, case: Case) -> bool:
        """Whether the same call goes through on ordinary numbers."""
        sampler = replace(
            self._plan.sampler("ordinary", width=case.units.width), options=case.options, present=case.settings
        )
        ordinary = self._scope.fit(self._plan.packed(sampler.units(2)))
        return ordinary is not None and self._grader.examine(ordinary, [VALUE])[VALUE].failure is None

    def _landmarks(self, template: Result, *, whole: bool) -> list[LandmarkResult]:
        """The landmarks and the non-finite inputs: graded, recorded and, if `whole`, tried at two lengths."""
        # Rows of two have a shape of their own.
        unoptimized = self._adapter.skips_optimizing and bool(self._scope.overload.main.core) and not whole
        units, seen = self._plan.landmark_cases(), list[LandmarkResult]()
        for part in (units.take(~units.non_finite), units.take(units.non_finite)):
            if not len(part):
                continue
            case = self._plan.packed(part, unoptimized=unoptimized)
            for outcome in self.judge(self._padded(case)).values():
                seen += landmark_results(outcome, template)
            if whole and self._adapter.cost is not Cost.BUILD and case.piece is None and not self._crashed:
                self._check_positions(replace(case, modes=FIRST_ORDER))
        return seen

    def _close_up(self) -> None:
        """A line through the landmarks for reports to draw, unless it would need a compilation of its own."""
        line = self._plan.packed(close_up_units(self._plan))
        case = self._padded(line)
        if case is not line or line.piece or self._adapter.cost is Cost.NOTHING:
            for quantity, outcome in self.judge(case).items():
                profiler = self._tally.account(quantity.name).profiler
                profiler.close_up = profiler.close_up or close_up(outcome)

    def _check_positions(self, case: Case) -> None:
        short, long = self._grader.spread_out(case)
        if self._scope.excess(long) or self._scope.excess(short.pieces()[0]):
            return
        if not case.units.non_finite.any():
            self._run_all([short, long])
        for quantity, (differs, first, second) in self._grader.wavers(
            self._adapter, case, self._quantities(case)
        ).items():
            if differs.any():
                row = int(np.argmax(differs))
                self._tally.note(
                    quantity.name,
                    *self._position_finding(case, quantity, row, first[row], second[row]),
                    case.units.position[differs],
                )

    def _position_finding(
        self, case: Case, quantity: Quantity, row: int, first: np.ndarray, second: np.ndarray
    ) -> tuple[Symptom, Finding]:
        calls = [case.with_units(case.units.take([row] * length)) for length in (SHORT, LONG)]
        cause = f"{Cause.POSITION.text}: {first.tolist()} at length {SHORT}, {second.tolist()} at length {LONG}"
        repro = "\n".join(script(self._grader, each, quantity, Cause.POSITION, None, 0) for each in calls)
        args = arguments(calls[1], quantity)
        finding = Finding(Verdict.CONVENTION, cause, Cause.POSITION.value, (), args, None, second.tolist(), repro)
        return Symptom(Verdict.CONVENTION, Cause.POSITION), finding


def _named(quantity: Quantity) -> str:
    mixed = quantity.along not in ("", quantity.arg)
    return f"the mixed derivative by {quantity.along} and {quantity.arg}" if mixed else quantity.name


def _circumstance(case: Case) -> str:
    if case.units.non_finite.any():
        return "NaN and infinite inputs"
    if case.variant is not Variant.PLAIN:
        return "mixed dtypes" if case.variant.mixed else case.variant.value
    return ", ".join(sorted(case.settings - {"reduction"})) or case.overload.label or "some cases"
