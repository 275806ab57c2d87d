"""`oracle.gate` and `oracle.diff`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from oracle.adapters.loading import import_path_restored
from oracle.checks.gate.baseline import Baseline
from oracle.checks.gate.changes import Change, ChangeKind, changes_in, dropped, with_reasons
from oracle.checks.gate.config import Config, load_config
from oracle.checks.gate.plan import Standard, problem_in, shown, tasks_of, versions
from oracle.checks.gate.report import GateReport
from oracle.checks.gate.runs import Key, Record, Run, record_of, runs_of
from oracle.checks.gate.saved import read_report
from oracle.errors import OracleError
from oracle.expect.verdict import Verdict
from oracle.files import write_atomically
from oracle.report.report import Report, environment
from oracle.run.dispatch import run_jobs
from oracle.run.job import run_job
from oracle.run.workers import Isolation


@import_path_restored()
def gate(
    config: Config | str | Path | None = None,
    *,
    update: bool = False,
    baseline: str | Path | None = None,
    isolation: Isolation | None = None,
) -> GateReport:
    """Make the configured checks, and fail on what is new or worse than the baseline. `update` accepts it instead.

    The result's `report` is the underlying comparison.
    """
    config = config if isinstance(config, Config) else load_config(config)
    if baseline is not None:
        config = replace(config, baseline=Path(baseline).absolute())
        if not (update or config.baseline.exists()):
            raise OracleError(f"no baseline {baseline}; write it with --update")
    # Both files are read before anything runs, and a baseline that cannot be read is never replaced.
    first = update and baseline is not None and not config.baseline.exists()
    standard = Standard(Baseline(), ()) if first else Standard.of(config)
    tasks = tasks_of(config)
    done = run_jobs(run_job, [task.job for task in tasks], isolation)
    runs = [task.run_of(each) for task, each in zip(tasks, done, strict=True)]
    known = standard.baseline.records
    changes = [change for run in runs for change in standard.changes(run)]
    outcome = GateReport(
        Report(
            tuple(result for run in runs for result in run.results),
            tuple(landmark_result for run in runs for landmark_result in run.landmark_results),
            environment(),
        ),
        _ordered([*changes, *_unmatched(runs, known)]),
        standard.notes,
        problem_in(tasks, done),
        sum(len(record.findings) for record in known.values()),
    )
    return _updated(outcome, config.baseline, runs, known) if update else outcome


def _updated(outcome: GateReport, path: Path, runs: list[Run], known: Mapping[Key, Record]) -> GateReport:
    if outcome.problem:
        raise OracleError(f"{outcome.problem} (the baseline is left as it was)")
    records = {run.key: with_reasons(record_of(run), known.get(run.key)) for run in runs}
    write_atomically(path, Baseline(records, versions()).to_json())
    accepted = sum(len(record.findings) for record in records.values())
    return replace(outcome, written=shown(path), accepted=accepted, notes=())


def _unmatched(runs: list[Run], known: Mapping[Key, Record]) -> Iterator[Change]:
    """Records without a run, and runs without a record."""
    keys = {run.key for run in runs}
    for key, record in known.items():
        yield from dropped(key, record) if key not in keys else ()
    for run in runs if known else ():
        if run.key not in known and any(result.points for result in run.results):
            yield Change(ChangeKind.GAINED, run.key, "", "there is no earlier record of it")


def _ordered(changes: Iterable[Change]) -> tuple[Change, ...]:
    def severity(change: Change) -> tuple[bool, int, int]:
        return (
            not change.fails,
            -(change.finding.verdict.rank if change.finding else 0),
            list(ChangeKind).index(change.kind),
        )

    return tuple(sorted(changes, key=severity))


def diff(before: Report | str | Path, after: Report | str | Path) -> GateReport:
    """What changed between two runs, each a report or the path of its JSON. It fails if something got worse."""
    old, new = (each if isinstance(each, Report) else read_report(Path(each)) for each in (before, after))
    runs, known = runs_of(new), {run.key: record_of(run) for run in runs_of(old)}
    subjects, notes = [{each.backend for each in report.results} for report in (old, new)], []
    if all(len(each) == 1 for each in subjects) and subjects[0] != subjects[1]:
        (was,), (now,) = subjects
        known = {key._replace(subject=now): record for key, record in known.items()}
        notes.append(f"Holding {now} against {was}.")
    if not any(run.key in known for run in runs):
        raise OracleError("the two runs have no op, backend and dtype in common; run the same checks in both")
    changes = [*_unmatched(runs, known)]
    for run in runs:
        found = changes_in(run, known.get(run.key))
        changes += [*found, *_other_verdicts(run, known.get(run.key, Record()), {each.quantity for each in found})]
    names = dict.fromkeys([*old.environment, *new.environment])
    pairs = {name: (old.environment.get(name), new.environment.get(name)) for name in names}
    moved = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    notes += [f"{name}: {was} → {now}" for name, (was, now) in moved.items()]
    return GateReport(new, _ordered(changes), tuple(notes), environment=moved, command="diff")


def _other_verdicts(run: Run, record: Record, explained: set[str]) -> Iterator[Change]:
    """Changes of verdict that are too slight for a gate."""
    for result in run.results:
        was = record.verdicts.get(result.quantity, Verdict.UNCOVERED)
        if was not in (result.verdict, Verdict.UNCOVERED) and result.quantity not in explained:
            yield Change(ChangeKind.VERDICT, run.key, result.quantity, f"it is {result.verdict}, and was {was}")
