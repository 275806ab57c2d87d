"""The atlas: the root causes of what each backend of a run gets wrong, and the conventions in which they differ."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from urllib.parse import quote

from oracle.errors import OracleError
from oracle.expect.verdict import Verdict
from oracle.ops import OPS, find
from oracle.render.atlas_notes import NOTES, Note
from oracle.render.facts import Facts
from oracle.render.grids import lead_landmarks
from oracle.render.markdown import code, escaped, fenced, table
from oracle.report.causes import Cause
from oracle.report.ranking import FindingGroup, Member, mode_of, ranked
from oracle.report.report import Report
from oracle.report.results import Finding, LandmarkResult, Result
from oracle.report.wording import onset_of, onset_words, quantity_words, witness_words
from oracle.spec.dtypes import STANDARD, DType
from oracle.spec.literals import brief
from oracle.spec.quantity import Mode

_VERSIONED = ("torch", "jax", "optax", "python", "machine")
_REMAKE = "python -m oracle compare --all {flags}--json all.json\npython -m oracle atlas all.json --output {page}"
#: A longer snippet holds a large tensor, and is left to `compare -v`.
_LONGEST_SNIPPET = 2000


class _Section(StrEnum):
    """The atlas's sections, in order."""

    WRONG = "Wrong where training goes"
    LOSSY = "Lossy on training batches"
    ELSEWHERE = "Wrong elsewhere"
    EXTREME = "Only on extreme inputs"
    INTENDED = "Intended"


_INTRODUCTIONS = {
    _Section.WRONG: "Values and gradients that are wrong on ordinary inputs, in float32 or in 16 bits.",
    _Section.LOSSY: "Values and gradients that, over a whole batch, are further off than their dtype explains.",
    _Section.ELSEWHERE: "On ordinary inputs, but only in float64, in forward mode or in second derivatives.",
    _Section.EXTREME: "These need a number beyond 2^16 or below 2^-32. The onset is the mildest such number seen.",
    _Section.INTENDED: "These differ from the mathematics by design, or lie outside what the library documents.",
}


@dataclass(frozen=True)
class _RootCause:
    """All findings of one backend that are taken for one fault. The one that matters most stands for them."""

    section: _Section
    facts: Facts
    note: Note | None
    anchor: str

    @property
    def backend(self) -> str:
        return self.facts.group.result.backend

    @property
    def has_snippet(self) -> bool:
        return self.section is _Section.WRONG and len(self.facts.finding.repro) <= _LONGEST_SNIPPET

    @property
    def witness(self) -> str:
        result = self.facts.group.result
        return code(witness_words(self.facts.finding, result.dtype, result.quantity))


def atlas(report: Report, path: str, snippets: str) -> str:
    """The atlas of the `report` as Markdown. `path` is its own, and `snippets` is the name of the page beside it."""
    checked = [result for result in report.results if result.points]
    backends = list(dict.fromkeys(result.backend for result in checked))
    packages = [*_VERSIONED, "paddlepaddle"] if any("paddle" in name for name in backends) else _VERSIONED
    versions = ", ".join(f"{name} {report.environment[name]}" for name in packages if name in report.environment)
    devices = ", ".join(sorted({result.runs_on for result in checked}))
    causes = _root_causes(report)
    counts = Counter((each.backend, each.section) for each in causes)
    rows = [
        [code(name), str(len({x.op for x in checked if x.backend == name})), *(str(counts[name, x]) for x in _Section)]
        for name in backends
    ]
    blocks = [
        "# Atlas",
        f"Where each framework differs from exact mathematics. Measured with {code(versions)}, on {code(devices)}. "
        "This page is generated:",
        fenced(_REMAKE.format(flags=_flags(report), page=path), "sh"),
        table(["backend", "ops", *(section.lower() for section in _Section)], rows),
        "The table counts root causes, and the first two kinds can hurt training. Findings of one kind in an op and in "
        "its backward op count once, whatever their dtypes and derivatives, and stand under the one that matters most. "
        "A link leads to a snippet that runs without this package. "
        "`python -m oracle compare OP --backend NAME -v` prints every finding of an op with its snippet.",
    ]
    for section in _Section:
        if own := [each for each in causes if each.section is section]:
            own.sort(key=lambda each: (backends.index(each.backend) if each.backend in backends else 0, _place(each)))
            cells = [_row(each, quote(snippets)) for each in own]
            rows = [list(each.values()) for each in cells]
            blocks += [f"## {section}", _INTRODUCTIONS[section], table(list(cells[0]), rows)]
    return "\n\n".join([*blocks, *_imprecise(report), *_conventions(report.landmark_results, backends)]) + "\n"


