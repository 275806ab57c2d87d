"""Sweep one shard: call, grade and tally each of its blocks."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from oracle.checks.sweep.calls import Results
from oracle.checks.sweep.context import SweepContext
from oracle.checks.sweep.device import DeviceScreen, stays_on_device
from oracle.checks.sweep.distribution import Distribution, distribution_of, merged
from oracle.checks.sweep.grading import MISSED, Marks, Sheet
from oracle.checks.sweep.plan import Block, Patterns, halves, points_of, size
from oracle.judge.bisect import bisected
from oracle.run.garbage import keep_freed_memory
from oracle.spec.observation import Cost, Failure, Why
from oracle.spec.units import Units

#: How many calls a shard may spend on telling the inputs that raise from those around them.
_RETRIES = {Cost.NOTHING: 256, Cost.JIT: 64, Cost.BUILD: 0}


@dataclass(frozen=True)
class Miss:
    """A call that returned nothing to grade."""

    block: Block
    crashed: bool
    finite: bool


@dataclass(frozen=True)
class ShardResult:
    """By quantity."""

    distributions: Mapping[str, Distribution]
    #: The smallest of each kind.
    misses: Sequence[Miss] = ()

    @property
    def crashed(self) -> bool:
        return any(miss.crashed for miss in self.misses)


def gathered(shard_results: Sequence[ShardResult]) -> ShardResult:
    quantities = dict.fromkeys(quantity for each in shard_results for quantity in each.distributions)
    distributions = {
        key: merged([each.distributions[key] for each in shard_results if key in each.distributions])
        for key in quantities
    }
    misses: dict[object, Miss] = {}
    for miss in sorted((miss for each in shard_results for miss in each.misses), key=lambda miss: size(miss.block)):
        misses.setdefault((miss.crashed, miss.finite), miss)
    return ShardResult(distributions, tuple(misses.values()))


def sweep_blocks(context: SweepContext, blocks: Sequence[Block]) -> ShardResult:
    keep_freed_memory()
    return gathered(list(_ShardSweeper(context).shard_results(blocks))) if context.quantities else ShardResult({})


class _ShardSweeper:
    def __init__(self, context: SweepContext) -> None:
        self._context = context
        self._retries = _RETRIES[context.caller.adapter.cost]

    def shard_results(self, blocks: Sequence[Block]) -> Iterator[ShardResult]:
        context = self._context
        device = DeviceScreen(context) if stays_on_device(context) else None
        inside = filter(size, map(context.within_limits, blocks))
        for _, group in itertools.groupby(inside, lambda block: context.ordinals.binade(block[0].start)):
            binade = list(group)
            cleared = device.cleared(binade) if device else {}
            for block in binade:
                for shard_result in [ShardResult(cleared[block])] if block in cleared else self._block(block):
                    yield shard_result
                    if shard_result.crashed:
                        return

    def _block(self, block: Block) -> Iterator[ShardResult]:
        """A call that fails is halved, to reach the inputs around the culprit."""

        def retry(half: Block) -> ShardResult:
            self._retries -= 1
            return self._attempt(half)

        first = self._attempt(block)
        parts = [result for _, result in bisected(block, first, retry, _halves_to_retry, self._retries)]
        yield from parts
        if first.misses and not any(each.misses for each in parts):
            # It is the length that fails, which is a fault all the same.
            yield ShardResult({}, first.misses)

    def _attempt(self, block: Block) -> ShardResult:
        context = self._context
        points = context.representable(points_of(block))
        if not len(points[0]):
            return ShardResult({})
        units, bits = context.units(points)
        observed = context.caller(units, bits)
        if isinstance(observed, Failure):
            return self._missed(block, points, units, observed)
        return self._tallied(points, observed, context.block_grader(units, observed))

    def _missed(self, block: Block, points: Patterns, units: Units, failure: Failure) -> ShardResult:
        nothing = np.full(len(units), -1.0)
        marks = Marks(nothing, np.full(len(units), MISSED, np.int8))
        quantities = self._context.quantities
        shard_result = self._tallied(points, dict.fromkeys(quantities, nothing), dict.fromkeys(quantities, marks))
        finite = all(np.isfinite(array[0]) for array in units.reals.values())
        return ShardResult(shard_result.distributions, [Miss(block, failure.why is Why.CRASHED, finite)])

    def _tallied(self, points: Patterns, observed: Results, sheet: Sheet) -> ShardResult:
        ordinals = self._context.ordinals
        return ShardResult(
            {
                quantity.name: distribution_of(points, observed[quantity], sheet[quantity], ordinals)
                for quantity in sheet
            }
        )


def _halves_to_retry(block: Block, result: ShardResult) -> list[Block]:
    is_worth_it = any(miss.finite and not miss.crashed for miss in result.misses)
    return halves(block) if is_worth_it and size(block) > 1 else []
