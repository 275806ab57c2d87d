"""Tally outcomes into one result per quantity, with one finding per cause."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from oracle.expect.verdict import CONVENTION, GRADES, Verdict
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grader import Grader
from oracle.judge.profiling import unit_places
from oracle.judge.shrink import Shrinker, telling
from oracle.judge.witness import features, write_up
from oracle.report.causes import Cause
from oracle.report.error_profile import ErrorProfiler, Places
from oracle.report.ranges import inside, ranges_of
from oracle.report.results import Finding, Result
from oracle.spec.case import Case
from oracle.spec.dtypes import Array
from oracle.spec.units import per_unit

#: An error this many times its bound does not come and go with the last bit.
_CLEAR = 2
#: A quantity with this many causes is broken through and through, and more would only bury the first.
_MOST_CAUSES = 8
_FEW = 16
#: Two unrelated faults can share these signs, so only where they happen tells them apart.
_VAGUE = (Cause.MISMATCH, Cause.SLIGHT, Cause.SATURATION, Cause.NON_FINITE, Cause.OVERFLOW, Cause.SINGULAR)


@dataclass
class _Group:
    symptom: Symptom
    finding: Finding
    overload: str
    #: Most points of a large case have it, so it is no local fault.
    pervasive: bool = False
    positions: list[Array] = field(default_factory=list)
    clear: list[Array] = field(default_factory=list)
    excess: float = 0.0
    #: Other symptoms that have turned out to be this cause.
    kin: set[Symptom] = field(default_factory=set)

    def add(self, positions: Array, excess: Array) -> None:
        self.positions.append(positions)
        self.clear.append(positions[excess >= _CLEAR])
        self.excess = max(self.excess, float(excess.max(initial=0)))

    def explains(self, outcome: Graded, symptom: Symptom, positions: Array, excess: Array) -> Array:
        """Which of the points can be put down to this cause without a closer look."""
        related = any(map(symptom.resembles, (self.symptom, *self.kin))) and set(self.finding.needs) <= features(
            outcome.case
        )
        if not related or outcome.case.overload.label != self.overload:
            return np.zeros(len(positions), bool)
        vague = symptom.verdict is Verdict.WRONG and symptom.cause in _VAGUE
        if self.pervasive and not symptom.cause.at_landmark:
            return np.ones(len(positions), bool)
        if (symptom.cause is self.symptom.cause or symptom in self.kin) and not vague:
            return np.ones(len(positions), bool)
        # Among many points, a landmark's sign is reliable; among few, its neighbours may just be missing.
        if symptom.cause.at_landmark and len(outcome.case.units) > 256:
            return np.zeros(len(positions), bool)
        known = ranges_of(np.concatenate(self.positions))
        if not outcome.by_unit:
            return np.full(1, inside(outcome.case.units.position, known).any() or not known)
        return np.asarray(inside(positions, known) | ((excess < _CLEAR) & (not self.symptom.cause.at_landmark)))

    def written(self) -> Finding:
        positions, clear = np.concatenate(self.positions), np.concatenate(self.clear)
        return replace(
            self.finding,
            points=len(positions),
            ranges=ranges_of(positions),
            clear_ranges=ranges_of(clear),
            clear_points=len(clear),
            excess=self.excess,
        )


@dataclass
class _Account:
    counts: Array = field(default_factory=lambda: np.zeros(len(GRADES), int))
    max_ulp: float = 0.0
    unsettled: int = 0
    groups: list[_Group] = field(default_factory=list)
    uncovered: dict[str, str] = field(default_factory=dict)
    profiler: ErrorProfiler = field(default_factory=ErrorProfiler)


class Tally:
    def __init__(self, like: str = "", observer: Callable[[Graded], None] | None = None) -> None:
        self._like, self._observer = like, observer
        self._accounts: dict[str, _Account] = {}
        self._witnesses: list[tuple[Symptom, Case]] = []
        self._counted: tuple[Case, tuple[Array, Array]] | None = None
        self._placed: tuple[Case, Places] | None = None

    def account(self, quantity: str) -> _Account:
        return self._accounts.setdefault(quantity, _Account())

    def leave_out(self, quantity: str, what: str, why: str) -> None:
        self.account(quantity).uncovered.setdefault(what, why)

    def note(self, quantity: str, symptom: Symptom, finding: Finding, positions: Array) -> None:
        """A finding that needs no shrinking."""
        groups = self.account(quantity).groups
        if not any(group.symptom == symptom for group in groups):
            groups.append(_Group(symptom, finding, ""))
            groups[-1].add(positions, np.zeros(len(positions)))

    def record(self, grader: Grader, outcome: Graded) -> None:
        if self._observer:
            self._observer(outcome)
        account = self.account(outcome.quantity.name)
        dismissed = [
            rows for symptom, rows in outcome.symptoms() if not self._file(grader, account, outcome, symptom, rows)
        ]
        if (numbers := outcome.numbers) is None:
            account.counts[-1] += bool(outcome.defects)
            return
        worst, expected = numbers.worst.copy(), numbers.expected
        for rows in dismissed:
            worst[rows] = CONVENTION
        unsettled = per_unit(np.isnan(expected.accurate_tolerance), np.logical_or, False)
        rows, place = self._distinct(outcome.case) if outcome.by_unit else (np.arange(1), np.arange(1))
        if len(rows) < len(place):
            graded = np.flatnonzero(worst)
            np.maximum.at(worst, rows[place[graded]], worst[graded])
        account.unsettled += int(unsettled[rows].sum())
        account.counts += np.bincount(worst[rows][~unsettled[rows]], minlength=len(GRADES))
        with np.errstate(all="ignore"):
            ulps = numbers.error / outcome.case.dtype.ulp(np.nan_to_num(expected.exact))
        ulps[numbers.grades == CONVENTION] = 0
        for cleared in dismissed:
            ulps[cleared] = 0
        account.max_ulp = max(account.max_ulp, float(ulps.max(initial=0)))
        # The many small calls that try shapes and variants add nothing to a picture, unless they go wrong.
        if outcome.by_unit and (len(worst) > _FEW or worst.any()):
            self._error_profile(account.profiler, outcome.case, ulps, np.where(unsettled, -1, worst))

    def _error_profile(self, profiler: ErrorProfiler, case: Case, ulps: Array, ranks: Array) -> None:
        if self._placed is None or self._placed[0] is not case:
            self._placed = case, unit_places(case.units)
        profiler.add(self._placed[1], per_unit(ulps, np.fmax, 0), ranks)

    def _distinct(self, case: Case) -> tuple[Array, Array]:
        """The first row of each distinct point, and each row's place among them."""
        if self._counted is None or self._counted[0] is not case:
            self._counted = case, replace(case.units, arrays=case.units.tensors).distinct()
        return self._counted[1]

    def _file(self, grader: Grader, account: _Account, outcome: Graded, symptom: Symptom, rows: Array) -> bool:
        """Put the rows down to known causes, or to a new one. False if exact arithmetic clears them."""
        if len(rows) and outcome.by_unit:
            # Copies of a point count once, unless only a later copy fails.
            rows = rows[np.unique(self._distinct(outcome.case)[1][rows], return_index=True)[1]]
        positions, excess = _located(outcome, rows)
        rows = rows if len(rows) else np.arange(1)
        for known in account.groups:
            explained = known.explains(outcome, symptom, positions, excess)
            if explained.any():
                known.add(positions[explained], excess[explained])
            rows, positions, excess = rows[~explained], positions[~explained], excess[~explained]
            if not len(rows):
                return True
        related = [group for group in account.groups if group.symptom.resembles(symptom)]
        if related and len(account.groups) >= _MOST_CAUSES:
            related[0].add(positions, excess)
            return True
        shrinker = Shrinker(grader, outcome, symptom, telling(outcome, symptom, rows))
        if (witness := shrinker.shrink(self._known(outcome.case, symptom, positions))) is None:
            return False
        if len(witness.case.units) == 1 and witness.numbers:
            self._witnesses.append((symptom, witness.case))
        if not outcome.by_unit and len(witness.case.units) == 1:
            seen = (each for each, _ in witness.symptoms() if each.resembles(symptom) and not each.cause.at_landmark)
            symptom = next(seen, symptom)
        finding = write_up(grader, witness, symptom, self._like)
        if symptom.cause.at_landmark and finding.sign != symptom.cause:
            symptom = replace(symptom, cause=Cause.SATURATION)
        key = (finding.verdict, finding.sign, finding.needs, finding.shared, outcome.case.overload.label)
        group = next((each for each in account.groups if key == (*_key(each.finding), each.overload)), None)
        if group is None:
            points = len(self._distinct(outcome.case)[0])
            pervasive = symptom.cause is Cause.MISMATCH and 32 < points < 2 * len(rows)
            account.groups.append(group := _Group(symptom, finding, outcome.case.overload.label, pervasive))
        elif symptom.cause.at_landmark and not group.symptom.cause.at_landmark:
            # A kink that was plain to see makes a better witness than one so slight that it had to be diagnosed.
            group.kin.add(group.symptom)
            group.symptom, group.finding = symptom, finding
        group.kin |= {symptom} if not symptom.cause.at_landmark else set()
        group.add(positions, excess)
        return True

    def _known(self, case: Case, symptom: Symptom, positions: Array) -> list[Case]:
        """Earlier witnesses of such a symptom, from among the same inputs and options."""
        # A witness's numbers are rounded to simple ones, which may lie a little outside.
        ranges, allowed = ranges_of(np.concatenate([positions / 2, positions, positions * 2])), features(case)
        alike = [
            witness
            for seen, witness in self._witnesses
            if seen == symptom and witness.overload is case.overload and features(witness) - {"reduction"} <= allowed
        ]
        return [witness for witness in alike if inside(witness.units.position, ranges).all()][-2:]

    def results(self, template: Result, strict: bool) -> Iterator[Result]:
        for quantity, account in self._accounts.items():
            findings = [
                replace(group.written(), fails=_fails(group.symptom, strict), quantity=quantity)
                for group in account.groups
            ]
            findings.sort(key=lambda finding: (-finding.verdict.rank, finding.extreme))
            present = [GRADES[rank] for rank in np.flatnonzero(account.counts)] + [each.verdict for each in findings]
            yield replace(
                template,
                quantity=quantity,
                verdict=max(present, key=lambda verdict: verdict.rank, default=Verdict.UNCOVERED),
                points=int(account.counts.sum()),
                max_ulp=account.max_ulp,
                findings=tuple(findings),
                counts={str(grade): int(count) for grade, count in zip(GRADES, account.counts, strict=True)},
                unsettled=account.unsettled,
                uncovered=account.uncovered,
                error_profile=account.profiler.error_profile(),
            )


def _key(finding: Finding) -> tuple[object, ...]:
    return finding.verdict, finding.sign, finding.needs, finding.shared


def _fails(symptom: Symptom, strict: bool) -> bool:
    by_verdict = symptom.verdict is Verdict.WRONG or (strict and symptom.verdict is Verdict.IMPRECISE)
    return not symptom.shared and (by_verdict or symptom.cause is Cause.UNLIKE)


def _located(outcome: Graded, rows: Array) -> tuple[Array, Array]:
    """The position and the excess of each row. A symptom of the whole call has no position."""
    if outcome.numbers is None or not len(rows):
        return np.full(1, np.nan), np.full(1, np.inf)
    excess = outcome.numbers.excess[rows]
    positions = outcome.case.units.position[rows] if outcome.by_unit else np.full(1, np.nan)
    return positions, np.where(excess == 0, np.inf, excess)
