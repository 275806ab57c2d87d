"""What the HTML page and the notebook show of a comparison, a sweep or a gate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from oracle.checks.gate.report import GateReport
from oracle.render import gate, outcome, sweep
from oracle.render.facts import Facts, facts_of
from oracle.render.views import Table, blocks_of
from oracle.report.report import Report
from oracle.report.sweep import Sweep

#: What a command ends with.
Ending: TypeAlias = Report | Sweep | GateReport


@dataclass(frozen=True)
class Summary:
    """An ending in words. Text between backticks is code."""

    report: Report
    facts: Sequence[Facts]
    passed: bool
    #: The outcome in a word, and what goes with it.
    word: str
    sentence: str
    notes: Sequence[str] = ()
    #: A gate's changes, and a sweep's histograms and ranges.
    topics: Sequence[gate.Topic] = ()
    blocks: Sequence[Table | str] = ()


def summary_of(ending: Ending) -> Summary:
    """The summary of a comparison, a sweep or a gate."""
    report = ending if isinstance(ending, Report) else ending.report
    notes = list(filter(None, [outcome.checked_sentence(report), outcome.scaled_sentence(report.results)]))
    if isinstance(ending, GateReport):
        facts, topics = gate.gate_facts(ending), gate.topics(ending.changes)
        return Summary(report, facts, ending.passed, *gate.closing(ending), [*notes, *ending.notes], topics)
    blocks: Sequence[Table | str] = ()
    if isinstance(ending, Sweep):
        facts, blocks = sweep.sweep_facts(ending), list(blocks_of(sweep.tables(ending)))
        notes += sweep.worst_sentences(ending)
    else:
        facts = facts_of(report)
    notes += [ending.problem] if ending.problem else []
    notes += [f"Not checked: {name} ({why})." for name, why in report.environment.get("skipped", {}).items()]
    words, flags = outcome.settling_line(facts)
    notes += [f"{words} `{' '.join(flags)}`"] if flags else []
    sentence = f"{outcome.title(report)}: {outcome.findings_sentence(facts)}" if report.results else ""
    return Summary(report, facts, ending.passed, outcome.OUTCOMES[ending.exit_code], sentence, notes, blocks=blocks)
