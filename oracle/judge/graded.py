"""One result of one call, graded."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from oracle.expect.verdict import CONVENTION, GRADES, IMPRECISE, WRONG, Expected, Verdict, grade
from oracle.judge.symptoms import Traits, read_causes
from oracle.report.causes import CAUSES, Cause
from oracle.spec.case import Case
from oracle.spec.dtypes import Array
from oracle.spec.observation import Failure
from oracle.spec.quantity import Quantity
from oracle.spec.units import per_unit


@dataclass(frozen=True)
class Symptom:
    verdict: Verdict
    cause: Cause
    #: The `--like` backend has it too, with the same result.
    shared: bool = False

    def resembles(self, other: "Symptom") -> bool:
        return (self.verdict, self.cause.family, self.shared) == (
            other.verdict,
            other.cause.family,
            other.shared,
        )


@dataclass(frozen=True)
class Numbers:
    """Arrays are (rows, ...), where a row is a unit or, if the result mixes the units, the whole call."""

    observed: Array
    expected: Expected
    grades: Array

    @classmethod
    def graded(cls, observed: Array, expected: Expected, case: Case) -> "Numbers":
        with np.errstate(all="ignore"):
            grades = grade(observed, expected, case.dtype).astype(np.int8)
        # An unsettled point accuses nobody. The tally counts it apart from the grades.
        return cls(observed, expected, np.where(np.isnan(expected.accurate_tolerance), np.int8(CONVENTION), grades))

    @cached_property
    def worst(self) -> Array:
        return per_unit(self.grades, np.maximum, 0)

    @cached_property
    def error(self) -> Array:
        """0 where the observed infinity or NaN is the right one, and inf where it is not."""
        with np.errstate(all="ignore"):
            error = np.abs(self.observed - self.expected.exact)
        odd = ~np.isfinite(error)
        error[odd] = np.where(self.grades[odd] > CONVENTION, np.inf, 0)
        return np.asarray(error)

    @cached_property
    def excess(self) -> Array:
        """For each row, its worst error as a multiple of the bound that it broke."""
        bound = np.where(self.grades == WRONG, self.expected.imprecise_tolerance, self.expected.accurate_tolerance)
        with np.errstate(all="ignore"):
            ratio = np.where(self.grades > CONVENTION, self.error / bound, 0)
        return per_unit(np.nan_to_num(ratio, nan=np.inf, posinf=np.inf), np.maximum, 0)

    def same_as(self, other: Array, margin: float = 1) -> Array:
        """Where another implementation's result is the same, up to `margin` times the `accurate` bound."""
        with np.errstate(all="ignore"):
            close = np.abs(self.observed - other) <= margin * self.expected.accurate_tolerance
        return np.asarray(close | (self.observed == other) | (np.isnan(self.observed) & np.isnan(other)))


@dataclass
class Graded:
    case: Case
    quantity: Quantity
    numbers: Numbers | None = None
    failure: Failure | None = None
    #: Faults of the call as a whole, each with what was seen.
    defects: dict[Cause, str] = field(default_factory=dict)
    #: The rows where the `--like` backend has the same fault, and those where it has another convention.
    shared: Array | None = None
    unlike: Array | None = None
    shared_defects: frozenset[Cause] = frozenset()
    #: What the `--like` backend returned, laid out like `numbers`.
    other: Array | None = None

    @property
    def by_unit(self) -> bool:
        return self.case.separable(self.quantity)

    def symptoms(self) -> Iterator[tuple[Symptom, Array]]:
        """Each kind of symptom, with the rows that have it."""
        for cause in self.defects:
            yield Symptom(Verdict.WRONG, cause, cause in self.shared_defects), np.arange(0)
        if self.unlike is not None and self.unlike.any():
            yield Symptom(Verdict.CONVENTION, Cause.UNLIKE), np.flatnonzero(self.unlike)
        for rank in (WRONG, IMPRECISE):
            if self.numbers is not None and (bad := self.numbers.worst == rank).any():
                rows = np.flatnonzero(bad)
                kinds = 2 * self._causes(rank, rows) + (0 if self.shared is None else self.shared[rows])
                for kind in np.flatnonzero(np.bincount(kinds)):
                    yield Symptom(GRADES[rank], CAUSES[kind // 2], bool(kind % 2)), rows[kinds == kind]

    def _causes(self, rank: int, rows: Array) -> Array:
        numbers, units = self.numbers, self.case.units
        assert numbers is not None
        # Points far from the bad ones only cost time, but a sample of good ones tells a local fault from a general one.
        sample = np.union1d(rows, np.arange(min(len(numbers.worst), 2048))) if len(rows) < len(numbers.worst) else rows
        bad = numbers.grades[sample] == rank

        def anywhere(mask: Array) -> Array:
            return per_unit(mask & bad, np.logical_or, False)

        scale = numbers.expected.imprecise_tolerance[sample] / (16 * self.case.dtype.eps)
        traits = Traits(
            non_finite=anywhere(~np.isfinite(numbers.observed[sample])),
            imprecise=np.full(len(sample), rank == IMPRECISE),
            slight=~anywhere(numbers.error[sample] > scale / 100),
            kinked=anywhere(numbers.expected.open[sample]),
        )
        if not self.by_unit:
            finite = Cause.CANCELLATION if rank == IMPRECISE else Cause.MISMATCH
            odd = Cause.MASKED if units.masked.any() else Cause.NON_FINITE
            return np.array([CAUSES.index(odd if traits.non_finite[0] else finite)])
        # An imprecise point is weighed against accurate ones, and a wrong one against all that are not wrong.
        signs = read_causes(
            units.take(sample),
            self.case.dtype,
            self.quantity.mode.order,
            numbers.worst[sample] >= rank,
            traits,
        )
        return np.asarray(signs[np.searchsorted(sample, rows)])
