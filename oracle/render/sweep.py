"""A sweep in the terminal."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from rich.console import Group, RenderableType
from rich.text import Text

from oracle.expect.verdict import Verdict
from oracle.render.console import STYLES, grid, plain, wrapped
from oracle.render.facts import Facts, facts_of
from oracle.render.outcome import gap_sentences
from oracle.render.report import closing, describe, headline, in_detail, more_line
from oracle.report.results import Result
from oracle.report.sweep import Binade, Profile, Stretch, Sweep
from oracle.report.wording import quantity_words, subject_of
from oracle.spec.literals import brief

Columns: TypeAlias = Sequence[tuple[Result, Profile]]

_RANGES, _BINADES, _CAUSES = 3, 3, 3


def render(sweep: Sweep, *, verbose: bool = False) -> Group:
    """The `sweep`'s outcome, findings and tables. If `verbose`, with every range, binade and snippet."""
    report, facts = sweep.report, sweep_facts(sweep)
    parts: list[RenderableType] = [*headline(sweep.exit_code, report, facts)]
    parts += [line for sentence in worst_sentences(sweep) for line in wrapped(sentence)]
    parts += [Text("")] if facts else []
    for each in facts if verbose else facts[:_CAUSES]:
        parts += in_detail(each, report) if verbose else describe(each, report)
    parts += [Text(""), *tables(sweep, verbose=verbose).renderables]
    return Group(*parts, *([] if verbose else [more_line(facts[_CAUSES:])]), *closing(facts))


def sweep_facts(sweep: Sweep) -> list[Facts]:
    """The facts of each cause in the `sweep`.

    The judge looks again at only a sample of the faulty points. The only cause of a verdict is counted over all of
    them, and so it gets their whole range too.
    """
    results = []
    for result, profile in zip(sweep.results, sweep.profiles, strict=True):
        findings = list(result.findings)
        for at, finding in enumerate(findings):
            stretches = [each for each in profile.ranges.get(finding.verdict, ()) if not math.isnan(each.low)]
            if stretches and sum(each.verdict is finding.verdict for each in findings) == 1:
                findings[at] = replace(finding, ranges=tuple((each.low, each.high) for each in stretches))
        results.append(replace(result, findings=tuple(findings)))
    return facts_of(replace(sweep.report, results=tuple(results)))


def worst_sentences(sweep: Sweep) -> list[str]:
    """The worst point of the whole `sweep` in a sentence, if it has any point."""
    pairs = zip(sweep.results, sweep.profiles, strict=True)
    if not (points := [(result, point) for result, profile in pairs for point in profile.worst]):
        return []
    result, point = max(points, key=lambda pair: (pair[1].verdict.severity, pair[1].ulps))
    at = " ".join(f"{name}={brief(value, result.dtype)}" for name, value in point.args.items())
    where = f"{result.dtype} {quantity_words(result.quantity)} at {at}"
    observed, exact = brief(point.observed, result.dtype), brief(point.exact, digits=9)
    size = f"{brief(point.ulps, digits=3)} ULPs"
    return [f"Worst point of {subject_of(result)}: the {where} is {observed}, exact {exact} ({size})."]


def tables(sweep: Sweep, *, verbose: bool = False) -> Group:
    """For each backend and dtype of the `sweep`, its histogram, ranges and worst binades, or all if `verbose`."""
    parts: list[RenderableType] = []
    pins = " ".join(f"{name}={value}" for name, value in sweep.report.environment.get("set", {}).items())
    pairs = zip(sweep.results, sweep.profiles, strict=True)
    for _, group in itertools.groupby(pairs, lambda pair: (pair[0].backend, pair[0].dtype)):
        columns = list(group)
        parts.append(_heading(*columns[0], pins))
        if graded := [each for each in columns if each[0].points]:
            parts += [_summary(graded), *_ranges(graded, verbose), *_binades(graded, verbose)]
        gaps = gap_sentences([result for result, _ in columns])
        parts += [*(plain(sentence, "dim") for sentence in gaps), Text("")]
    return Group(*parts)


def _heading(result: Result, profile: Profile, pins: str) -> Text:
    noun = "pairs" if len(profile.swept) > 1 else "inputs"
    return Text.assemble(
        plain(f"{result.op} {pins}".strip(), "bold"),
        plain(f" on {subject_of(result)} ({result.runs_on}): {result.points:,} {result.dtype} {noun}"),
    )


def _summary(columns: Columns) -> RenderableType:
    """The verdicts, and the histogram without its empty bins."""
    table = grid("", *(quantity_words(result.quantity) for result, _ in columns), right=range(1, len(columns) + 1))
    table.add_row("verdict", *(Text(str(result.verdict), STYLES[result.verdict]) for result, _ in columns))
    table.add_row("worst ULPs", *(brief(result.max_ulp, digits=3) for result, _ in columns))
    below = 0.0
    for bins in zip(*(profile.histogram for _, profile in columns), strict=True):
        edge = bins[0].ulps
        if any(each.points for each in bins):
            label = f"up to {edge:,g} ULPs" if edge < 1e5 else f"up to {edge:,.0f} ULPs"
            table.add_row(label if math.isfinite(edge) else f"over {below:,.0f} ULPs", *(f"{x.points:,}" for x in bins))
        below = edge
    if any(conventions := [result.counts[Verdict.CONVENTION] for result, _ in columns]):
        table.add_row("conventions", *(f"{count:,}" for count in conventions))
    return table


def _interval(part: Stretch | Binade, result: Result) -> str:
    low, high = (brief(end, result.dtype) for end in (part.low, part.high))
    return low if low == high else f"[{low}, {high}]"


def _hulls(stretches: Sequence[Stretch]) -> Iterator[Stretch]:
    """One for each sign, and one for NaN."""
    for _, group in itertools.groupby(stretches, lambda each: (each.low < 0, math.isnan(each.low))):
        first, *rest = group
        yield replace(first, high=rest[-1].high, solid=False) if rest else first


def _ranges(columns: Columns, verbose: bool) -> Iterator[RenderableType]:
    table = grid("", "", "inputs", "where", right=[2])
    for result, profile in columns:
        for verdict, stretches in profile.ranges.items():
            if verbose or verdict != Verdict.ACCURATE:
                shown = stretches if verbose or len(stretches) <= _RANGES else _hulls(stretches)
                where = ", ".join(("" if each.solid else "some of ") + _interval(each, result) for each in shown)
                count = f"{sum(each.points for each in stretches):,}"
                table.add_row(
                    plain(quantity_words(result.quantity)), Text(verdict, STYLES[Verdict(verdict)]), count, plain(where)
                )
    if table.rows:
        yield from (Text(""), table)


def _binades(columns: Columns, verbose: bool) -> Iterator[RenderableType]:
    table = grid("", "binade" if verbose else "worst binades", "ULPs", "at", right=[2])
    for result, profile in columns:
        worst = sorted((each for each in profile.binades if each.max_ulp), key=lambda each: -each.max_ulp)
        for each in profile.binades if verbose else worst[:_BINADES]:
            ulps = Text(brief(each.max_ulp, digits=3), STYLES[each.verdict])
            at = ", ".join(brief(value, result.dtype) for value in each.at.values())
            span = f"[{brief(each.low, digits=3)}, {brief(each.high, digits=3)}]"
            table.add_row(plain(quantity_words(result.quantity)), plain(span), ulps, plain(at))
    if table.rows:
        yield from (Text(""), table)
