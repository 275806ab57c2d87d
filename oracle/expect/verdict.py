"""The grading rule."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np

from oracle.spec.dtypes import Array, DType


class Verdict(StrEnum):
    """From best to worst. The first four are the grades of a point."""

    ACCURATE = "accurate"
    CONVENTION = "convention"
    IMPRECISE = "imprecise"
    WRONG = "wrong"
    UNCOVERED = "uncovered"

    @property
    def rank(self) -> int:
        """The grade's number in arrays; -1 for `uncovered`, which any grade outweighs."""
        return GRADES.index(self) if self in GRADES else -1


GRADES = (Verdict.ACCURATE, Verdict.CONVENTION, Verdict.IMPRECISE, Verdict.WRONG)
ACCURATE, CONVENTION, IMPRECISE, WRONG = range(4)


@dataclass(frozen=True)
class Expected:
    """What one result should be. The fields broadcast together, and may be NumPy or JAX arrays."""

    exact: Array
    #: The largest errors that are `accurate` and `imprecise`.
    accurate_tolerance: Array
    imprecise_tolerance: Array
    #: Everything within `open_radius` of `exact + shift` is a `convention`; an infinite reach admits NaN too.
    open_offset: Array
    open_radius: Array
    #: An overflow is excused: the result overflows, or does so before its weights and cotangent scale it down.
    overflows: Array

    @property
    def open(self) -> Array:
        """Where mathematics leaves more open than a few roundings, as at a kink."""
        return self.open_radius > 4 * self.accurate_tolerance


def bands(exact: Any, sensitivity: Any, scale: Any, gain: Any, dtype: DType, xp: Any = np) -> tuple[Any, Any]:
    """The `accurate` and `imprecise` error bounds of one unit's result.

    `sensitivity` is eps * sum |x_i dq/dx_i|, `scale` the op's scale with its weights, and `gain` what an underflow
    inside the op is multiplied by.
    """
    rounding = dtype.eps * xp.where(xp.isfinite(exact), xp.abs(exact), 0) + sensitivity
    underflow = dtype.tiny * gain
    return 4 * rounding + underflow, 16 * xp.maximum(rounding, dtype.eps * scale) + underflow


def summation_bands(terms: int, magnitude: Array, dtype: DType) -> tuple[Array, Array]:
    """The further error of adding `terms` numbers in float32 or wider: pairwise, and one after another."""
    rounding = min(dtype.eps, DType.FLOAT32.eps) * np.where(np.isfinite(magnitude), magnitude, 0)
    depth = np.log2(max(terms, 1))
    # Equal terms round the same way step after step. A sound sum adds no more than some thousands in one run;
    # a mean of millions only has to tell float32 from narrower accumulators.
    drift = max(min(terms, 2048) / 4, terms / 32, min(terms - 2**19, 2**20) / 4)
    return depth * rounding, (4 * depth + drift) * rounding


def grade(observed: Any, expected: Expected, dtype: DType, xp: Any = np) -> Any:
    """The rank of each element's grade."""
    exact = expected.exact
    error = xp.abs(observed - exact)
    rounds_to_infinity = (xp.abs(exact) + expected.accurate_tolerance > dtype.max) & (
        observed == xp.sign(exact) * xp.inf
    )
    accurate = (error <= expected.accurate_tolerance) | rounds_to_infinity | (xp.isnan(observed) & xp.isnan(exact))
    distance = xp.abs(observed - exact - expected.open_offset) - expected.open_radius
    defensible = (
        (distance <= expected.accurate_tolerance)
        | (expected.open_radius == xp.inf)
        | (expected.overflows & ~xp.isfinite(observed))
    )
    otherwise = xp.where(distance <= expected.imprecise_tolerance, IMPRECISE, WRONG)
    return xp.where(accurate, ACCURATE, xp.where(defensible, CONVENTION, otherwise))
