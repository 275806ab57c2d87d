"""The cases that `compare` supplies to the judge, and their order."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import psutil

from oracle.cases.lines import close_up_units
from oracle.cases.options import combinations, further_values, options, pairs, plain_cotangents
from oracle.cases.plan import FIRST_ORDER, Plan
from oracle.cases.shapes import accumulations, buckets, large_call, structures
from oracle.cases.variants import variants
from oracle.cases.workloads import workloads
from oracle.checks.budget import Budget, usual_seconds
from oracle.errors import OracleError
from oracle.expect.verdict import Verdict
from oracle.judge import parity
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grouping import Spots
from oracle.judge.judge import Judge
from oracle.judge.landmarks import landmark_results
from oracle.judge.profiling import close_up
from oracle.judge.tally import Tally
from oracle.judge.witness import arguments, script
from oracle.report.causes import Cause
from oracle.report.results import Finding, LandmarkResult, Result
from oracle.run.garbage import keep_freed_memory, rare_collections
from oracle.run.job import Done, NotOffered, grader_of, results_of, template_of
from oracle.run.request import Job, resolve_op
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import STANDARD, DType
from oracle.spec.observation import Cost
from oracle.spec.op import WholeCall
from oracle.spec.quantity import Mode, Quantity, quantities_of

#: Where each shape costs a compilation, packed cases repeat their units up to this common length.
_PADDED = 2048
#: Then only one shape in so many is tried: by the cost, in the lead dtype and in the others.
_SHAPE_STEPS = {Cost.NOTHING: (1, 1), Cost.JIT: (1, 4), Cost.BUILD: (6, 24)}


@rare_collections()
@np.errstate(all="ignore")
def run_job(job: Job, observer: Callable[[Graded], None] | None = None) -> Done:
    """Take the `job`'s backend through every case of its op, in its dtype. The `observer` is shown each result."""
    keep_freed_memory()
    op, tally, template = resolve_op(job.op), Tally(job.like or "", observer), template_of(job)
    landmarks, graders = list[LandmarkResult](), []
    for overload in op.overloads:
        try:
            graders.append(grader_of(job, overload))
        except NotOffered as reason:
            for quantity in quantities_of(overload, overload.tensors):
                tally.leave_out(quantity.name, overload.label or op.name, str(reason))
    for grader in graders:
        template = replace(template, runs_on=grader.adapter.runs_on)
        judge = Judge(grader, tally, job.modes)
        is_open = judge.open(_padded(judge, Plan(judge.scope).plain()))
        if is_open and not job.is_built_in:
            judge.learn_ignored_label()
        for what, why in judge.scope.gaps(job.pins).items():
            judge.leave_out(what, why)
        if is_open:
            declared = judge.scope.limits.dtypes
            is_lead = job.lead or (bool(declared) and DType.FLOAT32 not in declared)
            seconds = job.budget or (None if job.is_built_in else usual_seconds(grader.adapter))
            budget = Budget(judge, seconds and seconds / len(graders))
            grader.affords = budget.allows_witness
            comparison = _Comparison(judge, template, is_lead, budget)
            if whole := judge.scope.overload.whole:
                comparison.run_whole(whole, is_definition=job.checks_itself)
                continue
            seen = comparison.run(huge=job.huge)
            landmarks = landmarks or seen
    return Done(results_of(job, tally, template), landmarks)


