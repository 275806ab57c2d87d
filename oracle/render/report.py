"""A comparison on one screen."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.segment import Segment
from rich.text import Text

from oracle.expect.verdict import Verdict, worst
from oracle.render.console import STYLES, grid, plain
from oracle.report.report import FindingGroup, Report
from oracle.report.results import LandmarkResult, Result, witness
from oracle.spec.literals import brief

_WORDS = dict(zip(Verdict, ("ok", "conv", "imprec", "LOSSY", "WRONG", "-"), strict=True))
_LEGEND = "ok accurate · conv convention · imprec imprecise · - not checked"
_LANDMARKS, _DISAGREEMENTS, _CAUSES = 4, 2, 3


def _unique(items: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(items))


def render(report: Report, *, verbose: bool = False) -> Group:
    ops = _unique(result.op for result in report.results)
    parts: list[RenderableType] = []
    if len(ops) == 1 or verbose:
        for op in ops:
            own = Report(
                tuple(x for x in report.results if x.op == op), tuple(x for x in report.landmark_results if x.op == op)
            )
            parts += [_heading(own), *_verdicts(own.results), plain(_LEGEND, "dim"), *_landmarks(own, verbose)]
            parts += [*_disagreements(own, verbose), *_left_out(own.results, verbose)]
    else:
        parts += [_overview(report), plain(_LEGEND, "dim")]
    causes = report.causes
    shown = causes if verbose else causes[: max(_CAUSES, sum(each.finding.fails for each in causes) * (len(ops) > 1))]
    parts += [Text("")] * bool(shown)
    for cause in shown:
        parts += describe(cause, with_op=len(ops) > 1, with_snippet=verbose)
    return Group(*parts, Text(""), _closing(report, len(causes) - len(shown), verbose))


def _heading(report: Report) -> Text:
    counts = []
    for backend in _unique(result.backend for result in report.results):
        own = [each for each in report.results if each.backend == backend and each.points]
        if own:
            points = sum(each.points for each in own if each.quantity == "value")
            counts.append(f"{backend} ({own[0].runs_on}) {points:,}")
    return Text.assemble(plain(report.results[0].op, "bold"), plain(f"  points: {', '.join(counts) or 'none'}"))


def _cell(verdict: Verdict, width: int = 0) -> Text:
    return Text(_WORDS[verdict].ljust(width), STYLES[verdict])


def _verdicts(results: Sequence[Result]) -> Iterator[RenderableType]:
    """A row per quantity and a column per dtype, for two backends at a time."""
    found = {(each.backend, each.dtype, each.quantity): each for each in results}
    backends, dtypes = _unique(each.backend for each in results if each.points), _unique(x.dtype for x in results)
    for start in range(0, len(backends), 2):
        columns = [(backend, dtype) for backend in backends[start : start + 2] for dtype in dtypes]
        names = "".join(f"{backend:{8 * len(dtypes)}}" for backend in backends[start : start + 2])
        width = max(10, *(len(each.quantity) for each in results)) + 1
        yield plain(" " * width + names.rstrip(), "bold")
        yield plain(" " * width + "".join(f"{x.replace('float', 'f'):8}" for _, x in columns).rstrip(), "bold")
        for quantity in _unique(each.quantity for each in results):
            cells = [_cell(found[*column, quantity].verdict, 8) for column in columns]
            yield Text.assemble(plain(f"{quantity:{width}}"), *cells)
        values = [found[*column, "value"] for column in columns]
        ulps = "".join(f"{brief(each.max_ulp, digits=2) if each.points else '-':8}" for each in values)
        yield plain(f"{'value ULPs':{width}}{ulps}", "dim")


def _overview(report: Report) -> RenderableType:
    backends = _unique(result.backend for result in report.results)
    table = grid("", *(f"{backend}\n{kind}" for backend in backends for kind in ("value", "derivs")))
    cells: dict[str, dict[tuple[str, bool], list[Verdict]]] = {}
    for each in report.results:
        cells.setdefault(each.op, {}).setdefault((each.backend, each.quantity != "value"), []).append(each.verdict)
    for op, row in cells.items():
        table.add_row(plain(op), *(_cell(worst(row.get((x, kind), ()))) for x in backends for kind in (False, True)))
    return table


def lead_landmarks(landmark_results: Sequence[LandmarkResult]) -> list[LandmarkResult]:
    dtypes = _unique(landmark_result.dtype for landmark_result in landmark_results)
    return [
        landmark_result
        for landmark_result in landmark_results
        if landmark_result.dtype == ("float32" if "float32" in dtypes else dtypes[0])
    ]


def _landmarks(report: Report, verbose: bool) -> Iterator[RenderableType]:
    if not (landmark_results := lead_landmarks(report.landmark_results)):
        return
    quantities = [
        each
        for each in _unique(landmark_result.quantity for landmark_result in landmark_results)
        if not each.startswith("hess")
    ]
    backends = _unique(landmark_result.backend for landmark_result in landmark_results)
    found = {
        (landmark_result.at, landmark_result.quantity, landmark_result.backend): landmark_result
        for landmark_result in landmark_results
    }
    names = [pair.partition("=")[0] for pair in landmark_results[0].at.split()]
    headers = [f"{each.partition(':')[0] * (x == 'exact')}\n{x}" for each in quantities for x in ("exact", *backends)]
    table = grid(f"{landmark_results[0].dtype} at\n{', '.join(names)}", *headers, right=range(1, len(headers) + 1))
    table.padding = (0, 0, 0, 1)
    for at in _unique(landmark_result.at for landmark_result in landmark_results)[: None if verbose else _LANDMARKS]:
        cells = [plain(", ".join(pair.partition("=")[2] for pair in at.split()))]
        for quantity in quantities:
            row = [found.get((at, quantity, backend)) for backend in backends]
            known = next((each for each in row if each), None)
            cells.append(Text("-" if known is None else "open" if known.open else brief(known.exact, digits=3)))
            cells += [Text(brief(x.observed, digits=3), STYLES[x.verdict]) if x else Text("-") for x in row]
        table.add_row(*cells)
    yield Text("")
    yield table


def _disagreements(report: Report, verbose: bool) -> Iterator[RenderableType]:
    if len(_unique(landmark_result.backend for landmark_result in report.landmark_results)) < 2:
        return
    groups = list(
        Report(
            (), tuple(report.landmark_results if verbose else lead_landmarks(report.landmark_results))
        ).disagreements()
    )
    groups.sort(key=lambda group: (-worst(each.verdict for each in group).rank, group[0].quantity != "value"))
    shown = groups[: None if verbose else _DISAGREEMENTS]
    yield Text("")
    yield Text(f"The backends disagree on {len(groups)} landmark results{':' if groups else '.'}", "bold")
    for group in shown:
        results = ", ".join(f"{each.backend} {brief(each.observed, digits=3)}" for each in group)
        yield plain(f"  {group[0].dtype} {group[0].quantity} at {group[0].at}: {results}")


def _left_out(results: Sequence[Result], verbose: bool) -> Iterator[RenderableType]:
    for backend in _unique(result.backend for result in results):
        own = [result for result in results if result.backend == backend]
        gaps: dict[str, str] = {}
        for result in own:
            for what, why in result.uncovered.items():
                gaps.setdefault(str(result.dtype) if what == "this dtype" else what, why)
        if gaps and not any(result.points for result in own):
            yield plain(f"Not checked: {next(iter(gaps.values()))}.", "dim")
        elif gaps:
            by_reason: dict[str, list[str]] = {}
            for what, why in gaps.items():
                by_reason.setdefault("not offered" if why == f"takes no {what}" else why, []).append(what)
            cut = None if verbose else 72
            texts = [f"{', '.join(whats)} ({why[:cut]}{'…' * (why[:cut] != why)})" for why, whats in by_reason.items()]
            yield plain(f"Not checked on {backend}: {'; '.join(texts)}.", "dim")


def describe(cause: FindingGroup, *, with_op: bool = False, with_snippet: bool = False) -> Iterator[RenderableType]:
    result, finding = cause.result, cause.finding
    label = (
        _WORDS[finding.verdict]
        if finding.fails and finding.verdict in (Verdict.WRONG, Verdict.LOSSY)
        else str(finding.verdict)
    )
    who = f"{result.op} on " * with_op + result.backend + " (shared)" * finding.shared
    who += " (fails)" * (finding.fails and label != _WORDS[finding.verdict])
    who += " (extreme)" if finding.extreme else ""
    yield Text.assemble((label, STYLES[finding.verdict]), plain(f" {who}: ", "bold"), plain(finding.cause))
    yield Padding(plain(witness(result, finding)), (0, 0, 0, 2))
    if len(cause.members) > 1:
        kinds = (
            cause.quantities if len(cause.quantities) < 4 else _unique(x.partition(":")[0] for x in cause.quantities)
        )
        dtypes = "every dtype" if len(cause.dtypes) == 4 else ", ".join(cause.dtypes)
        yield Padding(plain(f"in {', '.join(kinds)}; {dtypes}", "dim"), (0, 0, 0, 2))
    if finding.fails and finding.remedy:
        yield Padding(plain(f"try: {finding.remedy}"), (0, 0, 0, 2))
    if finding.fails and finding.settled_by:
        yield Padding(plain(f"if it is meant so: {' '.join(finding.settled_by)}"), (0, 0, 0, 2))
    if with_snippet:
        # Never wrapped, so that it can be copied.
        yield _Verbatim(f"\n{finding.repro}")


class _Verbatim:
    def __init__(self, text: str) -> None:
        self._text = plain(text).plain

    def __rich_console__(self, *_: object) -> Iterator[Any]:
        yield Segment(self._text + "\n")


def _closing(report: Report, hidden: int, verbose: bool) -> Text:
    failing = sum(cause.finding.fails for cause in report.causes)
    word, style = [("PASSED", "bold green"), ("FAILED", "bold red"), ("NOT CHECKED", "bold red")][report.exit_code]
    notes = [f"{failing} failing cause{'s' * (failing != 1)}."] * bool(failing) + [f"{hidden} more not shown."] * bool(
        hidden
    )
    if report.causes and not verbose:
        notes.append("-v adds snippets.")
    return Text.assemble((word, style), " ", " ".join(notes))
