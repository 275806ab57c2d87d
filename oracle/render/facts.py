"""What every view says of a finding. The terminal, the page, notebooks, pytest, JUnit and Markdown only lay it out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from oracle.expect.tolerance import IMPRECISE_ROUNDINGS
from oracle.expect.verdict import Verdict
from oracle.report import wording
from oracle.report.causes import MANY, Cause
from oracle.report.ranking import FindingGroup, Intent, intent_of, mode_of
from oracle.report.report import Report
from oracle.report.results import Finding
from oracle.spec.quantity import Mode

FIRST_ORDER = "--order 1"
#: What parts the size of a lossy finding from its cause.
_LIKELY = "; likely cause: "
#: An `imprecise` result is worth a place on the screen if it is off by more than this share.
_NOTICEABLE = 0.01


class Standing(StrEnum):
    """What a finding means for the outcome. Only the first fails a run."""

    FAILS = "fails"
    ACCEPTED = "accepted"
    SHARED = "shared"
    EXTREME = "extreme"
    TOLERATED = "does not fail"


@dataclass(frozen=True)
class Facts:
    """One cause in words. A text is empty where there is nothing to say."""

    group: FindingGroup
    standing: Standing
    #: Why it has that standing.
    why: str

    @classmethod
    def of(cls, group: FindingGroup, like: str | None = None) -> "Facts":
        """The facts of a `group` in a comparison. `like` names the backend whose own faults were excused."""
        return cls(group, *standing_of(group.finding, like))

    @property
    def finding(self) -> Finding:
        """The finding that stands for the group."""
        return self.group.finding

    @property
    def fails(self) -> bool:
        """Whether it fails the run."""
        return self.standing is Standing.FAILS

    @property
    def is_slight(self) -> bool:
        """Whether it is a convention or a small imprecision that does not fail, and so can wait for -v."""
        if self.fails or self.finding.verdict in (Verdict.WRONG, Verdict.LOSSY):
            return False
        least = max(_NOTICEABLE, IMPRECISE_ROUNDINGS * self.group.result.dtype.eps)
        is_lost = self.finding.verdict is Verdict.IMPRECISE and wording.relative_error(self.finding) > least
        return self.finding.extreme or not is_lost

    @property
    def subject(self) -> str:
        """The library or the user's function that has it."""
        return wording.subject_of(self.group.result)

    @property
    def cause(self) -> str:
        """What is wrong. An extreme finding starts with its onset."""
        onset = f"{wording.onset_words(self.finding)}; " if self.finding.extreme else ""
        return onset + self.finding.cause

    @property
    def title(self) -> str:
        """The cause without its explanation, and without the size of a lossy finding."""
        text = next((each.text for each in Cause if each == self.finding.sign), "")
        return self.finding.cause.rpartition(_LIKELY)[2].replace(text, text.partition(":")[0])

    @property
    def size(self) -> str:
        """For a lossy finding, the error on its workload and what the dtype allows."""
        return self.finding.cause.rpartition(_LIKELY)[0]

    @property
    def witness(self) -> str:
        """The smallest call that shows it, with its two results, and how far apart they are."""
        result = self.group.result
        text = wording.witness_words(self.finding, result.dtype, result.quantity)
        # A lossy finding's size is that of its whole workload, which its cause gives.
        size = wording.error_words(self.finding, result.dtype) if self.finding.error is None else ""
        return f"{text} ({size})" if size else text

    @property
    def points(self) -> str:
        """How many points of the witness's dtype and quantity have it, and where they lie."""
        finding = self.finding
        if finding.index:
            return f"{wording.counted(finding.points, 'point')}, as at index {list(finding.index)} of your batch"
        # One point is the witness itself.
        if finding.error is not None or not finding.ranges or finding.points == 1:
            return ""
        main = next(iter(finding.args.values()), None)
        is_row = MANY not in finding.needs and (isinstance(main, dict) or np.size(main or 0) > 1)
        where = "whose largest input is" if is_row else "at"
        return f"{wording.counted(finding.points, 'point')} {where} {wording.range_words(finding.ranges)}"

    @property
    def seen_in(self) -> str:
        """The quantities and dtypes that have it."""
        return f"{wording.mode_words(self.group.quantities)}, in {wording.dtype_words(self.group.dtypes)}"

    @property
    def extent(self) -> str:
        """Its points, and the quantities and dtypes that have it where the witness is not of the only one."""
        seen = self.seen_in if len(self.group.dtypes) > 1 or len(self.group.quantities) > 1 else ""
        return "; ".join(filter(None, [self.points, seen]))

    @property
    def remedy(self) -> str:
        """What to change."""
        flags = " ".join(self.finding.settled_by)
        if not flags or intent_of(self.finding) is not Intent.NONE:
            return self.finding.remedy
        # These flags excuse a number that stays wrong, so they are offered here and not among `flags`.
        library = flags.removeprefix("--like ")
        excuse = (
            f"{flags} if no caller passes such tensors" if library == flags else f"{flags}, as {library} does the same"
        )
        return "; or ".join(filter(None, [self.finding.remedy, excuse]))

    @property
    def flags(self) -> tuple[str, ...]:
        """The flags that leave all of it out, if it fails and its author may mean it."""
        each = [_flags(result.quantity, finding) for result, finding in self.group.members]
        return merged_flags(flag for flags in each for flag in flags) if self.fails and all(each) else ()

    def in_each_dtype(self) -> list["Facts"]:
        """The same facts once for each dtype that has the cause, with that dtype's witness. Its own comes first."""
        dtypes = dict.fromkeys([self.group.result.dtype, *self.group.dtypes])
        return [replace(self, group=self.group.led_by(dtype)) for dtype in dtypes]

    def details(self) -> Iterator[tuple[str, str]]:
        """What follows the cause and the witness in a view that has room for everything, each with its label."""
        labelled = {
            "seen": self.extent,
            "source": self.finding.source,
            "try": self.remedy,
            "if it is meant so": " ".join(self.flags),
            self.standing.value: self.why,
        }
        return ((label, text) for label, text in labelled.items() if text)

    def as_text(self) -> str:
        """All the facts and the snippet, as plain text for a test's log."""
        heading = f"{self.group.result.op} on {self.subject} is {self.finding.verdict}: {self.cause}"
        lines = [heading, f"  {self.witness}", *(f"  {label}: {text}" for label, text in self.details())]
        return "\n".join([*lines, "", self.finding.repro])


