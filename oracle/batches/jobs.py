"""`compare --inputs`: plan one job per backend and dtype, and run one."""

import gc
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from oracle.adapters.whole_call import WholeCase, whole_value
from oracle.api import report_of, run_jobs
from oracle.batches.batch import CHUNK, Batch
from oracle.batches.files import read_tensors, reading_source
from oracle.batches.sieve import Total
from oracle.batches.trial import BatchTrial, is_screened
from oracle.batches.witness import BatchFinding, Tracker, narrowed
from oracle.case import Case
from oracle.cases.plan import FIRST_ORDER
from oracle.errors import OracleError
from oracle.judge.examine import Examiner
from oracle.judge.ledger import Ledger
from oracle.judge.outcome import Flaw, Outcome
from oracle.judge.signs import Sign
from oracle.judge.trial import Trial
from oracle.judge.witness import script
from oracle.observation import Failure, Reading, Why
from oracle.probe import VALUE, Kind, Probe, probes_of
from oracle.report import Report
from oracle.request import Job, Names, listed, requested, resolve_op
from oracle.results import Finding, Result
from oracle.runner import Done, NotOffered, examiner_of
from oracle.spec import Batching, Options, Scalar
from oracle.verdict import Verdict
from oracle.workers import Isolation

#: Past this many elements, jobs take turns, each in a new worker, so that one batch and one framework are in memory.
_LARGE = 64 * CHUNK


@dataclass(frozen=True)
class BatchJob(Job):
    #: Each job reads the file for itself.
    inputs: Path | Mapping[str, Any] = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)


def compare_batch(
    op: Names,
    inputs: str | Path | Mapping[str, Any],
    keys: Mapping[str, str],
    dtype: Names,
    pins: Mapping[str, Scalar],
    arguments: Mapping[str, Any],
    settings: Mapping[str, Any],
    isolation: Isolation | None,
    scheduler: str | None,
) -> Report:
    if len(ops := listed(op)) != 1:
        raise OracleError("a batch is the input of one op; name just that one")
    source = inputs if isinstance(inputs, Mapping) else Path(inputs).expanduser().absolute()
    batch = Batch.of(resolve_op(ops[0]), _content(source), keys, pins)
    pins, large = {**batch.given, **pins}, batch.size > _LARGE
    jobs = requested(ops, dtype=listed(dtype) or batch.dtype, set=pins, **arguments, **settings).jobs
    del batch
    own = [BatchJob(**vars(job), inputs=source, keys=keys) for job in jobs]
    turns = [[job] for job in own] if large and scheduler is None else [own]
    done = [each for turn in turns for each in run_jobs(turn, isolation, scheduler, run_batch)]
    return report_of(done, **settings, set=pins, inputs="tensors" if source is inputs else str(source))


def _content(source: Path | Mapping[str, Any]) -> Mapping[str, Any]:
    return read_tensors(source) if isinstance(source, Path) else source


@np.errstate(all="ignore")
def run_batch(job: BatchJob) -> Done:
    op = resolve_op(job.op)
    batch = Batch.of(op, _content(job.inputs), job.keys, job.pins)
    ledger, template = Ledger(job.like or ""), Result(op.name, job.backend_name, job.dtype, "", Verdict.UNCOVERED)
    try:
        examiner, options = _examiner(job, batch)
    except NotOffered as reason:
        for probe in probes_of(batch.form, batch.tensors, FIRST_ORDER):
            ledger.leave_out(probe.quantity, "the batch", str(reason))
        return Done(list(ledger.results(template, job.strict)), [])
    if probes := _offered(job, batch, examiner, ledger):
        whole = None
        if batch.size > CHUNK and batch.form.summed(options) and is_screened(batch, job.dtype):
            # First, while the reference takes up no memory. The call gets copies, and the originals are let go.
            # It has an adapter of its own, as a jitted program keeps its case alive.
            adapter = _examiner(job, batch)[0].adapter
            case = WholeCase.copied(batch.form, job.dtype, batch.tensors, options)
            del batch
            whole = whole_value(adapter, case)
            del adapter, case
            gc.collect()
            batch = Batch.of(op, _content(job.inputs), job.keys, job.pins)
        trial = BatchTrial(batch, examiner, ledger, options, probes, job.like or "")
        trial.run()
        if whole and trial.total and not trial.is_wrong("value"):
            _judge_whole(job, batch, examiner, options, whole, trial.total, ledger)
        elif batch.size > CHUNK and not trial.is_wrong("value"):
            ledger.leave_out("value", "the whole batch in one call", "it was judged in chunks")
    measured = {probe.quantity for probe in probes_of(batch.form, batch.tensors, FIRST_ORDER)}
    results = ledger.results(replace(template, runs_on=examiner.adapter.runs_on), job.strict)
    return Done([result for result in results if result.quantity in measured], [])


