"""What the HTML page and the notebook show of a comparison, a sweep or a gate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from oracle.checks.gate.report import GateReport
from oracle.render import gate, sweep
from oracle.render.views import Table, blocks_of
from oracle.report.report import Report
from oracle.report.sweep import Sweep

Ending: TypeAlias = Report | Sweep | GateReport
#: By exit code.
WORDS = ("PASSED", "FAILED", "NOT CHECKED")


@dataclass(frozen=True)
class Summary:
    report: Report
    passed: bool
    #: The verdict in a word, and what goes with it.
    word: str
    sentence: str
    notes: Sequence[str] = ()
    #: A gate's changes, and a sweep's histograms and ranges.
    topics: Sequence[gate.Topic] = ()
    blocks: Sequence[Table | str] = ()


def summary_of(ending: Ending) -> Summary:
    if isinstance(ending, GateReport):
        word, sentence = gate.closing(ending)
        return Summary(ending.report, ending.passed, word, sentence, ending.notes, gate.topics(ending.changes))
    report = ending.report if isinstance(ending, Sweep) else ending
    causes, code = report.causes, ending.exit_code
    failing = sum(cause.finding.fails for cause in causes)
    points = gate.counted(sum(result.points for result in report.results if result.quantity == "value"), "point")
    counts = {"failing cause": failing, "tolerated cause": len(causes) - failing}
    found = " and ".join(gate.counted(count, noun) for noun, count in counts.items() if count) or "No findings"
    sentence = f"{found} in {points}." if causes or code != 2 else f"{points} checked."
    notes = [ending.problem] if ending.problem else []
    notes += [f"Not checked: {name} ({why})." for name, why in report.environment.get("skipped", {}).items()]
    blocks = _sweep_blocks(ending) if isinstance(ending, Sweep) else ()
    return Summary(report, code == 0, WORDS[code], sentence, notes, blocks=blocks)


def _sweep_blocks(swept: Sweep) -> list[Table | str]:
    return list(blocks_of(sweep.tables(swept)))
