"""`oracle.gate` and `oracle.diff`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from oracle.adapters.loading import import_path_restored
from oracle.checks.gate.baseline import Baseline
from oracle.checks.gate.changes import Change, ChangeKind
from oracle.checks.gate.config import Config, load_config
from oracle.checks.gate.plan import jobs_of, problem_in, run_check
from oracle.checks.gate.reasons import lost_reasons, with_reasons
from oracle.checks.gate.records import Record, record_of
from oracle.checks.gate.report import GateReport
from oracle.checks.gate.rules import changes_in, dropped
from oracle.checks.gate.runs import Key, Run, runs_of
from oracle.checks.gate.saved import read_report
from oracle.checks.gate.standard import Standard, shown, versions
from oracle.errors import OracleError
from oracle.expect.verdict import Verdict
from oracle.files import write_atomically
from oracle.report.report import Report, environment
from oracle.run.dispatch import run_jobs
from oracle.run.workers import Isolation


@import_path_restored()
def gate(
    config: Config | str | Path | None = None,
    *,
    update: bool = False,
    baseline: str | Path | None = None,
    isolation: Isolation | None = None,
) -> GateReport:
    """Make the configured checks, and fail on what is new or worse than the baseline.

    Args:
        config: The TOML file with the `[tool.oracle]` table. The default is the nearest pyproject.toml that has one.
        update: Accept what this run finds, and write the baseline.
        baseline: The baseline's path, in place of the configured one.
        isolation: As for `compare`.

    Returns:
        The outcome, with `passed`, the `changes`, and the underlying comparison as `report`.

    Raises:
        OracleError: A file cannot be read, or with `update`, a check could not be made. The baseline is left as it was.
    """
    config = config if isinstance(config, Config) else load_config(config)
    if baseline is not None:
        config = replace(config, baseline=Path(baseline).absolute())
        if not (update or config.baseline.exists()):
            raise OracleError(f"no baseline {baseline}; write it with --update")
    # Both files are read before anything runs, so a baseline that cannot be read is never replaced.
    first = update and baseline is not None and not config.baseline.exists()
    standard = Standard() if first else Standard.of(config)
    known = standard.baseline.records
    jobs = jobs_of(config, known)
    runs = run_jobs(run_check, jobs, isolation)
    outcome = GateReport(
        Report(
            tuple(result for run in runs for result in run.results),
            tuple(landmark for run in runs for landmark in run.landmark_results),
            environment(),
        ),
        _ordered([*(change for run in runs for change in standard.changes(run)), *_unmatched(runs, known)]),
        standard.notes,
        problem_in(jobs, runs),
        sum(len(record.findings) for record in known.values()),
        records=known,
    )
    return _updated(outcome, config.baseline, runs, standard) if update else outcome


def _updated(outcome: GateReport, path: Path, runs: list[Run], standard: Standard) -> GateReport:
    if hollow := next((run for run in runs if run.hollow), None):
        cause = next(finding.cause for result in hollow.results for finding in result.findings)
        raise OracleError(
            f"{hollow.key} gave no number to check ({cause}); mend it, or declare what it does not handle with limits "
            "(the baseline is left as it was)"
        )
    if outcome.problem:
        raise OracleError(f"{outcome.problem} (the baseline is left as it was)")
    known = standard.baseline.records
    records = with_reasons({run.key: record_of(run) for run in runs}, known, other_release=standard.other_release)
    write_atomically(path, Baseline(records, versions()).to_json())
    accepted = sum(len(record.findings) for record in records.values())
    notes = tuple(lost_reasons(records, known))
    return replace(outcome, written=shown(path), accepted=accepted, notes=notes, records=records)


def _unmatched(runs: list[Run], known: Mapping[Key, Record]) -> Iterator[Change]:
    """The changes for records without a run, and for runs without a record."""
    keys = {run.key for run in runs}
    for key, record in known.items():
        if key not in keys:
            yield from dropped(key, record)
    for run in runs:
        if known and run.key not in known and any(result.points for result in run.results):
            yield Change(ChangeKind.GAINED, run.key, "", "there is no earlier record of it")


def _ordered(changes: Iterable[Change]) -> tuple[Change, ...]:
    def place(change: Change) -> tuple[bool, int, int]:
        severity = change.finding.verdict.severity if change.finding else 0
        return not change.fails, -severity, list(ChangeKind).index(change.kind)

    return tuple(sorted(changes, key=place))


def diff(before: Report | str | Path, after: Report | str | Path) -> GateReport:
    """Show what changed between two runs of `compare`, `sweep` or `gate`.

    Args:
        before, after: Each a report, or the path of its JSON. If each holds one backend, the two are paired whatever
            their names.

    Returns:
        The outcome, which has `passed` unless something got worse, and lists the `changes`.
    """
    old, new = map(_report, (before, after))
    runs = [replace(run, settings={"seed": new.environment.get("seed", 0)}) for run in runs_of(new)]
    known = {
        run.key: record_of(replace(run, settings={"seed": old.environment.get("seed", 0)})) for run in runs_of(old)
    }
    subjects, notes = [{each.backend for each in report.results} for report in (old, new)], []
    if all(len(each) == 1 for each in subjects) and subjects[0] != subjects[1]:
        (was,), (now,) = subjects
        known = {key._replace(subject=now): record for key, record in known.items()}
        notes.append(f"Holding {now} against {was}.")
    if not any(run.key in known for run in runs):
        raise OracleError("the two runs have no op, backend and dtype in common; run the same checks in both")
    names = dict.fromkeys([*old.environment, *new.environment])
    pairs = {name: (old.environment.get(name), new.environment.get(name)) for name in names}
    moved = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    notes += [f"{name}: {was} → {now}" for name, (was, now) in moved.items()]
    changes = [*_unmatched(runs, known)]
    for run in runs:
        found = changes_in(run, known.get(run.key), other_release="loss-oracle" in moved)
        changes += [
            *found,
            *_other_verdicts(run, known.get(run.key, Record(*run.key, {})), {each.quantity for each in found}),
        ]
    return GateReport(new, _ordered(changes), tuple(notes), new.problem, environment=moved, command="diff")


def _report(given: Report | str | Path) -> Report:
    """A sweep and a gate's outcome each hold a report."""
    report = getattr(given, "report", given)
    return report if isinstance(report, Report) else read_report(Path(report))


def _other_verdicts(run: Run, record: Record, explained: set[str]) -> Iterator[Change]:
    """The changes of verdict that are too slight for a gate."""
    for result in run.results:
        was = record.verdicts.get(result.quantity, Verdict.UNCOVERED)
        if was not in (result.verdict, Verdict.UNCOVERED) and result.quantity not in explained:
            yield Change(ChangeKind.VERDICT, run.key, result.quantity, f"it is {result.verdict}, and was {was}")