def _examiner(job: BatchJob, batch: Batch) -> tuple[Examiner, Options]:
    """With the batch's options, from which a witness is then free to shrink."""
    examiner = examiner_of(replace(job, pins={k: v for k, v in job.pins.items() if k not in batch.tensors}), batch.form)
    scope, accepted = examiner.scope, examiner.adapter.offer.accepts
    if lacking := [name for name in batch.tensors if name not in (*accepted, *batch.form.required)]:
        raise NotOffered(f"takes no {lacking[0]}")
    if needed := [name for name in scope.always if name in scope.form.tensors and name not in batch.tensors]:
        raise NotOffered(f"needs {needed[0]}, which the batch lacks")
    freed = [name for name in batch.given if name in accepted and name not in batch.form.selectors]
    pins = {name: value for name, value in scope.pins.items() if name not in freed}
    examiner.scope = replace(scope, free=(*scope.free, *freed), pins=pins)
    return examiner, scope.options()


def _offered(job: BatchJob, batch: Batch, examiner: Examiner, ledger: Ledger) -> list[Probe]:
    """The value, and the gradient of each tensor that has rows."""
    if not Trial(
        examiner, ledger, (Kind.VALUE,) if job.values_only else FIRST_ORDER, secondary=_secondary(job, batch)
    ).open():
        return []
    probes = probes_of(batch.form, batch.tensors, FIRST_ORDER)
    for probe in probes[1:]:
        if batch.form.tensors[probe.arg].batching is not Batching.FULL:
            ledger.leave_out(probe.quantity, probe.quantity, "it belongs to no one row")
    return [probe for probe in probes if probe.quantity not in ledger.account(probe.quantity).uncovered]


def _secondary(job: BatchJob, batch: Batch) -> bool:
    return batch.form is not resolve_op(job.op).forms[0]


def _judge_whole(
    job: BatchJob,
    batch: Batch,
    examiner: Examiner,
    options: Options,
    result: Reading | Failure,
    total: Total,
    ledger: Ledger,
) -> None:
    """The real reduction, against the sum of the chunks' references."""
    if isinstance(result, Failure) and (result.sounds_refused or not np.isfinite(total.exact)):
        return ledger.leave_out("value", "the whole batch in one call", result.message)
    if (flaw := _flaw_of(result, total, job)) is None:
        return
    first = batch.case(next(batch.chunks()), job.dtype, options)
    few = narrowed(first.with_units(first.units.take(slice(4))), examiner.scope.width(2))
    # Most such faults need only the length, and a few rows repeated are cheap for exact arithmetic.
    long = few.with_units(few.units.take(np.arange(min(total.count, 1 << 16)) % len(few.units)))
    tracker = Tracker(examiner, Outcome(long, VALUE), flaw, job.like or "")
    finding = tracker.finding() if flaw.sign is not Sign.CRASH and tracker.shows(long) else None
    ledger.note(
        "value", flaw, finding or _whole_finding(job, batch, examiner, few, flaw, result, total), np.full(1, np.nan)
    )


def _flaw_of(result: Reading | Failure, total: Total, job: BatchJob) -> Flaw | None:
    if isinstance(result, Failure):
        return Flaw(Verdict.WRONG, Sign.CRASH if result.why is Why.CRASHED else Sign.EXCEPTION)
    if result.values.shape:
        return Flaw(Verdict.WRONG, Sign.SHAPE)
    excess = total.excess(float(result.values), job.dtype)
    if excess.loose[0] > 1:
        return Flaw(Verdict.WRONG, Sign.MISMATCH if np.isfinite(result.values) else Sign.NON_FINITE)
    return Flaw(Verdict.IMPRECISE, Sign.ROUNDING) if excess.tight[0] > 1 else None


def _whole_finding(
    job: BatchJob, batch: Batch, examiner: Examiner, few: Case, flaw: Flaw, result: Reading | Failure, total: Total
) -> Finding:
    """Its snippet is that of a few rows, with each tensor read from the batch instead."""
    snippet = script(examiner, few, VALUE, flaw.sign, total.exact)
    for name in batch.tensors:
        wider = "float" if batch.form.tensors[name].real else "int"
        tensor = f"batch[{batch.keys.get(name, name)!r}]"
        read = f"np.asarray({tensor}.detach().double() if hasattr({tensor}, 'detach') else {tensor}).astype({wider})"
        pattern = rf"^({name} = [\w.(]+?\()(np\.resize\(.*?, \([\d, ]*\)\)|\[.*\])(?=,)"
        snippet = re.sub(pattern, lambda match, read=read: match[1] + read, snippet, count=1, flags=re.M)  # type: ignore[misc]
    reading = reading_source(job.inputs) if isinstance(job.inputs, Path) else "batch = ...  # Your tensors, by name."
    observed = result.message if isinstance(result, Failure) else result.values.tolist()
    cause = f"only on the whole batch, where exact is the float64 reference's: {flaw.sign.text}"
    shapes = {name: {"shape": list(x.shape), "key": batch.keys.get(name, name)} for name, x in batch.tensors.items()}
    return BatchFinding(
        flaw.verdict,
        cause + f": {observed}" * isinstance(observed, str),
        flaw.sign.value,
        ("the whole batch",),
        shapes,
        total.exact,
        observed,
        f"import numpy as np\n{reading}\n\n{snippet}",
    )
