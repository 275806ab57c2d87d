"""Make a case's call, and grade each of its results."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from oracle.cases.scope import Scope
from oracle.expect.expectations import Expectations, arrange
from oracle.expect.verdict import CONVENTION, IMPRECISE, WRONG
from oracle.judge.calls import call
from oracle.judge.graded import Graded, Numbers
from oracle.judge.symptoms import on_landmark
from oracle.report.causes import Cause
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import Array
from oracle.spec.observation import Adapter, Failure, Observation, Reading, Why
from oracle.spec.quantity import VALUE, Mode, Quantity
from oracle.spec.units import COTANGENT, per_unit

#: Tensor lengths that take a kernel's scalar tail, and its vector body.
SHORT, LONG = 3, 64
#: Wider rows are too expensive to confirm in passing. A witness is confirmed all the same.
EXPENSIVE_WIDTH = 256
_MOST_MARKED = 64


class Grader:
    def __init__(self, adapter: Adapter, scope: Scope, like: Adapter | None = None) -> None:
        self.adapter, self.scope, self.like = adapter, scope, like
        self._last: Expectations | None = None

    def expectations(self, case: Case) -> Expectations:
        """Calls that differ only in their variant come one after another, and share theirs."""
        last = self._last
        if not (
            last
            and last.case.arrays is case.arrays
            and (last.case.options, last.case.piece, last.case.copies) == (case.options, case.piece, case.copies)
            and set(case.quantities) <= set(last.case.quantities)
        ):
            last = self._last = Expectations(case)
        return last

    def examine(self, case: Case, quantities: Sequence[Quantity]) -> dict[Quantity, Graded]:
        observation = call(self.adapter, case, quantities)
        outcomes = {quantity: self._outcome(case, quantity, result) for quantity, result in observation.results.items()}
        first = next(iter(outcomes.values()), None)
        if first and observation.changed and not self.scope.limits.overwrites:
            first.defects[Cause.MUTATION] = f"changed {', '.join(observation.changed)}"
        if case.variant is Variant.REPEATED:
            _compare_repeats(outcomes, observation, call(self.adapter, case, quantities))
        if self.like is not None and self._like_covers(case):
            self._hold_against_like(outcomes, call(self.like, case, quantities))
        return {
            quantity: outcome for quantity, outcome in outcomes.items() if quantity in quantities or outcome.defects
        }

    def _outcome(self, case: Case, quantity: Quantity, result: Reading | Failure) -> Graded:
        outcome = Graded(case, quantity)
        if isinstance(result, Failure):
            if result.why is Why.ABSENT:
                # No path to the argument is a derivative of 0, which may be what it should be.
                zeros = np.zeros(case.shape(quantity))
                numbers = Numbers.graded(arrange(case, quantity, zeros), self.expectations(case)[quantity], case)
                if numbers.worst.max(initial=0) <= CONVENTION:
                    return replace(outcome, numbers=numbers)
            outcome.failure = result
            if cause := _blame(case, quantity, result):
                outcome.defects[cause] = result.message
        elif result.values.shape != case.shape(quantity):
            outcome.defects[Cause.SHAPE] = f"shape {result.values.shape}, not {case.shape(quantity)}"
        else:
            if result.dtype not in _dtypes(case, quantity):
                outcome.defects[Cause.DTYPE] = f"{result.dtype}, not {case.dtype}"
            outcome.numbers = self._grade(case, quantity, arrange(case, quantity, result.values))
        return outcome

    def _grade(self, case: Case, quantity: Quantity, observed: Array) -> Numbers:
        """Where the JAX reference objects, ask exact arithmetic, until it has borne the reference out."""
        expectations = self.expectations(case)
        solution = expectations.solution
        numbers = Numbers.graded(observed, expectations[quantity], case)
        for rank in (WRONG, IMPRECISE) if solution.screened.any() and case.units.width <= EXPENSIVE_WIDTH else ():
            # Every `wrong` is followed up. An `imprecise` that the first few do not bear out is the reference's own.
            for chunk in (16 * 4**n for n in range(8 if rank == WRONG else 2)):
                accused = np.broadcast_to(numbers.worst == rank, solution.place.shape)
                if rank == WRONG:
                    accused = accused | per_unit(np.isnan(numbers.expected.exact), np.logical_or, False)
                rows = np.flatnonzero(accused & solution.screened[solution.place])
                if not len(rows):
                    break
                # The reference knows no conventions, and landmarks are where they are.
                marked = rows[on_landmark(case.units.take(rows), case.dtype)][: _MOST_MARKED * (rank == WRONG)]
                solution.make_exact(np.unique(solution.place[np.concatenate([marked, rows[:chunk]])]))
                numbers = Numbers.graded(observed, expectations[quantity], case)
                if np.broadcast_to(numbers.worst == rank, accused.shape)[rows[:chunk]].mean() > 0.5:
                    break
        return numbers

    def _like_covers(self, case: Case) -> bool:
        assert self.like is not None
        offer = self.like.offer
        pinned = all(case.options.get(name, value) == value for name, value in offer.pins.items())
        return pinned and case.settings <= offer.accepts | set(offer.pins) and self.like.supports(case)

    def _hold_against_like(self, outcomes: dict[Quantity, Graded], theirs: Observation) -> None:
        assert self.like is not None
        for quantity, outcome in outcomes.items():
            if (result := theirs.results.get(quantity)) is None:
                continue
            case, ours, other = outcome.case, outcome.numbers, self._outcome(outcome.case, quantity, result)
            outcome.shared_defects = frozenset(outcome.defects) & frozenset(other.defects)
            if ours is None or other.numbers is None:
                continue
            # Two results that are each within a few roundings of one number can be twice that apart.
            outcome.other, same = other.numbers.observed, ours.same_as(other.numbers.observed, margin=2)
            outcome.shared = per_unit(same | (ours.grades <= CONVENTION), np.logical_and, True)
            defensible = np.maximum(ours.grades, other.numbers.grades) == CONVENTION
            with np.errstate(all="ignore"):
                near = np.abs(ours.observed - outcome.other) <= ours.expected.imprecise_tolerance
            unlike = per_unit(defensible & ~same & ~near, np.logical_or, False)
            if unlike.any() and outcome.by_unit and len(case.units):
                rows = np.flatnonzero(unlike)
                first, place = case.units.take(rows).distinct()
                unlike[rows] = ~self.wavers(self.like, case.with_units(case.units.take(rows[first])), [quantity])[
                    quantity
                ][0][place]
            outcome.unlike = unlike

    def spread_out(self, case: Case) -> tuple[Case, Case]:
        """The case's units in short tensors, and in one long one."""
        index = np.arange(len(case.units))
        short = Case.of(case.units.take(np.repeat(index, SHORT)), case.dtype, modes=case.modes, piece=SHORT)
        return short, Case.of(case.units.take(np.repeat(index, LONG)), case.dtype, modes=case.modes)

    def wavers(
        self, adapter: Adapter, case: Case, quantities: Sequence[Quantity]
    ) -> dict[Quantity, tuple[Array, Array, Array]]:
        """Which units get one result in a short tensor and another in a long one, and those two results."""
        count = len(case.units)
        found = dict.fromkeys(quantities, (np.zeros(count, bool), np.zeros(count), np.zeros(count)))
        if case.overload.reduction(case.options) != "none" or case.overload.ranks.stop == 1:
            return found
        short, long = self.spread_out(case)
        if self.scope.excess(short.pieces()[0]) or self.scope.excess(long):
            return found
        results = [call(adapter, each, quantities).results for each in (short, long)]
        for quantity in quantities:
            a, b = (each.get(quantity) for each in results)
            if not (isinstance(a, Reading) and isinstance(b, Reading) and long.separable(quantity)):
                continue
            if (a.values.shape, b.values.shape) == (short.shape(quantity), long.shape(quantity)):
                first, second = (
                    arrange(short, quantity, a.values)[::SHORT],
                    arrange(long, quantity, b.values)[::LONG],
                )
                expected = self.expectations(case)[quantity]
                numbers = Numbers.graded(
                    first, replace(expected, accurate_tolerance=np.maximum(expected.imprecise_tolerance, 0)), case
                )
                differs = ~numbers.same_as(second) & (expected.open_radius > 0)
                found[quantity] = per_unit(differs, np.logical_or, False), first, second
        return found


