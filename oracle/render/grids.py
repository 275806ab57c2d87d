"""The terminal's tables: results at the landmarks, and the grid of verdicts."""

from collections.abc import Collection, Iterator, Sequence

from rich.text import Text

from oracle.expect.verdict import Verdict, worst
from oracle.render.console import STYLES, WIDTH, plain, wrapped
from oracle.report.ranking import mode_of
from oracle.report.report import Report
from oracle.report.results import LandmarkResult, Result
from oracle.report.wording import MODE_WORDS, counted, quantity_words, subject_of
from oracle.spec.dtypes import DType
from oracle.spec.literals import brief

_WORDS = dict(zip(Verdict, ("ok", "conv", "imprec", "LOSSY", "WRONG", "-"), strict=True))
LEGEND = plain("ok accurate · conv convention · imprec imprecise · - not checked", "dim")


def lead_landmarks(landmarks: Sequence[LandmarkResult]) -> list[LandmarkResult]:
    """Those of the `landmarks` that are in float32, or else in the first dtype."""
    lead = min((each.dtype for each in landmarks), key=lambda dtype: dtype != DType.FLOAT32, default=None)
    return [each for each in landmarks if each.dtype == lead]


def _aligned(rows: Sequence[Sequence[Text]], *, left: Collection[int] = (0,)) -> list[Text]:
    """The `rows` as lines, in which no cell is ever broken. Columns align right, but for those in `left`."""
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - cell.cell_len) for cell, width in zip(row, widths, strict=True)]
        cells = [cell + gaps[at] if at in left else Text(gaps[at]) + cell for at, cell in enumerate(row)]
        lines.append(Text("  ").join(cells))
        lines[-1].rstrip()
    return lines


def _fits(lines: Sequence[Text]) -> bool:
    return all(line.cell_len <= WIDTH for line in lines)


def landmark_table(report: Report, most: int | None = None) -> list[Text]:
    """One op's values and gradients at its landmarks, with 0 first, or the `most` telling rows that fit the screen."""
    landmarks = [each for each in lead_landmarks(report.landmark_results) if mode_of(each.quantity).order < 2]
    if not landmarks:
        return []
    places = list(dict.fromkeys(each.at for each in landmarks))
    if most is not None:
        wrong = {each.at for each in landmarks if each.verdict is Verdict.WRONG}
        places = [places[0], *sorted(places[1:], key=lambda at: at not in wrong)][:most]
    quantities = list(dict.fromkeys(each.quantity for each in landmarks))
    names = {each.backend: subject_of(each) for each in report.results}
    whole = _landmark_lines(landmarks, places, quantities, names)
    if _fits(whole):
        return whole
    apart = [_landmark_lines(landmarks, places, [quantity], names) for quantity in quantities]
    return [line for lines in apart if most is None or _fits(lines) for line in lines]


def _landmark_lines(
    landmarks: Sequence[LandmarkResult], places: Sequence[str], quantities: Sequence[str], names: dict[str, str]
) -> list[Text]:
    found = {(each.at, each.quantity, each.backend): each for each in landmarks}
    backends = list(dict.fromkeys(each.backend for each in landmarks))
    arguments = ", ".join(pair.partition("=")[0] for pair in places[0].split())
    upper, lower = [f"{landmarks[0].dtype} at"], [arguments]
    for quantity in quantities:
        upper += [MODE_WORDS[mode_of(quantity)], *("" for _ in backends)]
        lower += ["exact", *(names.get(backend, backend) for backend in backends)]
    rows = [[plain(each, "bold") for each in header] for header in (upper, lower)]
    for at in places:
        rows.append([plain(", ".join(pair.partition("=")[2] for pair in at.split()))])
        for quantity in quantities:
            seen = [found.get((at, quantity, backend)) for backend in backends]
            known = next(filter(None, seen), None)
            rows[-1].append(Text("-" if known is None else "open" if known.open else brief(known.exact, digits=3)))
            rows[-1] += map(_observed, seen)
    return _aligned(rows)


def _observed(landmark: LandmarkResult | None) -> Text:
    if landmark is None:
        return Text("-")
    mark = "✗ " if landmark.verdict is Verdict.WRONG else ""
    return Text(mark + brief(landmark.observed, digits=3), STYLES[landmark.verdict])


def disagreements(report: Report, most: int | None = None) -> list[Text]:
    """Where one op's backends differ from each other. With `most`, only so many of those in the lead dtype."""
    landmarks = report.landmark_results if most is None else lead_landmarks(report.landmark_results)
    if len({each.backend for each in landmarks}) < 2:
        return []
    names = {each.backend: subject_of(each) for each in report.results}
    groups = list(Report((), tuple(landmarks)).disagreements())
    groups.sort(key=lambda group: (-worst(each.verdict for each in group).rank, group[0].quantity != "value"))
    end = ":" if groups[:most] else "."
    lines = [Text(f"The backends disagree on {counted(len(groups), 'landmark result')}{end}")]
    for group in groups[:most]:
        results = ", ".join(f"{names[each.backend]} {brief(each.observed, digits=3)}" for each in group)
        where = f"{group[0].dtype} {quantity_words(group[0].quantity)} at {group[0].at}"
        lines += wrapped(f"{where}: {results}", indent=2, hanging=4)
    return lines


def verdict_grids(results: Sequence[Result]) -> Iterator[Text]:
    """For each backend of one op's `results`, a row for each quantity and a column for each dtype."""
    for backend in dict.fromkeys(each.backend for each in results if each.points):
        own = [each for each in results if each.backend == backend]
        found = {(each.quantity, each.dtype): each for each in own}
        dtypes = list(dict.fromkeys(each.dtype for each in own))
        rows = [[plain(each, "bold") for each in (f"{own[0].op} on {subject_of(own[0])}", *dtypes)]]
        for quantity in dict.fromkeys(each.quantity for each in own):
            verdicts = (found[quantity, dtype].verdict for dtype in dtypes)
            rows.append([plain(quantity_words(quantity)), *(Text(_WORDS[each], STYLES[each]) for each in verdicts)])
        values = [found["value", dtype] for dtype in dtypes]
        ulps = [brief(each.max_ulp, digits=2) if each.points else "-" for each in values]
        rows.append([plain(each, "dim") for each in ("value's worst error in ULPs", *ulps)])
        rows.append([plain(each, "dim") for each in ("points", *(f"{each.points:,}" for each in values))])
        yield from _aligned(rows, left=range(len(dtypes) + 1))