def facts_of(report: Report) -> list[Facts]:
    """The facts of each cause in the `report`, the one that matters most first."""
    return [Facts.of(group, report.environment.get("like")) for group in report.causes]


def standing_of(finding: Finding, like: str | None = None) -> tuple[Standing, str]:
    """What the `finding` means for a comparison, and why. `like` names the backend whose own faults were excused."""
    other = like or "the --like backend"
    if finding.fails:
        if finding.verdict is Verdict.CONVENTION:
            return Standing.FAILS, f"it must match {other}"
        if finding.extreme or finding.verdict is Verdict.IMPRECISE:
            return Standing.FAILS, "--strict fails every finding"
        is_lossy = finding.verdict is Verdict.LOSSY
        return Standing.FAILS, "it loses the training signal" if is_lossy else "it is wrong on ordinary inputs"
    if finding.shared:
        return Standing.SHARED, f"{other} has it too"
    if finding.verdict is Verdict.CONVENTION:
        return Standing.TOLERATED, "mathematics leaves the answer open"
    if finding.extreme:
        return Standing.EXTREME, "training does not reach such inputs; --strict fails it"
    if finding.verdict is Verdict.LOSSY:
        return Standing.TOLERATED, "it is a library's own code; --strict fails it"
    return Standing.TOLERATED, "the error is small beside a typical result; --strict fails it"


def _flags(quantity: str, finding: Finding) -> tuple[str, ...]:
    if intent_of(finding) is not Intent.NONE:
        return finding.settled_by
    return (FIRST_ORDER,) if mode_of(quantity) is Mode.HESS else ()


def merged_flags(flags: Iterable[str]) -> tuple[str, ...]:
    """The `flags` as one command takes them, with each name once."""
    values: dict[str, list[str]] = {}
    for flag in dict.fromkeys(flags):
        name, _, value = flag.partition("=")
        values.setdefault(name, []).append(value)
    if "--values-only" in values:
        values.pop(FIRST_ORDER, None)
    merged = []
    for name, (value, *others) in values.items():
        if others and name == "--limit frozen":
            value = f"[{','.join([value, *others])}]"
        elif name.startswith("--limit max_"):
            value = min([value, *others], key=int)
        merged.append(f"{name}={value}" if value else name)
    return tuple(merged)
