"""The outcome of a comparison."""

import contextlib
import json
import platform
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from oracle.display import Reported
from oracle.expect.verdict import Verdict, worst
from oracle.report.ranking import FindingGroup, grouped, ranked
from oracle.report.results import Finding, LandmarkResult, Result
from oracle.spec.literals import strict

SCHEMA = 1
_PACKAGES = ("loss-oracle", "torch", "jax", "optax", "paddlepaddle", "numpy", "mpmath", "python-flint")


def environment(**settings: Any) -> dict[str, Any]:
    """The machine and the installed versions, together with a run's `settings`."""
    found = {"python": platform.python_version(), "machine": f"{platform.system()} {platform.machine()}"}
    for package in _PACKAGES:
        with contextlib.suppress(PackageNotFoundError):
            found[package] = version(package)
    return found | settings


def to_json(document: Mapping[str, Any]) -> str:
    """The `document` as strict JSON, headed by the schema's number."""
    return json.dumps(strict({"schema": SCHEMA, **document}), indent=1, allow_nan=False) + "\n"


def _written(result: Result) -> dict[str, Any]:
    fields = asdict(replace(result, error_profile=None))
    del fields["error_profile"]
    return fields | {"reason": result.reason}


@dataclass(frozen=True, repr=False)
class Report(Reported):
    """A result for each op, backend, dtype and quantity that was compared."""

    results: tuple[Result, ...]
    landmark_results: tuple[LandmarkResult, ...] = ()
    environment: Mapping[str, Any] = field(default_factory=dict)

    @property
    def findings(self) -> list[Finding]:
        """Every finding, the one that matters most first."""
        return [finding for _, finding in ranked(self.results)]

    @cached_property
    def causes(self) -> list[FindingGroup]:
        """The findings grouped by cause, the group that matters most first."""
        return grouped(self.results)

    @property
    def verdict(self) -> Verdict:
        """The worst verdict of any result."""
        return worst(result.verdict for result in self.results)

    @property
    def problem(self) -> str | None:
        """Why the check could not be made, in one line."""
        if not self.results:
            return "nothing was checked; name an op that the backend offers"
        for op in dict.fromkeys(result.op for result in self.results):
            results = [result for result in self.results if result.op == op]
            own = {result.backend for result in results if result.backend.partition(":")[0] == "impl"}
            for part in (results, *([result for result in results if result.backend == name] for name in sorted(own))):
                if part and all(result.verdict is Verdict.UNCOVERED for result in part):
                    reasons = "; ".join(dict.fromkeys(each.reason for each in part if each.quantity == "value"))
                    return f"nothing of {op} was checked ({reasons}); choose another backend, dtype or option"
        for result in self.results:
            if result.unsettled:
                return (
                    f"{result.op}'s definition has no settled result at {result.unsettled} points; narrow its "
                    "domains, or take out what cancels at any precision: write sigmoid(-x) for 1 - sigmoid(x)"
                )
        return None

    @property
    def exit_code(self) -> int:
        """0: passed. 1: a failing finding. 2: the check could not be made."""
        if any(finding.fails for result in self.results for finding in result.findings):
            return 1
        return 2 if self.problem else 0

    def result(self, quantity: str = "value", **where: str) -> Result:
        """The one result of the quantity that matches `op`, `backend` and `dtype`, as far as they are given."""
        found = [
            each
            for each in self.results
            if all(getattr(each, k) == v for k, v in (where | {"quantity": quantity}).items())
        ]
        if len(found) != 1:
            raise LookupError(f"{len(found)} results match; name an op, a backend and a dtype that were compared")
        return found[0]

    def by_op(self) -> dict[str, "Report"]:
        """Each op's part of the report."""
        results: dict[str, list[Result]] = {}
        landmarks: dict[str, list[LandmarkResult]] = {}
        for result in self.results:
            results.setdefault(result.op, []).append(result)
        for landmark in self.landmark_results:
            landmarks.setdefault(landmark.op, []).append(landmark)
        return {op: Report(tuple(own), tuple(landmarks.get(op, ())), self.environment) for op, own in results.items()}

    def disagreements(self) -> Iterator[list[LandmarkResult]]:
        """The landmarks at which backends differ from each other, each with every backend's result."""
        groups: dict[object, list[LandmarkResult]] = {}
        for each in self.landmark_results:
            groups.setdefault((each.op, each.dtype, each.quantity, each.at), []).append(each)
        return (group for group in groups.values() if any(group[0].differs(other.observed) for other in group[1:]))

    def to_dict(self) -> dict[str, Any]:
        """The JSON's content."""
        return {
            "schema": SCHEMA,
            "environment": dict(self.environment),
            "passed": self.passed,
            "results": [_written(result) for result in self.results],
            "landmarks": [vars(landmark_result) for landmark_result in self.landmark_results],
        }

    def to_json(self) -> str:
        """`to_dict` as strict JSON."""
        return to_json(self.to_dict())
