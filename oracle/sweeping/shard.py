"""Sweep one shard: call, grade and tally each of its blocks."""

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from oracle.observation import Cost, Failure, Why
from oracle.sweeping.bench import Bench
from oracle.sweeping.calls import Results
from oracle.sweeping.grading import MISSED, Marks, Sheet
from oracle.sweeping.survey import Block, Points, halves, points_of, size
from oracle.sweeping.tally import Tally, merged, tally_of
from oracle.units import Units

#: How many calls a shard may spend on telling the inputs that raise from those around them.
_RETRIES = {Cost.NOTHING: 256, Cost.JIT: 64, Cost.BUILD: 0}


@dataclass(frozen=True)
class Miss:
    """A call that returned nothing to grade."""

    block: Block
    crashed: bool
    finite: bool


@dataclass(frozen=True)
class Harvest:
    """By quantity."""

    tallies: Mapping[str, Tally]
    #: The smallest of each kind.
    misses: Sequence[Miss] = ()

    @property
    def crashed(self) -> bool:
        return any(miss.crashed for miss in self.misses)


def gathered(harvests: Sequence[Harvest]) -> Harvest:
    quantities = dict.fromkeys(quantity for each in harvests for quantity in each.tallies)
    tallies = {key: merged([each.tallies[key] for each in harvests if key in each.tallies]) for key in quantities}
    misses: dict[object, Miss] = {}
    for miss in sorted((miss for each in harvests for miss in each.misses), key=lambda miss: size(miss.block)):
        misses.setdefault((miss.crashed, miss.finite), miss)
    return Harvest(tallies, tuple(misses.values()))


def sweep_blocks(bench: Bench, blocks: Sequence[Block]) -> Harvest:
    # Once glibc has freed a buffer this large, it keeps smaller ones instead of faulting in new pages for each block.
    np.empty(31 << 20, np.uint8)
    return gathered(list(_Reaper(bench).harvests(blocks))) if bench.probes else Harvest({})


class _Reaper:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._retries = _RETRIES[bench.caller.adapter.cost]

    def harvests(self, blocks: Sequence[Block]) -> Iterator[Harvest]:
        for block in map(self._bench.within_limits, blocks):
            for harvest in self._block(block) if size(block) else ():
                yield harvest
                if harvest.crashed:
                    return

    def _block(self, block: Block) -> Iterator[Harvest]:
        """A call that fails is halved. Halves whose other half passed go first: the faulty inputs end in them."""
        waiting: list[tuple[tuple[bool, int, int], Harvest]] = []
        order, tried = itertools.count(), [self._attempt(block)]
        while True:
            failed = [each for each in tried if each.misses]
            yield from (each for each in tried if not each.misses)
            for each in failed:
                (miss,) = each.misses
                if miss.crashed or not miss.finite or size(miss.block) == 1:
                    yield each
                else:
                    heapq.heappush(waiting, ((len(failed) > 1, -size(miss.block), next(order)), each))
            if not waiting or self._retries < 2:
                break
            self._retries -= 2
            parent = heapq.heappop(waiting)[1]
            tried = [self._attempt(half) for half in halves(parent.misses[0].block)]
            if not any(each.misses for each in tried):
                # It is the length that fails, which is a fault all the same.
                yield Harvest({}, parent.misses)
        yield from (each for _, each in waiting)

    def _attempt(self, block: Block) -> Harvest:
        bench = self._bench
        points = bench.representable(points_of(block))
        if not len(points[0]):
            return Harvest({})
        units, bits = bench.units(points)
        observed = bench.caller(units, bits)
        if isinstance(observed, Failure):
            return self._missed(block, points, units, observed)
        return self._tallied(points, observed, bench.grader(units, observed))

    def _missed(self, block: Block, points: Points, units: Units, failure: Failure) -> Harvest:
        nothing = np.full(len(units), -1.0)
        marks = Marks(nothing, np.full(len(units), MISSED, np.int8))
        probes = self._bench.probes
        harvest = self._tallied(points, dict.fromkeys(probes, nothing), dict.fromkeys(probes, marks))
        finite = all(np.isfinite(array[0]) for array in units.reals.values())
        return Harvest(harvest.tallies, [Miss(block, failure.why is Why.CRASHED, finite)])

    def _tallied(self, points: Points, observed: Results, sheet: Sheet) -> Harvest:
        ordinals = self._bench.ordinals
        return Harvest({probe.quantity: tally_of(points, observed[probe], sheet[probe], ordinals) for probe in sheet})
