"""Hold what a run checks to what its record checked."""

import re
from collections.abc import Iterator

from oracle.checks.budget import FULL_SIZES
from oracle.checks.gate.changes import Change, ChangeKind
from oracle.checks.gate.records import Record
from oracle.checks.gate.runs import Run, gaps
from oracle.expect.verdict import Verdict
from oracle.report.results import Result

_LIMIT = re.compile(r"cases outside (\w+)")


def coverage_changes(run: Run, record: Record, *, other_release: bool) -> Iterator[Change]:
    """What the `record` covers and the `run` does not, and the reverse."""
    results = {result.quantity: result for result in run.results}
    for quantity in dict.fromkeys([*record.verdicts, *results]):
        result = results.get(quantity)
        if result is not None and result.verdict is not Verdict.UNCOVERED:
            if not record.checks(quantity):
                yield Change(ChangeKind.GAINED, run.key, quantity, f"it is {result.verdict}")
            elif not other_release:
                yield from _refusals(run, record, result)
        elif record.checks(quantity):
            why = f" ({result.reason})" if result and result.reason else ""
            yield Change(ChangeKind.LOST, run.key, quantity, f"it is no longer checked{why}")
    for what, quantities in gaps(run.results).items():
        lost = [each for each in quantities if record.checks(each) and each not in record.unchecked.get(what, ())]
        if lost and _narrows(what, results[lost[0]], record, other_release):
            text = f"{what} is no longer checked ({results[lost[0]].uncovered[what]})"
            change = Change(ChangeKind.LOST, run.key, ", ".join(lost), text)
            yield change.tolerated("a busy machine can do this") if what == FULL_SIZES else change
    if record.cases and run.evidence:
        yield from (Change(ChangeKind.LOST, run.key, "", text) for text in _weaker_settings(run, record))


def _narrows(what: str, result: Result, record: Record, other_release: bool) -> bool:
    """Whether the new gap `what` takes away anything that was checked."""
    limit = _LIMIT.match(what)
    declared = {found[1] for each in record.unchecked if (found := _LIMIT.match(each))}
    if other_release:
        # Another release has other options and cases to leave out, and other words for them.
        return limit is not None and limit[1] not in declared
    widened = limit is not None and limit[1] in declared and result.points > record.points.get(result.quantity, 0)
    return not widened


def _refusals(run: Run, record: Record, result: Result) -> Iterator[Change]:
    """Calls that gave numbers, and no longer do."""
    if not (run.evidence and record.cases):
        return
    before, now = record.refused.get(result.quantity, {}), run.evidence.refused.get(result.quantity, {})
    spare = 1 if record.has_cases_of(run) else 2
    if more := [kind for kind, count in now.items() if count > spare * before.get(kind, 0) + spare - 1]:
        more.sort(key=lambda kind: kind in before)
        text = f"more calls give no result than was accepted, such as those {more[0]}"
        yield Change(ChangeKind.LOST, run.key, result.quantity, text)


def _weaker_settings(run: Run, record: Record) -> Iterator[str]:
    """A check that has a `name` keeps its record whatever its settings, so they are compared here."""
    now, before = run.settings, record.settings
    for key in ("set", "domains"):
        for name, value in now.get(key, {}).items():
            if not isinstance(held := before.get(key), dict) or name not in held or held[name] != value:
                yield f"only cases with {name}={value} are checked now"
    for name in ("strict", "huge"):
        if before.get(name) and not now.get(name):
            yield f"the check no longer has {name} = true"
    if "budget" in now and not (isinstance(was := before.get("budget"), int | float) and was <= now["budget"]):
        yield f"the check now has a budget of only {now['budget']:g} s for this run"
    for name in ("device", "like"):
        if now.get(name) != before.get(name):
            yield f"the check's {name} is {now.get(name, 'not set')}, and was {before.get(name, 'not set')}"
