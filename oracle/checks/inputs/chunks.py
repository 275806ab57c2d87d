"""Hand a user's batch to the judge a chunk at a time, and place each finding in the batch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from oracle.checks.inputs.batch import Batch, Chunk, with_cotangent
from oracle.checks.inputs.whole import WholeCall
from oracle.errors import OracleError
from oracle.expect.expectations import arrange
from oracle.expect.solution import EXACT_SIZE
from oracle.expect.tolerance import REFERENCE_EPS
from oracle.expect.verdict import CONVENTION, Verdict
from oracle.judge import simpler
from oracle.judge.calls import call
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grouping import Locate, Spots
from oracle.judge.judge import Judge, Results
from oracle.judge.witness import arguments, script
from oracle.report.causes import Cause
from oracle.report.results import Finding
from oracle.spec.arguments import refuse
from oracle.spec.case import Case
from oracle.spec.constraints import domain_violations
from oracle.spec.dtypes import Array
from oracle.spec.observation import Reading
from oracle.spec.op import Options
from oracle.spec.quantity import VALUE, Mode, Quantity
from oracle.spec.units import per_unit

_NON_FINITE = Symptom(Verdict.CONVENTION, Cause.NON_FINITE)
#: Without a float64 reference, so many rows of a chunk whose results are not finite are judged.
_ODD_ROWS = 4


class Chunks:
    """The calls that a batch takes. `whole` adds up what is expected of the one call on all of it."""

    def __init__(self, judge: Judge, batch: Batch, options: Options, whole: WholeCall | None) -> None:
        self._judge, self._batch, self._options, self._whole = judge, batch, options, whole
        self._has_noted_non_finite = False

    def judged(self) -> Iterator[tuple[Results, Locate]]:
        """Judge each chunk, and yield the results of each call with what places its witnesses."""
        judge, batch, has_finite_row = self._judge, self._batch, False
        for chunk in batch.chunks():
            case = batch.case(chunk, judge.scope.dtype, self._options)
            refuse(domain_violations(case.overload, case.tensors, case.options))
            has_finite_row = has_finite_row or not (len(case.units) and case.units.non_finite.all())
            if limit := judge.scope.excess(case):
                judge.leave_out(f"the part of the batch outside the declared {limit}", f"outside the declared {limit}")
            elif not judge.crashed:
                yield from self._chunk(chunk, case)
        if not has_finite_row:
            raise OracleError("every row of the batch holds NaN or inf, so nothing is left to judge; look upstream")
        if judge.scope.dtype.eps < REFERENCE_EPS and batch.size > EXACT_SIZE:
            judge.leave_out("errors below 2^-40", "so large a batch is judged by the float64 reference")

    def _chunk(self, chunk: Chunk, case: Case) -> Iterator[tuple[Results, Locate]]:
        """The values are taken unreduced where that is offered, so that no row masks another."""
        judge, rows = self._judge, self._affordable_rows(chunk, case)
        if not len(rows):
            return
        if len(rows) < len(case.units) and (part := judge.scope.fit(case.with_units(case.units.take(rows)))):
            case = part
        locate = partial(self._located, chunk.start + rows)
        quantities = judge.quantities(case)
        if case.is_summed(VALUE) and "reduction" in judge.scope.free:
            unreduced = replace(case, options={**case.options, **judge.scope.reduced("none")}, modes=(Mode.VALUE,))
            yield self._check(with_cotangent(unreduced), [VALUE], locate), locate
            # A sum is as bad as its worst row, which would be no news.
            if self._whole or judge.tally.account(VALUE.name).findings.has(Verdict.WRONG):
                quantities.remove(VALUE)
        if self._whole:
            quantities = [each for each in quantities if each == VALUE or not case.is_summed(each)]
        if quantities:
            yield self._check(case, quantities, locate), locate
        if self._whole and not judge.crashed:
            self._whole.add(judge.grader.expectations(case), chunk.start)

    def _affordable_rows(self, chunk: Chunk, case: Case) -> Array:
        """All of them, unless only exact arithmetic can judge them: then the first few, and those that are not
        finite.
        """
        rows = np.arange(len(case.units))
        if case.overload.stable or self._batch.size <= EXACT_SIZE:
            return rows
        self._judge.leave_out("most of the batch", "only exact arithmetic may judge it, and takes the doubtful rows")
        is_odd = case.units.non_finite
        for quantity, result in call(self._judge.grader.adapter, case, self._judge.quantities(case)).results.items():
            if isinstance(result, Reading) and case.separable(quantity) and result.array.shape == case.shape(quantity):
                is_odd = is_odd | ~per_unit(np.isfinite(arrange(case, quantity, result.values)), np.logical_and, True)
        first = rows[: max(1, EXACT_SIZE // 4 // case.units.unit_size) if chunk.start == 0 else 0]
        return np.union1d(first, rows[is_odd][:_ODD_ROWS]).astype(int)

    def _check(self, case: Case, quantities: list[Quantity], locate: Locate) -> Results:
        results = self._judge.check(case, locate, quantities)
        for graded in results.values():
            if not self._has_noted_non_finite:
                self._note_non_finite(graded, locate)
        return results

    def _located(self, units: Array, finding: Finding, row: int) -> Finding:
        """The `finding`, with the place of the one of the batch's `units` that was a call's `row`."""
        if not self._batch.shape:
            return finding
        place = self._batch.index(int(units[row % len(units)]))
        where = f"row {place[0]} of the batch" + (f", at {list(place)}" if len(place) > 1 else "")
        return replace(finding, cause=f"{where}: {finding.cause}", index=place)

    def _note_non_finite(self, graded: Graded, locate: Locate) -> None:
        """A NaN or inf that is no fault of the implementation is still what the user is looking for."""
        numbers, case = graded.numbers, graded.case
        rows, text = np.flatnonzero(case.units.non_finite), "its input is already NaN or infinite; look upstream"
        is_placed = bool(len(rows)) or graded.by_unit
        if not len(rows) and numbers is not None:
            is_odd = per_unit(~np.isfinite(numbers.observed) & (numbers.grades <= CONVENTION), np.logical_or, False)
            rows, text = np.flatnonzero(is_odd), f"the exact result is infinite, undefined or beyond {case.dtype}"
        if not len(rows):
            return
        part = case.with_units(case.units.take(rows[:1] if is_placed else slice(_ODD_ROWS)))
        small = next(simpler.narrowings(part, graded.scope), part)
        snippet = script(self._judge.grader.adapter, small, graded.quantity, Cause.NON_FINITE, None)
        args = arguments(small, graded.quantity)
        finding = Finding(Verdict.CONVENTION, text, Cause.NON_FINITE.value, (), args, None, "not finite", snippet)
        findings = self._judge.tally.account(graded.quantity.name).findings
        findings.note(
            _NON_FINITE, locate(finding, rows[0]) if is_placed else finding, Spots.at(np.full(len(rows), np.nan))
        )
        self._has_noted_non_finite = True
