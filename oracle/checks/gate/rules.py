"""All that is new, worse or gone in a run, against its record."""

from collections.abc import Iterator

from oracle.checks.gate.changes import Change, ChangeKind
from oracle.checks.gate.coverage_rules import coverage_changes
from oracle.checks.gate.finding_rules import finding_changes, resembles
from oracle.checks.gate.records import Entry, Record, entry_of
from oracle.checks.gate.result_rules import moved_witnesses, result_changes
from oracle.checks.gate.runs import Key, Run, landmark_name
from oracle.checks.gate.workload_rules import workload_changes
from oracle.expect.verdict import Verdict
from oracle.report.causes import Cause
from oracle.spec.literals import brief


def changes_in(run: Run, record: Record | None, *, other_release: bool = False) -> list[Change]:
    """The changes of the `run` from its `record`, which `other_release` says was made under other rules and cases.

    Without a record, whatever fails `compare` is new. So it is in a run that checked no number, whatever its record.
    """
    if record is None or run.hollow:
        return [Change.about(run, ChangeKind.NEW, result, each) for result, each in run.findings if each.fails]
    found = list(finding_changes(run, record, other_release=other_release))
    for rule in (result_changes, workload_changes):
        failing = {change.quantity for change in found if change.fails}
        found += [change for change in rule(run, record, other_release=other_release) if change.quantity not in failing]
    gone = _gone(run, record, other_release)
    mended = {entry.quantity for entry in gone if entry.verdict is Verdict.WRONG}
    mended |= moved_witnesses(run, record) - {change.quantity for change in found if change.fails}
    found += _conventions(run, record, mended, other_release)
    found += coverage_changes(run, record, other_release=other_release)
    return found + [Change(ChangeKind.GONE, run.key, entry.quantity, _described(entry)) for entry in gone]


def dropped(key: Key, record: Record) -> list[Change]:
    """The changes for a `record` that has no run under its `key`."""
    checked = any(map(record.checks, record.verdicts))
    return [Change(ChangeKind.LOST, key, "", "it is no longer checked at all")] if checked else []


def _conventions(run: Run, record: Record, mended: set[str], other_release: bool) -> Iterator[Change]:
    # Where a kernel's vector body and its scalar tail disagree, the CPU's vector width picks the convention.
    wavering = {each.quantity for each in record.findings if each.sign == Cause.POSITION}
    for landmark in run.landmark_results:
        quantity, recorded = landmark.quantity, landmark_name(landmark) in record.conventions
        if not record.checks(quantity) or quantity in wavering or landmark.verdict.rank > Verdict.CONVENTION.rank:
            continue
        # A landmark with no stored result had the exact one, unless that release did not try it or graded it otherwise.
        known = recorded or (landmark.verdict is Verdict.CONVENTION and not other_release)
        before = record.conventions.get(landmark_name(landmark), landmark.exact)
        if known and landmark.differs(before):
            was = f"was {brief(before)}" if recorded else f"exact is {brief(before)}"
            text = f"at {landmark.at} it is now {brief(landmark.observed)}, and {was}"
            change = Change(ChangeKind.CONVENTION, run.key, quantity, text)
            # Mending a fault takes another formula, which has conventions of its own.
            yield change.tolerated("a fault was mended or lessened with it") if quantity in mended else change


def _gone(run: Run, record: Record, other_release: bool) -> list[Entry]:
    """The entries that no finding resembles. One that was just over its bound may come and go, and is not missed."""
    now = [entry_of(run, result, finding) for result, finding in run.findings]
    checked = {result.quantity for result in run.results if result.verdict is not Verdict.UNCOVERED}
    clear = [entry for entry in record.findings if entry.quantity in checked and entry.excess > 2]
    return [old for old in clear if not any(resembles(old, new, other_release=other_release) for new in now)]


def _described(entry: Entry) -> str:
    text = f"{entry.verdict} ({entry.sign}): {entry.witness}"
    return f"{text}; accepted as: {entry.reason}" if entry.reason else text
