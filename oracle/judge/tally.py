"""Count graded points into one result per quantity, with one finding per cause."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from oracle.expect.verdict import ACCURATE, CONVENTION, GRADES, WRONG, Verdict, worst
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grader import Grader
from oracle.judge.grouping import Findings, Locate
from oracle.judge.profiling import unit_places
from oracle.report.causes import Cause
from oracle.report.error_profile import ErrorProfiler, Places
from oracle.report.results import Finding, Result, WorkloadError
from oracle.spec.case import TRAINING, Case
from oracle.spec.dtypes import Array
from oracle.spec.units import per_unit

#: A call of no more points than this tries a shape or a variant, and adds nothing to a picture unless it goes wrong.
_FEW = 16


@dataclass
class Account:
    """What has been seen of one quantity."""

    findings: Findings
    #: The number of points of each grade.
    counts: Array = field(default_factory=lambda: np.zeros(len(GRADES), int))
    max_ulp: float = 0.0
    unsettled: int = 0
    workloads: list[WorkloadError] = field(default_factory=list)
    uncovered: dict[str, str] = field(default_factory=dict)
    profiler: ErrorProfiler = field(default_factory=ErrorProfiler)


class Tally:
    """The accounts of one implementation in one dtype.

    `like` names the backend that it is held against, and the `observer` is shown each result that is recorded.
    """

    def __init__(self, like: str = "", observer: Callable[[Graded], None] | None = None) -> None:
        self._like, self._observer = like, observer
        self._accounts: dict[str, Account] = {}
        #: Finished witnesses, which often show another quantity's fault too.
        self._witnesses: list[tuple[Symptom, Case]] = []
        self._last: _Layout | None = None

    def account(self, quantity: str) -> Account:
        """The account of the `quantity`, which is opened at first use."""
        if quantity not in self._accounts:
            self._accounts[quantity] = Account(Findings(self._witnesses, self._like))
        return self._accounts[quantity]

    def leave_out(self, quantity: str, what: str, why: str) -> None:
        """Record that `what` was not checked of the `quantity`, and `why`."""
        self.account(quantity).uncovered.setdefault(what, why)

    def record(self, grader: Grader, graded: Graded, locate: Locate | None = None) -> None:
        """Count the `graded` points, and put each fault down to a finding. `locate` places a witness in a
        user's batch.
        """
        if self._observer:
            self._observer(graded)
        account, numbers = self.account(graded.quantity.name), graded.numbers
        layout = self._layout(graded.case)
        place = layout.place if graded.by_unit and numbers else np.arange(1)
        cleared = [
            rows
            for symptom, rows in graded.symptoms()
            if not account.findings.explain(grader, graded, symptom, _one_of_each(rows, place), locate)
        ]
        if numbers is None:
            account.counts[WRONG] += bool(graded.defects)
            return
        if graded.case.regime in TRAINING and not numbers.worst.any():
            # Its points were held only to the looser tolerance, so they do not count as accurate.
            return
        ranks, ulps = numbers.worst.copy(), per_unit(numbers.ulps, np.fmax, 0).clip(0)
        for rows in cleared:
            ranks[rows], ulps[rows] = CONVENTION, 0
        unsettled = per_unit(numbers.unsettled, np.logical_or, False)
        # The copies of a point count once, by the worst of them.
        distinct = np.zeros(place.max(initial=-1) + 1, np.int8)
        faulty = np.flatnonzero(ranks)
        np.maximum.at(distinct, place[faulty], np.where(unsettled[faulty], len(GRADES), ranks[faulty]))
        counts = np.bincount(distinct, minlength=len(GRADES) + 1)
        counts[ACCURATE] *= graded.case.regime not in TRAINING
        self.count(graded.quantity.name, counts[:-1], float(ulps.max(initial=0)), int(counts[-1]))
        if graded.by_unit and (len(ranks) > _FEW or ranks.any()):
            account.profiler.add(layout.places, ulps, np.where(unsettled, -1, ranks))

    def count(self, quantity: str, counts: Array, max_ulp: float, unsettled: int = 0) -> None:
        """Add to the `quantity` the `counts` of points by grade, their largest error, and the `unsettled` ones."""
        account = self.account(quantity)
        account.counts += counts
        account.max_ulp, account.unsettled = max(account.max_ulp, max_ulp), account.unsettled + unsettled

    def _layout(self, case: Case) -> "_Layout":
        """The quantities of one case are recorded one after another, and share it."""
        if self._last is None or self._last.case is not case:
            self._last = _Layout(case)
        return self._last

    def results(self, template: Result, *, strict: bool, built_in: bool) -> Iterator[Result]:
        """A result like the `template` for each quantity. See `fails` for `strict` and `built_in`."""
        for quantity, account in self._accounts.items():
            findings = [
                replace(each, fails=fails(each, strict=strict, built_in=built_in), quantity=quantity)
                for each in account.findings.written()
            ]
            if built_in:
                # Limits describe only a user's own function.
                findings = [replace(x, settled_by=()) if "--limit" in "".join(x.settled_by) else x for x in findings]
            findings.sort(key=lambda finding: (finding.extreme, -finding.verdict.severity))
            graded = [GRADES[rank] for rank in np.flatnonzero(account.counts)]
            yield replace(
                template,
                quantity=quantity,
                verdict=worst([*graded, *(each.verdict for each in findings)]),
                points=int(account.counts.sum()),
                max_ulp=account.max_ulp,
                findings=tuple(findings),
                counts={str(grade): int(count) for grade, count in zip(GRADES, account.counts, strict=True)},
                unsettled=account.unsettled,
                uncovered=account.uncovered,
                workloads=tuple(account.workloads),
                error_profile=account.profiler.error_profile(),
            )


def fails(finding: Finding, *, strict: bool, built_in: bool) -> bool:
    """Whether the `finding` fails a run.

    What is extreme or imprecise fails only if the run is `strict`. So does what is lossy in a `built_in` backend, which
    the user cannot mend.
    """
    if finding.shared or finding.verdict is Verdict.CONVENTION:
        return finding.sign == Cause.UNLIKE
    matters = finding.verdict is Verdict.WRONG or (finding.verdict is Verdict.LOSSY and not built_in)
    return strict or (matters and not finding.extreme)


@dataclass
class _Layout:
    case: Case

    @cached_property
    def place(self) -> Array:
        """For each unit, its place among the distinct points."""
        return replace(self.case.units, arrays=self.case.units.tensors).distinct()[1]

    @cached_property
    def places(self) -> Places:
        return unit_places(self.case.units)


def _one_of_each(rows: Array, place: Array) -> Array:
    """The copies of a point count once, unless only a later copy fails."""
    return rows[np.unique(place[rows], return_index=True)[1]] if len(rows) > 1 else rows
