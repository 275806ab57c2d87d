"""The causes that a finding can name."""

from enum import StrEnum

#: Two of the things that a witness may need.
MANY, SEEDED = "several elements", "a cotangent other than 1"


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
    LARGE_TENSOR = "large-tensor"
    BIAS = "bias"
    LOSS_SCALE = "loss-scale"
    DENOMINATOR = "denominator"
    COTANGENT = "cotangent"
    LAYOUT = "layout"
    STATE = "state"
    ALIASING = "aliasing"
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
        """The cause in plain words."""
        return _TEXTS[self]

    @property
    def remedy(self) -> str:
        """What usually mends it, or "" if nothing general can be said."""
        return _REMEDIES.get(self, "")

    @property
    def at_landmark(self) -> bool:
        """Whether it shows only exactly on a kink or a threshold."""
        return self in (Cause.FALSE_KINK, Cause.BAD_SLOPE, Cause.BOUNDARY)

    @property
    def family(self) -> "Cause":
        """The cause that stands for all those that can be one fault, seen among different neighbours."""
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
    Cause.MISMATCH: "wrong number, of unknown cause",
    Cause.LARGE_TENSOR: "only a large tensor goes wrong: a capped grid, a skipped block, or an offset that wraps",
    Cause.BIAS: "results lean one way: they are truncated and not rounded, or a constant is off",
    Cause.LOSS_SCALE: "the gradient is rounded to float16 before the loss scale lifts it",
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
    Cause.ALIASING: "one gradient spoils another: they share a buffer, or one overwrites what the other needs",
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
_REMEDIES = {
    Cause.SLIGHT: "drop any epsilon or approximation, write constants in full, and compute in float32 or wider",
    Cause.SATURATION: "take out the clamp or the epsilon, and use a form that is stable there, such as log1p or expm1",
    Cause.FALSE_KINK: "use one where() for both halves of the formula, or write the backward pass by hand",
    Cause.BAD_SLOPE: "return a slope between those on the two sides",
    Cause.BOUNDARY: "compare as the formula does: `show` prints it",
    Cause.OFFSET: "subtract the maximum, the mean or the target before squaring or adding",
    Cause.CANCELLATION: "subtract in a wider dtype, or use a form that does not subtract, as log1p and expm1 do",
    Cause.OVERFLOW: "subtract the maximum before exp, upcast before a power, and guard the input of an unused branch",
    Cause.SINGULAR: "guard the input of the log, root or division with where(), and not only its result",
    Cause.MASKED: "select with where() in place of multiplying by 0, and let a running maximum of -inf count as 0",
    Cause.ACCUMULATOR: "sum in float32, and check the last block and its padding lanes",
    Cause.LARGE_TENSOR: "cover every block, and compute offsets in 64 bits",
    Cause.BIAS: "round to the nearest when casting, and keep constants in float32",
    Cause.LOSS_SCALE: "multiply by the incoming gradient in float32, and round afterwards",
    Cause.DENOMINATOR: "divide once, by the total weight of what is not ignored",
    Cause.COTANGENT: "multiply each result by its own incoming gradient",
    Cause.LAYOUT: "use the tensors' strides, or make them contiguous, the incoming gradient too",
    Cause.STATE: "allocate for each call, and keep what the backward pass needs in its context",
    Cause.ALIASING: "give each gradient a tensor of its own, and read each saved tensor before it is overwritten",
    Cause.DTYPE: "return the input's dtype or a wider one",
    Cause.NO_GRADIENT: "return a gradient for it, and do not detach it",
    Cause.MUTATION: "write to a new tensor",
}
CAUSES = tuple(Cause)