class _Comparison:
    """The lead dtype gets every case. Where each shape costs a compilation, the others share the shapes out."""

    def __init__(self, judge: Judge, template: Result, is_lead: bool, budget: Budget) -> None:
        self._judge, self._template, self._is_lead = judge, template, is_lead
        self._adapter, self._budget = judge.grader.adapter, budget
        self._plan = Plan(replace(judge.scope, widest=budget.widest))

    def run(self, *, huge: bool) -> list[LandmarkResult]:
        plan, judge, is_quick = self._plan, self._judge, self._adapter.skips_optimizing
        fit = self._budget.fit
        numerics = fit((_padded(judge, case) for case in itertools.chain(plan.numerics(), plan.supplied())), 0.2)
        self._check(replace(case, unoptimized=is_quick and case.variant is not Variant.PLAIN) for case in numerics)
        seen = self._landmarks()
        self._check(replace(case, unoptimized=is_quick) for case in fit(self._variety(), 0.4))
        self._weigh(fit(workloads(plan), 0.25))
        if self._is_lead:
            self._check(fit(large_call(plan), 0.03))
            self._close_up()
        if huge:
            self._check(map(self._within_memory, large_call(plan, huge=True)))
        self._budget.report()
        return seen

    def run_whole(self, whole: WholeCall, *, is_definition: bool) -> None:
        """For a definition over a `whole` call, which supplies all the cases. `is_definition` if it checks itself."""
        for quantity in self._judge.offered:
            if quantity.mode in whole.unchecked:
                self._judge.tally.leave_out(quantity.name, quantity.name, whole.unchecked[quantity.mode])
        every_shape = self._adapter.cost is Cost.NOTHING or (self._is_lead and self._adapter.cost is Cost.JIT)
        cases = whole.cases(self._plan, every_shape=every_shape, is_definition=is_definition)
        self._check(self._budget.fit(cases, 0.7))
        self._weigh(self._budget.fit_whole(partial(whole.workloads, self._plan), 0.3))
        self._budget.report()

    def _weigh(self, cases: Iterable[Case]) -> None:
        # float64's points are held far more tightly than any workload is.
        if self._is_lead or self._judge.scope.dtype is not DType.FLOAT64:
            for case in cases:
                self._judge.weigh([(self._judge.check(case), None)])
            self._judge.conclude()

    def _check(self, cases: Iterable[Case]) -> None:
        for case in cases:
            list(self._judge.check_each_point(case))

    def _variety(self) -> Iterator[Case]:
        """The cases with a shape or options of their own: the simplest first, where a fault is easiest to read."""
        plan, cost, dtype = self._plan, self._adapter.cost, self._judge.scope.dtype
        step = _SHAPE_STEPS[cost][0 if self._is_lead else 1]
        shapes = (
            case if cost is Cost.NOTHING or case.settings - {"reduction"} else replace(case, modes=FIRST_ORDER)
            for case in structures(plan)
        )
        # An option moves the numerics, which differ from dtype to dtype.
        every, shared = ((), options(plan)) if cost is Cost.BUILD else (options(plan), ())
        yield from every
        turn = STANDARD.index(dtype) % step
        yield from itertools.islice(itertools.chain(shared, combinations(plan), shapes), turn, None, step)
        if self._is_lead and cost is not Cost.BUILD:
            yield from plain_cotangents(plan)
            yield from further_values(plan)
            yield from pairs(plan)
            yield from itertools.islice(buckets(plan), 0, None, 1 if cost is Cost.NOTHING else 3)
        yield from accumulations(plan)
        for case in variants(plan):
            is_mixed = cost is Cost.JIT and case.variant.mixed and not case.settings - {"reduction"}
            if self._is_lead or cost is Cost.NOTHING or is_mixed:
                yield case

    def _within_memory(self, case: Case) -> Case:
        """The huge `case`, without its gradients if memory holds only its value."""
        free, copy = psutil.virtual_memory().available, case.size * case.dtype.numpy.itemsize
        # Beside the inputs there are the output and one temporary, and as many again for the backward pass.
        inputs = sum(array.size for array in case.tensors.values()) / case.arrays[case.overload.main.name].size
        forward = copy * (inputs + 2)
        if forward > free:
            raise OracleError(
                f"--huge needs {forward / 1e9:.0f} GB in {case.dtype}, and {free / 1e9:.0f} GB are free; "
                "use a 16-bit dtype or a larger machine"
            )
        if 2 * forward <= free:
            return case
        for quantity in self._judge.quantities(case)[1:]:
            self._judge.tally.leave_out(
                quantity.name, "the huge call's gradients", f"it needs {2 * forward / 1e9:.0f} GB"
            )
        return replace(case, modes=(Mode.VALUE,))

    def _landmarks(self) -> list[LandmarkResult]:
        """The landmarks and the non-finite inputs are graded and recorded. Where it is cheap, they get two lengths."""
        judge, cost = self._judge, self._adapter.cost
        is_thorough = self._is_lead or cost is Cost.NOTHING
        # Rows of two have a shape of their own.
        unoptimized = self._adapter.skips_optimizing and bool(judge.scope.overload.main.core) and not is_thorough
        units, seen = self._plan.landmark_cases(), list[LandmarkResult]()
        for part in filter(len, (units.take(~units.non_finite), units.take(units.non_finite))):
            (case,) = self._budget.fit([self._plan.packed(part, unoptimized=unoptimized)], 0.03)
            for graded in judge.check(_padded(judge, case)).values():
                seen += landmark_results(graded, self._template)
            is_cheap = cost is not Cost.BUILD and self._budget.affords(case, (parity.SHORT + parity.LONG) * 2, 0.03)
            if is_thorough and is_cheap and case.piece is None and not judge.crashed:
                self._check_positions(replace(case, modes=FIRST_ORDER))
        return seen

    def _close_up(self) -> None:
        """A line through the landmarks for reports to draw, unless it would need a compilation of its own."""
        line = self._plan.packed(close_up_units(self._plan))
        case = _padded(self._judge, line)
        is_compiled = case is not line or line.piece or self._adapter.cost is Cost.NOTHING
        if is_compiled and self._budget.affords(case, 1, 0.03):
            for quantity, graded in self._judge.check(case).items():
                profiler = self._judge.tally.account(quantity.name).profiler
                profiler.close_up = profiler.close_up or close_up(graded)

    def _check_positions(self, case: Case) -> None:
        judge = self._judge
        if not case.units.non_finite.any():
            self._check(parity.spread_out(judge.scope, case) or ())
        for quantity, wavering in parity.position_dependence(
            self._adapter, judge.scope, case, judge.quantities(case)
        ).items():
            if wavering.differs.any():
                finding = self._position_finding(case, quantity, wavering)
                spots = Spots.at(case.units.position[wavering.differs])
                judge.tally.account(quantity.name).findings.note(
                    Symptom(Verdict.CONVENTION, Cause.POSITION), finding, spots
                )

    def _position_finding(self, case: Case, quantity: Quantity, wavering: parity.Wavering) -> Finding:
        row, cause = int(np.argmax(wavering.differs)), Cause.POSITION
        short, long = wavering.in_short[row].tolist(), wavering.in_long[row].tolist()
        calls = [case.with_units(case.units.take([row] * length)) for length in (parity.SHORT, parity.LONG)]
        text = f"{cause.text}: {short} at length {parity.SHORT}, {long} at length {parity.LONG}"
        snippet = "\n".join(script(self._adapter, each, quantity, cause, None, 0) for each in calls)
        return Finding(Verdict.CONVENTION, text, cause.value, (), arguments(calls[1], quantity), None, long, snippet)


def _padded(judge: Judge, case: Case) -> Case:
    """The `case` at the common length, if it is a short packed one and each shape costs a compilation."""
    count = len(case.units)
    if judge.grader.adapter.cost is Cost.NOTHING or case.piece or len(case.batch) != 1 or not 0 < count < _PADDED:
        return case
    if case.overload.reduction(case.options) != "none" or case.units.width > 8:
        return case
    return replace(case, arrays=case.with_units(case.units.take(np.arange(_PADDED) % count)).arrays)
