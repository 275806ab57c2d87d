"""Where mathematics leaves the answer open: whether an implementation agrees with another, and with itself."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oracle.cases.scope import Scope
from oracle.expect.expectations import Expectations, arrange
from oracle.expect.verdict import CONVENTION
from oracle.judge.calls import call
from oracle.judge.graded import Graded
from oracle.spec.case import Case
from oracle.spec.dtypes import Array
from oracle.spec.observation import Adapter, Reading
from oracle.spec.quantity import Quantity
from oracle.spec.units import per_unit

#: Tensor lengths that take a kernel's scalar tail, and its vector body.
SHORT, LONG = 3, 64


def covers(like: Adapter, case: Case) -> bool:
    """Whether the `like` backend can make the `case`'s call."""
    offer = like.offer
    pinned = all(case.options.get(name, value) == value for name, value in offer.pins.items())
    return pinned and case.settings <= offer.accepts | set(offer.pins) and like.supports(case)


def hold_against(graded: Graded, theirs: Graded, like: Adapter) -> None:
    """Enter in `graded` which of its faults the `like` backend has too in `theirs`, and where their
    conventions differ.
    """
    graded.shared_defects = frozenset(graded.defects) & frozenset(theirs.defects)
    case, ours, other = graded.case, graded.numbers, theirs.numbers
    if ours is None or other is None:
        return
    # Two results that are each within a few roundings of one number can be twice that apart.
    graded.other, same = other.observed, ours.same_as(other.observed, margin=2)
    graded.shared = per_unit(same | (ours.grades <= CONVENTION), np.logical_and, True)
    defensible = np.maximum(ours.grades, other.grades) == CONVENTION
    with np.errstate(all="ignore"):
        near = np.abs(ours.observed - other.observed) <= ours.expected.imprecise_tolerance
    graded.unlike = per_unit(defensible & ~same & ~near, np.logical_or, False)
    if graded.unlike.any() and graded.by_unit and len(case.units) and not case.overload.whole:
        # A convention that the other backend does not keep itself cannot be required.
        rows = np.flatnonzero(graded.unlike)
        first, place = case.units.take(rows).distinct()
        distinct = case.with_units(case.units.take(rows[first]))
        for wavering in position_dependence(like, graded.scope, distinct, [graded.quantity]).values():
            graded.unlike[rows] = ~wavering.differs[place]


@dataclass(frozen=True)
class Wavering:
    """Which units get one convention in a short tensor and another in a long one, and the results in each."""

    differs: Array
    in_short: Array
    in_long: Array


def spread_out(scope: Scope, case: Case) -> tuple[Case, Case] | None:
    """The `case`'s units in short tensors and in one long one, or None if the `scope` allows no such calls."""
    if case.overload.reduction(case.options) != "none" or case.overload.ranks.stop == 1:
        return None
    index = np.arange(len(case.units))
    short = Case.of(case.units.take(np.repeat(index, SHORT)), case.dtype, modes=case.modes, piece=SHORT)
    long = Case.of(case.units.take(np.repeat(index, LONG)), case.dtype, modes=case.modes)
    return None if scope.excess(short.pieces()[0]) or scope.excess(long) else (short, long)


def position_dependence(
    adapter: Adapter, scope: Scope, case: Case, quantities: Sequence[Quantity]
) -> dict[Quantity, Wavering]:
    """For each of the `quantities` that can be tried at two lengths, how the `adapter` wavers on the `case`'s units."""
    if (calls := spread_out(scope, case)) is None:
        return {}
    (short, long), found, expectations = calls, {}, Expectations(case)
    results = [call(adapter, each, quantities).results for each in calls]
    for quantity in quantities:
        a, b = (each.get(quantity) for each in results)
        if not (isinstance(a, Reading) and isinstance(b, Reading) and long.separable(quantity)):
            continue
        if (a.values.shape, b.values.shape) == (short.shape(quantity), long.shape(quantity)):
            first, second = arrange(short, quantity, a.values)[::SHORT], arrange(long, quantity, b.values)[::LONG]
            expected = expectations[quantity]
            with np.errstate(all="ignore"):
                near = np.abs(first - second) <= expected.imprecise_tolerance
            same = near | (first == second) | (np.isnan(first) & np.isnan(second))
            differs = per_unit(~same & (expected.open_radius > 0), np.logical_or, False)
            found[quantity] = Wavering(differs, first, second)
    return found
