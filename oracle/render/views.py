"""Reports as tables of text, for the HTML page, the notebook and the overview plot."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Group
from rich.table import Table as RichTable
from rich.text import Text

from oracle.expect.verdict import Verdict, worst
from oracle.render.console import STYLES
from oracle.report.report import Report
from oracle.report.results import LandmarkResult, Result
from oracle.spec.literals import brief

#: So that no verdict rests on its colour.
SYMBOLS = dict(zip(Verdict, "✓◇△▽✗–", strict=True))
_VERDICT_BY_STYLE = {style: verdict for verdict, style in STYLES.items() if verdict is not Verdict.UNCOVERED}


@dataclass(frozen=True)
class Cell:
    text: str
    verdict: Verdict | None = None
    note: str = ""
    #: The place on the page that it leads to.
    link: str = ""


@dataclass(frozen=True)
class Column:
    """The page's filters hide it by its backend and its dtype."""

    text: str
    backend: str = ""
    dtype: str = ""


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Overview:
    #: Each backend with "value" and then with "derivs".
    columns: list[tuple[str, str]]
    rows: dict[str, list[Verdict]]

    @classmethod
    def of(cls, report: Report) -> "Overview":
        backends = dict.fromkeys(result.backend for result in report.results)
        columns = [(backend, kind) for backend in backends for kind in ("value", "derivs")]
        rows: dict[str, list[Verdict]] = {}
        for result in report.results:
            row = rows.setdefault(result.op, [Verdict.UNCOVERED] * len(columns))
            at = columns.index((result.backend, "value" if result.quantity == "value" else "derivs"))
            row[at] = worst([row[at], result.verdict])
        return cls(columns, rows)


def _runs(results: Iterable[Result]) -> list[Column]:
    pairs = dict.fromkeys((result.backend, str(result.dtype)) for result in results)
    return [Column(f"{backend}\n{dtype}", backend, dtype) for backend, dtype in pairs]


def _grouped(results: Sequence[Result], by: str) -> Iterator[tuple[str, list[list[Result]]]]:
    """For each op or quantity, the results of each run."""
    found: dict[str, dict[tuple[str, str], list[Result]]] = {}
    for result in results:
        found.setdefault(getattr(result, by), {}).setdefault((result.backend, result.dtype), []).append(result)
    runs = _runs(results)
    return ((name, [row.get((run.backend, run.dtype), []) for run in runs]) for name, row in found.items())


def _worst(results: Sequence[Result]) -> Cell:
    verdict = worst(result.verdict for result in results)
    return Cell(str(verdict), verdict)


def ops_table(report: Report, *, linked: bool = False) -> Table:
    """The worst verdict of each op in each run."""
    rows = [
        [Cell(op, link=f"op-{at}" * linked), *map(_worst, runs)]
        for at, (op, runs) in enumerate(_grouped(report.results, "op"))
    ]
    return Table([Column("op"), *_runs(report.results)], rows)


def quantities_table(report: Report) -> Table:
    """One op's verdicts, each with how many points have it, and the largest error of the value."""
    groups = dict(_grouped(report.results, "quantity"))
    rows = [[Cell(quantity), *map(_counted, runs)] for quantity, runs in groups.items()]
    errors = [[brief(float(x.max_ulp), digits=3) for x in run if x.points] for run in groups.get("value", ())]
    if any(errors):
        rows.append([Cell("value's worst ULPs"), *(Cell(", ".join(each)) for each in errors)])
    return Table([Column("quantity"), *_runs(report.results)], rows)


def _counted(results: Sequence[Result]) -> Cell:
    verdict = worst(result.verdict for result in results)
    count, points = sum(x.counts.get(verdict, 0) for x in results), sum(x.points for x in results)
    return Cell(str(verdict), verdict, f"{count:,} of {points:,}" if count else "")


def landmarks_table(report: Report) -> Table | None:
    """One op's results at its landmarks and tails, in float32 if that was run."""
    if not report.landmark_results:
        return None
    dtype = min(
        (landmark_result.dtype for landmark_result in report.landmark_results), key=lambda dtype: dtype != "float32"
    )
    found = {(x.at, x.quantity, x.backend): x for x in report.landmark_results if x.dtype == dtype}
    places, quantities, backends = (list(dict.fromkeys(names)) for names in zip(*found, strict=True))
    columns = [Column(f"{dtype} at")]
    for quantity in quantities:
        columns += [Column(f"{quantity}\nexact"), *(Column(backend, backend) for backend in backends)]
    rows = [
        [Cell(at), *(cell for q in quantities for cell in _beside([found.get((at, q, each)) for each in backends]))]
        for at in places
    ]
    return Table(columns, rows)


def _beside(landmark_results: Sequence[LandmarkResult | None]) -> Iterator[Cell]:
    known = next(filter(None, landmark_results), None)
    yield Cell("" if known is None else "open" if known.open else brief(known.exact))
    for landmark_result in landmark_results:
        marked = (
            landmark_result.verdict if landmark_result and landmark_result.verdict is not Verdict.ACCURATE else None
        )
        yield Cell(brief(landmark_result.observed) if landmark_result else "", marked)


def left_out(report: Report) -> Iterator[str]:
    """What one op's runs did not check, in a line for each backend."""
    gaps: dict[tuple[str, str], dict[str, None]] = {}
    for result in report.results:
        for what, why in result.uncovered.items():
            reason = "not offered" if why == f"takes no {what}" else why
            gaps.setdefault((result.backend, reason), {})[str(result.dtype) if what == "this dtype" else what] = None
    for backend in dict.fromkeys(backend for backend, _ in gaps):
        own = (f"{', '.join(whats)} ({why})" for (name, why), whats in gaps.items() if name == backend)
        yield f"Not checked on {backend}: {'; '.join(own)}."


def blocks_of(view: Group) -> Iterator[Table | str]:
    """The tables and lines of a terminal's view, so that it is laid out once for both."""
    for part in view.renderables:
        if isinstance(part, RichTable):
            rows = zip(*(map(_cell, column.cells) for column in part.columns), strict=True)
            yield Table([Column(str(column.header)) for column in part.columns], list(rows))
        elif isinstance(part, Text) and part.plain:
            yield part.plain


def _cell(content: object) -> Cell:
    return Cell(str(content), _VERDICT_BY_STYLE.get(str(content.style)) if isinstance(content, Text) else None)
