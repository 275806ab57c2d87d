"""The one call on a whole batch, for results that sum over its rows. What is expected is added up by chunks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oracle.cases.plan import FIRST_ORDER
from oracle.checks.inputs.batch import Batch
from oracle.expect.expectations import Expectations, Total
from oracle.expect.verdict import GRADES, IMPRECISE, WRONG, Verdict
from oracle.judge import simpler
from oracle.judge.calls import call
from oracle.judge.graded import Numbers, Symptom
from oracle.judge.grouping import Spots
from oracle.judge.judge import Judge
from oracle.judge.lossy import described
from oracle.judge.perturb import ignored_rows
from oracle.judge.witness import script
from oracle.report.causes import Cause
from oracle.report.results import Finding, WorkloadError
from oracle.spec.case import Case, Regime
from oracle.spec.dtypes import Array, DType
from oracle.spec.observation import Failure, Reading, Why
from oracle.spec.op import Options
from oracle.spec.quantity import COTANGENT, VALUE, Quantity

WHOLE = "the whole batch in one call"
#: JAX takes a NumPy array without a copy only if it starts at a multiple of this many bytes.
_ALIGNMENT = 64
#: So many of the batch's rows, repeated, stand in for it in the search for a small witness.
_FEW_ROWS = 4


def summed_over_chunks(batch: Batch, judge: Judge, options: Options) -> list[Quantity]:
    """The quantities of the `judge` that sum over the `batch`'s rows, if those are more than one chunk."""
    first = batch.case(next(batch.chunks()), judge.scope.dtype, options)
    is_chunked = len(first.units) < math.prod(batch.shape)
    return [each for each in judge.quantities(first) if is_chunked and first.is_summed(each)]


def whole_case(batch: Batch, dtype: DType, options: Options, summed: Sequence[Quantity]) -> Case:
    """A call on copies of all of the `batch`, for the `summed` quantities."""
    overload = batch.overload
    arrays = {k: _aligned(x, dtype.numpy if overload.tensors[k].real else np.int64) for k, x in batch.tensors.items()}
    frozen = frozenset(arrays) - {each.arg for each in summed}
    arrays[COTANGENT] = np.ones((), dtype.numpy)
    return Case(overload, dtype, arrays, options, modes=FIRST_ORDER, frozen=frozen, watched=False, as_written=True)


def _aligned(array: Array, dtype: Any) -> Array:
    size = array.size * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    copy = raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(array.shape)
    copy[...] = array
    return np.asarray(copy)


