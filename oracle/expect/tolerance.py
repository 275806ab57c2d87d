"""The whole rule: how far a result may be from the exact one, and which inputs count.

The error model is that of a sound kernel. It reads and writes the dtype, and may round a few intermediates to it.
Everything else, sums above all, it does in its *working precision*: float32, or float64 for float64 inputs.

Points are graded one by one, which tells whether the formula is right. On a workload the whole result is also judged
by its norm, which tells whether the training signal survives. Functions that take `xp` run on NumPy and under JAX.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cache
from typing import Any

import numpy as np

from oracle.cases.values import is_mask
from oracle.expect.verdict import ACCURATE, CONVENTION, IMPRECISE, WRONG
from oracle.spec.domains import Interval
from oracle.spec.dtypes import Array, DType
from oracle.spec.units import Units, per_unit

#: The roundings of an `accurate` result: an elementary function good to 2 ULPs, and the arithmetic around it.
ACCURATE_ROUNDINGS = 4
#: The roundings of an `imprecise` one: a formula of 32 steps, each off by half a ULP in the same direction.
IMPRECISE_ROUNDINGS = 16
#: A derivative is multiplied by its cotangent and by its direction, and each product may round.
SEED_ROUNDINGS = 2
#: Autodiff takes up to four steps for each step that it differentiates.
STEPS_PER_DERIVATIVE = 4
#: A sound sum adds no more than this many terms one after another, and then adds the blocks' sums in the same way.
BLOCK = 4096
#: The float64 reference is a stable algorithm, and is taken to be good to this relative error.
REFERENCE_EPS = 2.0**-40
#: No loss of signal below this counts. It is the precision of TF32 and of float16, in which models do train.
SIGNAL_FLOOR = 2.0**-10
#: A kernel may be this many times further from exact than the correctly rounded result is.
ROUNDED_MARGIN = 4
#: Rounding errors average out to under a tenth of `SIGNAL_FLOOR` over this many results of one size.
VARIED_RESULTS = 400
#: The sizes of ordinary numbers.
SMALLEST_ORDINARY, LARGEST_ORDINARY = 2.0**-32, 2.0**16

_DTYPE_NAMES = frozenset(DType)


@dataclass(frozen=True)
class Expected:
    """What one result should be. The fields broadcast together, and may be NumPy or JAX arrays."""

    exact: Array
    #: The largest errors that are `accurate` and `imprecise`. They are NaN where no exact result was found.
    accurate_tolerance: Array
    imprecise_tolerance: Array
    #: Everything within `open_radius` of `exact + open_offset` is a `convention`. An infinite radius admits NaN too.
    open_offset: Array
    open_radius: Array
    #: An overflow is excused: the result overflows, or does so before its weights and cotangent scale it down.
    overflows: Array
    #: For a sum of losses, the sum of their sizes, which stands for the result's size if they cancel.
    magnitude: Array | None = None

    @property
    def open(self) -> Array:
        """Where mathematics leaves more open than a few roundings, as at a kink."""
        return self.open_radius > ACCURATE_ROUNDINGS * self.accurate_tolerance


@cache
def working_eps(dtype: DType) -> float:
    """The epsilon of the precision in which a kernel for the `dtype` computes."""
    return min(dtype.eps, DType.FLOAT32.eps)


@cache
def sum_errors(terms: int, dtype: DType) -> tuple[float, float]:
    """The `accurate` and `imprecise` errors of adding so many `terms`, as shares of the sum of their sizes.

    The first is that of adding in pairs. The second adds the worst case of blocks of `BLOCK`.
    """
    pairwise, steps = math.log2(max(terms, 1)), 0
    while terms > 1:
        steps, terms = steps + min(terms, BLOCK) - 1, -(-terms // BLOCK)
    return pairwise * working_eps(dtype), (pairwise + steps / 2) * working_eps(dtype)


def accurate_tolerance(exact: Any, sensitivity: Any, gain: Any, terms: int, dtype: DType, xp: Any = np) -> Any:
    """The largest `accurate` error of one unit's result.

    `sensitivity` is what one rounding of each natural variable does to the `exact` result. `gain` is the product of the
    unit's weights, which scales an underflow inside the op, and `terms` is the length of the unit's rows.
    """
    size = xp.where(xp.isfinite(exact), xp.abs(exact), 0)
    share = ACCURATE_ROUNDINGS * dtype.eps + sum_errors(terms, dtype)[0]
    return share * size + ACCURATE_ROUNDINGS * sensitivity + dtype.tiny * xp.maximum(gain, 1)


def imprecise_tolerance(
    exact: Array, sensitivity: Array, gain: Array, terms: int, dtype: DType, *, order: int, scale: Array, drift: Array
) -> Array:
    """The largest `imprecise` error of one unit's result. The first arguments are those of `accurate_tolerance`.

    A result may be a small difference of terms of its typical size, `scale`, and then has their rounding errors. There
    are more of those in a derivative of a higher `order`. `drift` is what one rounding of the raw inputs, in the
    working precision, can do to the result: an error that so few of those explain is backward stable.
    """
    size = np.where(np.isfinite(exact), np.abs(exact), 0)
    # A first derivative is written by hand where it is fused, so it stores no more in the dtype than the value does.
    stored = dtype.eps * STEPS_PER_DERIVATIVE ** max(order - 1, 0)
    cancellation = max(stored, working_eps(dtype) * STEPS_PER_DERIVATIVE**order) * scale
    rounding = np.maximum(dtype.eps * size + sensitivity, cancellation) + drift
    seeds = SEED_ROUNDINGS * dtype.eps * size if order else 0
    sums = sum_errors(terms, dtype)[1] * np.maximum(size, scale)
    return np.asarray(IMPRECISE_ROUNDINGS * rounding + seeds + sums + dtype.tiny * np.maximum(gain, 1))


def input_drift(offset: Array, position: Array, exact: Array, sensitivity: Array, scale: Array, dtype: DType) -> Array:
    """What one rounding of the raw inputs, in the working precision, can do to a result.

    It moves each natural variable by a rounding of the `offset` that the inputs have in common. The result's slope by
    such a variable is its own size in an exponential, its `scale` where terms cancel, and otherwise follows from its
    `sensitivity` to a variable of the size of `position`.
    """
    with np.errstate(all="ignore"):
        slope = np.nan_to_num(sensitivity / (dtype.eps * np.abs(position)), posinf=0)
    size = np.where(np.isfinite(exact), np.abs(exact), 0)
    return np.asarray(working_eps(dtype) * offset * np.maximum(np.maximum(size, scale), slope))


def term_drift(size: Array, scale: Array, dtype: DType) -> Array:
    """One rounding, in the working precision, of the terms of a value whose input and target both reach this `size`.

    Terms that have the op's `scale` at inputs of 1 grow with both, and cancel where the two agree, as they do in
    x - y log x + y log y - y. A large input alone gives no allowance.
    """
    return np.asarray(working_eps(dtype) * size * scale)


def is_accurate(observed: Any, exact: Any, tolerance: Any, dtype: DType, xp: Any = np) -> Any:
    """Where the `observed` result is within the `tolerance` of the `exact` one, or is the infinity that it
    rounds to.
    """
    rounds_to_infinity = (xp.abs(exact) + tolerance > dtype.max) & (observed == xp.sign(exact) * xp.inf)
    return (xp.abs(observed - exact) <= tolerance) | rounds_to_infinity


def grade(observed: Array, expected: Expected, dtype: DType) -> Array:
    """The rank of the grade of each element of the `observed` result."""
    exact, tolerance = expected.exact, expected.accurate_tolerance
    if (np.abs(observed - exact) <= tolerance).all():
        return np.full(observed.shape, ACCURATE, np.int8)
    accurate = is_accurate(observed, exact, tolerance, dtype) | (np.isnan(observed) & np.isnan(exact))
    distance = np.abs(observed - exact - expected.open_offset) - expected.open_radius
    excused = (expected.open_radius == np.inf) | (expected.overflows & ~np.isfinite(observed))
    otherwise = np.where(distance <= expected.imprecise_tolerance, IMPRECISE, WRONG)
    defensible = np.where((distance <= tolerance) | excused, CONVENTION, otherwise)
    return np.where(accurate, ACCURATE, defensible).astype(np.int8)


def is_wide_enough(returned: str, dtype: DType) -> bool:
    """Whether a result in the dtype named `returned` holds every number of the inputs' `dtype`."""
    if returned not in _DTYPE_NAMES:
        return False
    return DType(returned).eps <= dtype.eps and DType(returned).max >= dtype.max


