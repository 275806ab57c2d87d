"""`compare --inputs`: plan one job per backend and dtype, and run one."""

import gc
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from oracle.adapters.whole_call import WholeCase, whole_value
from oracle.cases.plan import FIRST_ORDER
from oracle.checks.inputs.batch import CHUNK, Batch
from oracle.checks.inputs.files import read_tensors, reading_source
from oracle.checks.inputs.sieve import Total
from oracle.checks.inputs.trial import BatchTrial, is_screened
from oracle.checks.inputs.witness import BatchFinding, Tracker, narrowed
from oracle.errors import OracleError
from oracle.expect.verdict import Verdict
from oracle.judge.graded import Graded, Symptom
from oracle.judge.grader import Grader
from oracle.judge.judge import Judge
from oracle.judge.tally import Tally
from oracle.judge.witness import script
from oracle.report.causes import Cause
from oracle.report.report import Report
from oracle.report.results import Finding, Result
from oracle.run.dispatch import run_jobs
from oracle.run.job import Done, NotOffered, grader_of, report_of
from oracle.run.request import Job, Request, listed, resolve_op
from oracle.run.workers import Isolation
from oracle.spec.case import Case
from oracle.spec.observation import Failure, Reading, Why
from oracle.spec.op import Batching, Options
from oracle.spec.quantity import VALUE, Mode, Quantity, quantities_of

#: Past this many elements, jobs take turns, each in a new worker, so that one batch and one framework are in memory.
_LARGE = 64 * CHUNK


@dataclass(frozen=True)
class BatchJob(Job):
    #: Each job reads the file for itself.
    inputs: Path | Mapping[str, Any] = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)


def compare_batch(
    request: Request,
    inputs: str | Path | Mapping[str, Any],
    keys: Mapping[str, str],
    isolation: Isolation | None,
    scheduler: str | None,
) -> Report:
    if len(ops := listed(request.op)) != 1:
        raise OracleError("a batch is the input of one op; name just that one")
    source = inputs if isinstance(inputs, Mapping) else Path(inputs).expanduser().absolute()
    batch = Batch.of(resolve_op(ops[0]), _content(source), keys, request.pins)
    request = replace(request, dtype=listed(request.dtype) or batch.dtype, set={**batch.given, **request.pins})
    jobs, large = request.jobs(), batch.size > _LARGE
    del batch
    own = [BatchJob(**vars(job), inputs=source, keys=keys) for job in jobs]
    turns = [[job] for job in own] if large and scheduler is None else [own]
    done = [each for turn in turns for each in run_jobs(run_batch, turn, isolation, scheduler)]
    return report_of(done, **request.recorded(), inputs="tensors" if source is inputs else str(source))


def _content(source: Path | Mapping[str, Any]) -> Mapping[str, Any]:
    return read_tensors(source) if isinstance(source, Path) else source


@np.errstate(all="ignore")
def run_batch(job: BatchJob) -> Done:
    op = resolve_op(job.op)
    batch = Batch.of(op, _content(job.inputs), job.keys, job.pins)
    tally, template = Tally(job.like or ""), Result(op.name, job.backend_name, job.dtype, "", Verdict.UNCOVERED)
    try:
        grader, options = _grader(job, batch)
    except NotOffered as reason:
        for quantity in quantities_of(batch.overload, batch.tensors, FIRST_ORDER):
            tally.leave_out(quantity.name, "the batch", str(reason))
        return Done(list(tally.results(template, job.strict)), [])
    if quantities := _offered(job, batch, grader, tally):
        whole = None
        if batch.size > CHUNK and batch.overload.summed(options) and is_screened(batch, job.dtype):
            # First, while the reference takes up no memory. The call gets copies, and the originals are let go.
            # It has an adapter of its own, as a jitted program keeps its case alive.
            adapter = _grader(job, batch)[0].adapter
            case = WholeCase.copied(batch.overload, job.dtype, batch.tensors, options)
            del batch
            whole = whole_value(adapter, case)
            del adapter, case
            gc.collect()
            batch = Batch.of(op, _content(job.inputs), job.keys, job.pins)
        trial = BatchTrial(batch, grader, tally, options, quantities, job.like or "")
        trial.run()
        if whole and trial.total and not trial.is_wrong("value"):
            _judge_whole(job, batch, grader, options, whole, trial.total, tally)
        elif batch.size > CHUNK and not trial.is_wrong("value"):
            tally.leave_out("value", "the whole batch in one call", "it was judged in chunks")
    measured = {quantity.name for quantity in quantities_of(batch.overload, batch.tensors, FIRST_ORDER)}
    results = tally.results(replace(template, runs_on=grader.adapter.runs_on), job.strict)
    return Done([result for result in results if result.quantity in measured], [])


