"""Take one implementation through a user's batch: sift every chunk, judge the worst, then make the real call."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from oracle.checks.inputs.batch import Batch, Chunk, with_cotangent
from oracle.checks.inputs.sieve import Excess, Total, sift
from oracle.checks.inputs.witness import EXACT_SIZE, BatchFinding, Tracker, narrowed, screened, size_of
from oracle.expect.expectations import arrange
from oracle.expect.verdict import ACCURATE, CONVENTION, GRADES, IMPRECISE, WRONG, Verdict
from oracle.judge.calls import call
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grader import Grader
from oracle.judge.tally import Tally
from oracle.judge.witness import arguments, script
from oracle.report.causes import Cause
from oracle.report.results import Finding
from oracle.spec.arguments import refuse
from oracle.spec.case import Case
from oracle.spec.constraints import domain_violations
from oracle.spec.dtypes import Array, DType
from oracle.spec.observation import Failure, Reading, Why
from oracle.spec.op import Options
from oracle.spec.quantity import VALUE, Quantity
from oracle.spec.units import divisor, per_unit

#: How many chunks with a doubt of one kind the judge looks at before it gives up on that doubt.
_MOST_CHUNKS = 12
#: Without the reference, a batch of up to this many elements is still judged whole.
_EXACT_BATCH = 1 << 14


def is_screened(batch: Batch, dtype: DType) -> bool:
    """Whether the JAX reference may clear its results."""
    return batch.overload.stable is not None and dtype is not DType.FLOAT64


@dataclass
class _Sifted:
    chunk: Chunk
    #: By quantity, the number of units of each grade.
    counts: dict[str, Array] = field(default_factory=dict)
    #: By quantity and kind of doubt, its size and the unit that has most of it.
    doubts: dict[tuple[str, str], tuple[float, int]] = field(default_factory=dict)
    judged: bool = False

    def doubt(self, quantity: str, kind: str, sizes: Array) -> None:
        if sizes.any():
            found = float(sizes.max()), int(sizes.argmax())
            self.doubts[quantity, kind] = max(found, self.doubts.get((quantity, kind), found))


class BatchTrial:
    def __init__(
        self, batch: Batch, grader: Grader, tally: Tally, options: Options, quantities: Sequence[Quantity], like: str
    ) -> None:
        self._batch, self._grader, self._tally, self._like = batch, grader, tally, like
        self._scope, self._options, self._quantities = grader.scope, options, quantities
        self._screens = is_screened(batch, self._scope.dtype)
        self._found: dict[str, list[tuple[Symptom, Finding, Array]]] = defaultdict(list)
        self._crashed = False
        #: The reference's value of the whole batch, while every chunk has added to it.
        self.total: Total | None = Total() if self._screens and batch.overload.summed(options) else None
        self._divisors = batch.divisors(self._scope.dtype, options) if self.total else np.ones(0)

    def run(self) -> None:
        chunks = [_Sifted(chunk) for chunk in self._batch.chunks()]
        if len(chunks) == 1 and (self._screens or self._batch.size <= _EXACT_BATCH):
            self.total = None
            self._judge(chunks[0], self._calls(chunks[0].chunk, check=True))
        else:
            for sifted in chunks:
                if not self._crashed:
                    self._sift(sifted)
            self._follow_doubts(chunks)
        self._settle(chunks)

    def is_wrong(self, quantity: str) -> bool:
        return any(symptom.verdict is Verdict.WRONG for symptom, _, _ in self._found[quantity])

    def _calls(self, chunk: Chunk, *, check: bool = False) -> list[tuple[Case, Sequence[Quantity]]]:
        """The values unreduced, where that is offered, so that no row masks another; and the real call."""
        case = self._batch.case(chunk, self._scope.dtype, self._options)
        if check:
            refuse(domain_violations(case.overload, case.tensors, case.options))
        if limit := self._scope.excess(case):
            self._leave_out(f"the part of the batch outside the declared {limit}", f"outside the declared {limit}")
            self.total = None
            return []
        calls: list[tuple[Case, Sequence[Quantity]]] = [(case, self._quantities)]
        if case.overload.summed(case.options) and "reduction" in self._scope.free:
            unreduced = replace(case, options={**case.options, **self._scope.reduced("none")})
            calls.insert(0, (with_cotangent(unreduced), [VALUE]))
        return calls

    def _leave_out(self, what: str, why: str) -> None:
        for quantity in self._quantities:
            self._tally.leave_out(quantity.name, what, why)

    def _sift(self, sifted: _Sifted) -> None:
        calls = self._calls(sifted.chunk, check=True)
        observed, factors, reduced = {}, {}, None
        for case, quantities in calls:
            observation = call(self._grader.adapter, case, quantities)
            scaling = 1 / np.asarray(divisor(case.overload, case.units.tensors, case.options, case.batch), float)
            for quantity, result in observation.results.items():
                if isinstance(result, Failure) and result.why is Why.CRASHED:
                    return self._crash(sifted, case, quantity, result)
                sound = isinstance(result, Reading) and result.values.shape == case.shape(quantity)
                if not sound or result.dtype != case.dtype or observation.changed:  # type: ignore[union-attr]
                    sifted.doubt(quantity.name, "call", np.ones(1))
                if sound and isinstance(result, Reading) and case.overload.summed(case.options) and quantity == VALUE:
                    reduced = float(result.values), scaling
                elif sound and isinstance(result, Reading):
                    observed[quantity] = arrange(case, quantity, result.values)
                    factors[quantity] = np.broadcast_to(scaling, len(case.units))
        if calls:
            self._grade(sifted, calls[-1][0], observed, factors, reduced)

    def _grade(
        self,
        sifted: _Sifted,
        case: Case,
        observed: dict[Quantity, Array],
        factors: dict[Quantity, Array],
        reduced: tuple[float, Array] | None,
    ) -> None:
        units, start = case.units, sifted.chunk.start
        spoilt = units.non_finite
        sifted.doubt("value", "spoilt", spoilt)
        if VALUE in observed:
            sifted.doubt("value", "infinite", ~per_unit(np.isfinite(observed[VALUE]), np.logical_and, True) & ~spoilt)
        if case.overload.stable is None:
            for quantity, result in observed.items():
                sifted.doubt(quantity.name, "non-finite", ~per_unit(np.isfinite(result), np.logical_and, True))
            return
        excesses, values = sift(units, case.dtype, observed, factors)
        for quantity, excess in excesses.items():
            self._count(sifted, quantity, excess, spoilt | ~np.isfinite(factors[quantity]))
        if self.total:
            self.total += Total.of(values, self._divisors[start : start + len(units)])
        if reduced:
            excess = Total.of(values, 1 / reduced[1]).excess(reduced[0], case.dtype)
            counts = sifted.counts.get("value")
            self._count(sifted, VALUE, excess, np.array([spoilt.any()]))
            sifted.counts["value"] = sifted.counts["value"] * len(units) if counts is None else counts

    def _count(self, sifted: _Sifted, quantity: Quantity, excess: Excess, left_open: Array) -> None:
        grades = np.select(
            [left_open, excess.imprecise_tolerance > 1, excess.accurate_tolerance > 1],
            [CONVENTION, WRONG, IMPRECISE],
            ACCURATE,
        )
        sifted.counts[quantity.name] = np.bincount(grades, minlength=len(GRADES))
        finite = np.isfinite(excess.imprecise_tolerance)
        sifted.doubt(quantity.name, "non-finite", (grades == WRONG) & ~finite)
        sifted.doubt(quantity.name, "wrong", np.where((grades == WRONG) & finite, excess.imprecise_tolerance, 0))
        # Also where all is accurate, so that the largest error is measured.
        sifted.doubt(
            quantity.name, "slight", np.where(np.isin(grades, (ACCURATE, IMPRECISE)), excess.accurate_tolerance, 0)
        )

    def _crash(self, sifted: _Sifted, case: Case, quantity: Quantity, failure: Failure) -> None:
        self._file(sifted.chunk, Graded(case, quantity, failure=failure, defects={Cause.CRASH: failure.message}))

    def _follow_doubts(self, chunks: list[_Sifted]) -> None:
        """For each kind of doubt, the worst chunk; and more while a doubt of a wrong result is not borne out."""
        for key in dict.fromkeys(key for sifted in chunks for key in sifted.doubts):
            ranked = sorted((each for each in chunks if key in each.doubts), key=lambda each: -each.doubts[key][0])
            for sifted in ranked[: _MOST_CHUNKS if key[1] in ("call", "wrong", "non-finite") and self._screens else 1]:
                if not sifted.judged and not self._crashed:
                    self._judge_doubted(sifted)
                if self.is_wrong(key[0]):
                    break
        if not any(sifted.judged for sifted in chunks) and not self._crashed:
            self._judge_doubted(chunks[0])

    def _judge_doubted(self, sifted: _Sifted) -> None:
        calls = self._calls(sifted.chunk)
        if self._screens or not calls:
            return self._judge(sifted, calls)
        # Exact arithmetic alone can afford only the doubted units, and a few beside them.
        whole = calls[0][0]
        spare = np.arange(min(len(whole.units), EXACT_SIZE * len(whole.units) // size_of(whole) // 4))
        index = np.union1d([unit for _, unit in sifted.doubts.values()] or [0], spare).astype(int)
        fitted = [(self._scope.fit(case.with_units(case.units.take(index))), quantities) for case, quantities in calls]
        self._judge(sifted, [(case, quantities) for case, quantities in fitted if case], index)

    def _judge(self, sifted: _Sifted, calls: list[tuple[Case, Sequence[Quantity]]], index: Array | None = None) -> None:
        sifted.judged, sifted.counts = True, {}
        for case, quantities in calls:
            for quantity, outcome in self._grader.examine(screened(case), quantities).items():
                if outcome.failure and not outcome.defects:
                    self._tally.leave_out(quantity.name, "a part of the batch", outcome.failure.message)
                self._file(sifted.chunk, outcome, index)
                self._note_non_finite(sifted.chunk, outcome, index)
                self._count_graded(sifted, outcome)
                if self._crashed:
                    return

    def _count_graded(self, sifted: _Sifted, outcome: Graded) -> None:
        numbers, account = outcome.numbers, self._tally.account(outcome.quantity.name)
        if numbers is None or outcome.quantity.name in sifted.counts:
            return
        settled = ~per_unit(np.isnan(numbers.expected.accurate_tolerance), np.logical_or, False)
        account.unsettled += int((~settled).sum())
        counts = np.bincount(numbers.worst[settled], minlength=len(GRADES))
        sifted.counts[outcome.quantity.name] = counts if outcome.by_unit else counts * len(outcome.case.units)
        ulps = numbers.error / outcome.case.dtype.ulp(np.nan_to_num(numbers.expected.exact))
        account.max_ulp = max(account.max_ulp, float(ulps.max(initial=0, where=numbers.grades != CONVENTION)))

    def _file(self, chunk: Chunk, outcome: Graded, index: Array | None = None) -> None:
        found = self._found[outcome.quantity.name]
        for symptom, rows in outcome.symptoms():
            # A sum is as bad as its worst row, which is no news.
            summed = outcome.numbers is not None and not outcome.by_unit and not outcome.defects
            if any(symptom.resembles(x) or (summed and x.verdict.rank >= symptom.verdict.rank) for x, _, _ in found):
                continue
            if tracked := Tracker(self._grader, outcome, symptom, self._like).track(rows):
                finding = self._located(*tracked, chunk, index)
                found.append(
                    (symptom, finding, outcome.case.units.position[rows] if outcome.by_unit else np.full(1, np.nan))
                )
            if symptom.cause is Cause.CRASH:
                self._crashed, self.total = True, None
                self._leave_out("the rest of the batch", "not run after a crash")

    def _located(self, finding: Finding, row: int | None, chunk: Chunk, index: Array | None) -> BatchFinding:
        if row is None or not self._batch.shape:
            return BatchFinding(**vars(finding))
        place = self._batch.index(chunk.start + int(row if index is None else index[row % len(index)]))
        where = f"row {place[0]} of the batch" + f", at {list(place)}" * (len(place) > 1)
        return BatchFinding(**{**vars(finding), "cause": f"{where}: {finding.cause}"}, index=place)

    def _note_non_finite(self, chunk: Chunk, outcome: Graded, index: Array | None) -> None:
        """A NaN or inf that is no fault of the implementation is still what the user is looking for."""
        symptom, numbers, case = Symptom(Verdict.CONVENTION, Cause.NON_FINITE), outcome.numbers, outcome.case
        if any(each == symptom for found in self._found.values() for each, _, _ in found):
            return
        rows, cause = np.flatnonzero(case.units.non_finite), "its input is already NaN or infinite; look upstream"
        if not len(rows) and numbers is not None:
            odd = per_unit(~np.isfinite(numbers.observed) & (numbers.grades <= CONVENTION), np.logical_or, False)
            rows, cause = np.flatnonzero(odd), f"the exact result is infinite, undefined or beyond {case.dtype}"
            if len(rows) and not outcome.by_unit and len(case.units) > 1:
                rows = np.full(1, -1)
        if not len(rows):
            return
        row = int(rows[0]) if rows[0] >= 0 else None
        part = case.with_units(case.units.take(slice(4) if row is None else [row]))
        small = narrowed(part, self._scope.width(8))
        snippet = script(self._grader, small, outcome.quantity, symptom.cause, None)
        finding = Finding(
            symptom.verdict,
            cause,
            symptom.cause.value,
            (),
            arguments(small, outcome.quantity),
            None,
            "not finite",
            snippet,
        )
        self._found[outcome.quantity.name].append(
            (symptom, self._located(finding, row, chunk, index), np.full(len(rows), np.nan))
        )

    def _settle(self, chunks: list[_Sifted]) -> None:
        """A grade counts only if the judge has borne it out. What the sieve alone doubts is not checked."""
        for quantity in (quantity.name for quantity in self._quantities):
            account = self._tally.account(quantity)
            counted = [
                each.counts[quantity] for each in chunks if quantity in each.counts and (each.judged or self._screens)
            ]
            counts = np.sum([np.zeros(len(GRADES), int), *counted], axis=0)
            confirmed = {symptom.verdict.rank for symptom, _, _ in self._found[quantity]}
            for rank in {IMPRECISE, WRONG} - confirmed:
                if counts[rank]:
                    why = f"the screen doubts {counts[rank]:,}, and the judge cleared the worst of those"
                    self._tally.leave_out(quantity, f"points that may be {GRADES[rank]}", why)
                counts[rank] = 0
            account.counts += counts
            for symptom, finding, positions in self._found[quantity]:
                self._tally.note(quantity, symptom, finding, positions)
        if not self._screens and self._batch.size > _EXACT_BATCH:
            self._leave_out("most of the batch", "only exact arithmetic may judge it, and takes the worst rows")
