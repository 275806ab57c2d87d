"""A configuration's checks as jobs, and how one is run."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from oracle.checks.comparison import run_job
from oracle.checks.gate.config import Check, Config
from oracle.checks.gate.evidence import Recorder
from oracle.checks.gate.records import Record
from oracle.checks.gate.result_rules import stored_witnesses
from oracle.checks.gate.runs import Key, Run
from oracle.checks.gate.witnesses import Witness, replay, witnesses_in
from oracle.errors import OracleError
from oracle.run.job import Done, report_of
from oracle.run.request import Job, Request
from oracle.spec.literals import strict


@dataclass(frozen=True)
class CheckJob:
    """One run of one of the configured checks."""

    key: Key
    job: Job
    check: Check
    #: The calls that the baseline stores for this run.
    witnesses: Sequence[Witness] = ()

    @property
    def group(self) -> Hashable:
        """Jobs of one group share a worker."""
        return self.job.group


def jobs_of(config: Config, records: Mapping[Key, Record]) -> list[CheckJob]:
    """A job for each run of the `config`, with the witnesses of its entry in `records`."""
    found: dict[Key, CheckJob] = {}
    for check in config.checks:
        try:
            jobs = Request(**check.arguments, root=config.root).jobs()
        except OracleError as error:
            raise OracleError(f"{check.place}: {error}" if config.path else str(error)) from None
        for job in jobs:
            key = Key(job.op_name, check.subject(job.backend_name), str(job.dtype))
            if key in found:
                places = " and ".join(dict.fromkeys([found[key].check.place, check.place]))
                raise OracleError(f"{key} is checked twice, by {places}; remove one, or give each its own name")
            found[key] = CheckJob(key, job, check, stored_witnesses(records[key]) if key in records else ())
    return list(found.values())


@np.errstate(all="ignore")
def run_check(planned: CheckJob) -> Run:
    """Make the `planned` run, with the notes that the gate needs, and with its backend named as in the baseline."""
    job, subject, recorder = planned.job, planned.key.subject, Recorder(strict=planned.job.strict)
    done = run_job(job, recorder.add)
    replays = replay(job, [*planned.witnesses, *witnesses_in(done.results)])
    settings = {"set": strict(dict(job.pins)), "seed": job.seed, "strict": job.strict, "huge": job.huge}
    settings |= {"budget": job.budget, "like": job.like, "device": None if job.device == "cpu" else job.device}
    settings |= {name: strict(planned.check.arguments.get(name)) for name in ("example", "domains")}
    return Run(
        planned.key,
        tuple(replace(each, backend=subject) for each in done.results),
        tuple(replace(each, backend=subject) for each in done.landmark_results),
        {name: value for name, value in settings.items() if value},
        recorder.evidence(replays, done.results[0].runs_on),
    )


def problem_in(jobs: Sequence[CheckJob], runs: Sequence[Run]) -> str | None:
    """Why one of the checks could not be made, given its `jobs` and their `runs`."""
    for check in {id(each.check): each.check for each in jobs}.values():
        # The backends get their own names back, by which a report tells the user's function from a library.
        done = [
            Done([replace(result, backend=planned.job.backend_name) for result in run.results], [])
            for planned, run in zip(jobs, runs, strict=True)
            if planned.check is check
        ]
        if problem := report_of(done).problem:
            return f"{check.place}: {problem}"
    return None
