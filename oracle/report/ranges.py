"""Sets of inputs, summed up as a few closed ranges."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from oracle.spec.dtypes import Array

Ranges: TypeAlias = tuple[tuple[float, float], ...]
_MOST = 12


def ranges_of(positions: Array) -> Ranges:
    """Neighbours of one sign join a range if they are within a factor of 4, or of more if it takes that to be brief."""
    points = np.unique(positions[~np.isnan(positions)]) + 0.0
    if not len(points):
        return ()
    with np.errstate(all="ignore"):
        gaps = np.abs(np.diff(np.log2(np.abs(points))))
    gaps[(np.diff(np.sign(points)) != 0) | np.isnan(gaps)] = np.inf
    finite = np.sort(gaps[np.isfinite(gaps)])
    widest = max(2, finite[-_MOST] if len(finite) >= _MOST else 0)
    breaks = np.flatnonzero(gaps > widest)
    return tuple(zip(points[np.r_[0, breaks + 1]].tolist(), points[np.r_[breaks, -1]].tolist(), strict=True))


def inside(positions: Array, ranges: Sequence[Sequence[float]]) -> Array:
    found = np.zeros(positions.shape, bool)
    for low, high in ranges:
        found |= (positions >= low) & (positions <= high)
    return found