def _grader(job: BatchJob, batch: Batch) -> tuple[Grader, Options]:
    """With the batch's options, from which a witness is then free to shrink."""
    grader = grader_of(replace(job, pins={k: v for k, v in job.pins.items() if k not in batch.tensors}), batch.overload)
    scope, accepted = grader.scope, grader.adapter.offer.accepts
    if lacking := [name for name in batch.tensors if name not in (*accepted, *batch.overload.required)]:
        raise NotOffered(f"takes no {lacking[0]}")
    if needed := [name for name in scope.always if name in scope.overload.tensors and name not in batch.tensors]:
        raise NotOffered(f"needs {needed[0]}, which the batch lacks")
    freed = [name for name in batch.given if name in accepted and name not in batch.overload.selectors]
    pins = {name: value for name, value in scope.pins.items() if name not in freed}
    grader.scope = replace(scope, free=(*scope.free, *freed), pins=pins)
    return grader, scope.options()


def _offered(job: BatchJob, batch: Batch, grader: Grader, tally: Tally) -> list[Quantity]:
    """The value, and the gradient of each tensor that has rows."""
    if not Judge(
        grader, tally, (Mode.VALUE,) if job.values_only else FIRST_ORDER, secondary=_secondary(job, batch)
    ).open():
        return []
    quantities = quantities_of(batch.overload, batch.tensors, FIRST_ORDER)
    for quantity in quantities[1:]:
        if batch.overload.tensors[quantity.arg].batching is not Batching.FULL:
            tally.leave_out(quantity.name, quantity.name, "it belongs to no one row")
    return [quantity for quantity in quantities if quantity.name not in tally.account(quantity.name).uncovered]


def _secondary(job: BatchJob, batch: Batch) -> bool:
    return batch.overload is not resolve_op(job.op).overloads[0]


def _judge_whole(
    job: BatchJob,
    batch: Batch,
    grader: Grader,
    options: Options,
    result: Reading | Failure,
    total: Total,
    tally: Tally,
) -> None:
    """The real reduction, against the sum of the chunks' references."""
    if isinstance(result, Failure) and (result.why is Why.REFUSED or not np.isfinite(total.exact)):
        return tally.leave_out("value", "the whole batch in one call", result.message)
    if (symptom := _symptom_of(result, total, job)) is None:
        return
    first = batch.case(next(batch.chunks()), job.dtype, options)
    few = narrowed(first.with_units(first.units.take(slice(4))), grader.scope.width(2))
    # Most such faults need only the length, and a few rows repeated are cheap for exact arithmetic.
    long = few.with_units(few.units.take(np.arange(min(total.count, 1 << 16)) % len(few.units)))
    tracker = Tracker(grader, Graded(long, VALUE), symptom, job.like or "")
    finding = tracker.finding() if symptom.cause is not Cause.CRASH and tracker.shows(long) else None
    tally.note(
        "value", symptom, finding or _whole_finding(job, batch, grader, few, symptom, result, total), np.full(1, np.nan)
    )


def _symptom_of(result: Reading | Failure, total: Total, job: BatchJob) -> Symptom | None:
    if isinstance(result, Failure):
        return Symptom(Verdict.WRONG, Cause.CRASH if result.why is Why.CRASHED else Cause.EXCEPTION)
    if result.values.shape:
        return Symptom(Verdict.WRONG, Cause.SHAPE)
    excess = total.excess(float(result.values), job.dtype)
    if excess.imprecise_tolerance[0] > 1:
        return Symptom(Verdict.WRONG, Cause.MISMATCH if np.isfinite(result.values) else Cause.NON_FINITE)
    return Symptom(Verdict.IMPRECISE, Cause.ROUNDING) if excess.accurate_tolerance[0] > 1 else None


def _whole_finding(
    job: BatchJob, batch: Batch, grader: Grader, few: Case, symptom: Symptom, result: Reading | Failure, total: Total
) -> Finding:
    """Its snippet is that of a few rows, with each tensor read from the batch instead."""
    snippet = script(grader, few, VALUE, symptom.cause, total.exact)
    for name in batch.tensors:
        wider = "float" if batch.overload.tensors[name].real else "int"
        tensor = f"batch[{batch.keys.get(name, name)!r}]"
        read = f"np.asarray({tensor}.detach().double() if hasattr({tensor}, 'detach') else {tensor}).astype({wider})"
        pattern = rf"^({name} = [\w.(]+?\()(np\.resize\(.*?, \([\d, ]*\)\)|\[.*\])(?=,)"
        snippet = re.sub(pattern, lambda match, read=read: match[1] + read, snippet, count=1, flags=re.M)  # type: ignore[misc]
    reading = reading_source(job.inputs) if isinstance(job.inputs, Path) else "batch = ...  # Your tensors, by name."
    observed = result.message if isinstance(result, Failure) else result.values.tolist()
    cause = f"only on the whole batch, where exact is the float64 reference's: {symptom.cause.text}"
    shapes = {name: {"shape": list(x.shape), "key": batch.keys.get(name, name)} for name, x in batch.tensors.items()}
    return BatchFinding(
        symptom.verdict,
        cause + f": {observed}" * isinstance(observed, str),
        symptom.cause.value,
        ("the whole batch",),
        shapes,
        total.exact,
        observed,
        f"import numpy as np\n{reading}\n\n{snippet}",
    )
