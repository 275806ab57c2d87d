"""Test a suspected cause by experiment: change the one thing in the witness, and see whether the fault goes."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from oracle.expect.tolerance import IMPRECISE_ROUNDINGS
from oracle.expect.verdict import ACCURATE, CONVENTION, IMPRECISE, WRONG, Verdict
from oracle.judge import perturb
from oracle.judge.graded import Graded, Numbers, Symptom
from oracle.judge.grader import Grader
from oracle.judge.symptoms import magnitudes, on_landmark, usual
from oracle.report.causes import Cause
from oracle.spec.case import LAYOUTS, Case, Variant
from oracle.spec.constraints import violations
from oracle.spec.dtypes import Array
from oracle.spec.quantity import VALUE, Mode

#: A tensor of more elements than this takes any kernel several blocks.
_BLOCKS = 1 << 15
_BY_VARIANT = {
    **dict.fromkeys((*LAYOUTS, Variant.OFFSET), Cause.LAYOUT),
    Variant.AMONG_OTHERS: Cause.STATE,
    Variant.ALL_GRADIENTS: Cause.ALIASING,
}


SOFT_LABELS, IGNORED_ROWS, REPEATED_LABEL = "soft labels", "ignored rows", "a repeated label"


class Diagnosis:
    """The experiments on one witness of one symptom."""

    def __init__(self, grader: Grader, witness: Graded, symptom: Symptom) -> None:
        self._grader, self._witness, self._symptom, self._case = grader, witness, symptom, witness.case

    def conditions(self) -> set[str]:
        """The kinds of label without which the witness is sound."""
        case, symptom = self._case, self._symptom
        if symptom.verdict is not Verdict.WRONG or symptom.cause in (Cause.CRASH, Cause.NO_GRADIENT):
            return set()
        changes = {
            SOFT_LABELS: perturb.hardened,
            IGNORED_ROWS: perturb.with_labels_kept,
            REPEATED_LABEL: perturb.with_distinct_labels,
        }
        # The slope by a hard label may be anything down to 0, so hardening it would cure any fault there.
        if case.overload.labels and self._witness.quantity.arg == case.overload.labels.name:
            del changes[SOFT_LABELS]
        return {name for name, change in changes.items() if any(map(self._cured, self._examined(change(case))))}

    def cause(self, *, seeded: bool) -> Cause:
        """The likely cause. `seeded` says that the witness needs a cotangent or a direction other than ones."""
        case, cause, numbers = self._case, self._symptom.cause, self._witness.numbers
        if self._symptom.verdict is Verdict.LOSSY:
            return cause
        if cause is Cause.MASKED and not self._needs_the_mask():
            cause = Cause.NON_FINITE
        if cause is Cause.OFFSET and (centred := self._without_the_offset()):
            return centred.cause(seeded=seeded)
        if numbers is None or cause.family not in (Cause.MISMATCH, Cause.NON_FINITE):
            return cause
        if case.variant is not Variant.PLAIN and case.variant is not Variant.TILED:
            return _BY_VARIANT.get(case.variant, cause)
        if case.size > _BLOCKS and self._witness.by_unit and case.count > 1:
            return Cause.LARGE_TENSOR
        if self._is_long():
            return Cause.ACCUMULATOR
        if cause.at_landmark:
            if all(map(self._cured, self._examined(perturb.off_the_landmark(case)))):
                return cause
            cause = Cause.MISMATCH if usual(case.units).all() else Cause.SATURATION
        if self._symptom.verdict is not Verdict.WRONG:
            if _gross(self._witness) and self._is_isolated():
                return Cause.ISOLATED
            small = np.abs(numbers.expected.exact) * 64 * case.dtype.eps < numbers.expected.imprecise_tolerance
            return Cause.CANCELLATION if (small & (numbers.grades > CONVENTION)).any() else Cause.ROUNDING
        if cause.family is Cause.MISMATCH:
            if any(map(self._cured, self._examined(perturb.centred(case)))):
                return Cause.OFFSET
            if (cause := self._by_extent(cause, numbers)).at_landmark or cause in (Cause.ISOLATED, Cause.OVERFLOW):
                return cause
        if self._needs_the_mean():
            return Cause.DENOMINATOR
        # In a row, other directions reach other elements, so only the cotangent of a gradient tells.
        telling = self._witness.quantity.mode is Mode.GRAD or not case.overload.main.core
        if seeded and telling and cause is Cause.MISMATCH and numbers.excess.max() > 2:
            return Cause.COTANGENT
        return cause

    def _by_extent(self, cause: Cause, numbers: Numbers) -> Cause:
        """A wrong number is so at one point, only at large or small inputs, or at ordinary ones too."""
        case = self._case
        if self._is_isolated():
            if not on_landmark(case.units, case.dtype).any():
                return Cause.ISOLATED
            kinked = numbers.expected.open.any()
            return (
                Cause.BOUNDARY if self._witness.quantity == VALUE else Cause.BAD_SLOPE if kinked else Cause.FALSE_KINK
            )
        if cause is Cause.SATURATION and not usual(case.units).all():
            tame = [each for each in self._examined(perturb.tamed(case, self._grader.scope.pins)) if each.numbers]
            staying = [each for each in tame if not self._cured(each)]
            # In half precision, a gross fault may be `wrong` only where the numbers are large.
            if any(map(_gross, tame)) or not all(map(_slight, staying)):
                return Cause.MISMATCH
            # A slight fault everywhere does not explain a larger one out there.
            if not (staying and _slight(self._witness)):
                # An input whose square overflows; in float16, that is no larger than a clamp might be.
                vast = magnitudes(case.units)[0].max(initial=0) > max(case.dtype.max**0.5, 1e9)
                return Cause.OVERFLOW if vast else cause
        if cause not in (Cause.SATURATION, Cause.SLIGHT):
            return cause
        # Slight on most points, but perhaps not on the one that is shown.
        return Cause.SLIGHT if _slight(self._witness) else Cause.MISMATCH

    def _examined(self, cases: Iterable[Case]) -> list[Graded]:
        """The outcomes of those that are valid calls."""
        quantity, scope = self._witness.quantity, self._grader.scope
        valid = (x for x in cases if not (violations(x.overload, x.tensors, x.options) or scope.excess(x)))
        return [self._grader.examine(case, [quantity]).get(quantity) or Graded(case, quantity, scope) for case in valid]

    def _cured(self, again: Graded) -> bool:
        return bool(
            again.numbers and not again.defects and again.numbers.worst.max(initial=0) < self._symptom.verdict.rank
        )

    def _is_isolated(self) -> bool:
        beside = self._examined(perturb.by_a_few_ulps(self._case))
        errors = [_error(each, ACCURATE, IMPRECISE, WRONG).max() for each in beside]
        return len(errors) > 1 and 16 * max(errors) < _error(self._witness, IMPRECISE, WRONG).max()

    def _is_long(self) -> bool:
        """Longer than a witness needs to be, or than the declared limits make it."""
        case, least = self._case, self._grader.scope.limits.multiple
        summed = case.overload.reduction(case.options) != "none" or not self._witness.by_unit
        # A row with a structure of its own is never shrunk, so its width says less.
        wide = max(case.units.sizes.values(), default=1) > max(64 if case.overload.sizes else 16, least)
        return wide or (summed and case.count > max(16, 1 if case.overload.main.core else least))

    def _needs_the_mask(self) -> bool:
        return all(map(self._cured, self._examined([perturb.unmasked(self._case)])))

    def _needs_the_mean(self) -> bool:
        case, scope = self._case, self._grader.scope
        if case.overload.reduction(case.options) in ("none", "sum") or "reduction" not in scope.free:
            return False
        summed = replace(case, options={**case.options, **scope.reduced("sum")})
        return any(map(self._cured, self._examined([summed])))

    def _without_the_offset(self) -> "Diagnosis | None":
        """The same symptom, if it stays when the offset goes."""
        wanted = replace(self._symptom, cause=Cause.MISMATCH)
        for again in self._examined(perturb.centred(self._case)):
            if symptom := next((each for each, _ in again.symptoms() if each.resembles(wanted)), None):
                return Diagnosis(self._grader, again, symptom)
        return None


def _error(graded: Graded, *ranks: int) -> Array:
    """Of the elements of these grades; infinite for a call that gave no numbers."""
    numbers = graded.numbers
    return np.where(np.isin(numbers.grades, ranks), numbers.error, 0) if numbers else np.full(1, np.inf)


def _gross(graded: Graded) -> bool:
    exact = graded.numbers.expected.exact if graded.numbers else 0
    return bool((_error(graded, IMPRECISE, WRONG) > np.maximum(np.abs(exact) / 8, 0.01)).any())


def _slight(graded: Graded) -> bool:
    """Also under a hundredth of the op's scale."""
    imprecise_tolerance = graded.numbers.expected.imprecise_tolerance if graded.numbers else 0
    return not (
        _gross(graded)
        or (
            _error(graded, IMPRECISE, WRONG) * 100 * IMPRECISE_ROUNDINGS * graded.case.dtype.eps > imprecise_tolerance
        ).any()
    )
