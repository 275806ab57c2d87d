"""From a symptom in a batch to the row at fault, and to a small witness."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from oracle.expect.verdict import CONVENTION
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grader import Grader
from oracle.judge.shrink import Shrinker
from oracle.judge.simpler import with_classes
from oracle.judge.witness import write_up
from oracle.report.causes import Cause
from oracle.report.results import Finding
from oracle.spec.case import Case
from oracle.spec.dtypes import Array
from oracle.spec.units import per_unit

#: Exact arithmetic takes about a second on this many elements.
EXACT_SIZE = 1 << 12
_WIDTHS = (8, 64, 1024)


@dataclass(frozen=True)
class BatchFinding(Finding):
    #: Where the unit at fault is among the batch's axes. Empty if the fault is of the call as a whole.
    index: tuple[int, ...] = ()


def size_of(case: Case) -> int:
    return int(case.arrays[case.overload.main.name].size)


def screened(case: Case) -> Case:
    """Marked as bulk if it is too large for exact arithmetic."""
    return replace(case, bulk=size_of(case) > EXACT_SIZE and not _repeats(case))


def _repeats(case: Case) -> bool:
    """Whether it is made of so few distinct units that exact arithmetic can afford it."""
    return len(case.units.distinct()[0]) * size_of(case) <= EXACT_SIZE * len(case.units)


def narrowed(case: Case, width: int, errors: Array | None = None) -> Case:
    """The classes most likely to matter: the labels, the worst error, non-finite values, the ends, then the largest."""
    units = case.units
    if units.width <= width or case.overload.sizes:
        return case
    rows = units.arrays[case.overload.main.name].reshape(-1, units.width)
    labels = [x.ravel() for name, x in units.tensors.items() if hasattr(case.overload.tensors[name].domain, "of")]
    labels += [
        x.reshape(-1, units.width).argmax(axis=1)
        for name, x in units.reals.items()
        if getattr(case.overload.tensors[name].domain, "simplex", False)
    ]
    worst = [errors.reshape(-1, units.width).max(axis=0).argmax(keepdims=True)] if errors is not None else []
    odd = [np.flatnonzero(mask.any(axis=0))[:1] for mask in (np.isnan(rows), rows == np.inf, rows == -np.inf)]
    finite = np.where(np.isfinite(rows), rows, 0)
    ranked = np.concatenate(
        [*labels, *worst, *odd, finite.argmax(axis=1), finite.argmin(axis=1), np.argsort(-finite.max(axis=0))]
    )
    ranked = ranked[(ranked >= 0) & (ranked < units.width)]
    kept = ranked[np.sort(np.unique(ranked, return_index=True)[1])][:width]
    return case.with_units(with_classes(case, np.sort(kept)), case.batch)


class Tracker:
    """Follows one symptom from the outcome that shows it down to its witness."""

    def __init__(self, grader: Grader, outcome: Graded, symptom: Symptom, like: str = "") -> None:
        self._grader, self._origin, self._symptom, self._like = grader, outcome, symptom, like
        self._best = outcome
        #: The units of the original case that the best outcome is made of.
        self._kept = np.arange(len(outcome.case.units))

    def track(self, rows: Array) -> tuple[Finding, int | None] | None:
        """The finding and the unit at fault, or None if exact arithmetic clears the symptom."""
        numbers = self._origin.numbers
        if self._symptom.cause is Cause.CRASH:
            return self._crash()
        row = int(rows[np.argmax(numbers.excess[rows])]) if numbers and self._origin.by_unit and len(rows) else None
        if row is None or not self._keep(np.array([row])):
            while any(self._keep(part) for part in self._halves(row)):
                pass
        if row is None and len(self._kept) == 1 and self._needs_its_numbers():
            row = int(self._kept[0])
        finding = self.finding()
        return (finding, row) if finding else None

    def finding(self) -> Finding | None:
        case, numbers = self._best.case, self._best.numbers
        errors = numbers.error if numbers and numbers.error.shape[-1:] == (case.units.width,) else None
        for width in map(self._grader.scope.width, _WIDTHS):
            if case.units.width > width and self.shows(narrowed(case, width, errors)):
                break
        if size_of(self._best.case) > EXACT_SIZE and not _repeats(self._best.case):
            return self._as_it_is()
        flagged = [rows for symptom, rows in self._best.symptoms() if symptom.resembles(self._symptom)]
        row = int(flagged[0][0]) if flagged and len(flagged[0]) else 0
        witness = Shrinker(self._grader, self._best, self._symptom, [row]).shrink()
        return write_up(self._grader, witness, self._symptom, self._like) if witness else None

    def shows(self, candidate: Case) -> bool:
        case, quantity = self._grader.scope.fit(candidate), self._origin.quantity
        outcome = case and self._grader.examine(screened(case), [quantity]).get(quantity)
        if outcome and any(symptom.resembles(self._symptom) for symptom, _ in outcome.symptoms()):
            self._best = outcome
            return True
        return False

    def _keep(self, index: Array) -> bool:
        case = self._origin.case
        if len(index) < len(self._kept) and self.shows(case.with_units(case.units.take(index))):
            self._kept = index
            return True
        return False

    def _halves(self, row: int | None) -> Iterator[Array]:
        """A row that is known to be at fault stays, as it may need its neighbours."""
        for half in np.array_split(self._kept[self._kept != row], 2):
            if len(half):
                yield half if row is None else np.union1d(half, [row])

    def _needs_its_numbers(self) -> bool:
        """A wrong shape or an exception may come with any row, and then none is at fault."""
        case, best = self._origin.case, self._best
        other = int(self._kept[0] == 0) * (len(case.units) - 1)
        everywhere = other != self._kept[0] and self.shows(case.with_units(case.units.take([other])))
        self._best = best
        return not everywhere or self._origin.numbers is not None

    def _as_it_is(self) -> Finding | None:
        """A fault that needs its large tensor. mpmath's result must show the error that the screen saw."""
        finding, numbers = write_up(self._grader, self._best, self._symptom, self._like), self._best.numbers
        if numbers is None or isinstance(finding.observed, str):
            return finding
        least = numbers.error[numbers.grades > CONVENTION].min(initial=np.inf)
        return None if np.abs(np.subtract(finding.observed, finding.exact)).max() < least / 2 else finding

    def _crash(self) -> tuple[Finding, int | None]:
        """Each crash costs a process, so it is left to the shrinker's own walk."""
        case = self._origin.case
        flat = replace(self._origin, case=case.with_units(case.units))
        witness = Shrinker(self._grader, flat, self._symptom, [0]).shrink() or flat
        same = np.ones(len(case.units), bool)
        for name, array in witness.case.units.tensors.items():
            whole = case.units.tensors[name]
            same &= per_unit((whole == array[:1]) | (np.isnan(whole) & np.isnan(array[:1])), np.logical_and, True)
        row = int(np.argmax(same)) if len(witness.case.units) == 1 else None
        return write_up(self._grader, witness if row is not None else self._origin, self._symptom, self._like), row
