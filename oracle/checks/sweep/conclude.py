"""From a sweep's tallies to its results and their profiles."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from oracle.checks.sweep.context import SweepContext
from oracle.checks.sweep.distribution import EDGES, NOWHERE, Distribution
from oracle.checks.sweep.grading import MISSED, UNSETTLED
from oracle.checks.sweep.ordinals import overlap
from oracle.checks.sweep.plan import size
from oracle.checks.sweep.replay import points_in, replay_faults, replay_miss
from oracle.checks.sweep.shard import ShardResult
from oracle.expect.confirm import mpmath_results
from oracle.expect.verdict import GRADES, WRONG, Verdict, worst
from oracle.report.results import Finding, Result
from oracle.report.sweep import ERRATIC, Bin, Binade, Profile, Stretch, Worst
from oracle.run.job import results_of
from oracle.spec.dtypes import Array
from oracle.spec.quantity import Quantity

#: How many of each quantity's worst points mpmath confirms.
_CONFIRMED = 5
_ELUSIVE = "seen in the sweep but not when repeated, so it depends on the other elements or on chance"


def conclude(context: SweepContext, shard_result: ShardResult) -> Iterator[tuple[Result, Profile]]:
    sweep_plan = context.sweep_plan
    distributions = {
        quantity: shard_result.distributions[quantity.name]
        for quantity in context.quantities
        if quantity.name in shard_result.distributions
    }
    elusive = replay_faults(context, distributions) if distributions else set()
    repeated = [replay_miss(context, miss) for miss in shard_result.misses]
    filed = {result.quantity: result for result in results_of(sweep_plan.job, context.tally, context.template)}
    for quantity in context.wanted:
        result, profile = filed[quantity.name], Profile(sweep_plan.swept, sweep_plan.patterns)
        if distribution := distributions.get(quantity):
            confirmed, distribution = _confirmed(context, quantity, distribution)
            histogram = tuple(map(Bin, EDGES.tolist(), distribution.histogram.tolist()))
            profile = replace(profile, histogram=histogram, worst=confirmed)
            profile = replace(
                profile, binades=tuple(_binades(context, distribution)), ranges=_ranges(context, distribution)
            )
            findings = tuple(_counted(each, result, distribution, quantity in elusive) for each in result.findings)
            gaps = {**result.uncovered, **_gaps(context, distribution, shard_result, all(repeated))}
            result = _tallied(replace(result, findings=findings, uncovered=gaps), distribution)
        yield result, profile


def _tallied(result: Result, distribution: Distribution) -> Result:
    counts = distribution.counts.tolist()
    graded = dict(zip(GRADES, counts, strict=False))
    # A wrong point that no finding stands for must not pass either.
    unexplained = counts[WRONG] * all(each.verdict is not Verdict.WRONG for each in result.findings)
    return replace(
        result,
        verdict=worst([*(grade for grade in GRADES if graded[grade]), *(each.verdict for each in result.findings)]),
        points=sum(graded.values()),
        max_ulp=float(distribution.worst["ulps"].max(initial=0)),
        counts={str(grade): count for grade, count in graded.items()},
        unsettled=counts[UNSETTLED] + unexplained + counts[MISSED] * (ERRATIC in result.uncovered),
    )


def _counted(finding: Finding, result: Result, distribution: Distribution, elusive: bool) -> Finding:
    """The judge saw a few points of each cause. The only cause of a verdict has all of that verdict's."""
    if sum(each.verdict is finding.verdict for each in result.findings) == 1:
        finding = replace(finding, points=int(distribution.counts[finding.verdict.rank]) or finding.points)
    if elusive and finding.verdict.rank == distribution.faulty["rank"].max():
        finding = replace(finding, cause=f"{finding.cause}; {_ELUSIVE}")
    return finding