class WholeCall:
    """Makes the call at once, so that its copy of the batch can go before the chunks are judged."""

    def __init__(self, judge: Judge, case: Case, divisors: Array) -> None:
        """The `judge`'s implementation is called on the `case`, whose reduction has these `divisors` for its units."""
        self._judge, self._divisors = judge, divisors
        self._results = call(judge.grader.adapter, case, judge.quantities(case)).results
        # A snippet needs only the shapes.
        blanks = {key: np.broadcast_to(np.zeros((), x.dtype), x.shape) for key, x in case.arrays.items()}
        self._case = replace(case, arrays={**blanks, COTANGENT: case.cotangent})
        self._totals: dict[Quantity, Total] = {}
        self._stored: dict[Quantity, Array] = {}
        self._few: Case | None = None
        self._count = 0

    def add(self, expectations: Expectations, start: int) -> None:
        """Add the `expectations` of the chunk whose first unit is the batch's unit number `start`."""
        case = expectations.case
        divisors = self._divisors[start : start + len(case.units)]
        for quantity in self._results:
            total = expectations.total(quantity, divisors)
            self._totals[quantity] = self._totals[quantity] + total if quantity in self._totals else total
            if (stored := expectations.as_stored(quantity, divisors)) is not None:
                self._stored[quantity] = self._stored.get(quantity, 0) + stored
        # The few rows include an ignored row if the batch has one, since a mean's divisor depends on those.
        is_ignored = ignored_rows(case.units)
        if self._few is None or (0 < is_ignored.sum() < len(is_ignored) and not ignored_rows(self._few.units).any()):
            rows = np.concatenate([np.flatnonzero(is_ignored)[:1], np.flatnonzero(~is_ignored)])
            self._few = case.with_units(case.units.take(np.resize(rows, _FEW_ROWS)))
        self._count += len(case.units)

    def judge(self, keys: Mapping[str, str], reading: str) -> None:
        """Hold the results against the chunks' totals. A snippet gets the batch, with its `keys`, by this `reading`."""
        tally = self._judge.tally
        for quantity, result in self._results.items():
            total, findings = self._totals.get(quantity), tally.account(quantity.name).findings
            if total is None or self._count < len(self._divisors):
                tally.leave_out(quantity.name, WHOLE, "some of its chunks were not judged")
            elif isinstance(result, Failure) and (
                result.why in (Why.REFUSED, Why.ABSENT) or np.isnan(total.exact).any()
            ):
                tally.leave_out(quantity.name, WHOLE, result.message)
            elif not findings.has(Verdict.WRONG) and (found := self._fault(quantity, result, total)):
                symptom, finding = found
                if not (findings.has(symptom.verdict) or self._few_rows_show(quantity, symptom)):
                    findings.note(
                        symptom, self._with_snippet(finding, quantity, keys, reading), Spots.at(np.full(1, np.nan))
                    )

    def _fault(self, quantity: Quantity, result: Reading | Failure, total: Total) -> tuple[Symptom, Finding] | None:
        dtype, shape, tally = self._case.dtype, self._case.shape(quantity), self._judge.tally
        if isinstance(result, Failure) or result.array.shape != shape:
            crashed = isinstance(result, Failure) and result.why is Why.CRASHED
            cause = Cause.CRASH if crashed else Cause.EXCEPTION if isinstance(result, Failure) else Cause.SHAPE
            seen = result.message if isinstance(result, Failure) else f"shape {result.array.shape}, not {shape}"
            return _finding(Verdict.WRONG, cause, None, seen, f": {seen}")
        numbers = Numbers.graded(result.values[None], total.expected(dtype), dtype)
        norms, rank = numbers.norms(self._stored.get(quantity)), int(numbers.worst[0])
        main = self._case.arrays[self._case.overload.main.name].shape
        reduction = self._case.overload.reduction(self._case.options)
        figures = WorkloadError(
            Regime.GIVEN.value, main, reduction, norms.error, norms.allowed_error(dtype), norms.bias
        )
        tally.account(quantity.name).workloads.append(figures)
        if quantity != VALUE:
            tally.count(quantity.name, np.bincount([rank], minlength=len(GRADES)), 0)
        spot = int(np.argmax(numbers.error))
        exact, observed = float(numbers.expected.exact.flat[spot]), float(numbers.observed.flat[spot])
        if rank == WRONG:
            symptom, finding = _finding(
                Verdict.WRONG, Cause.MISMATCH if np.isfinite(observed) else Cause.NON_FINITE, exact, observed
            )
        elif norms.excess(dtype) > 1:
            symptom, finding = _finding(Verdict.LOSSY, Cause.ACCUMULATOR, exact, observed)
            finding = described(finding, figures, dtype, Cause.ACCUMULATOR)
        elif rank == IMPRECISE:
            symptom, finding = _finding(Verdict.IMPRECISE, Cause.ROUNDING, exact, observed)
        else:
            return None
        return symptom, replace(finding, index=(spot,) if shape else ())

    def _few_rows_show(self, quantity: Quantity, symptom: Symptom) -> bool:
        """Most such faults need only the length. Then a few rows, repeated, give the judge a small witness."""
        judge, few = self._judge, self._few
        if few is None or symptom.cause is Cause.CRASH:
            return False
        narrow = next(simpler.narrowings(few, judge.scope), few)
        results = judge.check(simpler.repeated(narrow, narrow.units, self._count), quantities=[quantity])
        if symptom.verdict is Verdict.LOSSY:
            judge.weigh([(results, None)])
            judge.conclude()
        return judge.tally.account(quantity.name).findings.has(symptom.verdict)

    def _with_snippet(self, finding: Finding, quantity: Quantity, keys: Mapping[str, str], reading: str) -> Finding:
        """The finding's `index` holds the element of the result that it shows, until the snippet is written."""
        case, sources, args = self._case, {}, {}
        for name, array in case.tensors.items():
            tensor, wider = f"batch[{keys.get(name, name)!r}]", "float" if case.overload.tensors[name].real else "int"
            sources[name] = (
                f"np.asarray({tensor}.detach().double() if hasattr({tensor}, 'detach') else {tensor}, {wider})"
            )
            args[name] = {"shape": list(array.shape), "key": keys.get(name, name)}
        case = replace(case, sources={**sources, COTANGENT: "1.0"})
        snippet = script(self._judge.grader.adapter, case, quantity, Cause(finding.sign), finding.exact, *finding.index)
        return replace(finding, args=args, repro=f"import numpy as np\n{reading}\n\n{snippet}", index=())


def _finding(
    verdict: Verdict, cause: Cause, exact: float | None, observed: Any, detail: str = ""
) -> tuple[Symptom, Finding]:
    text = f"only on the whole batch, where exact is the float64 reference's: {cause.text}{detail}"
    finding = Finding(verdict, text, cause.value, ("the whole batch",), {}, exact, observed, "", remedy=cause.remedy)
    return Symptom(verdict, cause), finding
