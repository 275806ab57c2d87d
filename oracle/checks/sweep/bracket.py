"""Exact results for more consecutive float32 inputs than exact arithmetic can take one by one.

There are 2^24 subnormals. Knots get exact results, and a stretch between two is halved until its middle lies on
their line, in the result, its sensitivity and its conventions alike.
"""

from collections.abc import Sequence

import numpy as np

from oracle.expect.exact_truth import exact_truth
from oracle.expect.truth import Truth
from oracle.spec.dtypes import Array, DType
from oracle.spec.quantity import Quantity
from oracle.spec.units import Units

_FIRST_KNOTS = 17
_AT_ONCE = 1 << 13
#: How far a middle may be off the line, in roundings. Halving leaves a quarter of that.
_TOLERANCE = 2.0**-6


def pointwise_truth(units: Units, quantities: Sequence[Quantity], dtype: DType) -> Truth:
    """`exact_truth`, in bounded memory."""
    parts = (units.take(slice(start, start + _AT_ONCE)) for start in range(0, len(units), _AT_ONCE))
    return Truth(
        units, quantities, np.concatenate([exact_truth(part, quantities, dtype).matrix for part in parts], axis=-1)
    )


def bracketed_truth(units: Units, quantities: Sequence[Quantity], dtype: DType) -> Truth:
    """The units differ only in their main tensor, which ascends."""
    truth, inputs = Truth(units, quantities), units.arrays[units.overload.main.name]
    matrix, known = truth.matrix, np.zeros(len(units), bool)

    def solve(index: Array) -> None:
        matrix[..., index], known[index] = pointwise_truth(units.take(index), quantities, dtype).matrix, True

    def line(low: Array, high: Array, at: Array) -> Array:
        a, b = matrix[..., low], matrix[..., high]
        return np.where(a == b, a, a + (b - a) * ((inputs[at] - inputs[low]) / (inputs[high] - inputs[low])))

    solve(knots := np.unique(np.linspace(0, len(units) - 1, _FIRST_KNOTS).astype(int)))
    low, high = knots[:-1], knots[1:]
    while (wide := high - low > 1).any():
        low, high = low[wide], high[wide]
        solve(middle := (low + high) // 2)
        bent = ~_agree(matrix[..., middle], line(low, high, middle), dtype)
        low, high = np.r_[low[bent], middle[bent]], np.r_[middle[bent], high[bent]]
    knots = np.flatnonzero(known)
    for row in matrix.reshape(-1, len(units)):
        row[:] = np.interp(inputs, inputs[knots], row[knots])
    return truth


def _agree(exact: Array, guess: Array, dtype: DType) -> Array:
    """Both are (field, quantity, point)."""
    rounding = dtype.eps * np.abs(exact[0]) + dtype.tiny
    allowed = _TOLERANCE * np.stack([rounding, *[rounding + exact[1]] * 3])
    close = (np.isfinite(exact) & (np.abs(exact - guess) <= allowed)) | (exact == guess)
    close |= np.isnan(exact) & np.isnan(guess)
    undefined = np.isnan(exact[1]) & np.isnan(guess[1])
    # Far beyond the dtype's range, only the sign matters.
    beyond = np.isfinite(guess[0]) & (np.minimum(exact[0] * np.sign(guess[0]), np.abs(guess[0])) > 4 * dtype.max)
    return np.asarray((close.all(axis=0) | undefined | beyond).all(axis=0))
