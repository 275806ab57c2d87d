"""What a backend did with an op's generated calls."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from oracle.display import Judged
from oracle.report.report import SCHEMA, to_json


class Response(StrEnum):
    #: To a valid call.
    RAN = "ran"
    REJECTED = "rejected"
    WRONG_SHAPE = "wrong-shape"
    WRONG_DTYPE = "wrong-dtype"
    #: To an invalid call.
    RAISED = "raised"
    ACCEPTED = "accepted"
    #: To either.
    CRASHED = "crashed"
    UNCOVERED = "uncovered"

    def fails(self, strict: bool) -> bool:
        return strict if self is Response.ACCEPTED else self not in (Response.RAN, Response.RAISED, Response.UNCOVERED)


@dataclass(frozen=True)
class Call:
    signature: str
    #: The constraint that it breaks, or None if it is valid.
    breaks: str | None
    response: Response
    #: The backend's error, or what it returned instead of the right thing.
    detail: str = ""


@dataclass(frozen=True)
class Fit:
    """One op on one backend."""

    op: str
    backend: str
    calls: tuple[Call, ...]
    #: The dtypes, options and overloads that were not tried, each with the reason.
    uncovered: Mapping[str, str]
    strict: bool = False

    @property
    def made(self) -> list[Call]:
        return [call for call in self.calls if call.response is not Response.UNCOVERED]

    @property
    def failures(self) -> list[Call]:
        return [call for call in self.calls if call.response.fails(self.strict)]

    @property
    def accepted(self) -> list[str]:
        """The constraints that were broken without an error."""
        return list(dict.fromkeys(str(call.breaks) for call in self.calls if call.response is Response.ACCEPTED))

    def counts(self, *, valid: bool) -> Counter[Response]:
        return Counter(call.response for call in self.calls if (call.breaks is None) == valid)

    def to_dict(self) -> dict[str, Any]:
        return {
            "op": self.op,
            "backend": self.backend,
            "passed": bool(self.made) and not self.failures,
            "valid": dict(self.counts(valid=True)),
            "invalid": dict(self.counts(valid=False)),
            "accepted": self.accepted,
            "uncovered": dict(self.uncovered),
            "cases": [asdict(call) for call in self.calls],
        }


@dataclass(frozen=True, repr=False)
class Calibration(Judged):
    results: tuple[Fit, ...]
    environment: Mapping[str, Any] = field(default_factory=dict)

    @property
    def failures(self) -> list[Call]:
        return [call for fit in self.results for call in fit.failures]

    @property
    def problem(self) -> str | None:
        """Why the check could not be made, in one line."""
        for op in dict.fromkeys(fit.op for fit in self.results):
            fits = [fit for fit in self.results if fit.op == op]
            for part in (fits, *([fit] for fit in fits if fit.backend.partition(":")[0] == "impl")):
                if part and not any(fit.made for fit in part):
                    reasons = "; ".join(dict.fromkeys(why for fit in part for why in fit.uncovered.values()))
                    return f"no call of {op} was made ({reasons}); choose another backend or dtype"
        return None

    @property
    def exit_code(self) -> int:
        """0: passed. 1: a call failed. 2: the check could not be made."""
        return 1 if self.failures else 2 if self.problem else 0

    def to_dict(self) -> dict[str, Any]:
        results = [fit.to_dict() for fit in self.results]
        return {"schema": SCHEMA, "environment": dict(self.environment), "passed": self.passed, "results": results}

    def to_json(self) -> str:
        return to_json(self.to_dict())
