"""Group one quantity's faulty points by their cause. Only a point that no known cause explains gets a witness."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from oracle.expect.verdict import Verdict
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grader import Grader
from oracle.judge.shrink import Shrinker, telling_rows
from oracle.judge.witness import features, write_up
from oracle.report.causes import Cause
from oracle.report.ranges import inside, ranges_of
from oracle.report.results import Finding
from oracle.spec.case import Case
from oracle.spec.dtypes import Array

#: From a finding and the number of the unit at fault in its case, to the finding with its place in a user's batch.
Locate: TypeAlias = Callable[[Finding, int], Finding]
#: An error this many times its bound does not come and go with the last bit.
CLEAR_EXCESS = 2
#: A quantity with this many causes is broken through and through, and more would only bury the first.
_MOST_CAUSES = 8
#: In a call of more points than this, a landmark's neighbours are there to be compared with it.
_MANY_POINTS = 256
#: A fault is pervasive if it has most of the points of a call with more than this many.
_PERVASIVE_POINTS = 32
#: Two unrelated faults can share these causes, so only where they happen tells them apart.
_VAGUE = (Cause.MISMATCH, Cause.SLIGHT, Cause.SATURATION, Cause.NON_FINITE, Cause.OVERFLOW, Cause.SINGULAR)


@dataclass(frozen=True)
class Spots:
    """Faulty rows of one call. A fault of the whole call has one spot, whose position is NaN."""

    rows: Array
    positions: Array
    #: Each error as a multiple of its bound.
    excess: Array
    #: The size of each row's least ordinary number.
    extremes: Array

    @classmethod
    def of(cls, graded: Graded, rows: Array) -> "Spots":
        """The `rows` of a `graded` result."""
        if graded.numbers is None or not len(rows):
            return cls(np.arange(1), np.full(1, np.nan), np.full(1, np.inf), np.ones(1))
        excess = np.where(graded.numbers.excess[rows] == 0, np.inf, graded.numbers.excess[rows])
        if not graded.by_unit:
            return cls(rows, np.full(1, np.nan), excess, np.ones(1))
        return cls(rows, graded.case.units.position[rows], excess, graded.extremes[rows])

    @classmethod
    def at(cls, positions: Array, excess: float = 0.0) -> "Spots":
        """Points that are known only by their `positions`, and their largest `excess`."""
        return cls(np.arange(len(positions)), positions, np.full(len(positions), excess), np.ones(len(positions)))

    def take(self, mask: Array) -> "Spots":
        """Those where the `mask` holds."""
        return Spots(*(each[mask] for each in vars(self).values()))


@dataclass
class _Group:
    symptom: Symptom
    finding: Finding
    overload: str
    #: Most points of a large case have it, so it is no local fault.
    pervasive: bool = False
    spots: list[Spots] = field(default_factory=list)
    #: Other symptoms that have turned out to be this cause.
    kin: set[Symptom] = field(default_factory=set)

    def explains(self, graded: Graded, symptom: Symptom, spots: Spots) -> Array:
        """Which of the `spots` can be put down to this cause without a closer look."""
        case, count = graded.case, len(spots.rows)
        related = any(
            replace(each, extreme=self.symptom.extreme).stands_for(symptom) for each in (self.symptom, *self.kin)
        )
        if not related or case.overload.label != self.overload or not set(self.finding.needs) <= features(case):
            return np.zeros(count, bool)
        is_vague = symptom.verdict is Verdict.WRONG and symptom.cause in _VAGUE and not symptom.extreme
        is_same = symptom.cause in (self.symptom.cause, *(each.cause for each in self.kin))
        if (self.pervasive and not symptom.cause.at_landmark) or (is_same and not is_vague):
            return np.ones(count, bool)
        if symptom.cause.at_landmark and len(case.units) > _MANY_POINTS:
            return np.zeros(count, bool)
        known = ranges_of(np.concatenate([each.positions for each in self.spots]))
        if not graded.by_unit:
            return np.full(1, inside(case.units.position, known).any() or not known)
        is_marginal = (spots.excess < CLEAR_EXCESS) & (not self.symptom.cause.at_landmark)
        return np.asarray(inside(spots.positions, known) | is_marginal)

    def written(self) -> Finding:
        """The finding, with where its points lie."""
        spots = Spots(*map(np.concatenate, zip(*(vars(each).values() for each in self.spots), strict=True)))
        clear = spots.positions[spots.excess >= CLEAR_EXCESS]
        sizes = np.array([*spots.extremes, self.finding.onset or 1])
        sizes = sizes[sizes != 1]
        return replace(
            self.finding,
            points=len(spots.positions),
            ranges=ranges_of(spots.positions),
            clear_ranges=ranges_of(clear),
            clear_points=len(clear),
            excess=float(spots.excess.max(initial=0)),
            onset=float(sizes[np.abs(np.log2(sizes)).argmin()]) if self.finding.extreme and len(sizes) else None,
        )


class Findings:
    """The causes of one quantity. `witnesses` is shared by all quantities, and `like` names the `--like` backend."""

    def __init__(self, witnesses: list[tuple[Symptom, Case]], like: str) -> None:
        self._witnesses, self._like = witnesses, like
        self._groups: list[_Group] = []

    def written(self) -> Iterator[Finding]:
        """A finding for each cause."""
        return (group.written() for group in self._groups)

    def has(self, verdict: Verdict) -> bool:
        """Whether ordinary inputs have shown a finding of the `verdict` that the `--like` backend does not share."""
        own = (group.symptom for group in self._groups)
        return any(each.verdict is verdict and not (each.extreme or each.shared) for each in own)

    def note(self, symptom: Symptom, finding: Finding, spots: Spots, overload: str = "") -> None:
        """Add a `finding` that is already written up, unless that `overload` has one of this `symptom`."""
        if not any((group.symptom, group.overload) == (symptom, overload) for group in self._groups):
            self._groups.append(_Group(symptom, finding, overload, spots=[spots]))

    def explain(self, grader: Grader, graded: Graded, symptom: Symptom, rows: Array, locate: Locate | None) -> bool:
        """Put the `rows` of a `graded` result down to known causes or to a new one. False if they turn out to
        be sound.
        """
        spots = Spots.of(graded, rows)
        for known in self._groups:
            explained = known.explains(graded, symptom, spots)
            known.spots += [spots.take(explained)] if explained.any() else []
            if not len((spots := spots.take(~explained)).rows):
                return True
        related = [group for group in self._groups if group.symptom.stands_for(symptom)]
        if related and len(self._groups) >= _MOST_CAUSES:
            related[0].spots.append(spots)
            return True
        shrinker = Shrinker(grader, graded, symptom, telling_rows(graded, symptom, spots.rows))
        # In a user's batch the witness has to come from the batch's own row.
        if (witness := shrinker.shrink(() if locate else self._known(graded.case, symptom, spots.positions))) is None:
            return False
        if witness.case.count == 1 and witness.numbers:
            self._witnesses.append((symptom, witness.case))
        seen = [each for each, _ in witness.symptoms() if each.resembles(symptom)]
        if not graded.by_unit and len(witness.case.units) == 1:
            symptom = next((each for each in seen if not each.cause.at_landmark), symptom)
        symptom = replace(symptom, extreme=all(each.extreme for each in seen) if seen else symptom.extreme)
        finding = write_up(grader, witness, symptom, self._like)
        if locate and shrinker.culprit is not None:
            finding = locate(finding, shrinker.culprit)
        self._add(graded.case, symptom, finding, spots)
        return True

    def _add(self, case: Case, symptom: Symptom, finding: Finding, spots: Spots) -> None:
        """To the group that has the same cause, now that it is diagnosed, or to a new one."""
        if symptom.cause.at_landmark and finding.sign != symptom.cause:
            symptom = replace(symptom, cause=Cause.SATURATION)
        key = (*_key(finding), case.overload.label)
        group = next((each for each in self._groups if key == (*_key(each.finding), each.overload)), None)
        if group is None:
            pervasive = symptom.cause is Cause.MISMATCH and _PERVASIVE_POINTS < _distinct(case) < 2 * len(spots.rows)
            self._groups.append(group := _Group(symptom, finding, case.overload.label, pervasive))
        # An ordinary witness is the better one. So is a kink that was plain to see, beside one that had to be
        # diagnosed.
        elif (not symptom.extreme, symptom.cause.at_landmark) > (
            not group.symptom.extreme,
            group.symptom.cause.at_landmark,
        ):
            group.kin |= set() if group.symptom.cause.at_landmark else {group.symptom}
            group.symptom, group.finding = symptom, finding
        group.kin |= set() if symptom.cause.at_landmark else {symptom}
        group.spots.append(spots)

    def _known(self, case: Case, symptom: Symptom, positions: Array) -> list[Case]:
        """The last witnesses of such a symptom that come from among the same inputs and options."""
        # A witness's numbers are rounded to simple ones, which may lie a little outside.
        ranges, allowed = ranges_of(np.concatenate([positions / 2, positions, positions * 2])), features(case)
        alike = [
            witness
            for seen, witness in self._witnesses
            if seen == symptom and witness.overload is case.overload and features(witness) - {"reduction"} <= allowed
        ]
        return [witness for witness in alike if inside(witness.units.position, ranges).all()][-2:]


def _key(finding: Finding) -> tuple[object, ...]:
    return finding.verdict, finding.sign, finding.needs, finding.shared


def _distinct(case: Case) -> int:
    return len(replace(case.units, arrays=case.units.tensors).distinct()[0])
