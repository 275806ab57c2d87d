"""Test a suspected cause by experiment: change the one thing in the witness, and see whether the fault goes."""

from dataclasses import replace

import numpy as np

from oracle.case import Case, Manner
from oracle.cases.scope import LAYOUTS
from oracle.constraints import violations
from oracle.judge.examine import Examiner
from oracle.judge.outcome import Flaw, Outcome
from oracle.judge.signs import Sign, magnitudes, usual
from oracle.probe import Kind
from oracle.verdict import CONVENTION, Verdict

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
        if numbers is None or sign.family not in (Sign.MISMATCH, Sign.NON_FINITE):
            return sign
        if case.manner is not Manner.PLAIN:
            return _BY_MANNER.get(case.manner, sign)
        reduced = case.form.reduction(case.options) != "none"
        summed = reduced or not self._witness.by_unit
        # A row with a structure of its own is never shrunk, so its width says less.
        wide = max(case.units.sizes.values(), default=1) > (64 if case.form.sizes else 16)
        if (summed and len(case.units) > 16) or wide:
            return Sign.ACCUMULATOR
        if sign.at_landmark:
            if self._only_on_the_landmark():
                return sign
            sign = Sign.MISMATCH if usual(case.units).all() else Sign.SATURATION
        if self._flaw.verdict is not Verdict.WRONG:
            small = np.abs(numbers.expected.exact) * 64 * case.dtype.eps < numbers.expected.loose
            return Sign.CANCELLATION if (small & (numbers.grades > CONVENTION)).any() else Sign.ROUNDING
        if sign is Sign.SATURATION and usual(case.units).all():
            sign = Sign.SLIGHT
        gross = numbers.error > np.maximum(np.abs(numbers.expected.exact) / 8, 0.01)
        if sign is Sign.SLIGHT and (gross | (numbers.error * 1600 * case.dtype.eps > numbers.expected.loose)).any():
            # Slight on most points, but not on the one that is shown.
            sign = Sign.MISMATCH
        if sign.family is Sign.MISMATCH and self._needs_the_offset():
            return Sign.OFFSET
        # Only an input whose square overflows shows it. In float16 that is no larger than a clamp might be.
        if sign is Sign.SATURATION and magnitudes(case.units)[0].max(initial=0) > max(case.dtype.max**0.5, 1e9):
            return Sign.OVERFLOW
        # In a row, other directions reach other elements, so only the cotangent of a gradient tells.
        telling = self._witness.probe.kind is Kind.GRAD or not case.form.main.core
        if seeded and telling and sign is Sign.MISMATCH and numbers.excess.max() > 2:
            return Sign.COTANGENT
        if reduced and "reduction" in self._examiner.scope.free:
            options = {**case.options, **self._examiner.scope.reduced("sum")}
            if options != case.options and self._cured(replace(case, options=options)):
                return Sign.DENOMINATOR
        return sign

    def _cured(self, changed: Case) -> bool:
        probe = self._witness.probe
        again = self._examiner.examine(changed, [probe]).get(probe)
        return bool(again and again.numbers and again.numbers.worst.max(initial=0) < self._flaw.verdict.rank)

    def _valid(self, case: Case) -> bool:
        return not (violations(case.form, case.tensors, case.options) or self._examiner.scope.excess(case))

    def _only_on_the_landmark(self) -> bool:
        case, name = self._case, self._case.form.main.name
        main, reach = case.arrays[name], float(np.abs(case.units.position).max(initial=0))
        # Each element moves by its own amount, so that ties break too.
        step = (reach or 1) / 32 * (1 + np.arange(main.size).reshape(main.shape) / main.size)
        sides = [case.updated({name: case.dtype.round(main + way * step)}) for way in (-1, 1)]
        return all(self._cured(side) for side in sides if self._valid(side))

    def _needs_the_mask(self) -> bool:
        masks = {name: x for name, x in self._case.tensors.items() if self._case.form.tensors[name].masked}
        filled = {name: np.where(x == -np.inf, x[np.isfinite(x)].min(initial=-1), x) for name, x in masks.items()}
        unmasked = self._case.updated(filled)
        return not self._valid(unmasked) or self._cured(unmasked)

    def _needs_the_offset(self) -> bool:
        case, main = self._case, self._case.form.main
        if main.less is None or len(case.units) != 1:
            return False
        origin = case.arrays[main.name].max() if main.less == "max" else case.arrays[main.less]
        names = [name for name, each in case.form.tensors.items() if name == main.less or each.less == main.less]
        shifted = case.updated({name: case.dtype.round(case.arrays[name] - origin) for name in names})
        return bool(np.abs(origin).max() > 16) and self._valid(shifted) and self._cured(shifted)
