"""Shrink a failing call to the fewest elements, the default options and the simplest numbers that still fail."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.expect.expectations import arrange, exact_result
from oracle.expect.verdict import Verdict
from oracle.judge import simpler
from oracle.judge.calls import call
from oracle.judge.graded import Graded, Numbers, Symptom
from oracle.judge.grader import EXPENSIVE_WIDTH, Grader
from oracle.judge.symptoms import on_landmark
from oracle.report.causes import Cause
from oracle.spec import guard
from oracle.spec.case import Case, Variant
from oracle.spec.constraints import violations
from oracle.spec.dtypes import Array
from oracle.spec.observation import Cost, Failure, Why
from oracle.spec.quantity import VALUE, Mode
from oracle.spec.units import per_unit

#: How many calls of a new shape a `wrong` witness may take.
_BUDGET = {Cost.NOTHING: 240, Cost.JIT: 16, Cost.BUILD: 2}
#: How many candidates it may take in all, counting a large one once for every so many units.
_TRIES, _UNITS_PER_TRY = 800, 4096
#: Other verdicts get this many times fewer of both.
_LESSER = 8
_COUNTS = (2, 3, 4, 8, 16, 17, 32, 33, 64, 65, 129, 257, 1025, 2049, 4097, 1 << 14, 1 << 16, 1 << 18)


def telling(outcome: Graded, symptom: Symptom, rows: Array) -> list[int]:
    """The row that makes the best witness: a gross failure, on simple numbers. Then the worst, as a spare."""
    if not outcome.by_unit or outcome.numbers is None or not len(outcome.case.units):
        return [0]
    numbers, worst = outcome.numbers, int(rows[np.argmax(outcome.numbers.excess[rows])])
    rows = rows[:4096]
    units = outcome.case.units.take(rows)
    score = sum(
        per_unit(simpler.complexity(array), np.add, 0)
        for name, array in units.reals.items()
        if not units.overload.tensors[name].factor
    )
    lost = per_unit(numbers.error[rows] >= np.abs(numbers.expected.exact[rows]) / 2, np.logical_or, False)
    score = score + 50 * (numbers.excess[rows] < 2) + 4 * ~lost
    if not symptom.cause.at_landmark:
        score = score + 3 * on_landmark(units, outcome.case.dtype)
    return list(dict.fromkeys([int(rows[np.argmin(score)]), worst]))


def borne_out(outcome: Graded) -> bool:
    """Whether the results are as bad against mpmath as they were against the JAX reference."""
    case, numbers = outcome.case, outcome.numbers
    if numbers is None:
        return True
    expected = replace(numbers.expected, exact=arrange(case, outcome.quantity, exact_result(case, outcome.quantity)))
    return bool(Numbers.graded(numbers.observed, expected, case).worst.max() >= numbers.worst.max())


class Shrinker:
    def __init__(
        self,
        grader: Grader,
        outcome: Graded,
        symptom: Symptom,
        rows: Sequence[int],
        *,
        skips_optimizing: bool = True,
        kept: Collection[str] = (),
    ) -> None:
        """The witness grows from the first of the `rows` that fails alone, or else from the first.

        The options that are `kept` are not put back to their defaults.
        """
        self._kept = kept
        self._grader, self._scope, self._symptom = grader, grader.scope, symptom
        self._quantity, self._origin, self._rows, self._row = outcome.quantity, outcome, rows, rows[0]
        effort = 1 if symptom.verdict is Verdict.WRONG else _LESSER
        self._budget, self._tries = max(2, _BUDGET[grader.adapter.cost] // effort), _TRIES // effort
        # With so few shapes, an unoptimized call would only be compiled twice.
        self._skips_optimizing = skips_optimizing and grader.adapter.skips_optimizing and self._budget > 2
        self._shapes: set[object] = set()
        modes = (Mode.VALUE, Mode.GRAD, outcome.quantity.mode) if outcome.quantity != VALUE else (Mode.VALUE,)
        self._kinds = outcome.case.modes if symptom.cause is Cause.MUTATION else tuple(dict.fromkeys(modes))
        self.best = outcome
        #: Whether the witness has been judged by exact arithmetic alone.
        self.confirmed = not outcome.case.bulk

    def shrink(self, known: Iterable[Case] = ()) -> Graded | None:
        """None if exact arithmetic, or an ordinary call after an unoptimized call, does not bear the symptom out.

        `known` are finished witnesses of other quantities, which often show this one's symptom too.
        """
        if self._symptom.cause is Cause.CRASH:
            return self._culprit()
        witness = self._smallest(known)
        if witness and self._met_another_fault(witness):
            return Shrinker(self._grader, self._origin, self._symptom, self._rows, kept=["reduction"]).shrink()
        return witness

    def _met_another_fault(self, witness: Graded) -> bool:
        """On its way to the default reduction, whose own fault would show on any numbers and hide this one."""
        case, before = witness.case, self._origin.case.options
        if self._kept or self._symptom.verdict is not Verdict.WRONG or witness.numbers is None:
            return False
        if case.options.get("reduction") == before.get("reduction"):
            return False
        again = self._failing(simpler.with_option(case, "reduction", before["reduction"]))
        if again is None or again.numbers is None:
            return True
        return len(case.units) == 1 and not np.isclose(again.numbers.excess.max(), witness.numbers.excess.max(), 0.25)

    def _smallest(self, known: Iterable[Case]) -> Graded | None:
        if any(self._try(case, final=True) for case in known):
            return self.best
        if (witness := self._search()) is None:
            return None
        if final := self._optimized(witness):
            return final
        origin = self._optimized(self._origin)
        return (
            origin
            and Shrinker(
                self._grader, origin, self._symptom, self._rows, skips_optimizing=False, kept=self._kept
            ).shrink()
        )

    def _optimized(self, outcome: Graded) -> Graded | None:
        return self._failing(replace(outcome.case, unoptimized=False)) if outcome.case.unoptimized else outcome

    def _failing(self, case: Case) -> Graded | None:
        quantities = case.quantities if self._symptom.cause is Cause.MUTATION else [self._quantity]
        outcome = self._grader.examine(case, quantities).get(self._quantity)
        return outcome if outcome and self._shows(outcome) else None

    def _search(self) -> Graded | None:
        case = self._origin.case
        if self._origin.by_unit and self._origin.numbers is not None and len(case.units):
            lone, *others = (case.with_units(case.units.take([row])) for row in self._rows)
            if case.units.width > EXPENSIVE_WIDTH:
                self._first(simpler.ends_of_row(lone))
            # Most faults need nothing but their point, and one call shows it.
            elif not any(self._try(each) for one in (lone, *others) for each in self._plainer(one)):
                any(map(self._try, self._copies(case, self._row)))
        elif case.units.width > EXPENSIVE_WIDTH:
            self._first(simpler.ends_of_row(case))
        elif case.bulk:
            # The gradient of a shared tensor sums over every unit, and mpmath would take minutes for them all.
            self._first(case.with_units(case.units.take(slice(count))) for count in _COUNTS if count < len(case.units))
        if not self.confirmed:
            return self._confirm_in_place()
        steps = (self._settings, self._fewer, self._settings, simpler.fewer_classes, simpler.plain_seeds)
        for step in (simpler.plain_variant, *steps):
            while self._first(step(self.best.case)):
                pass
        any(map(self._try, simpler.stepwise(self.best.case)))
        self._simplify_numbers()
        return self.best

    def _culprit(self) -> Graded:
        """Each crash costs a new process and each pass costs nothing, so walk through blocks, then through units."""
        if self.best.failure and guard.HANG in self.best.failure.message:
            return self.best
        for step in (256, 1):
            case = self.best.case
            if step < len(case.units) <= 1024 * step and len(case.batch) == 1:
                starts = range(0, len(case.units), step)
                blocks = (self._scope.fit(case.with_units(case.units.take(slice(i, i + step)))) for i in starts)
                calls = ((block, call(self._grader.adapter, block, case.quantities)) for block in blocks if block)
                for block, observation in calls:
                    result = observation.results.get(VALUE)
                    if isinstance(result, Failure) and result.why is Why.CRASHED:
                        self.best = replace(self.best, case=block)
                        break
        return self.best

    def _confirm_in_place(self) -> Graded | None:
        """A fault that needs its large tensor: keep the tensor, and confirm the one unit."""
        case, origin = self._origin.case, self._origin
        if case.units.width > EXPENSIVE_WIDTH:
            # The JAX reference keeps its say on the tolerance; the witness's exact result comes from mpmath.
            lone = case.with_units(case.units.take([self._row])) if origin.by_unit else case
            shorter = (*simpler.periodic(lone), *simpler.stepwise(lone))
            tried = (self._failing(replace(each, bulk=True)) for each in (*shorter, lone))
            witness = next(filter(None, tried), origin)
            return witness if borne_out(witness) else None
        solution = self._grader.expectations(case).solution
        solution.make_exact(solution.place[[self._row] if origin.by_unit else slice(None)])
        again = self._grader.examine(case, [self._quantity]).get(self._quantity)
        symptoms = again.symptoms() if again else ()
        return (
            again if any(symptom.resembles(self._symptom) and self._row in rows for symptom, rows in symptoms) else None
        )

    def _shows(self, outcome: Graded) -> bool:
        return any(symptom.resembles(self._symptom) for symptom, _ in outcome.symptoms())

    def _try(self, candidate: Case, *, final: bool = False) -> bool:
        case = self._scope.fit(replace(candidate, modes=self._kinds, bulk=False, focus=None))
        if (
            case is None
            or violations(case.overload, case.tensors, case.options)
            or not self._grader.adapter.supports(case)
        ):
            return False
        if self._quantity not in case.quantities or _identity(case) == _identity(self.best.case):
            return False
        shape = (
            case.variant,
            tuple(case.options.items()),
            tuple((key, x.shape) for key, x in case.arrays.items()),
        )
        if self._tries <= 0 or (shape not in self._shapes and len(self._shapes) >= self._budget):
            return False
        self._shapes.add(shape)
        self._tries -= 1 + len(case.units) // _UNITS_PER_TRY
        # One plain number is where most witnesses end, so an unoptimized call of it would only be compiled twice.
        final = final or (case.arrays[case.overload.main.name].size == 1 and case.settings <= {"reduction"})
        focus = None if self._symptom.cause is Cause.MUTATION else self._quantity
        if (
            outcome := self._failing(replace(case, focus=focus, unoptimized=self._skips_optimizing and not final))
        ) is None:
            return False
        self.best, self.confirmed = outcome, True
        return True

    def _first(self, candidates: Iterable[Case]) -> bool:
        """Take the first candidate that fails and, once it is made to fit the limits, is no larger."""
        before, confirmed = self.best, self.confirmed
        for candidate in candidates:
            if self._try(candidate):
                if simpler.bulkiness(self.best.case) < simpler.bulkiness(before.case):
                    return True
                self.best, self.confirmed = before, confirmed
        return False

    def _plainer(self, case: Case) -> tuple[Case, ...]:
        """With the default options and seeds of ones, then with its own seeds, then as it is."""
        plain = replace(case, variant=Variant.PLAIN)
        for name in self._dispensable(case):
            plain = simpler.without(plain, name)
        return simpler.ones(plain, [key for key in plain.arrays if key not in plain.tensors]), plain, case

    def _settings(self, case: Case) -> Iterator[Case]:
        return (simpler.without(case, name) for name in self._dispensable(case))

    def _dispensable(self, case: Case) -> list[str]:
        needed = {self._quantity.arg, *self._scope.always, *self._kept}
        return sorted(case.settings.intersection(self._scope.free) - needed)

    def _fewer(self, case: Case) -> Iterator[Case]:
        return simpler.fewer_units(case, self._copies(case, 0) if len(case.units) > 64 else ())

    def _copies(self, case: Case, row: int) -> Iterator[Case]:
        """From few to many, if many fail at all."""
        before, most = (self.best, self.confirmed), simpler.copies(case, row, len(case.units))
        if _identity(most) == _identity(case) or self._try(most):
            self.best, self.confirmed = before
            counts = _COUNTS if self._grader.adapter.cost is Cost.NOTHING else _COUNTS[::2]
            yield from (simpler.copies(case, row, count) for count in counts if count < len(case.units))
            yield most

    def _simplify_numbers(self) -> None:
        """Constant tensors if the witness is large; else each number in turn, staying on or off its landmark."""
        for name in self.best.case.units.reals:
            if (
                not self.best.case.overload.tensors[name].continuous
                or name in self._scope.pins
                or getattr(self.best.case.overload.tensors[name].domain, "simplex", False)
            ):
                continue
            array = self.best.case.arrays[name]
            spots: list[Any] = [...] if array.size > 12 else list(np.ndindex(array.shape))
            for spot in spots:
                self._simplify(name, spot)

    def _simplify(self, name: str, spot: Any) -> None:
        case = self.best.case
        now = np.ravel(case.arrays[name][spot])
        rounded = case.dtype.round([float(f"{now[0]:.{digits}g}") for digits in (1, 2, 3)]).tolist()
        factor = case.overload.tensors[name].factor
        if (now == rounded[0]).all() and not (factor and now[0] not in (0, 1, 2)):
            return
        marked = on_landmark(case.units, case.dtype).any()
        for value in dict.fromkeys([*((1, 2) if factor else (0, 1, -1)), *rounded]):
            if (now == value).all():
                return
            array = np.array(case.arrays[name])
            array[spot] = value
            candidate = case.updated({name: array})
            # Moving onto a landmark, or off one, could swap this fault for another.
            stays = spot is ... or not self._origin.by_unit or on_landmark(candidate.units, case.dtype).any() <= marked
            if math.isfinite(value) and stays and self._try(candidate):
                return


def _identity(case: Case) -> object:
    if case.piece or case.bulk:
        return object()
    return case.variant, dict(case.options), [(key, x.shape, x.tobytes()) for key, x in case.arrays.items()]
