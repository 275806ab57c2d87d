"""The likely cause of a bad result, read from where it happens and what it looks like."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np

from oracle.dtypes import Array, DType
from oracle.spec import invoke
from oracle.units import Units, per_unit


class Sign(StrEnum):
    """The value is the cause's stable name in JSON and baselines."""

    MISMATCH = "wrong-number"
    SLIGHT = "slightly-off"
    SATURATION = "clamp-or-epsilon"
    FALSE_KINK = "false-kink"
    BAD_SLOPE = "slope-at-kink"
    BOUNDARY = "boundary"
    ISOLATED = "isolated"
    OFFSET = "common-offset"
    CANCELLATION = "cancellation"
    ROUNDING = "rounding"
    OVERFLOW = "overflow"
    SINGULAR = "singularity"
    MASKED = "masked"
    NON_FINITE = "non-finite"
    ACCUMULATOR = "accumulator"
    DENOMINATOR = "denominator"
    COTANGENT = "cotangent"
    LAYOUT = "layout"
    STATE = "state"
    EXCEPTION = "exception"
    CRASH = "crash"
    SHAPE = "shape"
    DTYPE = "dtype"
    NO_GRADIENT = "no-gradient"
    MUTATION = "mutation"
    UNREPEATABLE = "unrepeatable"
    POSITION = "position"
    UNLIKE = "unlike"

    @property
    def text(self) -> str:
        return _TEXTS[self]

    @property
    def at_landmark(self) -> bool:
        return self in (Sign.FALSE_KINK, Sign.BAD_SLOPE, Sign.BOUNDARY)

    @property
    def family(self) -> "Sign":
        """Signs of one family can be one fault, seen among different neighbours."""
        if self in (Sign.OVERFLOW, Sign.SINGULAR):
            return Sign.NON_FINITE
        if self.at_landmark or self in (Sign.SLIGHT, Sign.SATURATION, Sign.CANCELLATION, Sign.ROUNDING, Sign.ISOLATED):
            return Sign.MISMATCH
        return self


_TEXTS = {
    Sign.MISMATCH: "wrong number",
    Sign.SLIGHT: "slightly off: an added epsilon, a rounded constant, a narrower dtype, or an approximate function",
    Sign.SATURATION: "wrong only at large or small inputs: a hidden clamp, epsilon or cut-off, or an underflow",
    Sign.FALSE_KINK: "false kink: the op is smooth here, but the formula (abs, max, clamp, where) is not",
    Sign.BAD_SLOPE: "at a true kink, a slope outside the one-sided slopes",
    Sign.BOUNDARY: "boundary comparison: wrong only on the threshold itself, as with < for <=",
    Sign.ISOLATED: "off at this one input, and not beside it: a tie in a clamp or a comparison, or a special case",
    Sign.OFFSET: "cancellation under a large common offset: subtract the offset first",
    Sign.CANCELLATION: "lost tail: a small result loses its digits to cancellation",
    Sign.ROUNDING: "rounding errors build up",
    Sign.OVERFLOW: "overflow or underflow: an intermediate becomes inf or 0, perhaps in the unused branch of a where",
    Sign.SINGULAR: "NaN or inf at or near 0 or a pole: 0/0, log 0 or 0 × inf, perhaps in the unused branch of a where",
    Sign.MASKED: "a masked (-inf) entry spoils the result: 0 × -inf must be 0",
    Sign.NON_FINITE: "NaN or inf for a representable result",
    Sign.ACCUMULATOR: "only a long sum or row goes wrong: a narrow accumulator or index, padding, or a path of its own",
    Sign.DENOMINATOR: "wrong denominator: the sum is right and the mean is not",
    Sign.COTANGENT: "the incoming gradient (cotangent or tangent) is ignored or misapplied",
    Sign.LAYOUT: "assumes contiguous memory",
    Sign.STATE: "state kept between calls: a shared buffer or a stale cache",
    Sign.EXCEPTION: "exception on a valid input",
    Sign.CRASH: "crash",
    Sign.SHAPE: "wrong shape",
    Sign.DTYPE: "wrong dtype",
    Sign.NO_GRADIENT: "no gradient",
    Sign.MUTATION: "modifies its arguments",
    Sign.UNREPEATABLE: "not deterministic: the same call gives two answers",
    Sign.POSITION: "the convention depends on the element's position in the tensor",
    Sign.UNLIKE: "a different convention",
}
SIGNS = tuple(Sign)


class Symptoms(NamedTuple):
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
        tensor = units.form.tensors[name]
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
    marks = dtype.round([0, *invoke(units.form.landmarks, units.options)])
    main = units.natural(units.form.main.name)
    if units.form.main.less == "max":
        return per_unit((main == 0).sum(axis=-1) > 1, np.logical_or, False)
    # Where subnormals are flushed, they are 0.
    return per_unit(np.isin(main, marks) | (np.abs(main) < dtype.tiny), np.logical_or, False)


def read_signs(units: Units, dtype: DType, order: int, bad: Array, symptoms: Symptoms) -> Array:
    """The index in SIGNS for each unit. Only those of `bad` units mean anything."""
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
    offset = (largest >= 16 * np.maximum(np.abs(position), 1)) & (units.form.main.less is not None)
    plain = usual(units)
    small = marked | (smallest < 2**-6)
    # A large input is no overflow if it also has the zero that is enough on its own.
    singular = small & ((largest <= 8) | (bad & symptoms.non_finite & (largest <= 8)).any())
    pervasive = np.bool_(4 * (bad & plain).sum() > plain.sum())
    typical = bad & plain & ~isolated
    slight = typical.any() and symptoms.slight[typical].mean() > 0.9
    # A zero label is usual, and so common that log 0 would pass for a fault of every point.
    zero = np.any([per_unit(array == 0, np.logical_or, False) for array in units.reals.values()], axis=0)
    only_at_zero = zero & plain & (plain & ~zero).any() & ~(symptoms.non_finite & plain & ~zero).any()
    rules = [
        (symptoms.non_finite & units.masked, Sign.MASKED),
        (symptoms.non_finite & only_at_zero, Sign.SINGULAR),
        (symptoms.non_finite & ~pervasive & singular, Sign.SINGULAR),
        (symptoms.non_finite & ~pervasive & (largest > 8), Sign.OVERFLOW),
        (symptoms.non_finite, Sign.NON_FINITE),
        (offset & ~pervasive, Sign.OFFSET),
        (isolated & (order == 0) & ~symptoms.slight, Sign.BOUNDARY),
        (isolated & symptoms.kinked & ~symptoms.slight, Sign.BAD_SLOPE),
        (isolated & ~symptoms.slight, Sign.FALSE_KINK),
        (symptoms.imprecise, Sign.CANCELLATION),
        (~plain & ~pervasive, Sign.SATURATION),
        (slight & ~symptoms.slight & (largest > 8), Sign.SATURATION),
        (np.full(len(units), slight), Sign.SLIGHT),
    ]
    codes = [SIGNS.index(sign) for _, sign in rules]
    return np.select([rule for rule, _ in rules], codes, SIGNS.index(Sign.MISMATCH))
