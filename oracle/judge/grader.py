"""Make a case's call, and grade each of its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from oracle.cases.scope import Scope
from oracle.expect.expectations import Expectations, arrange, shaped_like
from oracle.expect.tolerance import Expected, Norms, is_wide_enough
from oracle.expect.verdict import CONVENTION, IMPRECISE, WRONG
from oracle.judge import parity
from oracle.judge.calls import call
from oracle.judge.graded import Graded, Numbers
from oracle.judge.symptoms import on_landmark
from oracle.report.causes import Cause
from oracle.spec.case import Case, Variant
from oracle.spec.dtypes import Array
from oracle.spec.observation import Adapter, Failure, Observation, Reading, Why
from oracle.spec.quantity import COTANGENT, Mode, Quantity
from oracle.spec.units import per_unit

#: Units of more numbers than this are too expensive to confirm in passing. A witness is confirmed all the same.
EXPENSIVE_UNIT = 600
#: Exact arithmetic first looks at this many points that the reference objects to, and at so many on landmarks.
_FIRST_FOLLOWED, _MOST_MARKED = 16, 64
#: Of the copies of a batch that differ from the first, so many are looked at.
_MOST_COPIES = 256
#: So many units of a lossy workload are worked out exactly, to check the reference.
_SPOT_CHECKS = 2


@dataclass(frozen=True)
class Blame:
    """The step at fault in code that could be traced."""

    #: As "file:line: code".
    source: str
    remedy: str = ""
    #: What happens there, with the step's observed and exact numbers.
    account: str = ""
    #: The cause that the step shows, if it shows one.
    cause: Cause | None = None
    #: How the definition's own code does on the witness.
    note: str = ""
    #: The remedy was tried, and the finding went.
    is_proven: bool = False


@dataclass
class Grader:
    """Holds one implementation's results against the expected ones."""

    adapter: Adapter
    scope: Scope
    #: The implementation whose conventions it has to match.
    like: Adapter | None = None
    #: From a witness to the step at fault, where the implementation's code can be traced.
    blame: Callable[[Graded, "Grader"], Blame | None] | None = None
    #: The name of the library that the implementation is written in, and what makes the adapter of its own op.
    library: tuple[str, Callable[[], Adapter | None]] | None = None
    #: Whether there is time to try a case as a witness.
    affords: Callable[[Case], bool] = lambda case: True
    _last: Expectations | None = field(default=None, init=False)

    def expectations(self, case: Case) -> Expectations:
        """What the `case` should return. Calls that differ only in their variant follow each other, and share it."""
        last = self._last
        if not (
            last
            and last.case.arrays is case.arrays
            and all(getattr(last.case, x) == getattr(case, x) for x in ("options", "piece", "copies", "regime"))
            and set(case.quantities) <= set(last.case.quantities)
        ):
            last = self._last = Expectations(case)
        return last

    def examine(self, case: Case, quantities: Sequence[Quantity]) -> dict[Quantity, Graded]:
        """Call the implementation on the `case`, and grade the `quantities`. A value that failed is always there."""
        observation = call(self.adapter, case, quantities)
        graded = self._graded(case, observation)
        if graded and observation.changed and not self.scope.limits.overwrites:
            next(iter(graded.values())).defects[Cause.MUTATION] = f"changed {', '.join(observation.changed)}"
        if case.variant is Variant.REPEATED:
            _compare_repeats(graded, self._graded(case, call(self.adapter, case, quantities)))
        if self.like is not None and parity.covers(self.like, case):
            theirs = self._graded(case, call(self.like, case, quantities))
            for quantity in graded.keys() & theirs.keys():
                parity.hold_against(graded[quantity], theirs[quantity], self.like)
        return {
            quantity: each
            for quantity, each in graded.items()
            if quantity in quantities or each.failure or each.defects
        }

    def examine_with(self, adapter: Adapter, case: Case, quantities: Sequence[Quantity]) -> dict[Quantity, Graded]:
        """As `examine`, for another `adapter`. The `case`'s exact results are not worked out again."""
        other = replace(self, adapter=adapter, like=None)
        other._last = self.expectations(case)
        wanted = [each for each in dict.fromkeys(quantities) if each in case.quantities]
        return other.examine(case if adapter.supports(case) else replace(case, variant=Variant.PLAIN), wanted)

    def norms(self, graded: Graded, observed: Array | None = None) -> Norms:
        """The norms of a `graded` result that has numbers, or of another `observed` result of the same call."""
        assert graded.numbers is not None
        stores = graded.case.overload.stores
        return graded.numbers.norms(
            self.expectations(graded.case).as_stored(graded.quantity) if stores else None, observed
        )

    def confirmed(self, graded: Graded) -> Graded:
        """The `graded` result, or that result graded by exact arithmetic if the reference fails a spot check.

        A user's reference may be off by too little to make a point wrong, and must not make a workload lossy.
        """
        expectations, quantity = self.expectations(graded.case), graded.quantity
        solution = expectations.solution
        if graded.case.units.unit_size > EXPENSIVE_UNIT or quantity not in solution.truth.quantities:
            return graded
        spots = np.flatnonzero(solution.screened)[:_SPOT_CHECKS]
        screened = solution.truth[quantity].value[spots].copy()
        if len(spots):
            solution.make_exact(spots)
        if graded.numbers is None or np.allclose(screened, solution.truth[quantity].value[spots], equal_nan=True):
            return graded
        solution.make_exact(np.flatnonzero(solution.screened))
        numbers = Numbers.graded(graded.numbers.observed, expectations[quantity], graded.case.dtype)
        return replace(graded, numbers=numbers)

    def _graded(self, case: Case, observation: Observation) -> dict[Quantity, Graded]:
        return {
            quantity: self._graded_result(case, quantity, result)
            for quantity, result in observation.results.items()
            if quantity.like_output or isinstance(result, Failure) or quantity in self.expectations(case)
        }

    def _graded_result(self, case: Case, quantity: Quantity, result: Reading | Failure) -> Graded:
        graded = Graded(case, quantity, self.scope)
        if isinstance(result, Failure):
            if result.why is Why.ABSENT and quantity in self.expectations(case):
                # No path to the argument is a derivative of 0, which may be what it should be.
                zeros = arrange(case, quantity, np.zeros(case.shape(quantity)))
                numbers = Numbers.graded(zeros, self.expectations(case)[quantity], case.dtype)
                if (
                    numbers.worst.max(initial=0) <= CONVENTION
                    and quantity in self.expectations(case).solution.truth.quantities
                ):
                    graded.numbers = numbers
                    return graded
            graded.failure = result
            if cause := _cause_of(case, quantity, result):
                graded.defects[cause] = result.message
        elif result.array.shape != (shape := case.returned_shape(quantity)):
            graded.defects[Cause.SHAPE] = f"shape {result.array.shape}, not {shape}"
        else:
            # With mixed inputs, libraries differ on whether the result is promoted.
            if not is_wide_enough(result.dtype, case.dtype):
                graded.defects[Cause.DTYPE] = f"{result.dtype}, which is narrower than {case.dtype}"
            if shape == case.shape(quantity):
                observed = arrange(case, quantity, result.values)
            else:
                graded.copy, observed = _worst_copy(case, quantity, result.array, self.expectations(case)[quantity])
            graded.numbers = self._numbers(case, quantity, observed)
        return graded

    def _numbers(self, case: Case, quantity: Quantity, observed: Array) -> Numbers:
        """Where the float64 reference objects, exact arithmetic is asked, until it has borne the reference out."""
        expectations = self.expectations(case)
        solution = expectations.solution
        numbers = Numbers.graded(observed, expectations[quantity], case.dtype)
        if not solution.sensitive and numbers.grades.any():
            solution.add_sensitivities()
            numbers = Numbers.graded(observed, expectations[quantity], case.dtype)
        is_affordable = case.units.unit_size <= EXPENSIVE_UNIT and quantity in solution.truth.quantities
        for rank in (WRONG, IMPRECISE) if solution.screened.any() and is_affordable else ():
            # Every `wrong` is followed up. An `imprecise` that the first few do not bear out is the reference's own.
            for chunk in (_FIRST_FOLLOWED * 4**n for n in range(8 if rank == WRONG else 2)):
                accused = np.broadcast_to(numbers.worst == rank, solution.place.shape)
                if rank == WRONG:
                    accused = accused | per_unit(np.isnan(numbers.expected.exact), np.logical_or, False)
                rows = np.flatnonzero(accused & solution.screened[solution.place])
                if not len(rows):
                    break
                # The reference knows no conventions, and landmarks are where they are.
                marked = rows[on_landmark(case.units.take(rows), case.dtype)][: _MOST_MARKED if rank == WRONG else 0]
                chunk = max(2, chunk * _FIRST_FOLLOWED // max(case.units.unit_size, _FIRST_FOLLOWED))
                solution.make_exact(np.unique(solution.place[np.concatenate([marked[: 4 * chunk], rows[:chunk]])]))
                numbers = Numbers.graded(observed, expectations[quantity], case.dtype)
                if np.broadcast_to(numbers.worst == rank, accused.shape)[rows[:chunk]].mean() > 0.5:
                    break
        return numbers


def _worst_copy(case: Case, quantity: Quantity, result: Array, expected: Expected) -> tuple[int, Array]:
    """Of the `result` for all copies of the batch: the number of the copy with the largest error, and its part."""
    key = COTANGENT if shaped_like(case, quantity) is case.overload.result else quantity.arg
    axis, shape = case.batch_axis(key), case.shape(quantity)
    assert axis is not None
    copies = np.moveaxis(result.reshape(*shape[:axis], case.copies, *shape[axis:]), axis, 0)
    # Nearly all copies have the same bits, and comparing those is far quicker than grading them.
    bits, step = copies.view(f"u{copies.itemsize}"), max(1, (1 << 24) // copies[0].size)
    slabs = (bits[start : start + step] != bits[0] for start in range(0, len(bits), step))
    differing = np.flatnonzero(np.concatenate([slab.reshape(len(slab), -1).any(axis=1) for slab in slabs]))
    chosen = [
        0,
        *differing[np.unique(np.linspace(0, len(differing) - 1, _MOST_COPIES if len(differing) else 0).astype(int))],
    ]
    parts = [arrange(case, quantity, copies[each].astype(float)) for each in chosen]
    graded = [Numbers.graded(part, expected, case.dtype) for part in parts]
    worst = max(range(len(parts)), key=lambda at: (graded[at].worst.max(), graded[at].excess.max()))
    return int(chosen[worst]), parts[worst]


def _cause_of(case: Case, quantity: Quantity, failure: Failure) -> Cause | None:
    """The fault that a `failure` is, or None if it only shows that something is not offered."""
    if failure.why is Why.CRASHED:
        return Cause.CRASH
    # No kernel owes these ways of calling it, nor an answer to inputs that are already NaN.
    is_optional = case.variant.mixed or case.variant in (Variant.VMAP, Variant.TRAINING, Variant.OUT)
    if failure.why is Why.REFUSED or is_optional or case.units.non_finite.any():
        return None
    if failure.why is Why.RAISED:
        return Cause.EXCEPTION
    # An empty result has nothing to differentiate.
    is_owed = quantity.mode is Mode.GRAD and quantity.arg in case.overload.trained and len(case.units)
    return Cause.NO_GRADIENT if is_owed else None


def _compare_repeats(first: dict[Quantity, Graded], second: dict[Quantity, Graded]) -> None:
    """Two calls may differ within the tolerance, as atomic sums do."""
    for quantity, graded in first.items():
        ours, again = graded.numbers, second[quantity].numbers if quantity in second else None
        if ours is None or (again and np.array_equal(ours.observed, again.observed, equal_nan=True)):
            continue
        if again and max(ours.worst.max(), again.worst.max()) < WRONG:
            graded.varies = True
        else:
            graded.defects[Cause.UNREPEATABLE] = "a second call gave another result"
