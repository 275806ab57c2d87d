"""One result of one call, graded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from oracle.cases.scope import Scope
from oracle.expect.tolerance import IMPRECISE_ROUNDINGS, Expected, Norms, extreme_numbers, grade
from oracle.expect.truth import ANY_FINITE
from oracle.expect.verdict import CONVENTION, GRADES, IMPRECISE, WRONG, Verdict
from oracle.judge.symptoms import Traits, read_causes
from oracle.report.causes import CAUSES, Cause
from oracle.spec.case import Case
from oracle.spec.dtypes import Array, DType
from oracle.spec.observation import Failure
from oracle.spec.quantity import Quantity
from oracle.spec.units import per_unit

#: How many good points are set beside the bad ones, to tell a local fault from a general one.
_GOOD_POINTS = 2048


@dataclass(frozen=True)
class Symptom:
    """What is seen of a fault, before a witness is found and its cause is tested."""

    verdict: Verdict
    #: The cause that it looks like.
    cause: Cause
    #: The `--like` backend has it too, with the same result.
    shared: bool = False
    #: It is seen on inputs that are not ordinary.
    extreme: bool = False

    def resembles(self, other: "Symptom") -> bool:
        """Whether the `other` may be the same fault, seen on other inputs."""
        return (self.verdict, self.cause.family, self.shared) == (other.verdict, other.cause.family, other.shared)

    def stands_for(self, other: "Symptom") -> bool:
        """Whether it resembles the `other`, and is no easier to excuse."""
        return self.resembles(other) and self.extreme <= other.extreme


@dataclass(frozen=True)
class Numbers:
    """A result beside the expected one. Arrays are (rows, ...), where a row is a unit or else the whole call."""

    observed: Array
    expected: Expected
    grades: Array
    dtype: DType

    @classmethod
    def graded(cls, observed: Array, expected: Expected, dtype: DType) -> "Numbers":
        """The `observed` result of inputs in the `dtype`, graded against the `expected` one."""
        with np.errstate(all="ignore"):
            grades = grade(observed, expected, dtype)
        if (is_unsettled := np.isnan(expected.accurate_tolerance)).any():
            # An unsettled point accuses nobody. The tally counts it apart from the grades.
            grades = np.where(is_unsettled, np.int8(CONVENTION), grades)
        return cls(observed, expected, grades, dtype)

    @cached_property
    def worst(self) -> Array:
        """The rank of each row's worst grade."""
        return per_unit(self.grades, np.maximum, 0)

    @cached_property
    def unsettled(self) -> Array:
        """Where no exact result was found."""
        return np.asarray((self.grades == CONVENTION) & np.isnan(self.expected.accurate_tolerance))

    @cached_property
    def error(self) -> Array:
        """The absolute error. It is 0 where the observed infinity or NaN is the right one, and inf where it is not."""
        with np.errstate(all="ignore"):
            error = np.abs(self.observed - self.expected.exact)
        if (odd := ~np.isfinite(error)).any():
            error[odd] = np.where(self.grades[odd] > CONVENTION, np.inf, 0)
        return np.asarray(error)

    @cached_property
    def ulp(self) -> Array:
        """The dtype's spacing at the exact result."""
        return self.dtype.ulp(np.where(np.isfinite(self.expected.exact), self.expected.exact, self.dtype.max))

    @cached_property
    def ulps(self) -> Array:
        """The error in ULPs. It is -1 for a convention, which has no one right answer to be far from."""
        with np.errstate(all="ignore"):
            return np.where(self.grades == CONVENTION, -1, self.error / self.ulp)

    @cached_property
    def excess(self) -> Array:
        """For each row, its worst error as a multiple of the bound that it broke."""
        bound = np.where(self.grades == WRONG, self.expected.imprecise_tolerance, self.expected.accurate_tolerance)
        with np.errstate(all="ignore"):
            ratio = np.where(self.grades > CONVENTION, self.error / bound, 0)
        return per_unit(np.nan_to_num(ratio, nan=np.inf, posinf=np.inf), np.maximum, 0)

    def same_as(self, other: Array, margin: float = 1) -> Array:
        """Where the `other` implementation's result is the same, up to `margin` times the `accurate` bound."""
        with np.errstate(all="ignore"):
            close = np.abs(self.observed - other) <= margin * self.expected.accurate_tolerance
        return np.asarray(close | (self.observed == other) | (np.isnan(self.observed) & np.isnan(other)))

    def norms(self, as_stored: Array | None = None, observed: Array | None = None) -> Norms:
        """The norms of the result, or of another `observed` one, over the elements that have a finite answer.

        Where several answers are defensible, the error is the distance from the nearest. The correctly rounded result
        is rounded from `as_stored`, if the op has such intermediates.
        """
        exact, observed = self.expected.exact, self.observed if observed is None else observed
        offset, radius = self.expected.open_offset, self.expected.open_radius
        size = np.abs(exact) if self.expected.magnitude is None else self.expected.magnitude
        # A result below float32's range may be flushed in any dtype.
        counts = (size <= self.dtype.max) & ((size >= DType.FLOAT32.tiny) | (observed != 0) | (size == 0))
        counts &= np.isfinite(observed) & ~self.unsettled & (radius < math.sqrt(ANY_FINITE))
        with np.errstate(all="ignore"):
            if radius.any():
                observed = observed - np.clip(observed - exact, offset - radius, offset + radius)
            arrays = (observed, exact, self.dtype.round(exact if as_stored is None else as_stored), size)
            return Norms.of(*(each.ravel() if counts.all() else each[counts] for each in arrays))


