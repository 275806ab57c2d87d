"""A summary in GitHub's Markdown."""

import re
from collections.abc import Iterator

from oracle.gating.outcome import Outcome
from oracle.gating.runs import runs_of
from oracle.render.console import printable
from oracle.render.gate import Topic, closing, topics
from oracle.report import worst

#: GitHub refuses a step's summary of over 1 MiB.
_MOST_TOPICS, _LONGEST_SNIPPET = 50, 8000


def _text(text: object) -> str:
    """On one line, and never read as markup, a link or a mention."""
    return re.sub(
        r"[\\`*_\[\]<>|&~$@#!]|:(?=/)|(?<=www)\.",
        lambda match: f"&#{ord(match[0])};",
        " ".join(printable(text).split()),
    )


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"


def markdown(outcome: Outcome) -> str:
    word, sentence = closing(outcome)
    blocks = [f"## oracle {outcome.command}: {word.lower()}", *map(_text, (sentence, *outcome.notes))]
    every = topics(outcome.changes)
    blocks += [block for topic in every[:_MOST_TOPICS] for block in _topic(topic)]
    blocks += [f"{len(every) - _MOST_TOPICS} more changes are in the JSON."] * (len(every) > _MOST_TOPICS)
    return "\n\n".join([*blocks, "### Worst verdicts", "\n".join(_table(outcome))]) + "\n"


def _topic(topic: Topic) -> Iterator[str]:
    change = topic.first
    yield f"### {change.kind.capitalize()}: {_text(topic.title)}"
    yield f"In {_text(topic.extent)}: {_text(change.text)}"
    if change.finding:
        yield _fenced(change.witness, "text")
        if len(change.finding.repro) <= _LONGEST_SNIPPET:
            yield f"<details><summary>Snippet</summary>\n\n{_fenced(change.finding.repro, 'python')}\n\n</details>"


def _table(outcome: Outcome) -> Iterator[str]:
    failing, rows = {change.key for change in outcome.failures}, dict[tuple[str, str], dict[str, str]]()
    for run in runs_of(outcome.report):
        verdict = worst(result.verdict for result in run.results)
        known = outcome.command == "gate" and any(each.fails for result in run.results for each in result.findings)
        cell = f"**{verdict}: fails**" if run.key in failing else f"{verdict}{' (accepted)' * known}"
        rows.setdefault((run.key.op, run.key.subject), {})[run.key.dtype] = cell
    dtypes = list(dict.fromkeys(dtype for row in rows.values() for dtype in row))
    yield f"| op | checked | {' | '.join(dtypes)} |"
    yield "|---" * (2 + len(dtypes)) + "|"
    for (op, subject), row in rows.items():
        yield f"| {_text(op)} | {_text(subject)} | {' | '.join(row.get(dtype, '') for dtype in dtypes)} |"