def snippets_page(report: Report) -> str:
    """The page of snippets that the `report`'s atlas links to, as Markdown."""
    blocks = ["# The atlas's snippets", "Each prints an observed result beside the exact one. This page is generated."]
    for cause in sorted((each for each in _root_causes(report) if each.has_snippet), key=lambda each: each.anchor):
        blocks += [f"## {code(cause.anchor)}", fenced(re.sub(r"\n\n+", "\n", cause.facts.finding.repro), "py")]
    return "\n\n".join(blocks) + "\n"


def _forward_op(name: str) -> str:
    """The op whose backward op has this `name`, or else the name itself."""
    if stem := re.fullmatch(r"_?(.+?)(?:2d)?_backward(?:_data)?", name):
        with contextlib.suppress(OracleError):
            return find(stem[1]).name
    return name


def _section(result: Result, finding: Finding) -> _Section:
    if finding.extreme:
        return _Section.EXTREME
    # A backward op's value is a gradient already, so its own gradient is a second derivative.
    in_training = (Mode.VALUE,) if "_backward" in result.op else (Mode.VALUE, Mode.GRAD)
    if result.dtype is DType.FLOAT64 or mode_of(result.quantity) not in in_training:
        return _Section.ELSEWHERE
    return _Section.LOSSY if finding.verdict is Verdict.LOSSY else _Section.WRONG


def _root_causes(report: Report) -> list[_RootCause]:
    found: dict[tuple[str, str, object], list[Member]] = {}
    for result, finding in ranked(report.results):
        if finding.verdict in (Verdict.WRONG, Verdict.LOSSY):
            op = _forward_op(result.op)
            note = next((each for each in NOTES if each.covers(result.backend, op, result.dtype, finding)), None)
            family = Cause(finding.sign).family if finding.sign in set(Cause) else finding.sign
            # A narrow sum is one fault, whether it ends in inf or in lost digits. Other lossy results are not wrong.
            is_apart = finding.verdict is Verdict.LOSSY and family is not Cause.ACCUMULATOR
            key = (note.ops[0], note.reason) if note else (op, Verdict.LOSSY if is_apart else family)
            found.setdefault((result.backend, *key), []).append((result, finding))
    causes, numbers = [], Counter[str]()
    for (backend, op, kind), members in found.items():
        members.sort(key=_lead)
        note = next((each for each in NOTES if each.reason == kind), None)
        section = _Section.INTENDED if note and note.is_intended else _section(*members[0])
        # The dtypes and quantities that are listed must hold for the section.
        shown = tuple(each for each in members if each[1].extreme == members[0][1].extreme)
        numbers[name := quote(f"{backend}-{op}".lower())] += 1
        causes.append(_RootCause(section, Facts.of(FindingGroup(shown)), note, f"{name}-{numbers[name]}"))
    return causes


def _lead(member: Member) -> tuple[object, ...]:
    """A sort key for the finding that stands for a root cause: by its section, and then by the mildest onset."""
    result, finding = member
    onset = abs(math.log2(onset_of(finding) or 1))
    return list(_Section).index(_section(result, finding)), "_backward" in result.op, round(onset)


