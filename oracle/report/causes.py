"""The causes that a finding can name."""

from enum import StrEnum


class Cause(StrEnum):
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
        return self in (Cause.FALSE_KINK, Cause.BAD_SLOPE, Cause.BOUNDARY)

    @property
    def family(self) -> "Cause":
        """Signs of one family can be one fault, seen among different neighbours."""
        if self in (Cause.OVERFLOW, Cause.SINGULAR):
            return Cause.NON_FINITE
        if self.at_landmark or self in (
            Cause.SLIGHT,
            Cause.SATURATION,
            Cause.CANCELLATION,
            Cause.ROUNDING,
            Cause.ISOLATED,
        ):
            return Cause.MISMATCH
        return self


_TEXTS = {
    Cause.MISMATCH: "wrong number",
    Cause.SLIGHT: "slightly off: an added epsilon, a rounded constant, a narrower dtype, or an approximate function",
    Cause.SATURATION: "wrong only at large or small inputs: a hidden clamp, epsilon or cut-off, or an underflow",
    Cause.FALSE_KINK: "false kink: the op is smooth here, but the formula (abs, max, clamp, where) is not",
    Cause.BAD_SLOPE: "at a true kink, a slope outside the one-sided slopes",
    Cause.BOUNDARY: "boundary comparison: wrong only on the threshold itself, as with < for <=",
    Cause.ISOLATED: "off at this one input, and not beside it: a tie in a clamp or a comparison, or a special case",
    Cause.OFFSET: "cancellation under a large common offset: subtract the offset first",
    Cause.CANCELLATION: "lost tail: a small result loses its digits to cancellation",
    Cause.ROUNDING: "rounding errors build up",
    Cause.OVERFLOW: "overflow or underflow: an intermediate becomes inf or 0, perhaps in the unused branch of a where",
    Cause.SINGULAR: "NaN or inf at 0 or near a pole: 0/0, log 0 or 0 × inf, perhaps in the unused branch of a where",
    Cause.MASKED: "a masked (-inf) entry spoils the result: 0 × -inf must be 0",
    Cause.NON_FINITE: "NaN or inf for a representable result",
    Cause.ACCUMULATOR: "only a long sum or row goes wrong: a narrow sum or index, padding, or a path of its own",
    Cause.DENOMINATOR: "wrong denominator: the sum is right and the mean is not",
    Cause.COTANGENT: "the incoming gradient (cotangent or tangent) is ignored or misapplied",
    Cause.LAYOUT: "assumes contiguous memory",
    Cause.STATE: "state kept between calls: a shared buffer or a stale cache",
    Cause.EXCEPTION: "exception on a valid input",
    Cause.CRASH: "crash",
    Cause.SHAPE: "wrong shape",
    Cause.DTYPE: "wrong dtype",
    Cause.NO_GRADIENT: "no gradient",
    Cause.MUTATION: "modifies its arguments",
    Cause.UNREPEATABLE: "not deterministic: the same call gives two answers",
    Cause.POSITION: "the convention depends on the element's position in the tensor",
    Cause.UNLIKE: "a different convention",
}
CAUSES = tuple(Cause)
