"""The outcome of a sweep."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from oracle.display import Reported
from oracle.expect.verdict import Verdict
from oracle.report.report import Report, to_json
from oracle.report.results import Finding, Result

#: A key of `Result.uncovered`.
ERRATIC = "inputs whose call failed once and not again"


@dataclass(frozen=True)
class Bin:
    """The points whose error is at most `ulps`, and over that of the bin before."""

    ulps: float
    points: int


@dataclass(frozen=True)
class Binade:
    """The inputs of one sign and exponent."""

    low: float
    high: float
    points: int
    verdict: Verdict
    #: The largest error outside conventions, and where it is.
    max_ulp: float
    at: Mapping[str, float]


@dataclass(frozen=True)
class Stretch:
    """So many points of one verdict have their input from `low` to `high`. Both are NaN for NaN inputs."""

    low: float
    high: float
    points: int
    #: Every point that was asked for in it has that verdict.
    solid: bool


@dataclass(frozen=True)
class Worst:
    """`exact` comes from mpmath."""

    args: Mapping[str, float]
    exact: float
    observed: float
    ulps: float
    verdict: Verdict


@dataclass(frozen=True)
class Profile:
    """How the errors of one quantity are spread."""

    #: The tensors that were swept, and how many bit patterns or pairs were asked for.
    swept: tuple[str, ...]
    patterns: int
    histogram: tuple[Bin, ...] = ()
    binades: tuple[Binade, ...] = ()
    #: By verdict.
    ranges: Mapping[str, tuple[Stretch, ...]] = field(default_factory=dict)
    worst: tuple[Worst, ...] = ()


@dataclass(frozen=True, repr=False)
class Sweep(Reported):
    report: Report
    #: One for each of the report's results.
    profiles: tuple[Profile, ...]

    @property
    def results(self) -> tuple[Result, ...]:
        return self.report.results

    @property
    def findings(self) -> list[Finding]:
        return self.report.findings

    @property
    def verdict(self) -> Verdict:
        return self.report.verdict

    @property
    def exit_code(self) -> int:
        return self.report.exit_code

    @property
    def problem(self) -> str | None:
        """Why the check could not be made, in one line."""
        for result in self.results:
            if ERRATIC in result.uncovered:
                return f"some calls of {result.backend} failed, and went through when repeated; run the sweep again"
        return self.report.problem

    def result(self, quantity: str = "value", **where: str) -> Result:
        return self.report.result(quantity, **where)

    def profile(self, quantity: str = "value", **where: str) -> Profile:
        """That of the one result that matches."""
        found = self.result(quantity, **where)
        return next(profile for result, profile in zip(self.results, self.profiles, strict=True) if result is found)

    def to_dict(self) -> dict[str, Any]:
        document = self.report.to_dict()
        results = [each | asdict(profile) for each, profile in zip(document["results"], self.profiles, strict=True)]
        return document | {"results": results}

    def to_json(self) -> str:
        return to_json(self.to_dict())
