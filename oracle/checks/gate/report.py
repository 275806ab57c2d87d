"""What `gate` and `diff` return."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from oracle.checks.gate.changes import Change
from oracle.checks.gate.records import Record
from oracle.checks.gate.runs import Key
from oracle.display import Reported, View, view
from oracle.report.report import SCHEMA, Report, to_json


@dataclass(frozen=True, repr=False)
class GateReport(Reported):
    """The changes of some runs from a baseline, or from an earlier report."""

    #: The run that was judged, with each result's backend named as in the baseline.
    report: Report
    #: Those that fail come first.
    changes: tuple[Change, ...]
    #: What it was held against, in words.
    notes: tuple[str, ...] = ()
    #: Why a check could not be made.
    problem: str | None = None
    #: How many findings the baseline accepts.
    accepted: int = 0
    #: The baseline that `update` wrote. The changes are then those that it took in.
    written: Path | None = None
    #: For `diff`: each version or setting that differs, before and after.
    environment: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    command: str = "gate"
    #: What the baseline accepts of each run.
    records: Mapping[Key, Record] = field(default_factory=dict)

    @property
    def failures(self) -> list[Change]:
        """The changes that fail. There are none after an update, which has accepted them."""
        return [] if self.written else [change for change in self.changes if change.fails]

    @property
    def exit_code(self) -> int:
        """0: passed. 1: something is new or worse. 2: a check could not be made."""
        return 1 if self.failures else 2 if self.problem else 0

    def to_dict(self) -> dict[str, Any]:
        """The JSON's content. For `gate` it holds the report's too, so that `diff` can read it."""
        changes = [
            change.key._asdict() | {k: v for k, v in asdict(change).items() if k != "key"} | {"fails": change.fails}
            for change in self.changes
        ]
        rest = {"environment": dict(self.environment)} if self.command == "diff" else self.report.to_dict()
        verdict = {"passed": self.passed, "problem": self.problem, "notes": list(self.notes), "changes": changes}
        return {"schema": SCHEMA, **verdict, **rest, **verdict}

    def to_json(self) -> str:
        """`to_dict` as strict JSON."""
        return to_json(self.to_dict())

    def to_junit(self) -> str:
        """JUnit XML, with a test case for each run."""
        return str(view(self, View.JUNIT))

    def to_markdown(self) -> str:
        """The changes and the verdicts, for GitHub's step summary."""
        return str(view(self, View.MARKDOWN))
