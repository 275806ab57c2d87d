"""The outcome of `gate` or `diff` in a terminal, and the wording that its other views share."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from rich.console import Group, RenderableType
from rich.text import Text

from oracle.checks.gate.changes import Change, ChangeKind
from oracle.checks.gate.reasons import reason_for
from oracle.checks.gate.report import GateReport
from oracle.checks.gate.runs import Key, runs_of
from oracle.expect.verdict import Verdict
from oracle.render.console import Verbatim, plain, wrapped
from oracle.render.facts import Facts, Standing, standing_of
from oracle.report.ranking import FindingGroup, grouped
from oracle.report.results import Finding, Result
from oracle.report.wording import counted, quantity_words
from oracle.spec.dtypes import DType

_SHOWN = 12
_NO_REASON = "the baseline holds it, and gives no reason"


@dataclass(frozen=True)
class Topic:
    """The changes of one op and subject that are of one kind and cause, across dtypes and quantities."""

    members: list[Change]

    @property
    def first(self) -> Change:
        """The change that stands for the topic."""
        return self.members[0]

    @property
    def title(self) -> str:
        """The op and what was checked."""
        return f"{self.first.key.op} on {self.first.key.subject}"

    @property
    def extent(self) -> str:
        """The quantities and the dtypes that changed."""
        quantities = dict.fromkeys(quantity_words(each.quantity) for each in self.members if each.quantity)
        dtypes = dict.fromkeys(each.key.dtype for each in self.members)
        return "; ".join(filter(None, [", ".join(quantities), ", ".join(dtypes)]))

    @property
    def lines(self) -> list[str]:
        """The witness, and what else is known of the change's finding."""
        return _lines(self.first)


def _lines(change: Change) -> list[str]:
    if change.finding is None:
        return [change.witness] if change.witness else []
    result = Result(change.key.op, change.key.subject, DType(change.key.dtype), change.quantity, change.finding.verdict)
    facts = Facts(FindingGroup(((result, change.finding),)), Standing.FAILS if change.fails else Standing.TOLERATED, "")
    return [facts.witness, *(f"{label}: {text}" for label, text in facts.details())]


def gate_facts(outcome: GateReport) -> list[Facts]:
    """The facts of each cause in the `outcome`'s run. Here a finding fails only if it is new or worse."""
    changes = {(x.key, x.quantity, x.finding.sign, x.finding.needs): x for x in outcome.failures if x.finding}

    def change_of(result: Result, finding: Finding) -> Change | None:
        return changes.get((_key(result), result.quantity, finding.sign, finding.needs))

    def facts(group: FindingGroup) -> Facts:
        if change := change_of(group.result, group.finding):
            return Facts(group, Standing.FAILS, f"the baseline does not accept it ({change.kind})")
        records = ((finding, outcome.records.get(_key(result))) for result, finding in group.members)
        reasons = [reason_for(finding, record) for finding, record in records if record and not finding.shared]
        if all(reason is None for reason in reasons):
            standing, why = standing_of(group.finding)
            is_serious = group.finding.verdict.severity > Verdict.IMPRECISE.severity and standing is Standing.TOLERATED
            return Facts(group, standing, "it is no change for the worse" if is_serious else why)
        return Facts(group, Standing.ACCEPTED, " ".join(dict.fromkeys(filter(None, reasons))) or _NO_REASON)

    results = (
        replace(each, findings=tuple(replace(x, fails=bool(change_of(each, x))) for x in each.findings))
        for each in outcome.report.results
    )
    return [facts(group) for group in grouped(results)]


def accepted_faults(outcome: GateReport) -> list[Facts]:
    """The facts of what the `outcome`'s baseline accepts, if it is wrong or lossy or has a reason."""
    accepted = (each for each in gate_facts(outcome) if each.standing is Standing.ACCEPTED)
    return [
        each for each in accepted if each.finding.verdict in (Verdict.WRONG, Verdict.LOSSY) or each.why != _NO_REASON
    ]


def _key(result: Result) -> Key:
    return Key(result.op, result.backend, str(result.dtype))


def topics(changes: Iterable[Change]) -> list[Topic]:
    """The `changes` by topic, in their order."""
    groups: dict[object, list[Change]] = {}
    for change in changes:
        cause = (change.finding.verdict, change.finding.cause) if change.finding else change.text
        groups.setdefault((change.kind, change.key.op, change.key.subject, change.fails, cause), []).append(change)
    # float32 stands for a topic, as the dtype that people know best.
    return [Topic(sorted(members, key=lambda each: each.key.dtype != "float32")) for members in groups.values()]


def closing(outcome: GateReport) -> tuple[str, str]:
    """The `outcome` in a word, and the sentence that goes with it."""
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
    tidy = " `gate --update` takes in the changes above." if outcome.changes else ""
    what = (
        "Nothing fails" if any(x.kind is ChangeKind.TOLERATED for x in outcome.changes) else "Nothing is new or worse"
    )
    return "PASSED", f"{what} in {checked}, with {accepted}.{tidy}"


def details(changes: Iterable[Change]) -> str:
    """The `changes` as plain text, each with all its facts and its snippet."""
    lines = []
    for change in changes:
        place = ", ".join(filter(None, [str(change.key), quantity_words(change.quantity)]))
        lines += [f"{change.kind} in {place}: {change.text}", *(f"  {line}" for line in _lines(change))]
        lines += ["", change.finding.repro] if change.finding else []
    return "\n".join(lines)


def render(outcome: GateReport, *, verbose: bool = False) -> Group:
    """The `outcome`'s first changes. If `verbose`, all of them with snippets, and the faults that are accepted."""
    parts: list[RenderableType] = [plain(note, "dim") for note in outcome.notes]
    every = topics(outcome.changes)
    for topic in (shown := every[: None if verbose or outcome.command == "diff" else _SHOWN]):
        change = topic.first
        heading = wrapped(f"{change.kind} {topic.title}: {change.text}")
        heading[0].stylize("bold red" if change.fails and not outcome.written else "yellow", 0, len(change.kind))
        lines = [*topic.lines[: None if change.fails or verbose else 1], f"in {topic.extent}"]
        parts += [*heading, *(line for text in lines for line in wrapped(text, indent=2, hanging=4))]
        if verbose and change.finding:
            parts.append(Verbatim(change.finding.repro))
    for facts in accepted_faults(outcome) if verbose else ():
        parts += wrapped(f"accepted {facts.group.result.op} on {facts.subject}: {facts.title}; {facts.why}", "dim")
    word, sentence = closing(outcome)
    if len(every) > len(shown):
        sentence += f" {len(every) - len(shown)} more not shown."
    if not verbose and (len(every) > len(shown) or any(change.finding for change in outcome.failures)):
        sentence += " -v shows all, with snippets."
    verdict = Text.assemble((word, "bold green" if outcome.passed else "bold red"), plain(f" {sentence}"))
    return Group(*parts, Text(""), verdict) if parts else Group(verdict)
