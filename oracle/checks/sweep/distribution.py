"""A summary of one quantity over any number of points, in bounded space."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oracle.checks.sweep.grading import MISSED, Marks
from oracle.checks.sweep.ordinals import Ordinals
from oracle.checks.sweep.plan import Patterns
from oracle.expect.verdict import ACCURATE, IMPRECISE, WRONG
from oracle.spec.dtypes import Array

#: The histogram's bins end at these errors in ULPs, each included. The last holds NaN and inf for a finite result too.
EDGES = np.array([0.5, 1, 2, 4, 8, 16, 2**6, 2**8, 2**12, 2**16, 2**24, np.inf])
#: The most ranges that are kept of one grade.
MOST_RUNS = 32
#: The ordinal of every NaN in a run: so far off that no range reaches across to it.
NOWHERE = 1 << 40

#: The worst of some points that share their rank and their first tensor's binade, and how many they are.
POINT = np.dtype(
    [
        ("binade", "i8"),
        ("rank", "i8"),
        ("count", "i8"),
        ("first", "i8"),
        ("second", "i8"),
        ("observed", "f8"),
        ("ulps", "f8"),
    ]
)
#: So many points of a rank have their first tensor's ordinal from `low` to `high`.
RUN = np.dtype([("rank", "i8"), ("count", "i8"), ("low", "i8"), ("high", "i8")])


@dataclass(frozen=True)
class Distribution:
    histogram: Array
    worst: Array
    runs: Array

    @property
    def counts(self) -> Array:
        """By rank."""
        counts = np.zeros(MISSED + 1, np.int64)
        np.add.at(counts, self.runs["rank"], self.runs["count"])
        return counts

    @property
    def faulty(self) -> Array:
        return np.asarray(self.worst[np.isin(self.worst["rank"], (IMPRECISE, WRONG))])


def distribution_of(points: Patterns, observed: Array, marks: Marks, ordinals: Ordinals) -> Distribution:
    fraction_bits = ordinals.fraction_bits
    first, ulps, count = points[0], marks.ulps, len(marks.ulps)
    in_line = len(points) == 1 and int(first[-1]) - int(first[0]) == count - 1
    is_number = int(first[0]) in ordinals.numbers
    if marks.ranks is None and in_line and is_number and first[0] >> fraction_bits == first[-1] >> fraction_bits:
        # Nearly every float32 block: one stretch, which takes no pass to find. argmax would copy a read-only array.
        spot, span = np.argmax(ulps == ulps.max()), range(first[0], int(first[-1]) + 1)
        return accurate_stretch(span, _above(ulps, float(ulps[spot])), span[spot], observed[spot], ulps[spot], ordinals)
    every = np.zeros(count, np.int8) if marks.ranks is None else marks.ranks
    changes = (np.diff(first) != 1) | (np.diff(first >> fraction_bits) != 0) | (np.diff(every) != 0)
    starts = np.r_[0, np.flatnonzero(changes) + 1]
    ranks = every[starts]
    highest = np.flatnonzero(ulps == np.repeat(np.maximum.reduceat(ulps, starts), np.diff(np.r_[starts, count])))
    spots = highest[np.searchsorted(highest, starts)]
    stops = np.append(starts[1:], count)
    worst = (
        first[spots] >> fraction_bits,
        ranks,
        stops - starts,
        first[spots],
        points[-1][spots],
        observed[spots],
        ulps[spots],
    )
    runs = _records(RUN, ranks, stops - starts, first[starts], first[stops - 1])
    histogram = -np.diff([np.count_nonzero(ulps >= 0), *_above(ulps, float(ulps[spots].max()))])
    distribution = Distribution(histogram, _records(POINT, *worst), runs)
    if not is_number:
        runs["low"] = runs["high"] = NOWHERE
        distribution = Distribution(distribution.histogram, distribution.worst[:0], runs)
    return distribution if len(starts) == 1 else merged([distribution])


def accurate_stretch(
    span: range, above: Array, worst: int, observed: float, ulps: float, ordinals: Ordinals
) -> Distribution:
    """Of a `span` of accurate points in one binade, of which so many are `above` each edge of the histogram.

    The ordinal `worst` has the largest error, `ulps`, and the result `observed`.
    """
    point = (span[0] >> ordinals.fraction_bits, ACCURATE, len(span), worst, worst, observed, ulps)
    run = (ACCURATE, len(span), span[0], span[-1])
    return Distribution(-np.diff([len(span), *above]), np.array([point], POINT), np.array([run], RUN))


def merged(distributions: Sequence[Distribution]) -> Distribution:
    """The result depends on how the tallies are grouped, so they always come by block and then by shard."""
    worst = np.concatenate([np.empty(0, POINT), *(each.worst for each in distributions)])
    runs = np.concatenate([np.empty(0, RUN), *(each.runs for each in distributions)])
    histogram = sum((each.histogram for each in distributions), np.zeros(len(EDGES), np.int64))
    joined = [_joined(runs[runs["rank"] == rank]) for rank in np.unique(runs["rank"])]
    return Distribution(histogram, _worst_of_each_kind(worst), np.concatenate([runs[:0], *joined]))


def _records(dtype: np.dtype[np.void], *columns: Array) -> Array:
    records = np.empty(len(columns[0]), dtype)
    for name, column in zip(dtype.names or (), columns, strict=True):
        records[name] = column
    return records


def _above(ulps: Array, largest: float) -> Array:
    """How many errors are above each edge. A comparison for each bin in use is far quicker than a search for each
    point.
    """
    return np.array([np.count_nonzero(ulps > edge) if largest > edge else 0 for edge in EDGES.tolist()])


def _worst_of_each_kind(points: Array) -> Array:
    if not len(points):
        return points
    points = points[np.lexsort((-points["ulps"], points["rank"], points["binade"]))]
    starts = np.r_[0, np.flatnonzero((np.diff(points["binade"]) != 0) | (np.diff(points["rank"]) != 0)) + 1]
    kept = points[starts]
    kept["count"] = np.add.reduceat(points["count"], starts)
    return np.asarray(kept)


def _joined(runs: Array) -> Array:
    """Runs of one rank, joined where they touch, and across the narrowest gaps if there are still too many."""
    runs = runs[np.argsort(runs["low"], kind="stable")]
    gaps = runs["low"][1:] - np.maximum.accumulate(runs["high"])[:-1]
    widest = np.sort(np.argsort(-gaps, kind="stable")[: MOST_RUNS - 1])
    starts = np.r_[0, widest[gaps[widest] > 1] + 1]
    kept = runs[starts]
    kept["count"], kept["high"] = np.add.reduceat(runs["count"], starts), np.maximum.reduceat(runs["high"], starts)
    return np.asarray(kept)
