"""From a survey's tallies to its results and their profiles."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from oracle.dtypes import Array
from oracle.exact.confirm import mpmath_results
from oracle.probe import Probe
from oracle.report import worst
from oracle.results import Finding, Result
from oracle.sweeping.bench import Bench
from oracle.sweeping.grading import MISSED, UNSETTLED
from oracle.sweeping.ordinals import overlap
from oracle.sweeping.profile import ERRATIC, Bin, Binade, Profile, Stretch, Worst
from oracle.sweeping.replay import points_in, replay_faults, replay_miss
from oracle.sweeping.shard import Harvest
from oracle.sweeping.survey import size
from oracle.sweeping.tally import EDGES, NOWHERE, Tally
from oracle.verdict import GRADES, WRONG, Verdict

#: How many of each quantity's worst points mpmath confirms.
_CONFIRMED = 5
_ELUSIVE = "seen in the sweep but not when repeated, so it depends on the other elements or on chance"


def conclude(bench: Bench, harvest: Harvest) -> Iterator[tuple[Result, Profile]]:
    survey = bench.survey
    tallies = {probe: harvest.tallies[probe.quantity] for probe in bench.probes if probe.quantity in harvest.tallies}
    elusive = replay_faults(bench, tallies) if tallies else set()
    repeated = [replay_miss(bench, miss) for miss in harvest.misses]
    filed = {result.quantity: result for result in bench.ledger.results(bench.template, survey.job.strict)}
    for probe in bench.wanted:
        result, profile = filed[probe.quantity], Profile(survey.swept, survey.patterns)
        if tally := tallies.get(probe):
            confirmed, tally = _confirmed(bench, probe, tally)
            histogram = tuple(map(Bin, EDGES.tolist(), tally.histogram.tolist()))
            profile = replace(profile, histogram=histogram, worst=confirmed)
            profile = replace(profile, binades=tuple(_binades(bench, tally)), ranges=_ranges(bench, tally))
            findings = tuple(_counted(each, result, tally, probe in elusive) for each in result.findings)
            gaps = {**result.uncovered, **_gaps(bench, tally, harvest, all(repeated))}
            result = _tallied(replace(result, findings=findings, uncovered=gaps), tally)
        yield result, profile


def _tallied(result: Result, tally: Tally) -> Result:
    counts = tally.counts.tolist()
    graded = dict(zip(GRADES, counts, strict=False))
    # A wrong point that no finding stands for must not pass either.
    unexplained = counts[WRONG] * all(each.verdict is not Verdict.WRONG for each in result.findings)
    return replace(
        result,
        verdict=worst([*(grade for grade in GRADES if graded[grade]), *(each.verdict for each in result.findings)]),
        points=sum(graded.values()),
        max_ulp=float(tally.worst["ulps"].max(initial=0)),
        counts={str(grade): count for grade, count in graded.items()},
        unsettled=counts[UNSETTLED] + unexplained + counts[MISSED] * (ERRATIC in result.uncovered),
    )


def _counted(finding: Finding, result: Result, tally: Tally, elusive: bool) -> Finding:
    """The judge saw a few points of each cause. The only cause of a verdict has all of that verdict's."""
    if sum(each.verdict is finding.verdict for each in result.findings) == 1:
        finding = replace(finding, points=int(tally.counts[finding.verdict.rank]) or finding.points)
    if elusive and finding.verdict.rank == tally.faulty["rank"].max():
        finding = replace(finding, cause=f"{finding.cause}; {_ELUSIVE}")
    return finding


def _gaps(bench: Bench, tally: Tally, harvest: Harvest, repeated: bool) -> dict[str, str]:
    """Every pattern that was asked for and got no grade."""
    survey, counts = bench.survey, tally.counts
    blocks = list(survey.blocks())
    valid, limited = sum(map(size, blocks)), sum(size(bench.within_limits(block)) for block in blocks)
    rest = "not run after a crash" if harvest.crashed else f"whose distance from {bench.form.main.less} overflows"
    gaps = {
        "outside the op's domain": survey.patterns - valid,
        "outside the declared range": valid - limited,
        rest: limited - counts.sum(),
        "in calls that failed": counts[MISSED],
    }
    found = {f"inputs {which}": f"{count:,} of {survey.patterns:,}" for which, count in gaps.items() if count}
    return found if repeated else {**found, ERRATIC: "never passed"}


def _confirmed(bench: Bench, probe: Probe, tally: Tally) -> tuple[tuple[Worst, ...], Tally]:
    """The worst points, and the tally with mpmath's errors at them."""
    records, dtype = tally.worst.copy(), bench.ordinals.dtype
    graded = np.flatnonzero(records["ulps"] >= 0)
    largest = graded[np.argsort(-records["ulps"][graded], kind="stable")]
    # An ill-conditioned point can be accurate with more ULPs than a wrong one, so both kinds of worst are taken.
    gravest = largest[np.argsort(-records["rank"][largest], kind="stable")]
    index = np.array([*dict.fromkeys([*gravest[: _CONFIRMED - 1], *largest])][:_CONFIRMED], int)
    if not len(index):
        return (), tally
    exact = mpmath_results(bench.units(points_in(bench, records[index]))[0], [probe])[probe].astype(float)
    ulps = np.abs(records["observed"][index] - exact) / dtype.ulp(np.nan_to_num(exact))
    records["ulps"][index] = np.where(np.isfinite(ulps), ulps, records["ulps"][index])
    found = (
        Worst(_place(bench, each), value, float(each["observed"]), float(each["ulps"]), GRADES[each["rank"]])
        for each, value in zip(records[index], exact.tolist(), strict=True)
    )
    return tuple(found), replace(tally, worst=records)


def _place(bench: Bench, record: Array) -> dict[str, float]:
    return dict(zip(bench.survey.swept, bench.ordinals.values(points_in(bench, record)).tolist(), strict=True))


def _binades(bench: Bench, tally: Tally) -> Iterator[Binade]:
    ordinals, records = bench.ordinals, tally.worst[tally.worst["rank"] < UNSETTLED]
    records = records[np.lexsort((-records["ulps"], records["binade"]))]
    if not len(records):
        return
    starts = np.unique(records["binade"], return_index=True)[1]
    spans = [overlap(ordinals.binade(each), ordinals.numbers) for each in records["first"][starts].tolist()]
    places = ordinals.values(points_in(bench, records[starts])).T.tolist()
    for (low, high), points, rank, ulps, place in zip(
        ordinals.values([(span[0], span[-1]) for span in spans]).tolist(),
        np.add.reduceat(records["count"], starts).tolist(),
        np.maximum.reduceat(records["rank"], starts).tolist(),
        np.maximum(records["ulps"][starts], 0).tolist(),
        places,
        strict=True,
    ):
        yield Binade(low, high, points, GRADES[rank], ulps, dict(zip(bench.survey.swept, place, strict=True)))


def _ranges(bench: Bench, tally: Tally) -> dict[str, tuple[Stretch, ...]]:
    found: dict[str, tuple[Stretch, ...]] = {}
    rows = size(bench.survey.asked[1:])
    for rank, count, low, high in tally.runs.tolist():
        if low == NOWHERE:
            alone = np.count_nonzero(tally.runs["low"] == NOWHERE) == 1
            stretch = Stretch(np.nan, np.nan, count, bool(alone))
        else:
            start, end = bench.ordinals.values([low, high]).tolist()
            stretch = Stretch(start, end, count, count == (high - low + 1) * rows)
        verdict = str(GRADES[rank] if rank < UNSETTLED else Verdict.UNCOVERED)
        found[verdict] = (*found.get(verdict, ()), stretch)
    return found
