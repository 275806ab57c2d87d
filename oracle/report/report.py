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
from oracle.report.causes import Cause
from oracle.report.results import Finding, LandmarkResult, Result
from oracle.spec.case import Variant
from oracle.spec.literals import strict

SCHEMA = 1
_PACKAGES = ("loss-oracle", "torch", "jax", "optax", "paddlepaddle", "numpy", "mpmath", "python-flint")
#: The signs that say little more than that a number is off.
_VAGUE = ("wrong-number", "slightly-off", "clamp-or-epsilon")


def environment(**settings: Any) -> dict[str, Any]:
    found = {"python": platform.python_version(), "machine": f"{platform.system()} {platform.machine()}"}
    for package in _PACKAGES:
        with contextlib.suppress(PackageNotFoundError):
            found[package] = version(package)
    return found | settings


def to_json(document: Mapping[str, Any]) -> str:
    return json.dumps(strict({"schema": SCHEMA, **document}), indent=1, allow_nan=False) + "\n"


def _written(result: Result) -> dict[str, Any]:
    fields = asdict(replace(result, error_profile=None))
    del fields["error_profile"]
    return fields | {"reason": result.reason}


@dataclass(frozen=True)
class FindingGroup:
    """The findings of one op and backend that have one cause, across dtypes and quantities."""

    #: The most telling one first.
    members: tuple[tuple[Result, Finding], ...]

    @property
    def result(self) -> Result:
        return self.members[0][0]

    @property
    def finding(self) -> Finding:
        return self.members[0][1]

    @property
    def dtypes(self) -> list[str]:
        return sorted({str(result.dtype) for result, _ in self.members}, key=lambda name: name.strip("b"))

    @property
    def quantities(self) -> list[str]:
        return list(dict.fromkeys(result.quantity for result, _ in self.members))

    def within(self, other: "FindingGroup") -> bool:
        """It shows only in quantities and calls that the other spoils too."""
        ours, theirs = ((each.result.op, each.result.backend, each.finding.fails) for each in (self, other))
        spoilt = set(self.quantities) <= set(other.quantities) and set(other.finding.needs) <= set(self.finding.needs)
        return ours == theirs and spoilt

    def magnifies(self, other: "FindingGroup") -> bool:
        """In half precision, the other's wrong number may pass its wide bounds only with more options."""
        narrow = [all(result.dtype.numpy.itemsize <= 2 for result, _ in each.members) for each in (self, other)]
        alike = self.finding.sign == other.finding.sign == "wrong-number"
        return alike and narrow == [True, False] and self.within(other)


def _varied_first(causes: list[FindingGroup]) -> list[FindingGroup]:
    """A cause that may be an earlier one in another guise goes last among its peers, so that it crowds out no other."""

    def place(at: int) -> tuple[Any, ...]:
        cause = causes[at]
        echo = cause.finding.sign in _VAGUE and any(x.finding.sign in _VAGUE and cause.within(x) for x in causes[:at])
        return *_severity(cause.members[0])[:4], echo

    return [causes[at] for at in sorted(range(len(causes)), key=place)]


def _overload(finding: Finding) -> tuple[str, ...]:
    """The needs that select an overload of the op, such as approximate=tanh."""
    return tuple(each for each in finding.needs if "=" in each and each not in set(Variant))


def _severity(member: tuple[Result, Finding]) -> tuple[Any, ...]:
    """Failing first; then ordinary magnitudes, low orders and plain calls; float32 as the best-known dtype."""
    result, finding = member
    order = ("value", "grad", "jvp", "hess").index(result.quantity.partition(":")[0])
    return (
        not finding.fails,
        finding.extreme,
        # What its author may intend ranks below any wrong number.
        bool(finding.settled_by) and finding.sign != Cause.LAYOUT,
        -finding.verdict.severity,
        len(finding.needs) - len(_overload(finding)),
        order,
        -(finding.error or 0) / (finding.allowed or 1),
        result.dtype != "float32",
    )


@dataclass(frozen=True, repr=False)
class Report(Reported):
    results: tuple[Result, ...]
    landmark_results: tuple[LandmarkResult, ...] = ()
    environment: Mapping[str, Any] = field(default_factory=dict)

    @property
    def findings(self) -> list[Finding]:
        """Worst first."""
        return [finding for _, finding in self._ranked()]

    @cached_property
    def causes(self) -> list[FindingGroup]:
        """Worst first."""
        groups: dict[object, list[tuple[Result, Finding]]] = {}
        for result, finding in self._ranked():
            # Without a sign that says more, only the options tell one fault from another.
            needs = finding.needs if finding.sign in ("wrong-number", "non-finite") else ()
            if finding.sign in _VAGUE[1:]:
                # Each overload has a formula of its own.
                needs = _overload(finding)
            message = str(finding.observed)[:40] if finding.sign == "exception" else ""
            key = (
                result.op,
                result.backend,
                finding.verdict,
                finding.sign,
                finding.fails,
                finding.extreme,
                needs,
                message,
            )
            # A witness that needs an option must not stand for one that does without.
            first = groups.get((key, False), [(result, finding)])[0][1]
            apart = finding.verdict is Verdict.WRONG and set(finding.needs) < set(first.needs)
            groups.setdefault((key, apart), []).append((result, finding))
        causes: list[FindingGroup] = []
        for cause in (FindingGroup(tuple(members)) for members in groups.values()):
            if (at := next((at for at, each in enumerate(causes) if cause.magnifies(each)), None)) is None:
                causes.append(cause)
            else:
                causes[at] = FindingGroup(causes[at].members + cause.members)
        return _varied_first(causes)

    def _ranked(self) -> list[tuple[Result, Finding]]:
        return sorted(((result, finding) for result in self.results for finding in result.findings), key=_severity)

    @property
    def verdict(self) -> Verdict:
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
        return 1 if any(finding.fails for finding in self.findings) else 2 if self.problem else 0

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

    def disagreements(self) -> Iterator[list[LandmarkResult]]:
        """The landmarks at which backends differ from each other, each with every backend's result."""
        groups: dict[object, list[LandmarkResult]] = {}
        for landmark_result in self.landmark_results:
            groups.setdefault(
                (landmark_result.op, landmark_result.dtype, landmark_result.quantity, landmark_result.at), []
            ).append(landmark_result)
        return (group for group in groups.values() if any(group[0].differs(other.observed) for other in group[1:]))

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "environment": dict(self.environment),
            "passed": self.passed,
            "results": [_written(result) for result in self.results],
            "landmarks": [vars(landmark_result) for landmark_result in self.landmark_results],
        }

    def to_json(self) -> str:
        return to_json(self.to_dict())
