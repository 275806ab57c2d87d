"""Fit the cases of `compare` into a time, by what the implementation's calls are measured to cost.

A slow implementation gets every kind of case, at a smaller size. A quick one is never affected.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from oracle.cases.plan import FIRST_ORDER, Plan
from oracle.cases.scaling import FEWEST_UNITS, scaled_down
from oracle.judge.calls import call
from oracle.judge.judge import Judge
from oracle.spec import guard
from oracle.spec.case import Case, Regime, Variant
from oracle.spec.observation import Adapter, Cost, Reading
from oracle.spec.quantity import VALUE

#: What a report says was not checked, where cases were scaled down.
FULL_SIZES = "full sizes"
#: For one op and one dtype of a user's function, if no budget is given. Measured by a clock, the cost of a call varies
#: with the machine's load, so that budget is far above what any ordinary function needs.
_USUAL_SECONDS, _INTERPRETED_SECONDS = 120.0, 25.0
#: A probe grows until it takes this long, which is well above the noise of a clock.
_TELLING_SECONDS = 0.02
_PROBES = (1 << 5, 1 << 8, 1 << 11, 1 << 14)
#: About how many passes over the widest rows the cases make, and the share of the budget that those may take.
_WIDE_PASSES, _WIDE_SHARE = 64, 0.2
#: The share of the budget that one candidate for a witness may take.
_WITNESS_SHARE = 0.1
#: The workloads of a function are timed at their size over this, and are never made smaller.
_MOST_DIVIDED = 256
_NARROWEST, _WIDEST = 33, 1 << 18


@dataclass(frozen=True)
class Prices:
    """The seconds that one forward or backward pass takes: for the call, for each row, and for each element."""

    call: float = 0
    row: float = 0
    element: float = 0


def usual_seconds(adapter: Adapter) -> float | None:
    """The budget of a user's function in one dtype. None if it compiles, since measuring would cost compilations."""
    if adapter.cost is not Cost.NOTHING:
        return None
    return _INTERPRETED_SECONDS if adapter.is_interpreted else _USUAL_SECONDS


