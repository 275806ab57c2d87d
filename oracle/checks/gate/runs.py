"""A report cut into runs: one op on one backend or function in one dtype."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oracle.checks.gate.evidence import Evidence
from oracle.expect.verdict import Verdict
from oracle.report.report import Report
from oracle.report.results import Finding, LandmarkResult, Result


class Key(NamedTuple):
    """What a baseline calls a run."""

    op: str
    #: A backend, or a user's function with the settings of its check.
    subject: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.op} on {self.subject}, {self.dtype}"


@dataclass(frozen=True)
class Run:
    """The results of one op on one backend or function in one dtype."""

    key: Key
    results: tuple[Result, ...]
    landmark_results: tuple[LandmarkResult, ...] = ()
    #: The settings that decide what is checked, where they are not the defaults.
    settings: Mapping[str, Any] = field(default_factory=dict)
    #: What the gate saw beyond the results. A run from a saved report has none.
    evidence: Evidence | None = None

    @property
    def findings(self) -> list[tuple[Result, Finding]]:
        """Each finding with its result. One that the `--like` backend shares needs no accepting, and is left out."""
        return [(result, each) for result in self.results for each in result.findings if not each.shared]

    @property
    def hollow(self) -> bool:
        """Whether the function was called and never gave a number that could be checked."""
        return self.evidence is not None and not self.evidence.graded and any(x.findings for x in self.results)


def runs_of(report: Report) -> list[Run]:
    """The runs in the `report`."""
    groups: dict[Key, tuple[list[Result], list[LandmarkResult]]] = {}
    for result in report.results:
        groups.setdefault(Key(result.op, result.backend, str(result.dtype)), ([], []))[0].append(result)
    for landmark in report.landmark_results:
        if group := groups.get(Key(landmark.op, landmark.backend, str(landmark.dtype))):
            group[1].append(landmark)
    return [Run(key, tuple(results), tuple(landmarks)) for key, (results, landmarks) in groups.items()]


def landmark_name(landmark: LandmarkResult) -> str:
    """What a baseline calls the `landmark`."""
    return f"{landmark.quantity} at {landmark.at}"


def gaps(results: Iterable[Result]) -> dict[str, tuple[str, ...]]:
    """What the `results` leave out, and of which of the quantities that were checked."""
    found: dict[str, tuple[str, ...]] = {}
    for result in sorted(results, key=lambda result: result.quantity):
        for what in result.uncovered if result.verdict is not Verdict.UNCOVERED else ():
            found[what] = (*found.get(what, ()), result.quantity)
    return found
