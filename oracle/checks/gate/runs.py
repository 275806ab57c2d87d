"""A report cut into runs, and what a baseline remembers of each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import NamedTuple

from oracle.expect.verdict import Verdict
from oracle.report.causes import Cause
from oracle.report.ranges import Ranges
from oracle.report.report import Report
from oracle.report.results import Finding, LandmarkResult, Result, witness


class Key(NamedTuple):
    op: str
    #: A backend, or a user's function with the settings of its check.
    subject: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.op} on {self.subject}, {self.dtype}"


@dataclass(frozen=True)
class Run:
    """One op on one backend in one dtype."""

    key: Key
    results: tuple[Result, ...]
    landmark_results: tuple[LandmarkResult, ...] = ()


@dataclass(frozen=True)
class Entry:
    """An accepted finding."""

    quantity: str
    verdict: Verdict
    sign: str
    needs: tuple[str, ...]
    ranges: Ranges
    points: int
    excess: float
    #: These two are for people, and are never compared.
    witness: str = ""
    reason: str = ""


@dataclass(frozen=True)
class Record:
    """What is accepted of one run."""

    #: By quantity.
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    findings: tuple[Entry, ...] = ()
    #: By "QUANTITY at POINT", the results that are a convention. All other landmarks have the exact result.
    conventions: Mapping[str, float] = field(default_factory=dict)
    #: What was left out, and of which of the checked quantities.
    unchecked: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


def runs_of(report: Report) -> list[Run]:
    groups: dict[Key, tuple[list[Result], list[LandmarkResult]]] = {}
    for result in report.results:
        groups.setdefault(Key(result.op, result.backend, str(result.dtype)), ([], []))[0].append(result)
    for landmark_result in report.landmark_results:
        if group := groups.get(Key(landmark_result.op, landmark_result.backend, str(landmark_result.dtype))):
            group[1].append(landmark_result)
    return [Run(key, tuple(results), tuple(landmark_results)) for key, (results, landmark_results) in groups.items()]


def landmark(landmark_result: LandmarkResult) -> str:
    return f"{landmark_result.quantity} at {landmark_result.at}"


def gaps(results: Iterable[Result]) -> dict[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = {}
    for result in results:
        for what in result.uncovered if result.verdict is not Verdict.UNCOVERED else ():
            found[what] = (*found.get(what, ()), result.quantity)
    return found


def record_of(run: Run) -> Record:
    """A finding that the `--like` backend shares needs no accepting, and must fail once it is no longer shared."""
    entries = [_entry(result, each) for result in run.results for each in result.findings if not each.shared]
    return Record(
        {result.quantity: result.verdict for result in run.results},
        tuple(
            sorted(entries, key=lambda each: (each.quantity, -each.verdict.rank, each.sign, each.needs, each.ranges))
        ),
        {
            landmark(landmark_result): landmark_result.observed
            for landmark_result in run.landmark_results
            if landmark_result.verdict is Verdict.CONVENTION
        },
        gaps(run.results),
    )


def family(sign: str) -> str:
    return next((each.family.value for each in Cause if each == sign), sign)


def _entry(result: Result, finding: Finding) -> Entry:
    """With few digits, so that an update on another machine changes few lines."""
    ranges = tuple((_rounded(low, 3, ROUND_FLOOR), _rounded(high, 3, ROUND_CEILING)) for low, high in finding.ranges)
    excess = _rounded(finding.excess, 2, ROUND_CEILING)
    example = witness(result, finding).removeprefix(f"{result.dtype} ")
    return Entry(result.quantity, finding.verdict, finding.sign, finding.needs, ranges, finding.points, excess, example)


def _rounded(value: float, digits: int, direction: str) -> float:
    return float(Context(prec=digits, rounding=direction).create_decimal(repr(float(value))))
