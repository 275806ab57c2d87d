"""The likely cause of a bad result, read from where it happens and what it looks like."""

from typing import NamedTuple

import numpy as np

from oracle.report.causes import CAUSES, Cause
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import invoke
from oracle.spec.units import Units, per_unit


class Traits(NamedTuple):
    """One entry per unit."""

    non_finite: Array
    imprecise: Array
    #: The error is under a hundredth of the op's scale.
    slight: Array
    #: The op has a true kink there.
    kinked: Array


def magnitudes(units: Units) -> tuple[Array, Array]:
    """The largest finite size among each unit's data, and the smallest natural variable or gap to a bound."""
    largest, smallest = np.zeros(len(units)), np.full(len(units), np.inf)
    for name, array in units.reals.items():
        tensor = units.overload.tensors[name]
        if tensor.continuous and not tensor.factor:
            largest = np.maximum(largest, per_unit(np.where(np.isfinite(array), np.abs(array), 0), np.maximum, 0))
            gap = np.minimum(np.abs(units.natural(name)), np.abs(array - getattr(tensor.domain, "high", np.inf)))
            gap = np.where(np.isin(array, getattr(tensor.domain, "hard", ())), np.inf, gap)
            smallest = np.fmin(smallest, per_unit(gap, np.maximum, 0))
    return largest, smallest


def usual(units: Units) -> Array:
    """The units whose numbers are all of ordinary size."""
    largest, smallest = magnitudes(units)
    return np.asarray((largest <= 8) & (smallest >= 2**-6))


def on_landmark(units: Units, dtype: DType) -> Array:
    """Formulas break at 0 and at ties whether or not the op does, so both count."""
    marks = dtype.round([0, *invoke(units.overload.landmarks, units.options)])
    main = units.natural(units.overload.main.name)
    if units.overload.main.relative_to == "max":
        return per_unit((main == 0).sum(axis=-1) > 1, np.logical_or, False)
    # Where subnormals are flushed, they are 0.
    return per_unit(np.isin(main, marks) | (np.abs(main) < dtype.tiny), np.logical_or, False)


def read_causes(units: Units, dtype: DType, order: int, bad: Array, traits: Traits) -> Array:
    """The index in CAUSES for each unit. Only those of `bad` units mean anything."""
    with np.errstate(all="ignore"):
        largest, smallest = magnitudes(units)
    position, marked = units.position, on_landmark(units, dtype)
    isolated = np.zeros(len(units), bool)
    others = np.flatnonzero(~marked)
    for mark in np.unique(position[bad & marked])[:32]:
        # A landmark is to blame only if the points next to it, on either side, are right.
        here, gaps = marked & (position == mark), position[others] - mark
        sides = [others[side][np.argsort(np.abs(gaps[side]), kind="stable")[:12]] for side in (gaps < 0, gaps > 0)]
        if all(4 * bad[side].mean() <= bad[here].mean() for side in sides if len(side)):
            isolated |= here
    offset = (largest >= 16 * np.maximum(np.abs(position), 1)) & (units.overload.main.relative_to is not None)
    plain = usual(units)
    small = marked | (smallest < 2**-6)
    # A large input is no overflow if it also has the zero that is enough on its own.
    singular = small & ((largest <= 8) | (bad & traits.non_finite & (largest <= 8)).any())
    pervasive = np.bool_(4 * (bad & plain).sum() > plain.sum())
    typical = bad & plain & ~isolated
    slight = typical.any() and traits.slight[typical].mean() > 0.9
    # A zero label is usual, and so common that log 0 would pass for a fault of every point.
    zero = np.any([per_unit(array == 0, np.logical_or, False) for array in units.reals.values()], axis=0)
    only_at_zero = zero & plain & (plain & ~zero).any() & ~(traits.non_finite & plain & ~zero).any()
    rules = [
        (traits.non_finite & units.masked, Cause.MASKED),
        (traits.non_finite & only_at_zero, Cause.SINGULAR),
        (traits.non_finite & ~pervasive & singular, Cause.SINGULAR),
        (traits.non_finite & ~pervasive & (largest > 8), Cause.OVERFLOW),
        (traits.non_finite, Cause.NON_FINITE),
        (offset & ~pervasive, Cause.OFFSET),
        (isolated & (order == 0) & ~traits.slight, Cause.BOUNDARY),
        (isolated & traits.kinked & ~traits.slight, Cause.BAD_SLOPE),
        (isolated & ~traits.slight, Cause.FALSE_KINK),
        (traits.imprecise, Cause.CANCELLATION),
        (~plain & ~pervasive, Cause.SATURATION),
        (slight & ~traits.slight & (largest > 8), Cause.SATURATION),
        (np.full(len(units), slight), Cause.SLIGHT),
    ]
    codes = [CAUSES.index(sign) for _, sign in rules]
    return np.select([rule for rule, _ in rules], codes, CAUSES.index(Cause.MISMATCH))