@dataclass
class Graded:
    """One quantity of one call: its numbers, or why there are none."""

    case: Case
    quantity: Quantity
    scope: Scope
    numbers: Numbers | None = None
    failure: Failure | None = None
    #: Faults of the call as a whole, each with what was seen.
    defects: dict[Cause, str] = field(default_factory=dict)
    #: A second call gave other bits, within the tolerance.
    varies: bool = False
    #: Which copy of the batch the numbers are of.
    copy: int = 0
    #: The rows where the `--like` backend has the same fault, and those where it has another convention.
    shared: Array | None = None
    unlike: Array | None = None
    shared_defects: frozenset[Cause] = frozenset()
    #: What the `--like` backend returned, laid out like `numbers`.
    other: Array | None = None

    @property
    def by_unit(self) -> bool:
        """Whether each row of the numbers is one unit's."""
        return self.case.separable(self.quantity)

    @cached_property
    def extremes(self) -> Array:
        """For each unit, the size of its least ordinary number, or 1 if all are ordinary."""
        return extreme_numbers(self.case.units, self.case.dtype, self.scope.ordinary_ranges)

    def shows(self, symptom: Symptom) -> bool:
        """Whether one of its own symptoms stands for the `symptom`."""
        return any(each.stands_for(symptom) for each, _ in self.symptoms())

    def symptoms(self) -> Iterator[tuple[Symptom, Array]]:
        """Each symptom with the rows that have it, those on ordinary inputs first."""
        for cause in self.defects:
            # A crash ends the check, so on whatever input it came, the run must not pass.
            is_excused = cause is not Cause.CRASH and self._is_extreme()
            yield Symptom(Verdict.WRONG, cause, cause in self.shared_defects, is_excused), np.arange(0)
        if self.unlike is not None and self.unlike.any():
            yield Symptom(Verdict.CONVENTION, Cause.UNLIKE), np.flatnonzero(self.unlike)
        for rank in (WRONG, IMPRECISE):
            if self.numbers is None or not len(rows := np.flatnonzero(self.numbers.worst == rank)):
                continue
            extreme = self.extremes[rows] != 1 if self.by_unit else self._is_extreme()
            shared = 0 if self.shared is None else self.shared[rows]
            shape = (2, len(CAUSES), 2)
            kinds = np.ravel_multi_index((np.asarray(extreme, int), self._causes(rank, rows), shared), shape)
            for kind in np.flatnonzero(np.bincount(kinds)):
                is_extreme, at, is_shared = map(int, np.unravel_index(kind, shape))
                yield Symptom(GRADES[rank], CAUSES[at], bool(is_shared), bool(is_extreme)), rows[kinds == kind]

    def _is_extreme(self) -> bool:
        return bool((self.extremes != 1).any())

    def _causes(self, rank: int, rows: Array) -> Array:
        numbers, units = self.numbers, self.case.units
        assert numbers is not None
        sample = np.union1d(rows, np.arange(min(len(numbers.worst), _GOOD_POINTS)))
        bad = numbers.grades[sample] == rank

        def anywhere(mask: Array) -> Array:
            return per_unit(mask & bad, np.logical_or, False)

        scale = numbers.expected.imprecise_tolerance[sample] / (IMPRECISE_ROUNDINGS * self.case.dtype.eps)
        traits = Traits(
            non_finite=anywhere(~np.isfinite(numbers.observed[sample])),
            imprecise=np.full(len(sample), rank == IMPRECISE),
            slight=~anywhere(numbers.error[sample] > np.minimum(scale, 1) / 100),
            kinked=anywhere(numbers.expected.open[sample]),
        )
        if not self.by_unit:
            finite = Cause.CANCELLATION if rank == IMPRECISE else Cause.MISMATCH
            odd = Cause.MASKED if units.masked.any() else Cause.NON_FINITE
            return np.array([CAUSES.index(odd if traits.non_finite[0] else finite)])
        # An imprecise point is weighed against accurate ones, and a wrong one against all that are not wrong.
        order, faulty = self.quantity.mode.order, numbers.worst[sample] >= rank
        causes = read_causes(units.take(sample), self.case.dtype, order, faulty, traits)
        return np.asarray(causes[np.searchsorted(sample, rows)])