@dataclass(frozen=True)
class Norms:
    """Sums over a whole result, from which its normwise error and its bias follow. Those of its parts add up."""

    #: The squares of the exact result, of its error, and of the error of the correctly rounded result.
    exact_squares: float = 0.0
    error_squares: float = 0.0
    rounding_squares: float = 0.0
    #: The products of the exact result with those two errors.
    error_projection: float = 0.0
    rounding_projection: float = 0.0
    exact_fourth_powers: float = 0.0

    @classmethod
    def of(cls, observed: Array, exact: Array, rounded: Array, size: Array) -> "Norms":
        """Of flat arrays: the result, the exact one, the correctly `rounded` one, and the `size` of each element."""
        error, rounding, squares = observed - exact, rounded - exact, size * size
        pairs = (
            (size, size),
            (error, error),
            (rounding, rounding),
            (error, exact),
            (rounding, exact),
            (squares, squares),
        )
        # BLAS would wake its threads for each product, which takes longer than the product does.
        return cls(*(float(np.einsum("i,i", a, b)) for a, b in pairs))

    def __add__(self, other: "Norms") -> "Norms":
        return Norms(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def _relative(self, squares: float) -> float:
        return math.sqrt(squares / self.exact_squares) if 0 < self.exact_squares < math.inf else 0.0

    @property
    def error(self) -> float:
        """|observed - exact| / |exact|, in L2 norms."""
        return self._relative(self.error_squares)

    @property
    def bias(self) -> float:
        """The share by which the result is too large as a whole. It is 0 if too few results carry the norm to tell.

        Many equal results, as under a clamp, all round one way. Neither that lean nor the lack of it is a bias.
        """
        low, high = sorted((0, self.rounding_projection))
        beyond = self.error_projection - min(max(self.error_projection, low), high)
        is_varied = 0 < self.exact_fourth_powers * VARIED_RESULTS <= self.exact_squares * self.exact_squares < math.inf
        return beyond / self.exact_squares if is_varied else 0.0

    def allowed_error(self, dtype: DType) -> float:
        """The largest normwise error that is not `lossy` in the `dtype`."""
        return max(dtype.eps, SIGNAL_FLOOR, ROUNDED_MARGIN * self._relative(self.rounding_squares))

    def excess(self, dtype: DType) -> float:
        """The error or the bias, as a multiple of what the `dtype` allows. Above 1, the result is `lossy`."""
        return max(self.error / self.allowed_error(dtype), abs(self.bias) / allowed_bias(dtype))


def allowed_bias(dtype: DType) -> float:
    """The largest bias that is not `lossy` in the `dtype`. Truncation gives a third of its epsilon, and
    rounding none.
    """
    return max(dtype.eps / 4, SIGNAL_FLOOR)


def extreme_numbers(units: Units, dtype: DType, asked: Mapping[str, Sequence[float]]) -> Array:
    """For each of the `units`, the size of its number that is furthest from ordinary, or 1 if all are ordinary.

    Ordinary are 0, the sizes from 2^-32 to 2^16, probabilities down to the smallest normal number of the `dtype`,
    masks, and whatever lies in the range that was `asked` for its tensor.
    """
    largest, smallest = np.ones(len(units)), np.ones(len(units))
    for name in units.reals:
        tensor, array = units.overload.tensors[name], units.once(name)
        assert isinstance(tensor.domain, Interval)
        is_probability = tensor.domain.low >= 0 and tensor.domain.high <= 1
        size = np.abs(array)
        odd = (size > LARGEST_ORDINARY) | ((size < (dtype.tiny if is_probability else SMALLEST_ORDINARY)) & (size > 0))
        if tensor.derived or not odd.any():
            continue
        odd &= np.isfinite(array)
        if tensor.masked and tensor.core:
            masks = is_mask(array, dtype)
            odd &= ~masks | masks.all(axis=-1, keepdims=True)
        if name in asked:
            odd &= (array < asked[name][0]) | (array > asked[name][1])
        largest = np.maximum(largest, per_unit(np.where(odd, size, 1), np.maximum, 1))
        smallest = np.minimum(smallest, per_unit(np.where(odd, size, 1), np.minimum, 1))
    return np.where(largest > 1, largest, smallest)