def _gaps(
    context: SweepContext, distribution: Distribution, shard_result: ShardResult, repeated: bool
) -> dict[str, str]:
    """Every pattern that was asked for and got no grade."""
    sweep_plan, counts = context.sweep_plan, distribution.counts
    blocks = list(sweep_plan.blocks())
    valid, limited = sum(map(size, blocks)), sum(size(context.within_limits(block)) for block in blocks)
    rest = (
        "not run after a crash"
        if shard_result.crashed
        else f"whose distance from {context.overload.main.relative_to} overflows"
    )
    gaps = {
        "outside the op's domain": sweep_plan.patterns - valid,
        "outside the declared range": valid - limited,
        rest: limited - counts.sum(),
        "in calls that failed": counts[MISSED],
    }
    found = {f"inputs {which}": f"{count:,} of {sweep_plan.patterns:,}" for which, count in gaps.items() if count}
    return found if repeated else {**found, ERRATIC: "never passed"}


def _confirmed(
    context: SweepContext, quantity: Quantity, distribution: Distribution
) -> tuple[tuple[Worst, ...], Distribution]:
    """The worst points, and the tally with mpmath's errors at them."""
    records, dtype = distribution.worst.copy(), context.ordinals.dtype
    graded = np.flatnonzero(records["ulps"] >= 0)
    largest = graded[np.argsort(-records["ulps"][graded], kind="stable")]
    # An ill-conditioned point can be accurate with more ULPs than a wrong one, so both kinds of worst are taken.
    gravest = largest[np.argsort(-records["rank"][largest], kind="stable")]
    index = np.array([*dict.fromkeys([*gravest[: _CONFIRMED - 1], *largest])][:_CONFIRMED], int)
    if not len(index):
        return (), distribution
    exact = mpmath_results(context.units(points_in(context, records[index]))[0], [quantity])[quantity].astype(float)
    ulps = np.abs(records["observed"][index] - exact) / dtype.ulp(np.nan_to_num(exact))
    records["ulps"][index] = np.where(np.isfinite(ulps), ulps, records["ulps"][index])
    found = (
        Worst(_place(context, each), value, float(each["observed"]), float(each["ulps"]), GRADES[each["rank"]])
        for each, value in zip(records[index], exact.tolist(), strict=True)
    )
    return tuple(found), replace(distribution, worst=records)


def _place(context: SweepContext, record: Array) -> dict[str, float]:
    return dict(
        zip(context.sweep_plan.swept, context.ordinals.values(points_in(context, record)).tolist(), strict=True)
    )


def _binades(context: SweepContext, distribution: Distribution) -> Iterator[Binade]:
    ordinals, records = context.ordinals, distribution.worst[distribution.worst["rank"] < UNSETTLED]
    records = records[np.lexsort((-records["ulps"], records["binade"]))]
    if not len(records):
        return
    starts = np.unique(records["binade"], return_index=True)[1]
    spans = [overlap(ordinals.binade(each), ordinals.numbers) for each in records["first"][starts].tolist()]
    places = ordinals.values(points_in(context, records[starts])).T.tolist()
    for (low, high), points, rank, ulps, place in zip(
        ordinals.values([(span[0], span[-1]) for span in spans]).tolist(),
        np.add.reduceat(records["count"], starts).tolist(),
        np.maximum.reduceat(records["rank"], starts).tolist(),
        np.maximum(records["ulps"][starts], 0).tolist(),
        places,
        strict=True,
    ):
        yield Binade(low, high, points, GRADES[rank], ulps, dict(zip(context.sweep_plan.swept, place, strict=True)))


def _ranges(context: SweepContext, distribution: Distribution) -> dict[str, tuple[Stretch, ...]]:
    found: dict[str, tuple[Stretch, ...]] = {}
    rows = size(context.sweep_plan.asked[1:])
    for rank, count, low, high in distribution.runs.tolist():
        if low == NOWHERE:
            alone = np.count_nonzero(distribution.runs["low"] == NOWHERE) == 1
            stretch = Stretch(np.nan, np.nan, count, bool(alone))
        else:
            start, end = context.ordinals.values([low, high]).tolist()
            stretch = Stretch(start, end, count, count == (high - low + 1) * rows)
        verdict = str(GRADES[rank] if rank < UNSETTLED else Verdict.UNCOVERED)
        found[verdict] = (*found.get(verdict, ()), stretch)
    return found
