"""A summary in GitHub's Markdown."""

from collections.abc import Iterator

from oracle.checks.gate.report import GateReport
from oracle.checks.gate.runs import runs_of
from oracle.expect.verdict import worst
from oracle.render.gate import Topic, accepted_faults, closing, topics
from oracle.render.markdown import code, escaped, fenced, table

#: GitHub refuses a step's summary of over 1 MiB.
_MOST_TOPICS, _LONGEST_SNIPPET = 50, 8000


def markdown(outcome: GateReport) -> str:
    """The `outcome`'s changes, the faults that it accepts, and each run's worst verdict."""
    word, sentence = closing(outcome)
    blocks = [f"## oracle {outcome.command}: {word.lower()}", *map(escaped, (sentence, *outcome.notes))]
    every = topics(outcome.changes)
    blocks += [block for topic in every[:_MOST_TOPICS] for block in _topic(topic)]
    if len(every) > _MOST_TOPICS:
        blocks.append(f"{len(every) - _MOST_TOPICS} more changes are in the JSON.")
    if accepted := accepted_faults(outcome):
        rows = (
            [*map(escaped, (x.group.result.op, x.subject, f"{x.finding.verdict}: {x.title}", x.why)), code(x.witness)]
            for x in accepted[:_MOST_TOPICS]
        )
        blocks += ["### Accepted", table(["op", "checked", "finding", "reason", "witness"], rows)]
    if len(accepted) > _MOST_TOPICS:
        blocks.append(f"{len(accepted) - _MOST_TOPICS} more are in the baseline.")
    return "\n\n".join([*blocks, "### Worst verdicts", _verdicts(outcome)]) + "\n"


def _topic(topic: Topic) -> Iterator[str]:
    change = topic.first
    yield f"### {change.kind.capitalize()}: {escaped(topic.title)}"
    yield f"In {escaped(topic.extent)}: {escaped(change.text)}"
    if change.finding:
        yield fenced("\n".join(topic.lines), "text")
        if len(change.finding.repro) <= _LONGEST_SNIPPET:
            yield f"<details><summary>Snippet</summary>\n\n{fenced(change.finding.repro, 'python')}\n\n</details>"


def _verdicts(outcome: GateReport) -> str:
    failing, rows = {change.key for change in outcome.failures}, dict[tuple[str, str], dict[str, str]]()
    for run in runs_of(outcome.report):
        verdict = worst(result.verdict for result in run.results)
        known = outcome.command == "gate" and any(each.fails for result in run.results for each in result.findings)
        cell = f"**{verdict}: fails**" if run.key in failing else f"{verdict} (accepted)" if known else verdict
        rows.setdefault((run.key.op, run.key.subject), {})[run.key.dtype] = cell
    dtypes = list(dict.fromkeys(dtype for row in rows.values() for dtype in row))
    cells = ([*map(escaped, key), *(row.get(dtype, "") for dtype in dtypes)] for key, row in rows.items())
    return table(["op", "checked", *dtypes], cells)
