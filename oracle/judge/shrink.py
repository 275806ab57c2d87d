"""Shrink a failing call to the fewest elements, the default options and the simplest numbers that still fail."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.expect.confirm import is_smooth
from oracle.expect.solution import EXACT_SIZE, is_too_large
from oracle.expect.verdict import Verdict
from oracle.judge import simpler
from oracle.judge.calls import call
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grader import EXPENSIVE_UNIT, Grader
from oracle.judge.symptoms import on_landmark
from oracle.report.causes import Cause
from oracle.spec import guard
from oracle.spec.case import Case, Variant
from oracle.spec.constraints import violations
from oracle.spec.dtypes import Array
from oracle.spec.observation import Cost, Failure, Why
from oracle.spec.quantity import VALUE, Mode
from oracle.spec.units import per_unit

#: How many calls of a new shape a witness may take, by what such a call costs.
_SHAPES = {Cost.NOTHING: 240, Cost.JIT: 16, Cost.BUILD: 2}
#: How many of them may be too large for exact arithmetic, and so cost the reference a compilation.
_SCREENED_SHAPES = 8
#: How many candidates it may take in all. A large one counts once for every so many elements.
_TRIES, _ELEMENTS_PER_TRY = 800, 1 << 15
#: A finding that fails only with --strict gets this many times fewer shapes and tries.
_LESSER = 8
#: Numbers are simplified one by one in a tensor of up to this many.
_FEW_NUMBERS = 12
#: A crash is looked for in blocks of this many units, and then unit by unit.
_CRASH_BLOCK = 256


def telling_rows(graded: Graded, symptom: Symptom, rows: Array) -> list[int]:
    """Of the `rows` of a `graded` result, the one that makes the best witness, and then the worst as a spare.

    The best is a gross failure on simple numbers. Unless the `symptom` is of a landmark, it lies on none.
    """
    if not graded.by_unit or graded.numbers is None or not len(graded.case.units):
        return [0]
    numbers, worst = graded.numbers, int(rows[np.argmax(graded.numbers.excess[rows])])
    units = graded.case.units.take(rows := rows[: max(1, EXACT_SIZE // graded.case.units.unit_size)])
    data = (name for name in units.reals if not (units.overload.tensors[name].factor or units.is_shared(name)))
    complexity = sum(per_unit(simpler.complexity(units.arrays[name]), np.add, 0) for name in data)
    is_lost = per_unit(numbers.error[rows] >= np.abs(numbers.expected.exact[rows]) / 2, np.logical_or, False)
    is_marked = on_landmark(units, graded.case.dtype) & (not symptom.cause.at_landmark)
    # Each of the two drawbacks weighs as much as one more digit does.
    drawbacks = complexity + simpler.DIGIT * (is_marked.astype(int) + ~is_lost) + ~is_lost
    best = np.lexsort((drawbacks, numbers.excess[rows] < 2))[0]
    return list(dict.fromkeys([int(rows[best]), worst]))


class Shrinker:
    """Follows one symptom from the call that showed it down to its witness."""

    def __init__(
        self,
        grader: Grader,
        origin: Graded,
        symptom: Symptom,
        rows: Sequence[int],
        shows: Callable[[Graded], bool] | None = None,
        *,
        unoptimized: bool = True,
        kept: Collection[str] = (),
    ) -> None:
        """The witness of the `symptom` grows from the first of the `origin`'s `rows` that fails alone.

        `shows` tells whether a candidate still fails; by default it must have the symptom. Candidates may be
        `unoptimized` calls, and the options that are `kept` are not put back to their defaults.
        """
        self._grader, self._scope, self._symptom = grader, grader.scope, symptom
        self._origin, self._quantity, self._rows, self._kept = origin, origin.quantity, rows, kept
        self._own_test = shows
        matters = symptom.verdict in (Verdict.WRONG, Verdict.LOSSY) and not (symptom.extreme and origin.numbers)
        effort = 1 if matters else _LESSER
        self._most_shapes, self._tries = max(2, _SHAPES[grader.adapter.cost] // effort), _TRIES // effort
        self._screened_shapes = _SCREENED_SHAPES // (2 if symptom.verdict is Verdict.LOSSY else 1) if matters else 0
        # With so few shapes, an unoptimized call would only be compiled twice.
        self._unoptimized = unoptimized and grader.adapter.skips_optimizing and self._most_shapes > 2
        self._shapes: set[object] = set()
        modes = (Mode.VALUE,) if origin.quantity == VALUE else (Mode.VALUE, Mode.GRAD, origin.quantity.mode)
        self._modes = origin.case.modes if symptom.cause is Cause.MUTATION else tuple(dict.fromkeys(modes))
        self.best = origin
        #: The number of the unit at fault in the origin's case, if it is one unit.
        self.culprit: int | None = None

    def shrink(self, known: Iterable[Case] = ()) -> Graded | None:
        """The witness, or None if exact arithmetic or an optimized call does not bear the symptom out.

        `known` are finished witnesses of other quantities, which often show this one's symptom too.
        """
        if self._symptom.cause is Cause.CRASH:
            return self._crashing_unit()
        try:
            with guard.time_limit():
                return self._shrunk(known)
        except guard.Overdue:
            return self.best

    def _shrunk(self, known: Iterable[Case]) -> Graded | None:
        if any(self._try(case, final=True) for case in known):
            return self.best
        if (witness := self._search()) and witness.case.unoptimized:
            witness = self._failing(replace(witness.case, unoptimized=False)) or self._again_optimized()
        if witness and self._met_another_fault(witness):
            return self._again(self._origin, kept=["reduction"])
        return witness

    def _again(self, origin: Graded, **settings: Any) -> Graded | None:
        return Shrinker(self._grader, origin, self._symptom, self._rows, self._own_test, **settings).shrink()

    def _again_optimized(self) -> Graded | None:
        case = self._origin.case
        origin = self._failing(replace(case, unoptimized=False)) if case.unoptimized else self._origin
        return origin and self._again(origin, unoptimized=False, kept=self._kept)

    def _met_another_fault(self, witness: Graded) -> bool:
        """Whether the witness, on its way to the default reduction, moved onto a fault of that reduction.

        Such a fault shows on any numbers, and would hide this one.
        """
        case, before = witness.case, self._origin.case.options
        if self._kept or self._symptom.verdict is not Verdict.WRONG or witness.numbers is None:
            return False
        if case.options.get("reduction") == before.get("reduction"):
            return False
        again = self._failing(simpler.with_option(case, "reduction", before["reduction"]))
        if again is None or again.numbers is None:
            return True
        return case.count == 1 and not np.isclose(again.numbers.excess.max(), witness.numbers.excess.max(), 0.25)

    def _keep_gradients_together(self) -> None:
        """A call of many copies takes all its gradients from one backward pass, and the fault may need only that."""
        case = self._origin.case
        is_shared_pass = case.copies > 1 and sum(each.mode is Mode.GRAD for each in case.quantities) > 1
        if is_shared_pass and self._quantity.mode is Mode.GRAD and not self._failing(case):
            small = self._scope.fit(replace(case, copies=1, variant=Variant.ALL_GRADIENTS))
            together = small and self._grader.adapter.supports(small) and self._failing(small)
            self._origin = self.best = together or self._origin

    def _search(self) -> Graded | None:
        self._keep_gradients_together()
        origin, case = self._origin, self._origin.case
        if case.overload.whole and origin.numbers is None and case.piece:
            # Each unit is a call of its own, and one of them raised.
            self.best = next(filter(None, map(self._failing, case.pieces())), origin)
            if self.best is origin:
                return origin
        elif origin.by_unit and origin.numbers is not None and len(case.units):
            if not self._is_confirmed_in_place():
                return None
            self._start_from_a_row()
        else:
            self._start_from_the_call()
        passes = (self._fewer_options, self._fewer_units, self._fewer_options, self._narrower, simpler.plain_seeds)
        for candidates in (simpler.plain_variant, *passes):
            while self._take_smaller(candidates(self.best.case)):
                pass
        any(map(self._try, simpler.shorter_to_write(self.best.case)))
        if self.best.case.units.unit_size <= EXPENSIVE_UNIT or self._symptom.verdict is not Verdict.LOSSY:
            self._simplify_numbers()
        return self.best if self._is_borne_out(self.best) else None

    def _is_confirmed_in_place(self) -> bool:
        """If only the float64 reference has judged the first row, exact arithmetic has its say."""
        origin, row = self._origin, self._rows[0]
        if self._own_test or not _is_screened(origin.case) or origin.case.units.unit_size > EXPENSIVE_UNIT:
            return True
        expectations = self._grader.expectations(origin.case)
        if expectations.solution.screened[place := expectations.solution.place[row]]:
            expectations.solution.make_exact(np.array([place]))
        assert origin.numbers is not None
        again = origin.numbers.graded(origin.numbers.observed, expectations[self._quantity], origin.case.dtype)
        return bool(again.worst[row] >= origin.numbers.worst[row]) or self._symptom.cause is Cause.UNLIKE

    def _is_borne_out(self, witness: Graded) -> bool:
        """The float64 reference takes one side at a kink, so it cannot convict a slope there."""
        numbers, case = witness.numbers, witness.case
        if (
            numbers is None
            or self._quantity == VALUE
            or not _is_screened(case)
            or case.units.unit_size <= EXPENSIVE_UNIT
        ):
            return True
        if not witness.by_unit or self._own_test or not np.isfinite(numbers.error).all():
            return True
        return is_smooth(case.units.take([int(np.argmax(numbers.excess))]))

    def _start_from_a_row(self) -> None:
        """Most faults need nothing but their unit, and one call shows it. Others need copies of it."""
        case = self._origin.case
        for row in self._rows:
            lone = case.with_units(case.units.take([row]))
            narrow = simpler.narrowings(lone, self._scope, self._errors_of(row))
            if any(map(self._try, [*narrow, *(self._plainer(lone) if lone.size <= EXPENSIVE_UNIT else [lone])])):
                self.culprit = row
                return
        self.culprit = self._rows[0]
        any(map(self._try, self._copies(case, self._rows[0])))

    def _errors_of(self, row: int) -> Array | None:
        numbers = self._origin.numbers
        return numbers.error[row] if numbers and numbers.error.shape[-1:] == (self._origin.case.units.width,) else None

    def _start_from_the_call(self) -> None:
        """A sum or an exception is narrowed down by halves, which keeps track of the units that are left."""
        case, kept = self._origin.case, np.arange(len(self._origin.case.units))
        ordinary = kept[self._origin.extremes == 1]
        if 0 < len(ordinary) < len(kept) and self._try_ordinary(case.with_units(case.units.take(ordinary))):
            kept = ordinary
        if case.regime is None and len(kept) <= EXPENSIVE_UNIT and not _is_screened(case):
            return
        for count in (1, 8, 64) if len(kept) > 1 else ():
            few = case.with_units(case.units.take(kept[:count]))
            if count < len(kept) and any(map(self._try, [few, *self._copies(few, None, case.count)])):
                kept = kept[:count]
                # A fault that the very first unit shows may be one of every unit.
                last = case.with_units(case.units.take([-1]))
                if count == 1 and (self._origin.numbers is None or self.best.case.count > 1) and self._failing(last):
                    return
                break
        while len(kept) > 1 and self.best.case.copies == 1:
            halves = (half for half in np.array_split(kept, 2) if self._try(case.with_units(case.units.take(half))))
            if (half := next(halves, None)) is None:
                break
            kept = half
        self.culprit = int(kept[0]) if len(kept) == 1 and self.best.case.count == 1 else None

    def _try_ordinary(self, candidate: Case) -> bool:
        if is_shown := self._try(candidate):
            self._symptom = replace(self._symptom, extreme=False)
        return is_shown

    def _crashing_unit(self) -> Graded:
        """Each crash costs a new process and each pass costs nothing, so it walks through blocks, then through
        units.
        """
        if self.best.failure and guard.HANG in self.best.failure.message:
            return self.best
        start = 0
        for step in (_CRASH_BLOCK, 1):
            case = self.best.case
            for at in range(0, len(case.units), step) if step < len(case.units) <= 1024 * step else ():
                block = self._scope.fit(case.with_units(case.units.take(slice(at, at + step))))
                result = block and call(self._grader.adapter, block, case.quantities).results.get(VALUE)
                if block and isinstance(result, Failure) and result.why is Why.CRASHED:
                    self.best, start = replace(self.best, case=block), start + at
                    self.culprit = start if step == 1 else None
                    break
        return self.best

    def _failing(self, case: Case) -> Graded | None:
        quantities = case.quantities if self._symptom.cause is Cause.MUTATION else [self._quantity]
        graded = self._grader.examine(case, quantities).get(self._quantity)
        if graded is None:
            return None
        return graded if (self._own_test(graded) if self._own_test else graded.shows(self._symptom)) else None

    def _try(self, candidate: Case, *, final: bool = False) -> bool:
        """Make the `candidate` the best witness if it is a valid call, the budget allows it, and it still fails."""
        case = self._scope.fit(replace(candidate, modes=self._modes, bulk=False, focus=None))
        if case is None or self._quantity not in case.quantities or _is_same(case, self.best.case):
            return False
        if violations(case.overload, case.tensors, case.options) or not self._grader.adapter.supports(case):
            return False
        if not self._spend_on(case):
            return False
        # One plain number is where most witnesses end, so an unoptimized call of it would only be compiled twice.
        final = final or (case.size == 1 and case.settings <= {"reduction"})
        focus = None if self._symptom.cause is Cause.MUTATION else self._quantity
        graded = self._failing(replace(case, focus=focus, unoptimized=self._unoptimized and not final))
        self.best = graded or self.best
        return graded is not None

    def _spend_on(self, case: Case) -> bool:
        shapes = tuple((key, array.shape) for key, array in case.arrays.items())
        shape = (case.variant, case.copies, tuple(case.options.items()), shapes)
        is_new = shape not in self._shapes
        is_compiled = is_new and self._origin.numbers is not None and _is_screened(case)
        is_compiled &= not case.overload.screens_itself
        if self._tries <= 0 or (is_new and len(self._shapes) >= self._most_shapes):
            return False
        if (is_compiled and self._screened_shapes <= 0) or not self._grader.affords(case):
            return False
        self._shapes.add(shape)
        self._screened_shapes -= is_compiled
        # Exact arithmetic on one number takes as long as a call on some dozens.
        self._tries -= 1 + case.size // _ELEMENTS_PER_TRY + min(case.size // case.copies, EXACT_SIZE) // 512
        return True

    def _take_smaller(self, candidates: Iterable[Case]) -> bool:
        """Take the first candidate that fails and, once it is made to fit the limits, is smaller."""
        before = self.best
        for candidate in candidates:
            if self._try(candidate):
                if simpler.bulkiness(self.best.case) < simpler.bulkiness(before.case):
                    return True
                self.best = before
        return False

    def _plainer(self, case: Case) -> tuple[Case, ...]:
        """With the default options and seeds of ones, then with its own seeds, then as it is."""
        plain = replace(case, variant=Variant.PLAIN)
        for name in self._dispensable(case):
            plain = simpler.without(plain, name)
        return simpler.ones(plain, [key for key in plain.arrays if key not in plain.tensors]), plain, case

    def _fewer_options(self, case: Case) -> Iterator[Case]:
        return (simpler.without(case, name) for name in self._dispensable(case))

    def _dispensable(self, case: Case) -> list[str]:
        needed = {self._quantity.arg, *self._scope.always, *self._kept}
        return sorted(case.settings.intersection(self._scope.free) - needed)

    def _fewer_units(self, case: Case) -> Iterator[Case]:
        return simpler.fewer_units(case, self._copies(case, 0) if len(case.units) > simpler.WRITTEN_UNITS else ())

    def _narrower(self, case: Case) -> Iterator[Case]:
        yield from simpler.narrowings(case, self._scope)
        yield from simpler.fewer_classes(case)

    def _copies(self, case: Case, row: int | None, most: int = 0) -> Iterator[Case]:
        """Copies of one `row`, or else of all, from few up to `most` units, if the most of them fail at all."""
        units, most = case.units if row is None else case.units.take([row]), most or case.count
        before, longest = self.best, simpler.repeated(case, units, most)
        if _is_same(longest, before.case) or self._try(longest):
            self.best = before
            lengths = simpler.LENGTHS[:: 1 if self._grader.adapter.cost is Cost.NOTHING else 2]
            yield from (simpler.repeated(case, units, count) for count in lengths if len(units) < count < most)
            yield longest

    def _simplify_numbers(self) -> None:
        """Constant tensors if the witness is large. Otherwise each number in turn, staying off any landmark."""
        for name in self.best.case.units.reals:
            tensor, array = self.best.case.overload.tensors[name], self.best.case.arrays[name]
            if tensor.continuous and name not in self._scope.pins and not getattr(tensor.domain, "simplex", False):
                spots: list[Any] = [...] if array.size > _FEW_NUMBERS else list(np.ndindex(array.shape))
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
            # Moving onto a landmark could swap this fault for another.
            stays = spot is ... or not self._origin.by_unit or on_landmark(candidate.units, case.dtype).any() <= marked
            if math.isfinite(value) and stays and self._try(candidate):
                return


def _is_screened(case: Case) -> bool:
    """Whether the float64 reference judges the `case` first."""
    if case.overload.stable is None:
        return False
    units = case.units
    return case.bulk or (is_too_large(units) and is_too_large(units.take(units.distinct()[0])))


def _is_same(case: Case, other: Case) -> bool:
    if case.piece or other.piece or other.bulk:
        return False
    settings = [(each.variant, each.copies, dict(each.options), list(each.arrays)) for each in (case, other)]
    same_bits = (
        x.shape == other.arrays[k].shape and x.tobytes() == other.arrays[k].tobytes() for k, x in case.arrays.items()
    )
    return settings[0] == settings[1] and all(same_bits)
