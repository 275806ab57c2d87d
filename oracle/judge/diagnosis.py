"""Test a suspected cause by experiment: change the one thing in the witness, and see whether the fault goes."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from oracle.case import Case, Manner
from oracle.cases.scope import LAYOUTS
from oracle.constraints import violations
from oracle.dtypes import Array
from oracle.judge import moved
from oracle.judge.examine import Examiner
from oracle.judge.outcome import Flaw, Numbers, Outcome
from oracle.judge.signs import Sign, magnitudes, on_landmark, usual
from oracle.probe import VALUE, Kind
from oracle.verdict import ACCURATE, CONVENTION, IMPRECISE, WRONG, Verdict

_BY_MANNER = {
    **dict.fromkeys((*LAYOUTS, Manner.OFFSET), Sign.LAYOUT),
    Manner.AMONG_OTHERS: Sign.STATE,
    Manner.TILED: Sign.ACCUMULATOR,
}


class Diagnosis:
    def __init__(self, examiner: Examiner, witness: Outcome, flaw: Flaw) -> None:
        self._examiner, self._witness, self._flaw, self._case = examiner, witness, flaw, witness.case

    def sign(self, *, seeded: bool) -> Sign:
        """`seeded` says that the witness needs a cotangent or a direction other than ones."""
        case, sign, numbers = self._case, self._flaw.sign, self._witness.numbers
        if sign is Sign.MASKED and not self._needs_the_mask():
            sign = Sign.NON_FINITE
        if sign is Sign.OFFSET and (centred := self._without_the_offset()):
            return centred.sign(seeded=seeded)
        if numbers is None or sign.family not in (Sign.MISMATCH, Sign.NON_FINITE):
            return sign
        if case.manner is not Manner.PLAIN:
            return _BY_MANNER.get(case.manner, sign)
        if self._is_long():
            return Sign.ACCUMULATOR
        if sign.at_landmark:
            if all(map(self._cured, self._examined(moved.off_the_landmark(case)))):
                return sign
            sign = Sign.MISMATCH if usual(case.units).all() else Sign.SATURATION
        if self._flaw.verdict is not Verdict.WRONG:
            if _gross(self._witness) and self._is_isolated():
                return Sign.ISOLATED
            small = np.abs(numbers.expected.exact) * 64 * case.dtype.eps < numbers.expected.loose
            return Sign.CANCELLATION if (small & (numbers.grades > CONVENTION)).any() else Sign.ROUNDING
        if sign.family is Sign.MISMATCH:
            if any(map(self._cured, self._examined(moved.centred(case)))):
                return Sign.OFFSET
            if (sign := self._by_extent(sign, numbers)).at_landmark or sign in (Sign.ISOLATED, Sign.OVERFLOW):
                return sign
        if self._needs_the_mean():
            return Sign.DENOMINATOR
        # In a row, other directions reach other elements, so only the cotangent of a gradient tells.
        telling = self._witness.probe.kind is Kind.GRAD or not case.form.main.core
        if seeded and telling and sign is Sign.MISMATCH and numbers.excess.max() > 2:
            return Sign.COTANGENT
        return sign

    def _by_extent(self, sign: Sign, numbers: Numbers) -> Sign:
        """A wrong number is so at one point, only at large or small inputs, or at ordinary ones too."""
        case = self._case
        if self._is_isolated():
            if not on_landmark(case.units, case.dtype).any():
                return Sign.ISOLATED
            kinked = numbers.expected.open.any()
            return Sign.BOUNDARY if self._witness.probe == VALUE else Sign.BAD_SLOPE if kinked else Sign.FALSE_KINK
        if sign is Sign.SATURATION and not usual(case.units).all():
            tame = [each for each in self._examined(moved.tamed(case, self._examiner.scope.pins)) if each.numbers]
            staying = [each for each in tame if not self._cured(each)]
            # In half precision, a gross fault may be `wrong` only where the numbers are large.
            if any(map(_gross, tame)) or not all(map(_slight, staying)):
                return Sign.MISMATCH
            # A slight fault everywhere does not explain a larger one out there.
            if not (staying and _slight(self._witness)):
                # An input whose square overflows; in float16, that is no larger than a clamp might be.
                vast = magnitudes(case.units)[0].max(initial=0) > max(case.dtype.max**0.5, 1e9)
                return Sign.OVERFLOW if vast else sign
        if sign not in (Sign.SATURATION, Sign.SLIGHT):
            return sign
        # Slight on most points, but perhaps not on the one that is shown.
        return Sign.SLIGHT if _slight(self._witness) else Sign.MISMATCH

    def _examined(self, cases: Iterable[Case]) -> list[Outcome]:
        """The outcomes of those that are valid calls."""
        probe, scope = self._witness.probe, self._examiner.scope
        valid = (x for x in cases if not (violations(x.form, x.tensors, x.options) or scope.excess(x)))
        return [self._examiner.examine(case, [probe]).get(probe) or Outcome(case, probe) for case in valid]

    def _cured(self, again: Outcome) -> bool:
        return bool(again.numbers and again.numbers.worst.max(initial=0) < self._flaw.verdict.rank)

    def _is_isolated(self) -> bool:
        beside = self._examined(moved.by_a_few_ulps(self._case))
        errors = [_error(each, ACCURATE, IMPRECISE, WRONG).max() for each in beside]
        return len(errors) > 1 and 16 * max(errors) < _error(self._witness, IMPRECISE, WRONG).max()

    def _is_long(self) -> bool:
        """Longer than a witness needs to be, or than the declared limits make it."""
        case, least = self._case, self._examiner.scope.limits.multiple
        summed = case.form.reduction(case.options) != "none" or not self._witness.by_unit
        # A row with a structure of its own is never shrunk, so its width says less.
        wide = max(case.units.sizes.values(), default=1) > max(64 if case.form.sizes else 16, least)
        return wide or (summed and len(case.units) > max(16, 1 if case.form.main.core else least))

    def _needs_the_mask(self) -> bool:
        return all(map(self._cured, self._examined([moved.unmasked(self._case)])))

    def _needs_the_mean(self) -> bool:
        case, scope = self._case, self._examiner.scope
        if case.form.reduction(case.options) in ("none", "sum") or "reduction" not in scope.free:
            return False
        summed = replace(case, options={**case.options, **scope.reduced("sum")})
        return any(map(self._cured, self._examined([summed])))

    def _without_the_offset(self) -> "Diagnosis | None":
        """The same flaw, if it stays when the offset goes."""
        wanted = replace(self._flaw, sign=Sign.MISMATCH)
        for again in self._examined(moved.centred(self._case)):
            if flaw := next((each for each, _ in again.flaws() if each.resembles(wanted)), None):
                return Diagnosis(self._examiner, again, flaw)
        return None


def _error(outcome: Outcome, *ranks: int) -> Array:
    """Of the elements of these grades; infinite for a call that gave no numbers."""
    numbers = outcome.numbers
    return np.where(np.isin(numbers.grades, ranks), numbers.error, 0) if numbers else np.full(1, np.inf)


def _gross(outcome: Outcome) -> bool:
    exact = outcome.numbers.expected.exact if outcome.numbers else 0
    return bool((_error(outcome, IMPRECISE, WRONG) > np.maximum(np.abs(exact) / 8, 0.01)).any())


def _slight(outcome: Outcome) -> bool:
    """Also under a hundredth of the op's scale."""
    loose = outcome.numbers.expected.loose if outcome.numbers else 0
    return not (_gross(outcome) or (_error(outcome, IMPRECISE, WRONG) * 1600 * outcome.case.dtype.eps > loose).any())
