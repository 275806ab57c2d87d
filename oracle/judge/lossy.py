"""Judge whole results on workloads, and write up those that lose the training signal."""

from dataclasses import dataclass, replace

import numpy as np

from oracle.expect.tolerance import Norms, allowed_bias
from oracle.expect.verdict import WRONG, Verdict
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grader import Grader
from oracle.judge.grouping import Locate, Spots
from oracle.judge.remedies import like_the_library
from oracle.judge.shrink import Shrinker
from oracle.judge.tally import Account
from oracle.judge.witness import write_up
from oracle.report.causes import Cause
from oracle.report.results import Finding, WorkloadError
from oracle.spec.case import Regime
from oracle.spec.dtypes import DType
from oracle.spec.literals import percent
from oracle.spec.quantity import COTANGENT
from oracle.spec.units import per_unit

#: A witness of more units or classes than this needs a long sum.
_LONG = 64
#: A witness has at most this many times the error of its workload, or else that of the workload's worst row.
_TYPICAL = 4
_REMEDIES = {
    Cause.ACCUMULATOR: "sum in float32, across blocks and chunks too, and drop no small terms and no last block",
    Cause.CANCELLATION: "upcast to float32 before subtracting, and round to the dtype once, at the end",
    Cause.ROUNDING: "keep intermediates and saved tensors in float32, and round to the dtype once, at the end",
}


@dataclass(frozen=True)
class Measured:
    """One quantity on one workload, which may have taken several calls."""

    norms: Norms
    #: The same for the `--like` backend.
    like_norms: Norms | None
    #: The call with the largest error, from which a witness is shrunk.
    worst: Graded
    worst_squares: float
    locate: Locate | None = None
    #: Some point of it is `wrong`, which says more than its norm does.
    is_wrong: bool = False

    @classmethod
    def of(cls, grader: Grader, graded: Graded, locate: Locate | None = None) -> "Measured":
        """Of one `graded` call that has numbers. `locate` places a witness in a user's batch."""
        assert graded.numbers is not None
        norms = grader.norms(graded)
        like_norms = None if graded.other is None else grader.norms(graded, graded.other)
        is_wrong = graded.numbers.worst == WRONG
        is_own = is_wrong if graded.shared is None else is_wrong & ~graded.shared
        return cls(norms, like_norms, graded, norms.error_squares, locate, bool(is_own.any()))

    def __add__(self, other: "Measured") -> "Measured":
        like_norms = self.like_norms and other.like_norms and self.like_norms + other.like_norms
        worse = max(self, other, key=lambda each: each.worst_squares)
        return replace(
            worse, norms=self.norms + other.norms, like_norms=like_norms, is_wrong=self.is_wrong or other.is_wrong
        )

    @property
    def excess(self) -> float:
        """The error or the bias, as a multiple of what the dtype allows."""
        return self.norms.excess(self.worst.case.dtype)

    @property
    def is_shared(self) -> bool:
        """Whether the `--like` backend is lossy too, and at least half as much."""
        theirs = self.like_norms.excess(self.worst.case.dtype) if self.like_norms else 0
        return theirs > 1 and 2 * theirs >= self.excess

    def summary(self, shape: tuple[int, ...] | None = None) -> WorkloadError:
        """Its figures, for a report. The first tensor's `shape` is that of the worst call, unless it is given."""
        case = self.worst.case
        shape = shape or case.passed_shape(case.overload.main.name)
        figures = (self.norms.error, self.norms.allowed_error(case.dtype), self.norms.bias)
        return WorkloadError(str(case.regime), shape, case.overload.reduction(case.options), *figures)


