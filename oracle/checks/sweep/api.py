"""`oracle.sweep`."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oracle.checks.sweep.jobs import Answer, ShardJob, run_task
from oracle.checks.sweep.journal import Journal
from oracle.checks.sweep.plan import Block, SweepPlan, plan_sweep
from oracle.checks.sweep.shard import ShardResult, gathered
from oracle.errors import OracleError
from oracle.report.report import Report, environment
from oracle.report.sweep import Sweep
from oracle.run.dispatch import finished, run_jobs
from oracle.run.progress import progress
from oracle.run.request import Impl, Names, Request, listed
from oracle.run.workers import Isolation
from oracle.spec.dtypes import DType
from oracle.spec.op import Op

#: The settings of `compare` that mean nothing where every input is tried.
_UNUSED = ("all", "impl_dir", "like", "seed", "order", "huge", "budget")


def sweep(
    op: Op | str,
    impl: Impl = None,
    *,
    dtype: Names,
    range: Any = None,
    pairs: bool = False,
    resume: str | Path | bool = False,
    scheduler: str | None = None,
    isolation: Isolation | None = None,
    **settings: Any,
) -> Sweep:
    """Check the value and the gradient at every bit pattern of a pointwise op's input.

    It runs in this process, where any function will do, unless `resume`, `scheduler` or `isolation` is given.

    Args:
        op, impl, scheduler, isolation: As for `compare`.
        dtype: One or more of float8_e4m3fn, float8_e5m2, float16, bfloat16 and float32.
        range: Only the inputs in (low, high); for `pairs`, a list of two such ranges.
        pairs: Sweep every pair of values of the op's first two tensors, in 8 or 16 bits.
        resume: A file to keep the progress in, or True for one in the cache.
        **settings: `backend`, `set`, `device`, `strict`, `framework`, `rename`, `limits` and `values_only`, as for
            `compare`.

    Returns:
        A report with the distribution of the errors. `passed` is the outcome.
    """
    if not (dtypes := list(dict.fromkeys(map(DType.parse, listed(dtype))))):
        raise OracleError("no dtype to sweep; name one, as in --dtype bfloat16")
    # The jobs are planned in a dtype that `compare` has, so that the other settings get its checks.
    request = Request.of([op], impl, {**settings, "dtype": DType.FLOAT32}, without=_UNUSED)
    ranges = _ranges(range)
    sweep_plans = [
        plan_sweep(replace(job, dtype=each), ranges, pairs=pairs) for job in request.jobs() for each in dtypes
    ]
    journal = Journal(sweep_plans, None if resume is True else resume) if resume else None
    # A process that has already imported the implementation could not tell whether its file was edited since.
    answers = _SweepRunner(sweep_plans, isolation or (Isolation() if resume else None), scheduler, journal).answers()
    results, profiles = zip(*(each for answer in answers for each in answer.conclusions), strict=True)
    described = environment(**request.recorded(without=_UNUSED), range=ranges, pairs=pairs)
    return Sweep(Report(results, (), described), profiles)


def _ranges(given: Any) -> list[Any]:
    if given is None:
        return []
    several = isinstance(given, list | tuple) and all(isinstance(each, list | tuple | str) for each in given)
    return list(given) if several else [given]


@dataclass(frozen=True)
class _SweepRunner:
    sweep_plans: Sequence[SweepPlan]
    isolation: Isolation | None
    scheduler: str | None
    journal: Journal | None

    def answers(self) -> list[Answer]:
        """One for each op, backend and dtype. A short one is swept and concluded in a single task."""
        shards = [sweep_plan.shards() for sweep_plan in self.sweep_plans]
        journal = self.journal if any(len(each) > 1 for each in shards) else None
        if journal:
            self._take_up(journal)
        tasks = [
            ShardJob(sweep_plan, last=True, earlier=self._shard_result(at, own, journal), trace=() if journal else None)
            if len(own) > 1
            else ShardJob(sweep_plan, own[0], last=True)
            for at, (sweep_plan, own) in enumerate(zip(self.sweep_plans, shards, strict=True))
        ]
        answers = self._all(tasks, "judging")
        if journal:
            for answer in answers:
                journal.watch(answer.sources)
            journal.remove()
        return answers

    def _all(self, tasks: Sequence[ShardJob], title: str) -> list[Answer]:
        return run_jobs(run_task, tasks, self.isolation, self.scheduler, title)

    def _take_up(self, journal: Journal) -> None:
        """Keep the saved shards only if the implementation is still the one that they came from."""
        journal.load()
        tasks = [ShardJob(self.sweep_plans[int(at)], trace=list(journal.sources)) for at in journal.behaviours]
        for answer, behaviour in zip(self._all(tasks, "resuming"), journal.behaviours.values(), strict=True):
            if edited := next(
                (path for path, old in journal.sources.items() if not old or answer.sources[path] != old), None
            ):
                return journal.forget(f"is from before {edited} changed")
            if answer.behaviour != behaviour:
                return journal.forget("is from an implementation that gave other results")

    def _shard_result(self, at: int, shards: Sequence[Sequence[Block]], journal: Journal | None) -> ShardResult:
        sweep_plan, done = self.sweep_plans[at], journal.finished(at) if journal else {}
        if done:
            print(f"resuming: {len(done)} of {len(shards)} shards are done", file=sys.stderr)
        waiting = [index for index, _ in enumerate(shards) if index not in done]
        tasks = [ShardJob(sweep_plan, shards[index], trace=() if journal else None) for index in waiting]
        title = f"sweeping {sweep_plan.job.backend_name} in {sweep_plan.job.dtype}"
        with (
            contextlib.closing(finished(run_task, tasks, self.isolation, self.scheduler)) as answers,
            contextlib.ExitStack() as leaving,
        ):
            if journal:
                leaving.callback(journal.save)
            for index, answer in progress(answers, len(shards), title, len(done)):
                done[waiting[index]] = answer.shard_result
                # Each further crash would cost a new process.
                if answer.shard_result.crashed:
                    break
                if journal:
                    journal.watch(answer.sources)
                    journal.add(at, waiting[index], answer.shard_result, answer.behaviour)
        return gathered([done[index] for index in sorted(done)])
