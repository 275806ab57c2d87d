"""Take one implementation through a user's batch: sift every chunk, judge the worst, then make the real call."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from oracle.arguments import refuse
from oracle.batches.batch import Batch, Chunk, with_cotangent
from oracle.batches.sieve import Excess, Total, sift
from oracle.batches.witness import EXACT_SIZE, BatchFinding, Tracker, narrowed, screened, size_of
from oracle.case import Case
from oracle.constraints import domain_violations
from oracle.dtypes import Array, DType
from oracle.expected import arrange
from oracle.judge.calls import call
from oracle.judge.examine import Examiner
from oracle.judge.ledger import Ledger
from oracle.judge.outcome import Flaw, Outcome
from oracle.judge.signs import Sign
from oracle.judge.witness import arguments, script
from oracle.observation import Failure, Reading, Why
from oracle.probe import VALUE, Probe
from oracle.results import Finding
from oracle.spec import Options
from oracle.units import divisor, per_unit
from oracle.verdict import ACCURATE, CONVENTION, GRADES, IMPRECISE, WRONG, Verdict

#: How many chunks with a doubt of one kind the judge looks at before it gives up on that doubt.
_MOST_CHUNKS = 12
#: Without the reference, a batch of up to this many elements is still judged whole.
_EXACT_BATCH = 1 << 14


def is_screened(batch: Batch, dtype: DType) -> bool:
    """Whether the JAX reference may clear its results."""
    return batch.form.stable is not None and dtype is not DType.FLOAT64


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
        self, batch: Batch, examiner: Examiner, ledger: Ledger, options: Options, probes: Sequence[Probe], like: str
    ) -> None:
        self._batch, self._examiner, self._ledger, self._like = batch, examiner, ledger, like
        self._scope, self._options, self._probes = examiner.scope, options, probes
        self._screens = is_screened(batch, self._scope.dtype)
        self._found: dict[str, list[tuple[Flaw, Finding, Array]]] = defaultdict(list)
        self._crashed = False
        #: The reference's value of the whole batch, while every chunk has added to it.
        self.total: Total | None = Total() if self._screens and batch.form.summed(options) else None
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
        return any(flaw.verdict is Verdict.WRONG for flaw, _, _ in self._found[quantity])

    def _calls(self, chunk: Chunk, *, check: bool = False) -> list[tuple[Case, Sequence[Probe]]]:
        """The values unreduced, where that is offered, so that no row masks another; and the real call."""
        case = self._batch.case(chunk, self._scope.dtype, self._options)
        if check:
            refuse(domain_violations(case.form, case.tensors, case.options))
        if limit := self._scope.excess(case):
            self._leave_out(f"the part of the batch outside the declared {limit}", f"outside the declared {limit}")
            self.total = None
            return []
        calls: list[tuple[Case, Sequence[Probe]]] = [(case, self._probes)]
        if case.form.summed(case.options) and "reduction" in self._scope.free:
            unreduced = replace(case, options={**case.options, **self._scope.reduced("none")})
            calls.insert(0, (with_cotangent(unreduced), [VALUE]))
        return calls

    def _leave_out(self, what: str, why: str) -> None:
        for probe in self._probes:
            self._ledger.leave_out(probe.quantity, what, why)

    def _sift(self, sifted: _Sifted) -> None:
        calls = self._calls(sifted.chunk, check=True)
        observed, factors, reduced = {}, {}, None
        for case, probes in calls:
            observation = call(self._examiner.adapter, case, probes)
            scaling = 1 / np.asarray(divisor(case.form, case.units.tensors, case.options, case.batch), float)
            for probe, result in observation.results.items():
                if isinstance(result, Failure) and result.why is Why.CRASHED:
                    return self._crash(sifted, case, probe, result)
                sound = isinstance(result, Reading) and result.values.shape == case.shape(probe)
                if not sound or result.dtype != case.dtype or observation.changed:  # type: ignore[union-attr]
                    sifted.doubt(probe.quantity, "call", np.ones(1))
                if sound and isinstance(result, Reading) and case.form.summed(case.options) and probe == VALUE:
                    reduced = float(result.values), scaling
                elif sound and isinstance(result, Reading):
                    observed[probe] = arrange(case, probe, result.values)
                    factors[probe] = np.broadcast_to(scaling, len(case.units))
        if calls:
            self._grade(sifted, calls[-1][0], observed, factors, reduced)

    def _grade(
        self,
        sifted: _Sifted,
        case: Case,
        observed: dict[Probe, Array],
        factors: dict[Probe, Array],
        reduced: tuple[float, Array] | None,
    ) -> None:
        units, start = case.units, sifted.chunk.start
        spoilt = units.non_finite
        sifted.doubt("value", "spoilt", spoilt)
        if VALUE in observed:
            sifted.doubt("value", "infinite", ~per_unit(np.isfinite(observed[VALUE]), np.logical_and, True) & ~spoilt)
        if case.form.stable is None:
            for probe, result in observed.items():
                sifted.doubt(probe.quantity, "non-finite", ~per_unit(np.isfinite(result), np.logical_and, True))
            return
        excesses, values = sift(units, case.dtype, observed, factors)
        for probe, excess in excesses.items():
            self._count(sifted, probe, excess, spoilt | ~np.isfinite(factors[probe]))
        if self.total:
            self.total += Total.of(values, self._divisors[start : start + len(units)])
        if reduced:
            excess = Total.of(values, 1 / reduced[1]).excess(reduced[0], case.dtype)
            counts = sifted.counts.get("value")
            self._count(sifted, VALUE, excess, np.array([spoilt.any()]))
            sifted.counts["value"] = sifted.counts["value"] * len(units) if counts is None else counts

    def _count(self, sifted: _Sifted, probe: Probe, excess: Excess, left_open: Array) -> None:
        grades = np.select([left_open, excess.loose > 1, excess.tight > 1], [CONVENTION, WRONG, IMPRECISE], ACCURATE)
        sifted.counts[probe.quantity] = np.bincount(grades, minlength=len(GRADES))
        finite = np.isfinite(excess.loose)
        sifted.doubt(probe.quantity, "non-finite", (grades == WRONG) & ~finite)
        sifted.doubt(probe.quantity, "wrong", np.where((grades == WRONG) & finite, excess.loose, 0))
        # Also where all is accurate, so that the largest error is measured.
        sifted.doubt(probe.quantity, "slight", np.where(np.isin(grades, (ACCURATE, IMPRECISE)), excess.tight, 0))

    def _crash(self, sifted: _Sifted, case: Case, probe: Probe, failure: Failure) -> None:
        self._file(sifted.chunk, Outcome(case, probe, failure=failure, defects={Sign.CRASH: failure.message}))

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
        fitted = [(self._scope.fit(case.with_units(case.units.take(index))), probes) for case, probes in calls]
        self._judge(sifted, [(case, probes) for case, probes in fitted if case], index)

    def _judge(self, sifted: _Sifted, calls: list[tuple[Case, Sequence[Probe]]], index: Array | None = None) -> None:
        sifted.judged, sifted.counts = True, {}
        for case, probes in calls:
            for probe, outcome in self._examiner.examine(screened(case), probes).items():
                if outcome.failure and not outcome.defects:
                    self._ledger.leave_out(probe.quantity, "a part of the batch", outcome.failure.message)
                self._file(sifted.chunk, outcome, index)
                self._note_non_finite(sifted.chunk, outcome, index)
                self._tally(sifted, outcome)
                if self._crashed:
                    return

    def _tally(self, sifted: _Sifted, outcome: Outcome) -> None:
        numbers, account = outcome.numbers, self._ledger.account(outcome.probe.quantity)
        if numbers is None or outcome.probe.quantity in sifted.counts:
            return
        settled = ~per_unit(np.isnan(numbers.expected.tight), np.logical_or, False)
        account.unsettled += int((~settled).sum())
        counts = np.bincount(numbers.worst[settled], minlength=len(GRADES))
        sifted.counts[outcome.probe.quantity] = counts if outcome.by_unit else counts * len(outcome.case.units)
        ulps = numbers.error / outcome.case.dtype.ulp(np.nan_to_num(numbers.expected.exact))
        account.max_ulp = max(account.max_ulp, float(ulps.max(initial=0, where=numbers.grades != CONVENTION)))

    def _file(self, chunk: Chunk, outcome: Outcome, index: Array | None = None) -> None:
        found = self._found[outcome.probe.quantity]
        for flaw, rows in outcome.flaws():
            # A sum is as bad as its worst row, which is no news.
            summed = outcome.numbers is not None and not outcome.by_unit and not outcome.defects
            if any(flaw.resembles(x) or (summed and x.verdict.rank >= flaw.verdict.rank) for x, _, _ in found):
                continue
            if tracked := Tracker(self._examiner, outcome, flaw, self._like).track(rows):
                finding = self._located(*tracked, chunk, index)
                found.append(
                    (flaw, finding, outcome.case.units.position[rows] if outcome.by_unit else np.full(1, np.nan))
                )
            if flaw.sign is Sign.CRASH:
                self._crashed, self.total = True, None
                self._leave_out("the rest of the batch", "not run after a crash")

    def _located(self, finding: Finding, row: int | None, chunk: Chunk, index: Array | None) -> BatchFinding:
        if row is None or not self._batch.shape:
            return BatchFinding(**vars(finding))
        place = self._batch.index(chunk.start + int(row if index is None else index[row % len(index)]))
        where = f"row {place[0]} of the batch" + f", at {list(place)}" * (len(place) > 1)
        return BatchFinding(**{**vars(finding), "cause": f"{where}: {finding.cause}"}, index=place)

    def _note_non_finite(self, chunk: Chunk, outcome: Outcome, index: Array | None) -> None:
        """A NaN or inf that is no fault of the implementation is still what the user is looking for."""
        flaw, numbers, case = Flaw(Verdict.CONVENTION, Sign.NON_FINITE), outcome.numbers, outcome.case
        if any(each == flaw for found in self._found.values() for each, _, _ in found):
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
        snippet = script(self._examiner, small, outcome.probe, flaw.sign, None)
        finding = Finding(
            flaw.verdict, cause, flaw.sign.value, (), arguments(small, outcome.probe), None, "not finite", snippet
        )
        self._found[outcome.probe.quantity].append(
            (flaw, self._located(finding, row, chunk, index), np.full(len(rows), np.nan))
        )

    def _settle(self, chunks: list[_Sifted]) -> None:
        """A grade counts only if the judge has borne it out. What the sieve alone doubts is not checked."""
        for quantity in (probe.quantity for probe in self._probes):
            account = self._ledger.account(quantity)
            counted = [
                each.counts[quantity] for each in chunks if quantity in each.counts and (each.judged or self._screens)
            ]
            counts = np.sum([np.zeros(len(GRADES), int), *counted], axis=0)
            confirmed = {flaw.verdict.rank for flaw, _, _ in self._found[quantity]}
            for rank in {IMPRECISE, WRONG} - confirmed:
                if counts[rank]:
                    why = f"the screen doubts {counts[rank]:,}, and the judge cleared the worst of those"
                    self._ledger.leave_out(quantity, f"points that may be {GRADES[rank]}", why)
                counts[rank] = 0
            account.counts += counts
            for flaw, finding, positions in self._found[quantity]:
                self._ledger.note(quantity, flaw, finding, positions)
        if not self._screens and self._batch.size > _EXACT_BATCH:
            self._leave_out("most of the batch", "only exact arithmetic may judge it, and takes the worst rows")
