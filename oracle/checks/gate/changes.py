"""What is new or worse in a run, against its record.

Cases are seeded, so two machines judge the same points and differ only in the last bits of the results. Those can
move a point across a bound, and with it a finding's witness, its sign within a family and the ends of its ranges.
They cannot move a point from inside a bound to twice that bound. So only such clear points count against a record.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from oracle.checks.gate.runs import Entry, Key, Record, Run, family, gaps, landmark, record_of
from oracle.expect.verdict import Verdict
from oracle.judge.witness import MANY, SEEDED
from oracle.report.causes import Cause
from oracle.report.ranges import Ranges, inside
from oracle.report.results import Finding, Result, witness
from oracle.spec.literals import brief


class ChangeKind(StrEnum):
    NEW = "new finding"
    WORSE = "worse verdict"
    LARGER = "larger error"
    SPREAD = "more points"
    CONVENTION = "changed convention"
    LOST = "lost coverage"
    GONE = "no longer occurs"
    GAINED = "newly checked"
    VERDICT = "other verdict"


@dataclass(frozen=True)
class Change:
    kind: ChangeKind
    key: Key
    quantity: str
    text: str
    fails: bool = False
    finding: Finding | None = None
    #: The finding's call and results, in one line.
    witness: str = ""


@dataclass(frozen=True)
class _Margins:
    """How far a finding may exceed its entries, each as a factor."""

    place: float
    error: float
    points: float
    spare_points: int


_WRONG = _Margins(place=1.0625, error=2, points=1.125, spare_points=0)
#: Cancellation magnifies the last bit of an intermediate, so each point's error is close to a random draw.
_IMPRECISE = _Margins(place=2, error=16, points=1.5, spare_points=16)


def changes_in(run: Run, record: Record | None) -> list[Change]:
    """Without a record, whatever fails `compare` is new."""
    pairs = [(result, finding) for result in run.results for finding in result.findings if not finding.shared]
    if record is None:
        return [_about(run, ChangeKind.NEW, result, finding) for result, finding in pairs if finding.fails]
    found = [change for result, finding in pairs for change in _judge(run, record, result, finding)]
    gone = _gone(run, record)
    mended = {entry.quantity for entry in gone if entry.verdict is Verdict.WRONG}
    return [*found, *_conventions(run, record, mended), *_coverage(run, record), *(_no_more(run, x) for x in gone)]


def dropped(key: Key, record: Record) -> list[Change]:
    """For a record that has no run."""
    checked = any(verdict is not Verdict.UNCOVERED for verdict in record.verdicts.values())
    return [Change(ChangeKind.LOST, key, "", "it is no longer checked at all", fails=True)] if checked else []


def _about(run: Run, kind: ChangeKind, result: Result, finding: Finding, detail: str = "") -> Change:
    text = f"{finding.verdict}: {finding.cause}" + f"; {detail}" * bool(detail)
    return Change(kind, run.key, result.quantity, text, True, finding, witness(result, finding))


def _judge(run: Run, record: Record, result: Result, finding: Finding) -> Iterator[Change]:
    entries = [each for each in record.findings if each.quantity == result.quantity]
    was = record.verdicts.get(result.quantity, Verdict.UNCOVERED)
    if not finding.fails and (was is Verdict.UNCOVERED or finding.verdict is Verdict.CONVENTION):
        return
    rough = finding.verdict is Verdict.IMPRECISE
    if not finding.clear_points:
        # Just over its bound: a last bit explains it, unless it is wrong where all was accurate.
        if rough or (entries and not _outside(finding.ranges, entries, _IMPRECISE)):
            return
    elif accepted := [each for each in entries if _may_explain(each, finding)]:
        if objection := _objection(finding, accepted, result, _IMPRECISE if rough else _WRONG):
            # Where a result is imprecise already, one rounding more can widen that; only `strict` forbids it.
            yield replace(_about(run, objection[0], result, finding, objection[1]), fails=finding.fails)
        return
    milder = any(each.verdict.rank < finding.verdict.rank and _meets(each, finding.ranges) for each in entries)
    worse = finding.verdict.rank > was.rank >= 0 and milder
    yield _about(run, ChangeKind.WORSE if worse else ChangeKind.NEW, result, finding, f"it was {was}" * worse)


def _may_explain(entry: Entry, finding: Finding) -> bool:
    if finding.verdict is Verdict.IMPRECISE:
        return entry.verdict.rank >= finding.verdict.rank
    # Whether a witness shrinks to one element and a cotangent of 1 can hang on a rounding.
    needs = set(entry.needs) - {MANY, SEEDED}
    return (entry.verdict, family(entry.sign)) == (finding.verdict, family(finding.sign)) and needs <= {*finding.needs}


def _objection(
    finding: Finding, accepted: list[Entry], result: Result, margins: _Margins
) -> tuple[ChangeKind, str] | None:
    spans = finding.clear_ranges
    if margins is _IMPRECISE:
        spans = tuple((low, high) for low, high in spans if low != high)
    if strays := _outside(spans, accepted, margins):
        return ChangeKind.NEW, f"also at {', '.join(brief(each) for each in strays[:4])}, outside the accepted ranges"
    near = [each for each in accepted if _meets(each, finding.ranges)] or accepted
    if finding.excess > margins.error * (excess := max(each.excess for each in near)):
        return ChangeKind.LARGER, f"its error is {finding.excess:.2g} times the bound, and was {excess:.2g}"
    # Points move between the findings of one family, so they are counted together.
    kin = [each for each in result.findings if each.verdict is finding.verdict and not each.shared]
    now = sum(each.clear_points for each in kin if _within(each, accepted, finding, margins))
    if now > margins.points * (before := sum(each.points for each in accepted)) + margins.spare_points:
        return ChangeKind.SPREAD, f"it has {now:,} points, and had {before:,}"
    return None


def _within(other: Finding, accepted: list[Entry], finding: Finding, margins: _Margins) -> bool:
    """Whether `other` draws on the same entries as `finding`."""
    if other is finding or margins is _IMPRECISE:
        return True
    alike = (family(other.sign), other.needs) == (family(finding.sign), finding.needs)
    return alike and not _outside(other.clear_ranges, accepted, margins)


def _widened(ranges: Ranges, factor: float) -> list[tuple[float, float]]:
    return [(min(low * factor, low / factor), max(high * factor, high / factor)) for low, high in ranges]


def _outside(spans: Ranges, entries: Sequence[Entry], margins: _Margins) -> list[float]:
    """The ends of the spans that no entry holds. Only ends are known to be points: a span may bridge a gap."""
    ends = np.unique(np.array(spans, float))
    held = inside(ends, [span for each in entries for span in _widened(each.ranges, margins.place)])
    return [float(end) for end in ends[~held]]


def _meets(entry: Entry, spans: Ranges) -> bool:
    """A symptom of a whole call has no ranges, and meets everything."""
    wide = _widened(entry.ranges, _WRONG.place)
    return not (wide and spans) or any(a <= high and low <= b for a, b in wide for low, high in spans)


def _conventions(run: Run, record: Record, mended: set[str]) -> Iterator[Change]:
    """Mending a fault takes another formula, whose conventions are shown and do not fail."""
    # Where a kernel's vector body and its scalar tail disagree, a CPU's vector width picks the convention.
    wavering = {each.quantity for each in record.findings if each.sign == Cause.POSITION}
    for landmark_result in run.landmark_results:
        known = record.verdicts.get(landmark_result.quantity, Verdict.UNCOVERED) is not Verdict.UNCOVERED
        if not known or landmark_result.quantity in wavering or landmark_result.verdict.rank > Verdict.CONVENTION.rank:
            continue
        recorded = landmark(landmark_result) in record.conventions
        before = record.conventions[landmark(landmark_result)] if recorded else landmark_result.exact
        if (recorded or landmark_result.verdict is Verdict.CONVENTION) and landmark_result.differs(before):
            was = f"was {brief(before)}" if recorded else f"exact is {brief(before)}"
            text = f"at {landmark_result.at} it is now {brief(landmark_result.observed)}, and {was}"
            yield Change(
                ChangeKind.CONVENTION,
                run.key,
                landmark_result.quantity,
                text,
                fails=landmark_result.quantity not in mended,
            )


def _coverage(run: Run, record: Record) -> Iterator[Change]:
    results = {result.quantity: result for result in run.results}
    checked = {quantity for quantity, verdict in record.verdicts.items() if verdict is not Verdict.UNCOVERED}
    for quantity in dict.fromkeys([*record.verdicts, *results]):
        result = results.get(quantity)
        now = result is not None and result.verdict is not Verdict.UNCOVERED
        if quantity in checked and not now:
            why = f" ({result.reason})" if result and result.reason else ""
            yield Change(ChangeKind.LOST, run.key, quantity, f"it is no longer checked{why}", fails=True)
        elif now and quantity not in checked:
            yield Change(ChangeKind.GAINED, run.key, quantity, f"it is {results[quantity].verdict}")
    for what, quantities in gaps(run.results).items():
        if lost := [each for each in quantities if each in checked and each not in record.unchecked.get(what, ())]:
            text = f"{what} is no longer checked ({results[lost[0]].uncovered[what]})"
            yield Change(ChangeKind.LOST, run.key, ", ".join(lost), text, fails=True)


def _gone(run: Run, record: Record) -> list[Entry]:
    """An entry that was just over its bound may come and go, and is not missed."""
    now = record_of(run)
    checked = {quantity for quantity, verdict in now.verdicts.items() if verdict is not Verdict.UNCOVERED}
    clear = [entry for entry in record.findings if entry.quantity in checked and entry.excess > 2]
    return [entry for entry in clear if not any(_resembles(entry, each) for each in now.findings)]


def _no_more(run: Run, entry: Entry) -> Change:
    reason = f"; accepted as: {entry.reason}" * bool(entry.reason)
    return Change(ChangeKind.GONE, run.key, entry.quantity, f"{entry.verdict} ({entry.sign}): {entry.witness}{reason}")


def _resembles(old: Entry, new: Entry) -> bool:
    alike = old.verdict is Verdict.IMPRECISE or family(old.sign) == family(new.sign)
    return (old.quantity, old.verdict) == (new.quantity, new.verdict) and alike and _meets(old, new.ranges)


def with_reasons(new: Record, old: Record | None) -> Record:
    """Each reason goes to the one finding that is most like its own, and none to a finding that is new."""
    findings = list(new.findings)
    explained = [each for each in old.findings if each.reason] if old else []
    for same_cause in (True, False):
        for entry in list(explained):
            for index, each in enumerate(findings):
                twin = (each.quantity, each.sign, each.needs) == (entry.quantity, entry.sign, entry.needs)
                fits = twin and _meets(entry, each.ranges) if same_cause else _resembles(entry, each)
                if fits and not each.reason and (same_cause or not _is_listed(each, old)):
                    findings[index] = replace(each, reason=entry.reason)
                    explained.remove(entry)
                    break
    return replace(new, findings=tuple(findings))


def _is_listed(entry: Entry, record: Record | None) -> bool:
    cause = (entry.quantity, entry.sign, entry.needs)
    return record is not None and any((each.quantity, each.sign, each.needs) == cause for each in record.findings)