def _place(cause: _RootCause) -> tuple[float, str]:
    """The largest loss of signal comes first, and all else goes by the op's name."""
    return -(cause.facts.finding.error or 0), cause.facts.group.result.op.lstrip("_")


def _row(cause: _RootCause, snippets: str) -> dict[str, str]:
    facts, finding = cause.facts, cause.facts.finding
    ops = dict.fromkeys(result.op for result, _ in facts.group.members)
    row = {"backend": escaped(cause.backend), "op": ", ".join(map(code, ops))}
    if cause.section is _Section.EXTREME:
        result = facts.group.result
        return row | {"onset": escaped(onset_words(finding)), "in": f"{result.dtype} {quantity_words(result.quantity)}"}
    if cause.section is _Section.INTENDED and cause.note:
        return row | {"reason": cause.note.reason, "witness": cause.witness}
    if cause.section is _Section.LOSSY:
        row["size"] = escaped(facts.size)
    title = f"[{escaped(facts.title)}]({snippets}#{cause.anchor})" if cause.has_snippet else escaped(facts.title)
    title += f": {escaped(onset_words(finding))}" if onset_of(finding) else ""
    title += f". {cause.note.reason}" if cause.note else ""
    return row | {"cause": title, "witness": cause.witness, "in": escaped(facts.seen_in)}


def _imprecise(report: Report) -> Iterator[str]:
    ops: dict[tuple[str, str], set[str]] = {}
    for facts in map(Facts.of, report.causes):
        if facts.finding.verdict is Verdict.IMPRECISE and not facts.finding.extreme:
            key = facts.group.result.backend, facts.title.partition(" (only ")[0]
            ops.setdefault(key, set()).add(_forward_op(facts.group.result.op))
    if ops:
        yield "## Imprecise"
        yield "On ordinary inputs these lose relative accuracy, by an error that is small beside a typical result."
        rows = ([*map(escaped, key), ", ".join(map(code, sorted(ops[key])))] for key in sorted(ops))
        yield table(["backend", "cause", "ops"], rows)


def _conventions(landmarks: Sequence[LandmarkResult], backends: Sequence[str]) -> Iterator[str]:
    points: dict[tuple[str, str, str], dict[str, LandmarkResult]] = {}
    for each in lead_landmarks(landmarks):
        is_forward = each.op not in OPS or not OPS[each.op].overloads[0].backward
        if each.open and is_forward and mode_of(each.quantity) is not Mode.HESS:
            points.setdefault((each.op, each.quantity, each.at), {})[each.backend] = each
    finite: list[list[str]] = []
    others: list[list[str]] = []
    for (op, quantity, at), seen in points.items():
        first, *rest = seen.values()
        differ = any(first.differs(other.observed) for other in rest)
        cells = [brief(seen[name].observed + 0.0) if name in seen else "" for name in backends]
        row = [code(op), code(quantity), code(at), *(f"**{x}**" if differ and x else x for x in cells)]
        if "nan" in at or "inf" in at:
            others += [row] if differ else []
        # A point that is open only by an overflow or a rounding is no convention to port.
        elif differ or (quantity != Mode.VALUE and math.isfinite(first.observed) and not re.search(r"\de-?\d", at)):
            finite.append(row)
    headers = ["op", "quantity", "at", *map(escaped, backends)]
    if finite:
        yield "## Conventions at kinks"
        yield "Mathematics leaves these open, and a port changes those in bold. `--like` holds you to one backend's."
        yield table(headers, finite)
    if others:
        yield "## Conventions at NaN and infinite inputs"
        yield "Only those in which the backends differ."
        yield table(headers, others)


def _flags(report: Report) -> str:
    """The flags under which `compare` checks as little as the `report` did."""
    dtypes = list(dict.fromkeys(result.dtype for result in report.results))
    order = "--order 1 " if report.environment.get("order") == 1 else ""
    return order + ("" if set(dtypes) == set(STANDARD) else f"--dtype {','.join(dtypes)} ")
