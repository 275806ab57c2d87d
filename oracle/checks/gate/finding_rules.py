"""Hold a run's findings to the accepted ones, by their kind, their place, their largest error and their points.

Two machines judge the same points, and differ only in the last bits of the results. Those can move a point across
its bound, and with it a finding's witness, its cause within a family, and the ends of its ranges. They cannot move a
point from inside its bound to twice that bound. So only such clear points count against a record.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from oracle.checks.gate.changes import Change, ChangeKind
from oracle.checks.gate.records import Entry, Record
from oracle.checks.gate.runs import Run
from oracle.expect.verdict import Verdict
from oracle.report.causes import MANY, SEEDED, Cause
from oracle.report.ranges import Ranges, inside
from oracle.report.results import Finding, Result
from oracle.spec.literals import brief

#: These causes are seen, and not guessed: each is a fault of a whole call, and no wrong number.
_DEFECTS = ("exception", "crash", "shape", "dtype", "no-gradient", "mutation", "unrepeatable", "position", "unlike")
#: Another release's bounds are taken to be within this factor of this one's.
_BOUNDS_APART = 16


@dataclass(frozen=True)
class _Margins:
    """The factors by which a finding may exceed its entries."""

    place: float
    error: float
    points: float
    spare_points: int = 0


_WRONG = _Margins(place=1.0625, error=2, points=1.125)
#: Cancellation magnifies the last bit of an intermediate, so each point's error is close to a random draw.
_IMPRECISE = _Margins(place=2, error=16, points=1.5, spare_points=16)
#: Another seed or release has points of its own, which may lie this much nearer to a fault's onset.
_OTHER_PLACE = 4
#: Outside these sizes the points are too sparse for one seed's ranges to hold another's.
_DENSE = (2.0**-32, 2.0**16)
#: A finding with fewer points than this in each of its ranges was only sampled here and there.
_SCATTERED = 16


def finding_changes(run: Run, record: Record, *, other_release: bool) -> Iterator[Change]:
    """The findings of the `run` that are new or worse than the `record` accepts."""
    other_cases = other_release or not record.has_cases_of(run)
    for result, finding in run.findings:
        if finding.verdict is Verdict.LOSSY:
            # The figures of its workloads say more, and `workload_rules` compares those.
            continue
        if other_cases:
            yield from _on_other_cases(run, record, result, finding)
        elif finding.fails or (record.checks(result.quantity) and finding.verdict is not Verdict.CONVENTION):
            yield from _on_the_same_cases(run, record, result, finding)


def _on_the_same_cases(run: Run, record: Record, result: Result, finding: Finding) -> Iterator[Change]:
    margins = _IMPRECISE if finding.verdict is Verdict.IMPRECISE else _WRONG
    entries = [each for each in record.entries(result.quantity) if each.verdict is not Verdict.LOSSY]
    if not finding.clear_points:
        # It is just over its bound. A last bit explains that, unless it is wrong where all was accurate.
        if finding.verdict is Verdict.IMPRECISE or (
            entries and not _outside(finding.ranges, entries, _IMPRECISE.place)
        ):
            return
    elif accepted := [each for each in entries if _may_explain(each, finding)]:
        if objection := _objection(finding, accepted, result, margins):
            change = Change.about(run, objection[0], result, finding, objection[1])
            # Where a result is imprecise already, one more rounding can widen that.
            yield change if finding.fails else change.tolerated("this fails only with strict")
        return
    change = unaccepted(run, record, result, finding)
    yield change.tolerated("extreme inputs fail only with strict") if finding.extreme and not finding.fails else change


def _on_other_cases(run: Run, record: Record, result: Result, finding: Finding) -> Iterator[Change]:
    """Causes, errors and counts all move with the cases, so only a finding's kind and place are compared."""
    if not finding.fails:
        return
    # A fault that needs a certain kind of call is seen at a few random inputs, and not always in every quantity.
    needs = set(finding.needs) - {MANY}
    for entry in record.findings:
        same_fault = entry.quantity == result.quantity or (entry.sign, entry.needs) == (finding.sign, finding.needs)
        if needs & set(entry.needs) and same_fault and carries(entry, finding):
            return
    accepted = [_filled_in(each) for each in record.entries(result.quantity) if carries(each, finding)]
    strays = _outside(finding.clear_ranges, accepted, _OTHER_PLACE)
    if not accepted:
        yield unaccepted(run, record, result, finding)
    elif strays := [each for each in strays if not each or _DENSE[0] <= abs(each) <= _DENSE[1]]:
        yield Change.about(run, ChangeKind.NEW, result, finding, _also_at(strays))


def _filled_in(entry: Entry) -> Entry:
    """A few scattered points, as wide rows give, are taken to stand for all the inputs between them."""
    if len(entry.ranges) < 3 or entry.points >= _SCATTERED * len(entry.ranges):
        return entry
    ends = [end for span in entry.ranges for end in span]
    return replace(entry, ranges=((min(ends), max(ends)),))


