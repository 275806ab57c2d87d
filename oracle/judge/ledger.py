"""Tally outcomes into one result per quantity, with one finding per cause."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from oracle.case import Case
from oracle.dtypes import Array
from oracle.judge.examine import Examiner
from oracle.judge.outcome import Flaw, Outcome
from oracle.judge.shrink import Shrinker, telling
from oracle.judge.signs import Sign
from oracle.judge.sketching import unit_places
from oracle.judge.witness import features, write_up
from oracle.ranges import inside, ranges_of
from oracle.results import Finding, Result
from oracle.sketch import Places, Sketcher
from oracle.units import per_unit
from oracle.verdict import CONVENTION, GRADES, Verdict

#: An error this many times its bound does not come and go with the last bit.
_CLEAR = 2
#: A quantity with this many causes is broken through and through, and more would only bury the first.
_MOST_CAUSES = 8
_FEW = 16
#: Two unrelated faults can share these signs, so only where they happen tells them apart.
_VAGUE = (Sign.MISMATCH, Sign.SLIGHT, Sign.SATURATION, Sign.NON_FINITE, Sign.OVERFLOW, Sign.SINGULAR)


@dataclass
class _Cause:
    flaw: Flaw
    finding: Finding
    form: str
    #: Most points of a large case have it, so it is no local fault.
    pervasive: bool = False
    positions: list[Array] = field(default_factory=list)
    clear: list[Array] = field(default_factory=list)
    excess: float = 0.0
    #: Other flaws that have turned out to be this cause.
    kin: set[Flaw] = field(default_factory=set)

    def add(self, positions: Array, excess: Array) -> None:
        self.positions.append(positions)
        self.clear.append(positions[excess >= _CLEAR])
        self.excess = max(self.excess, float(excess.max(initial=0)))

    def explains(self, outcome: Outcome, flaw: Flaw, positions: Array, excess: Array) -> Array:
        """Which of the points can be put down to this cause without a closer look."""
        related = any(map(flaw.resembles, (self.flaw, *self.kin))) and set(self.finding.needs) <= features(outcome.case)
        if not related or outcome.case.form.label != self.form:
            return np.zeros(len(positions), bool)
        vague = flaw.verdict is Verdict.WRONG and flaw.sign in _VAGUE
        if self.pervasive and not flaw.sign.at_landmark:
            return np.ones(len(positions), bool)
        if (flaw.sign is self.flaw.sign or flaw in self.kin) and not vague:
            return np.ones(len(positions), bool)
        # Among many points, a landmark's sign is reliable; among few, its neighbours may just be missing.
        if flaw.sign.at_landmark and len(outcome.case.units) > 256:
            return np.zeros(len(positions), bool)
        known = ranges_of(np.concatenate(self.positions))
        if not outcome.by_unit:
            return np.full(1, inside(outcome.case.units.position, known).any() or not known)
        return np.asarray(inside(positions, known) | ((excess < _CLEAR) & (not self.flaw.sign.at_landmark)))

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
    causes: list[_Cause] = field(default_factory=list)
    uncovered: dict[str, str] = field(default_factory=dict)
    sketcher: Sketcher = field(default_factory=Sketcher)


class Ledger:
    def __init__(self, like: str = "") -> None:
        self._like = like
        self._accounts: dict[str, _Account] = {}
        self._witnesses: list[tuple[Flaw, Case]] = []
        self._counted: tuple[Case, tuple[Array, Array]] | None = None
        self._placed: tuple[Case, Places] | None = None

    def account(self, quantity: str) -> _Account:
        return self._accounts.setdefault(quantity, _Account())

    def leave_out(self, quantity: str, what: str, why: str) -> None:
        self.account(quantity).uncovered.setdefault(what, why)

    def note(self, quantity: str, flaw: Flaw, finding: Finding, positions: Array) -> None:
        """A finding that needs no shrinking."""
        causes = self.account(quantity).causes
        if not any(cause.flaw == flaw for cause in causes):
            causes.append(_Cause(flaw, finding, ""))
            causes[-1].add(positions, np.zeros(len(positions)))

    def record(self, examiner: Examiner, outcome: Outcome) -> None:
        account = self.account(outcome.probe.quantity)
        dismissed = [rows for flaw, rows in outcome.flaws() if not self._file(examiner, account, outcome, flaw, rows)]
        if (numbers := outcome.numbers) is None:
            account.counts[-1] += bool(outcome.defects)
            return
        worst, expected = numbers.worst.copy(), numbers.expected
        for rows in dismissed:
            worst[rows] = CONVENTION
        unsettled = per_unit(np.isnan(expected.tight), np.logical_or, False)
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
        # The many small calls that try shapes and manners add nothing to a picture, unless they go wrong.
        if outcome.by_unit and (len(worst) > _FEW or worst.any()):
            self._sketch(account.sketcher, outcome.case, ulps, np.where(unsettled, -1, worst))

    def _sketch(self, sketcher: Sketcher, case: Case, ulps: Array, ranks: Array) -> None:
        if self._placed is None or self._placed[0] is not case:
            self._placed = case, unit_places(case.units)
        sketcher.add(self._placed[1], per_unit(ulps, np.fmax, 0), ranks)

    def _distinct(self, case: Case) -> tuple[Array, Array]:
        """The first row of each distinct point, and each row's place among them."""
        if self._counted is None or self._counted[0] is not case:
            self._counted = case, replace(case.units, arrays=case.units.tensors).distinct()
        return self._counted[1]

    def _file(self, examiner: Examiner, account: _Account, outcome: Outcome, flaw: Flaw, rows: Array) -> bool:
        """Put the rows down to known causes, or to a new one. False if exact arithmetic clears them."""
        if len(rows) and outcome.by_unit:
            # Copies of a point count once, unless only a later copy fails.
            rows = rows[np.unique(self._distinct(outcome.case)[1][rows], return_index=True)[1]]
        positions, excess = _located(outcome, rows)
        rows = rows if len(rows) else np.arange(1)
        for known in account.causes:
            explained = known.explains(outcome, flaw, positions, excess)
            if explained.any():
                known.add(positions[explained], excess[explained])
            rows, positions, excess = rows[~explained], positions[~explained], excess[~explained]
            if not len(rows):
                return True
        related = [cause for cause in account.causes if cause.flaw.resembles(flaw)]
        if related and len(account.causes) >= _MOST_CAUSES:
            related[0].add(positions, excess)
            return True
        shrinker = Shrinker(examiner, outcome, flaw, telling(outcome, flaw, rows))
        if (witness := shrinker.shrink(self._known(outcome.case, flaw, positions))) is None:
            return False
        if len(witness.case.units) == 1 and witness.numbers:
            self._witnesses.append((flaw, witness.case))
        if not outcome.by_unit and len(witness.case.units) == 1:
            seen = (each for each, _ in witness.flaws() if each.resembles(flaw) and not each.sign.at_landmark)
            flaw = next(seen, flaw)
        finding = write_up(examiner, witness, flaw, self._like)
        if flaw.sign.at_landmark and finding.sign != flaw.sign:
            flaw = replace(flaw, sign=Sign.SATURATION)
        key = (finding.verdict, finding.sign, finding.needs, finding.shared, outcome.case.form.label)
        cause = next((each for each in account.causes if key == (*_key(each.finding), each.form)), None)
        if cause is None:
            points = len(self._distinct(outcome.case)[0])
            pervasive = flaw.sign is Sign.MISMATCH and 32 < points < 2 * len(rows)
            account.causes.append(cause := _Cause(flaw, finding, outcome.case.form.label, pervasive))
        elif flaw.sign.at_landmark and not cause.flaw.sign.at_landmark:
            # A kink that was plain to see makes a better witness than one so slight that it had to be diagnosed.
            cause.kin.add(cause.flaw)
            cause.flaw, cause.finding = flaw, finding
        cause.kin |= {flaw} if not flaw.sign.at_landmark else set()
        cause.add(positions, excess)
        return True

    def _known(self, case: Case, flaw: Flaw, positions: Array) -> list[Case]:
        """Earlier witnesses of such a flaw, from among the same inputs and options."""
        # A witness's numbers are rounded to simple ones, which may lie a little outside.
        ranges, allowed = ranges_of(np.concatenate([positions / 2, positions, positions * 2])), features(case)
        alike = [
            witness
            for seen, witness in self._witnesses
            if seen == flaw and witness.form is case.form and features(witness) - {"reduction"} <= allowed
        ]
        return [witness for witness in alike if inside(witness.units.position, ranges).all()][-2:]

    def results(self, template: Result, strict: bool) -> Iterator[Result]:
        for quantity, account in self._accounts.items():
            findings = [
                replace(cause.written(), fails=_fails(cause.flaw, strict), quantity=quantity)
                for cause in account.causes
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
                sketch=account.sketcher.sketch(),
            )


def _key(finding: Finding) -> tuple[object, ...]:
    return finding.verdict, finding.sign, finding.needs, finding.shared


def _fails(flaw: Flaw, strict: bool) -> bool:
    by_verdict = flaw.verdict is Verdict.WRONG or (strict and flaw.verdict is Verdict.IMPRECISE)
    return not flaw.shared and (by_verdict or flaw.sign is Sign.UNLIKE)


def _located(outcome: Outcome, rows: Array) -> tuple[Array, Array]:
    """The position and the excess of each row. A flaw of the whole call has no position."""
    if outcome.numbers is None or not len(rows):
        return np.full(1, np.nan), np.full(1, np.inf)
    excess = outcome.numbers.excess[rows]
    positions = outcome.case.units.position[rows] if outcome.by_unit else np.full(1, np.nan)
    return positions, np.where(excess == 0, np.inf, excess)
