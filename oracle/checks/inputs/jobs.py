"""`compare --inputs`: plan one job per backend and dtype, and run one."""

import gc
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from oracle.adapters.tensor_files import read_tensors, reading_source
from oracle.cases.plan import FIRST_ORDER
from oracle.checks.inputs.batch import CHUNK, Batch
from oracle.checks.inputs.chunks import Chunks
from oracle.checks.inputs.whole import WHOLE, WholeCall, summed_over_chunks, whole_case
from oracle.errors import OracleError
from oracle.expect.screen import screening
from oracle.judge.grader import Grader
from oracle.judge.judge import Judge
from oracle.judge.tally import Tally
from oracle.report.report import Report
from oracle.run.dispatch import run_jobs
from oracle.run.job import Done, NotOffered, grader_of, report_of, results_of, template_of
from oracle.run.request import Job, Request, listed, resolve_op
from oracle.run.workers import Isolation
from oracle.spec.op import Options
from oracle.spec.quantity import VALUE, quantities_of

#: Past this many elements, jobs take turns, each in a new worker, so that one batch and one framework are in memory.
_LARGE = 64 * CHUNK
_NO_FILE = "batch = ...  # Your tensors, by name."


@dataclass(frozen=True)
class BatchJob(Job):
    """A job whose cases come from a user's batch."""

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
    """Judge the `request`'s backends on the batch `inputs`, whose `keys` name the op's arguments.

    `isolation` and `scheduler` say where the jobs run.
    """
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
    """Judge the `job`'s backend on its batch."""
    op, tally, template = resolve_op(job.op), Tally(job.like or ""), template_of(job)
    batch = Batch.of(op, _content(job.inputs), job.keys, job.pins)
    measured = [quantity.name for quantity in quantities_of(batch.overload, batch.tensors, FIRST_ORDER)]
    try:
        grader, options = _grader(job, batch)
    except NotOffered as reason:
        for quantity in measured:
            tally.leave_out(quantity, "the batch", str(reason))
        return Done(results_of(job, tally, template), [])
    modes = [mode for mode in FIRST_ORDER if mode in job.modes]
    judge = Judge(grader, tally, modes)
    if judge.open():
        whole, summed = None, summed_over_chunks(batch, judge, options)
        if VALUE in summed and batch.overload.stable:
            case = whole_case(batch, job.dtype, options, summed)
            # The call gets copies, so the originals are let go meanwhile, and read again afterwards.
            divisors = batch.divisors(job.dtype, options)
            del batch
            whole = WholeCall(judge, case, divisors)
            del case
            # JAX lets go of a NumPy array only in a collection.
            gc.collect()
            batch = Batch.of(op, _content(job.inputs), job.keys, job.pins)
        with screening(batch.size):
            judge.weigh(Chunks(judge, batch, options, whole).judged(), batch.tensors[batch.overload.main.name].shape)
        judge.conclude()
        if whole:
            whole.judge(batch.keys, reading_source(job.inputs) if isinstance(job.inputs, Path) else _NO_FILE)
        else:
            for each in summed:
                tally.leave_out(each.name, WHOLE, "it was judged in chunks")
    results = results_of(job, tally, replace(template, runs_on=grader.adapter.runs_on))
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
    grader.scope = replace(
        scope, free=(*scope.free, *freed), pins=pins, asked=dict.fromkeys(batch.tensors, (-np.inf, np.inf))
    )
    return grader, scope.options()
