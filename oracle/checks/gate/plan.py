"""A configuration's checks as jobs, with the baseline that they are held against."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from oracle.checks.gate.baseline import SHIPPED, Baseline, read_baseline
from oracle.checks.gate.changes import Change, ChangeKind, changes_in
from oracle.checks.gate.config import Check, Config
from oracle.checks.gate.runs import Key, Run
from oracle.errors import OracleError
from oracle.report.report import environment
from oracle.run.job import Done, report_of
from oracle.run.request import Job, Request

_VERSIONED = ("loss-oracle", "torch", "jax", "optax", "paddlepaddle")
#: What the shipped record is a record of.
_CORE = ("torch", "jax", "optax")


@dataclass(frozen=True)
class CheckJob:
    key: Key
    job: Job
    check: Check

    def run_of(self, done: Done) -> Run:
        results = tuple(replace(each, backend=self.key.subject) for each in done.results)
        return Run(self.key, results, tuple(replace(each, backend=self.key.subject) for each in done.landmark_results))


def tasks_of(config: Config) -> list[CheckJob]:
    tasks: dict[Key, CheckJob] = {}
    for check in config.checks:
        try:
            jobs = Request(**check.arguments, root=config.root).jobs()
        except OracleError as error:
            raise OracleError(f"{check.place}: {error}" if config.path else str(error)) from None
        for job in jobs:
            key = Key(job.op_name, check.subject(job.backend_name), str(job.dtype))
            if key in tasks:
                places = " and ".join(dict.fromkeys([tasks[key].check.place, check.place]))
                raise OracleError(f"{key} is checked twice, by {places}; remove one, or give each its own name")
            tasks[key] = CheckJob(key, job, check)
    return list(tasks.values())


def problem_in(tasks: Sequence[CheckJob], done: Sequence[Done]) -> str | None:
    """Why one of the checks could not be made."""
    for check in {id(task.check): task.check for task in tasks}.values():
        own = [each for task, each in zip(tasks, done, strict=True) if task.check is check]
        if problem := report_of(own).problem:
            return f"{check.place}: {problem}"
    return None


def versions() -> dict[str, str]:
    """Without the build, as in 2.13.0+cpu."""
    return {name: text.partition("+")[0] for name, text in environment().items() if name in _VERSIONED}


@dataclass(frozen=True)
class Standard:
    """What a gate accepts."""

    baseline: Baseline
    notes: tuple[str, ...]
    #: The shipped record is of other versions than those installed, so only new faults fail.
    lenient: bool = False

    @classmethod
    def of(cls, config: Config) -> "Standard":
        path, now = config.baseline, versions()
        if path.exists() or path.is_symlink():
            baseline = read_baseline(path)
            moved = [name for name, was in baseline.versions.items() if now.get(name, was) != was]
            note = f" It was written with {_listed(baseline.versions, moved)}; this is {_listed(now, moved)}."
            return cls(baseline, (f"Baseline: {shown(path)}.{note * bool(moved)}",))
        if config.path:
            return cls(Baseline(), (f"There is no baseline yet; `gate --update` writes {shown(path)}.",))
        baseline = read_baseline(SHIPPED)
        notes = [
            "No [tool.oracle] table: checking torch and jax on the core losses against the shipped record, "
            f"which covers {_listed(baseline.versions, _CORE)}."
        ]
        if moved := [name for name in _CORE if now.get(name) != baseline.versions.get(name)]:
            notes.append(
                f"It does not cover {_listed(now, moved)}, so only new `wrong` findings fail; "
                "`gate --update` records your own versions."
            )
        return cls(baseline, tuple(notes), lenient=bool(moved))

    def changes(self, run: Run) -> list[Change]:
        found = changes_in(run, self.baseline.records.get(run.key))
        return [replace(each, fails=each.fails and (not self.lenient or _is_new_fault(each))) for each in found]


def _is_new_fault(change: Change) -> bool:
    return change.kind in (ChangeKind.NEW, ChangeKind.WORSE) and change.finding is not None and change.finding.fails


def _listed(found: Mapping[str, str], names: Iterable[str]) -> str:
    return ", ".join(f"{name} {found.get(name, '(none)')}" for name in names)


def shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
