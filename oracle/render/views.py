"""Reports as tables of text, for the HTML page, the notebook and the overview plot."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Group
from rich.table import Table as RichTable
from rich.text import Text

from oracle.expect.verdict import Verdict, worst
from oracle.render.console import STYLES
from oracle.render.facts import Facts
from oracle.render.grids import lead_landmarks
from oracle.report.ranking import mode_of
from oracle.report.report import Report
from oracle.report.results import LandmarkResult, Result
from oracle.report.wording import MODE_WORDS, quantity_words, subject_of
from oracle.spec.literals import brief

#: Each verdict has a symbol, so that none is told by its colour alone.
SYMBOLS = dict(zip(Verdict, "✓◇△▽✗–", strict=True))
_VERDICT_BY_STYLE = {style: verdict for verdict, style in STYLES.items() if verdict is not Verdict.UNCOVERED}


@dataclass(frozen=True)
class Cell:
    """One cell of a table. A verdict gives it a colour and a symbol."""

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
    """A table of text, which knows nothing of how it is drawn."""

    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Overview:
    """For each op, the worst verdict on each backend's value and on its derivatives."""

    #: Each backend with "value" and then with "derivs".
    columns: list[tuple[str, str]]
    rows: dict[str, list[Verdict]]

    @classmethod
    def of(cls, report: Report) -> "Overview":
        """The overview of the `report`."""
        names = {result.backend: subject_of(result) for result in report.results}
        columns = [(backend, kind) for backend in names for kind in ("value", "derivs")]
        rows: dict[str, list[Verdict]] = {}
        for result in report.results:
            row = rows.setdefault(result.op, [Verdict.UNCOVERED] * len(columns))
            at = columns.index((result.backend, "value" if result.quantity == "value" else "derivs"))
            row[at] = worst([row[at], result.verdict])
        return cls([(names[backend], kind) for backend, kind in columns], rows)


def _runs(results: Iterable[Result]) -> list[Column]:
    names = {(result.backend, str(result.dtype)): subject_of(result) for result in results}
    return [Column(f"{name}\n{dtype}", backend, dtype) for (backend, dtype), name in names.items()]


def _grouped(results: Sequence[Result], by: str) -> Iterator[tuple[str, list[list[Result]]]]:
    """For each op or quantity, the results of each run."""
    found: dict[str, dict[tuple[str, str], list[Result]]] = {}
    for result in results:
        found.setdefault(getattr(result, by), {}).setdefault((result.backend, result.dtype), []).append(result)
    runs = _runs(results)
    return ((name, [row.get((run.backend, run.dtype), []) for run in runs]) for name, row in found.items())


class VerdictTables:
    """Tables in which each verdict says whether its finding fails, and on a page also leads to that finding."""

    def __init__(self, facts: Sequence[Facts], *, linked: bool) -> None:
        self._facts, self._linked = facts, linked
        #: For a result and a verdict, the number of the first finding that has them.
        self._numbers: dict[tuple[str, ...], int] = {}
        for number, each in enumerate(facts):
            for result, finding in each.group.members:
                self._numbers.setdefault(self._key(result, finding.verdict), number)

    @staticmethod
    def _key(result: Result, verdict: Verdict) -> tuple[str, ...]:
        return result.op, result.backend, result.dtype, result.quantity, verdict

    def _cell(self, results: Sequence[Result], fallback: str = "", note: str = "") -> Cell:
        verdict = worst(result.verdict for result in results)
        keys = (self._key(result, verdict) for result in results)
        number = min((self._numbers[key] for key in keys if key in self._numbers), default=None)
        link = fallback if number is None else f"finding-{number + 1}-{results[0].dtype}"
        if number is not None and (self._facts[number].fails or verdict in (Verdict.WRONG, Verdict.LOSSY)):
            note = ", ".join(filter(None, [self._facts[number].standing, note]))
        return Cell(str(verdict), verdict, note, link if self._linked else "")

    def by_op(self, report: Report) -> Table:
        """The worst verdict of each op of the `report` in each run."""
        rows = [
            [Cell(op, link=f"op-{at}" if self._linked else ""), *(self._cell(run, f"op-{at}") for run in runs)]
            for at, (op, runs) in enumerate(_grouped(report.results, "op"))
        ]
        return Table([Column("op"), *_runs(report.results)], rows)

    def by_quantity(self, report: Report) -> Table:
        """One op's verdicts in its `report`, each with how many points have it, and the value's largest error."""
        groups = dict(_grouped(report.results, "quantity"))
        rows = [
            [Cell(quantity_words(quantity)), *(self._cell(run, note=_share(run)) for run in runs)]
            for quantity, runs in groups.items()
        ]
        errors = [[brief(float(x.max_ulp), digits=3) for x in run if x.points] for run in groups.get("value", ())]
        if any(errors):
            rows.append([Cell("value's worst error in ULPs"), *(Cell(", ".join(each)) for each in errors)])
        return Table([Column("quantity"), *_runs(report.results)], rows)


def _share(results: Sequence[Result]) -> str:
    verdict = worst(result.verdict for result in results)
    count, points = sum(x.counts.get(verdict, 0) for x in results), sum(x.points for x in results)
    return f"{count:,} of {points:,}" if count else ""


def landmarks_table(report: Report) -> Table | None:
    """One op's results at its landmarks and tails, in float32 if the `report` has that."""
    if not (landmarks := lead_landmarks(report.landmark_results)):
        return None
    names = {each.backend: subject_of(each) for each in report.results}
    found = {(each.at, each.quantity, each.backend): each for each in landmarks}
    places, quantities, backends = (list(dict.fromkeys(keys)) for keys in zip(*found, strict=True))
    columns = [Column(f"{landmarks[0].dtype} at")]
    for quantity in quantities:
        columns += [Column(f"{MODE_WORDS[mode_of(quantity)]}\nexact"), *(Column(names.get(x, x), x) for x in backends)]
    rows = [
        [Cell(at), *(cell for q in quantities for cell in _beside([found.get((at, q, each)) for each in backends]))]
        for at in places
    ]
    return Table(columns, rows)


def _beside(landmarks: Sequence[LandmarkResult | None]) -> Iterator[Cell]:
    """The exact result at one landmark, and then each backend's."""
    known = next(filter(None, landmarks), None)
    yield Cell("" if known is None else "open" if known.open else brief(known.exact))
    for each in landmarks:
        is_marked = each and each.verdict is not Verdict.ACCURATE
        yield Cell(brief(each.observed), each.verdict if is_marked else None) if each else Cell("")


def blocks_of(view: Group) -> Iterator[Table | str]:
    """The tables and lines of a terminal's view, so that a page need not lay them out again."""
    for part in view.renderables:
        if isinstance(part, RichTable):
            rows = zip(*(map(_cell, column.cells) for column in part.columns), strict=True)
            yield Table([Column(str(column.header)) for column in part.columns], list(rows))
        elif isinstance(part, Text) and part.plain:
            yield part.plain


def _cell(content: object) -> Cell:
    return Cell(str(content), _VERDICT_BY_STYLE.get(str(content.style)) if isinstance(content, Text) else None)
