"""The outcome of `gate` or `diff` in a terminal, and the wording that its other overloads share."""

from collections.abc import Iterable
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from oracle.checks.gate.changes import Change, ChangeKind
from oracle.checks.gate.report import GateReport
from oracle.checks.gate.runs import runs_of
from oracle.render.console import plain

_SHOWN = 12


@dataclass(frozen=True)
class Topic:
    """The changes of one op and subject that are of one kind and cause, across dtypes and quantities."""

    members: list[Change]

    @property
    def first(self) -> Change:
        return self.members[0]

    @property
    def title(self) -> str:
        return f"{self.first.key.op} on {self.first.key.subject}"

    @property
    def extent(self) -> str:
        quantities = dict.fromkeys(each.quantity for each in self.members if each.quantity)
        dtypes = dict.fromkeys(each.key.dtype for each in self.members)
        return "; ".join(filter(None, [", ".join(quantities), ", ".join(dtypes)]))


def topics(changes: Iterable[Change]) -> list[Topic]:
    groups: dict[object, list[Change]] = {}
    for change in changes:
        cause = (change.finding.verdict, change.finding.cause) if change.finding else change.text
        groups.setdefault((change.kind, change.key.op, change.key.subject, change.fails, cause), []).append(change)
    # float32 as the best-known dtype.
    return [Topic(sorted(members, key=lambda each: each.key.dtype != "float32")) for members in groups.values()]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def closing(outcome: GateReport) -> tuple[str, str]:
    """The verdict in a word, and what goes with it."""
    checked = counted(sum(any(each.points for each in run.results) for run in runs_of(outcome.report)), "run")
    accepted, failing = counted(outcome.accepted, "accepted finding"), len(topics(outcome.failures))
    if outcome.written:
        return "UPDATED", f"{outcome.written} holds {checked} and {accepted}. Give each finding its reason there."
    if outcome.command == "diff" and outcome.exit_code != 2:
        word = "WORSE" if failing else "CHANGED" if outcome.changes else "SAME"
        return word, f"{counted(len(topics(outcome.changes)), 'change')} in {checked}, {failing} for the worse."
    if failing:
        return "FAILED", f"{counted(failing, 'change')} in {checked}. Mend, or accept with `gate --update`."
    if outcome.problem:
        return "NOT CHECKED", outcome.problem
    tidy = " `gate --update` takes in the changes above." * bool(outcome.changes)
    what = (
        "Nothing fails" if any(x.kind is ChangeKind.TOLERATED for x in outcome.changes) else "Nothing is new or worse"
    )
    return "PASSED", f"{what} in {checked}, with {accepted}.{tidy}"


def details(changes: Iterable[Change]) -> str:
    """In full, as plain text: each change with its witness and its snippet."""
    blocks = []
    for change in changes:
        lines = [f"{change.kind} in {change.key}{f', {change.quantity}' * bool(change.quantity)}: {change.text}"]
        blocks.append("\n".join([*lines, f"  {change.witness}", "", change.finding.repro] if change.finding else lines))
    return "\n".join(blocks)


def render(outcome: GateReport, *, verbose: bool = False) -> Group:
    parts: list[RenderableType] = [plain(note, "dim") for note in outcome.notes]
    every = topics(outcome.changes)
    for topic in (shown := every[: None if verbose or outcome.command == "diff" else _SHOWN]):
        change = topic.first
        style = "bold red" if change.fails and not outcome.written else "yellow"
        parts.append(Text.assemble((change.kind, style), plain(f" {topic.title}: ", "bold"), plain(change.text)))
        lines = [plain(change.witness)] * bool(change.witness) + [plain(f"in {topic.extent}", "dim")]
        parts += [Padding(line, (0, 0, 0, 2), expand=False) for line in lines]
        if verbose and change.finding:
            parts.append(Text(plain(f"\n{change.finding.repro}").plain, no_wrap=True, overflow="ignore"))
    word, sentence = closing(outcome)
    hidden = f" {len(every) - len(shown)} more not shown." * (len(every) > len(shown))
    hint = " -v shows all, with snippets." * (not verbose and bool(hidden or any(x.finding for x in outcome.failures)))
    verdict = Text.assemble((word, "bold green" if outcome.passed else "bold red"), plain(f" {sentence}{hidden}{hint}"))
    return Group(*parts, *[Text("")] * bool(parts), verdict)