def _also_at(strays: Sequence[float]) -> str:
    return f"also at {', '.join(brief(each) for each in strays[:4])}, outside the accepted ranges"


def carries(entry: Entry, finding: Finding | Entry) -> bool:
    """Whether the `entry`, from other cases and perhaps another rule, may be of the same fault as the `finding`."""
    if entry.sign in _DEFECTS or finding.sign in _DEFECTS:
        return entry.sign == finding.sign
    if finding.verdict is Verdict.LOSSY:
        return True
    if entry.extreme and not finding.extreme:
        return False
    if math.isinf(finding.excess) and not math.isinf(entry.excess):
        return False
    return entry.verdict.severity >= finding.verdict.severity or finding.excess <= _BOUNDS_APART


def unaccepted(run: Run, record: Record, result: Result, finding: Finding) -> Change:
    """The change for a `finding` of the `result` that no entry of the `record` accepts."""
    was = record.verdicts.get(result.quantity, Verdict.UNCOVERED)
    entries = record.entries(result.quantity)
    milder = any(each.verdict.severity < finding.verdict.severity and meets(each, finding.ranges) for each in entries)
    if milder and was is not Verdict.UNCOVERED and finding.verdict.severity > was.severity:
        return Change.about(run, ChangeKind.WORSE, result, finding, f"it was {was}")
    return Change.about(run, ChangeKind.NEW, result, finding)


def _may_explain(entry: Entry, finding: Finding) -> bool:
    if finding.verdict is Verdict.IMPRECISE:
        return entry.verdict in (Verdict.IMPRECISE, Verdict.WRONG)
    if entry.extreme and not finding.extreme:
        return False
    # Whether a witness shrinks to one element and a cotangent of 1 can hang on a rounding.
    needs = set(entry.needs) - {MANY, SEEDED}
    return (entry.verdict, family(entry.sign)) == (finding.verdict, family(finding.sign)) and needs <= {*finding.needs}


def _objection(
    finding: Finding, accepted: list[Entry], result: Result, margins: _Margins
) -> tuple[ChangeKind, str] | None:
    spans = finding.clear_ranges
    if finding.verdict is Verdict.IMPRECISE:
        spans = tuple((low, high) for low, high in spans if low != high)
    if strays := _outside(spans, accepted, margins.place):
        return ChangeKind.NEW, _also_at(strays)
    near = [each for each in accepted if meets(each, finding.ranges)] or accepted
    if finding.excess > margins.error * (excess := max(each.excess for each in near)):
        return ChangeKind.LARGER, f"its error is {finding.excess:.2g} times the bound, and was {excess:.2g}"
    # Points move between the findings of one family, so they are counted together.
    peers = [each for each in result.findings if each.verdict is finding.verdict and not each.shared]
    now = sum(each.clear_points for each in peers if _counts_with(each, finding, accepted, margins))
    if now > margins.points * (before := sum(each.points for each in accepted)) + margins.spare_points:
        return ChangeKind.SPREAD, f"it has {now:,} points, and had {before:,}"
    return None


def _counts_with(other: Finding, finding: Finding, accepted: list[Entry], margins: _Margins) -> bool:
    """Whether `other` draws on the same `accepted` entries as `finding`."""
    if other is finding or finding.verdict is Verdict.IMPRECISE:
        return True
    alike = (family(other.sign), other.needs) == (family(finding.sign), finding.needs)
    return alike and not _outside(other.clear_ranges, accepted, margins.place)


def _widened(ranges: Ranges, factor: float) -> list[tuple[float, float]]:
    return [(min(low * factor, low / factor), max(high * factor, high / factor)) for low, high in ranges]


def _outside(spans: Ranges, entries: Sequence[Entry], factor: float) -> list[float]:
    """The ends of the `spans` that no entry holds. Only the ends are known to be points: a span may bridge a gap."""
    ends = np.unique(np.array(spans, float))
    held = inside(ends, [span for each in entries for span in _widened(each.ranges, factor)])
    return [float(end) for end in ends[~held]]


def meets(entry: Entry, spans: Ranges) -> bool:
    """Whether the `entry`'s ranges overlap the `spans`. A fault of a whole call has no ranges, and meets everything."""
    wide = _widened(entry.ranges, _WRONG.place)
    return not (wide and spans) or any(a <= high and low <= b for a, b in wide for low, high in spans)


def family(sign: str) -> str:
    """The name of the family of causes that `sign` is in. Last bits can move a finding within its family."""
    return next((each.family.value for each in Cause if each == sign), sign)


def resembles(old: Entry, new: Entry, *, other_release: bool) -> bool:
    """Whether the entries `old` and `new` may be of one fault."""
    if other_release:
        alike = carries(old, new)
    else:
        alike = old.verdict is new.verdict and (
            old.verdict is not Verdict.WRONG or family(old.sign) == family(new.sign)
        )
    return old.quantity == new.quantity and alike and meets(old, new.ranges)