def file_lossy(grader: Grader, account: Account, workloads: list[Measured]) -> None:
    """If any of one quantity's `workloads` is lossy, add a finding for the worst of them to its `account`."""
    lossy = [each for each in workloads if each.excess > 1 and not each.is_wrong]
    if not lossy:
        return
    worst = max(lossy, key=lambda each: (not each.is_shared, each.excess))
    # Narrow rows give the smaller witness, if they are nearly as bad.
    alike = (each for each in lossy if each.is_shared == worst.is_shared and 2 * each.excess >= worst.excess)
    measured = min(alike, key=lambda each: (each.worst.case.units.unit_size, -each.excess))
    origin, dtype = measured.worst, measured.worst.case.dtype
    assert origin.numbers is not None
    allowed = measured.norms.allowed_error(dtype)
    is_biased = measured.norms.error <= allowed

    rows = np.argsort(-per_unit(np.nan_to_num(origin.numbers.error, posinf=0) ** 2, np.add, 0))[:2].tolist()
    with np.errstate(all="ignore"):
        worst_row = np.linalg.norm(origin.numbers.error[rows[0]]) / np.linalg.norm(
            origin.numbers.expected.exact[rows[0]]
        )

    def shows(candidate: Graded) -> bool:
        if candidate.numbers is None:
            return False
        norms = candidate.numbers.norms()
        # One number cannot show a bias, only that it was not rounded to the nearest.
        is_off = (
            norms.error_squares > 2 * norms.rounding_squares
            if is_biased
            else norms.error > max(allowed, norms.allowed_error(dtype))
        )
        # The witness should be a typical part of the workload, and no input on which cancellation is total.
        return is_off and measured.norms.error / 2 <= norms.error <= max(_TYPICAL * measured.norms.error, 2 * worst_row)

    symptom = Symptom(Verdict.LOSSY, Cause.ROUNDING, measured.is_shared)
    shrinker = Shrinker(grader, origin, symptom, rows, shows)
    witness = shrinker.shrink() or origin
    is_fine_fresh = not any(each.worst.case.regime is Regime.FRESH for each in lossy)
    cause = Cause.BIAS if is_biased else _usual_cause(witness, is_fine_fresh)
    finding = described(write_up(grader, witness, replace(symptom, cause=cause)), measured.summary(), dtype, cause)
    flags = like_the_library(
        grader, origin, lambda other: replace(measured, like_norms=grader.norms(origin, other)).is_shared
    )
    finding = replace(finding, settled_by=finding.settled_by or flags)
    if measured.locate and shrinker.culprit is not None:
        finding = measured.locate(finding, shrinker.culprit)
    account.findings.note(symptom, finding, Spots.at(np.full(1, np.nan), measured.excess), origin.case.overload.label)


def _usual_cause(witness: Graded, is_fine_fresh: bool) -> Cause:
    case, numbers = witness.case, witness.numbers
    assert numbers is not None
    if case.dtype is DType.FLOAT16 and not witness.quantity.like_output:
        scale = float(np.abs(case.arrays[COTANGENT]).max())
        if scale > 1 and np.abs(numbers.expected.exact).max() < scale * case.dtype.tiny:
            return Cause.LOSS_SCALE
    least = max(_LONG, witness.scope.limits.multiple, witness.scope.limits.width)
    if max(case.count, *case.units.sizes.values(), 1) > least:
        return Cause.ACCUMULATOR
    return Cause.CANCELLATION if is_fine_fresh else Cause.ROUNDING


def described(finding: Finding, figures: WorkloadError, dtype: DType, cause: Cause) -> Finding:
    """The `finding` of that `cause` with the `figures` of its workload, and what the `dtype` allows."""
    batch = "your batch" if figures.regime == Regime.GIVEN else f"a {figures.regime} batch"
    if cause is Cause.BIAS:
        size = f"biased by {percent(figures.bias)} on {batch}, where {dtype} allows {percent(allowed_bias(dtype))}"
    else:
        size = f"{percent(figures.error)} off on {batch}, where {dtype} allows {percent(figures.allowed)}"
    return replace(
        finding,
        cause=f"{size}; likely cause: {finding.cause}",
        remedy=_remedy(finding, cause),
        regime=figures.regime,
        error=figures.error,
        allowed=figures.allowed,
        bias=figures.bias,
    )


def _remedy(finding: Finding, cause: Cause) -> str:
    """What mends a whole batch takes the place of what usually mends a point."""
    if cause not in _REMEDIES:
        return finding.remedy
    account = finding.remedy.removesuffix(cause.remedy)
    return account + _REMEDIES[cause] if account != finding.remedy or not account else finding.remedy