class Budget:
    """The time that the calls of one overload in one dtype may take."""

    def __init__(self, judge: Judge, seconds: float | None) -> None:
        """Measures the `judge`'s implementation, unless `seconds` is None, which leaves every case whole."""
        self._judge, self._seconds, self._spare = judge, seconds or math.inf, 0.0
        self._prices = _measured(judge) if seconds else Prices()
        self._largest: list[tuple[int, int]] = []
        self._dropped, self._divisor = 0, 1
        self._rows = WeakKeyDictionary[Case, float]()
        is_priced = self._prices.element and judge.scope.overload.main.core
        affordable = _WIDE_SHARE * self._seconds / _WIDE_PASSES / self._prices.element if is_priced else 0
        #: The widest row that it affords, one past a power of two. 0 if it affords every row.
        self.widest = max(_NARROWEST, (1 << int(math.log2(affordable + 1))) + 1) if 0 < affordable < _WIDEST else 0

    def fit(self, cases: Iterable[Case], share: float) -> Iterable[Case]:
        """The `cases`, made to fit this `share` of the time and whatever earlier cases have left over."""
        if self._prices == Prices():
            return cases
        whole = [case for case in cases if self._judge.grader.adapter.supports(case)]
        seconds = share * self._seconds + self._spare
        kept = self._affordable(whole, seconds)
        costs = [(self._cost(case, FEWEST_UNITS), self._cost(case, case.count)) for case in kept]
        # The most expensive cases all come down to one cost, and the cheap ones stay whole.
        cap = _largest(lambda cap: sum(min(max(cap, least), most) for least, most in costs) <= seconds, seconds)
        # A call that is known to be slow must not run into the limit for one that hangs.
        cap = min(cap, guard.watch.timeout / 2) if guard.watch else cap
        fitted = [self._within(case, cap) for case in kept]
        self._spare = max(0, seconds - sum(self._cost(case, case.count) for case in fitted))
        self._largest += [(a.count, b.count) for a, b in zip(kept, fitted, strict=True) if a is not b]
        self._dropped += len(whole) - len(kept)
        return fitted

    def fit_whole(self, workloads: Callable[[int], Iterable[Case]], share: float) -> Iterable[Case]:
        """As `fit`, for calls that have no units to drop. `workloads` draws them at their size over a divisor."""
        probes = (
            [case for case in workloads(_MOST_DIVIDED) if case.regime is not Regime.GIVEN] if self._prices.call else []
        )
        probe, seconds = _probed(self._judge, probes[:1])
        if probe is None:
            return self.fit(workloads(1), share)
        per_element, allowed = max(0, seconds - self._prices.call) / probe.size, share * self._seconds + self._spare

        def cost(case: Case) -> float:
            return self._passes(case) * case.size * per_element

        excess = sum(map(cost, probes)) * _MOST_DIVIDED / allowed
        self._divisor = min(1 << math.ceil(math.log2(max(excess, 1))), _MOST_DIVIDED)
        cases = list(workloads(self._divisor))
        kept = [case for case in cases if case.regime is not Regime.GIVEN or cost(case) <= allowed]
        self._dropped += len(cases) - len(kept)
        return self.fit(kept, share)

    def affords(self, case: Case, times: int, share: float) -> bool:
        """Whether so many `times` the cost of the `case` fits this `share` of the time. If not, it is dropped."""
        fits = times * self._cost(case, case.count) <= share * self._seconds
        self._dropped += not fits
        return fits

    def allows_witness(self, case: Case) -> bool:
        """Whether the search for a witness may try the `case`, which it may have made larger than any planned one."""
        return self._cost(case, case.count) <= max(_WITNESS_SHARE * self._seconds, self._cost(case, FEWEST_UNITS))

    def report(self) -> None:
        """Record what was scaled down."""
        parts = []
        if self._largest:
            before, after = (max(counts) for counts in zip(*self._largest, strict=True))
            noun = "rows" if self._judge.scope.overload.main.core else "elements"
            parts.append(f"{len(self._largest)} cases cut to {after:,} {noun} or fewer, from up to {before:,}")
        if self._divisor > 1:
            parts.append(f"training batches cut to 1/{self._divisor} of their size")
        if self.widest:
            parts.append(f"rows cut to a width of {self.widest:,}")
        if self._dropped:
            parts.append(f"{self._dropped} cases dropped")
        if parts:
            self._judge.leave_out(FULL_SIZES, f"too slow for --budget: {', '.join(parts)}")

    def _cost(self, case: Case, count: int) -> float:
        """Of the `case` with at most `count` units."""
        prices, count = self._prices, min(count, case.count)
        calls = -(-count // case.piece) if case.piece else 1
        per_unit = prices.row * self._rows_per_unit(case) + prices.element * case.units.width
        return self._passes(case) * (calls * prices.call + count * per_unit)

    def _passes(self, case: Case) -> int:
        """Each derivative makes a forward pass of its own, and one more pass for each order."""
        passes = sum(1 + each.mode.order for each in self._judge.quantities(case))
        return passes * {Variant.REPEATED: 2, Variant.AMONG_OTHERS: 2}.get(case.variant, 1)

    def _rows_per_unit(self, case: Case) -> float:
        """Kernels take even a pointwise op row by row, in the shape that the declared limits give the `case`."""
        if case.overload.main.core:
            return 1
        if case not in self._rows:
            batch = (self._judge.scope.fit(case) or case).batch
            self._rows[case] = 1 / max(batch[-1], 1) if len(batch) > 1 else 0
        return self._rows[case]

    def _within(self, case: Case, seconds: float) -> Case:
        if self._cost(case, case.count) <= seconds:
            return case
        return scaled_down(case, int(_largest(lambda count: self._cost(case, int(count)) <= seconds, case.count)))

    def _affordable(self, cases: Sequence[Case], seconds: float) -> list[Case]:
        """If even the smallest sizes take too long: the first case of each kind, and as many others as fit."""
        least = [self._cost(case, FEWEST_UNITS) for case in cases]
        firsts = set({_kind(case): at for at, case in reversed(list(enumerate(cases)))}.values())
        left = seconds - sum(least[at] for at in firsts)
        others = [at for at in np.random.default_rng(0).permutation(len(cases)).tolist() if at not in firsts]
        totals = np.cumsum([least[at] for at in others])
        chosen = firsts | {at for at, total in zip(others, totals, strict=True) if total <= left}
        return [cases[at] for at in sorted(chosen)]


def _kind(case: Case) -> object:
    reduction = case.overload.reduction(case.options)
    return case.variant, case.regime, case.settings, reduction, len(case.batch), not case.size, case.units.width > 8


def _largest(holds: Callable[[float], bool], limit: float) -> float:
    """The largest number up to the `limit` for which `holds` is true, by bisection. 0 if there is none."""
    low, high = 0.0, float(limit)
    for _ in range(32):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return high if holds(high) else low


def _measured(judge: Judge) -> Prices:
    """From the smallest call, one of many rows, and one of a long row."""
    plan, overload = Plan(judge.scope), judge.scope.overload
    if overload.whole:
        # Its sizes are its own, so `fit` can cut only the number of its calls.
        return Prices(_probed(judge, [plan.plain()])[1])

    def probe(rows: int, width: int) -> Case:
        batch = overload.batch(rows) if overload.main.core else (rows, width) if rows > 1 else overload.batch(width)
        units = plan.sampler("prices", width=width).units(2)
        return plan.case(units.take(np.arange(math.prod(batch)) % 2), batch)

    small, base = _probed(judge, [probe(1, 3)])
    if small is None:
        return Prices()
    has_rows = overload.ranks.stop > 1 if overload.main.core else 2 in overload.ranks
    step = plan.scope.limits.width or plan.scope.limits.multiple
    tall, for_tall = _probed(judge, (probe(rows, max(3, step)) for rows in _PROBES if has_rows), base)
    wide, for_wide = _probed(judge, (probe(1, width) for width in _PROBES if width <= overload.widest), base)
    element = max(0, for_wide - base) / (wide.size - small.size) if wide and wide.size > small.size else 0
    row = 0.0
    if tall and (rows := tall.count if overload.main.core else math.prod(tall.batch[:-1])) > 1:
        row = max(0, for_tall - base - (tall.size - small.size) * element) / (rows - 1)
    return Prices(max(0, base - row), row, element)


def _probed(judge: Judge, cases: Iterable[Case], base: float = 0) -> tuple[Case | None, float]:
    """The first of the growing `cases` that takes clearly longer than `base` seconds, or the last; and its time."""
    last: tuple[Case | None, float] = (None, 0)
    for case in filter(None, map(judge.scope.fit, cases)):
        if (seconds := _seconds_a_pass(judge, case)) is None:
            break
        last = case, seconds
        if seconds > _TELLING_SECONDS + 2 * base:
            break
    return last


def _seconds_a_pass(judge: Judge, case: Case) -> float | None:
    """The quickest of a few tries, since the first may compile and any may be interrupted. None if the call fails."""
    adapter, case = judge.grader.adapter, replace(case, modes=FIRST_ORDER, frozen=Plan(judge.scope).untrained)
    quantities, times = judge.quantities(case), list[float]()
    while len(times) < 2 or (len(times) < 4 and _TELLING_SECONDS / 20 < min(times) < 10 * _TELLING_SECONDS):
        started = adapter.clock()
        if not isinstance(call(adapter, case, quantities).results[VALUE], Reading):
            return None
        times.append(adapter.clock() - started)
        if times[1:] == times[:1]:
            break
    return min(times) / sum(1 + each.mode.order for each in quantities)