def _dtypes(case: Case, quantity: Quantity) -> list[str]:
    """With mixed inputs, libraries differ on whether the result is promoted."""
    return list(dict.fromkeys([case.dtype, *(case.dtype_of(key) for key in (*case.units.reals, COTANGENT))]))


def _blame(case: Case, quantity: Quantity, failure: Failure) -> Cause | None:
    """None if the failure only shows that something is not offered."""
    if failure.why is Why.CRASHED:
        return Cause.CRASH
    optional_variant = case.variant.mixed or case.variant in (Variant.VMAP, Variant.TRAINING, Variant.OUT)
    if failure.why is Why.REFUSED or optional_variant or case.units.non_finite.any():
        return None
    if quantity == VALUE:
        return Cause.EXCEPTION
    if quantity != Quantity(Mode.GRAD, case.overload.main.name) or case.overload.backward:
        return None if failure.why is Why.ABSENT else Cause.EXCEPTION
    if failure.why is Why.ABSENT:
        # An empty result has nothing to differentiate.
        return Cause.NO_GRADIENT if len(case.units) else None
    return Cause.EXCEPTION


def _compare_repeats(outcomes: dict[Quantity, Graded], first: Observation, second: Observation) -> None:
    for quantity, outcome in outcomes.items():
        a, b = first.results[quantity], second.results.get(quantity)
        if isinstance(a, Reading) and not (
            isinstance(b, Reading) and np.array_equal(a.values, b.values, equal_nan=True)
        ):
            outcome.defects[Cause.UNREPEATABLE] = "a second call gave other bits"
