"""The ways in which a run can differ from its record."""

from dataclasses import dataclass
from enum import StrEnum

from oracle.checks.gate.runs import Key, Run
from oracle.report.results import Finding, Result
from oracle.report.wording import witness_words


class ChangeKind(StrEnum):
    """Those up to `LOST` fail."""

    NEW = "new finding"
    WORSE = "worse verdict"
    LARGER = "larger error"
    SPREAD = "more points"
    CONVENTION = "changed convention"
    LOST = "lost coverage"
    TOLERATED = "tolerated change"
    GONE = "no longer occurs"
    GAINED = "newly checked"
    VERDICT = "other verdict"


@dataclass(frozen=True)
class Change:
    """One difference between a run and its record."""

    kind: ChangeKind
    key: Key
    quantity: str
    text: str
    finding: Finding | None = None
    #: The finding's call and results, in one line.
    witness: str = ""

    @property
    def fails(self) -> bool:
        """Whether it fails the gate. This follows from the kind, so that the two cannot contradict each other."""
        return list(ChangeKind).index(self.kind) <= list(ChangeKind).index(ChangeKind.LOST)

    @classmethod
    def about(cls, run: Run, kind: ChangeKind, result: Result, finding: Finding, detail: str = "") -> "Change":
        """A change of that `kind` in one `finding` of the `run`, with a `detail` that says what moved."""
        text = "; ".join(filter(None, [f"{finding.verdict}: {finding.cause}", detail]))
        return cls(kind, run.key, result.quantity, text, finding, witness_words(finding, result.dtype, result.quantity))

    def tolerated(self, why: str) -> "Change":
        """The same change, shown without failing, and with the reason `why`."""
        text = f"{self.text} ({why})"
        return Change(ChangeKind.TOLERATED, self.key, self.quantity, text, self.finding, self.witness)
