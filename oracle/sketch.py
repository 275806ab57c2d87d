"""The little of a run's graded points that a report keeps, so that it can be drawn without running anything."""

from dataclasses import dataclass

import numpy as np

from oracle.dtypes import Array

#: Inputs are binned by sign and by these powers of two: each binade among ordinary sizes, and ever fewer outside.
EXPONENTS = (-100, -64, -40, -24, -16, -12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 13, 16, 24, 40, 64)
#: The bin of 0, which is the middle one.
ZERO = len(EXPONENTS) + 1
BINS = 2 * ZERO + 1
#: One bin more takes the points that have no place on an axis.
_NOWHERE = BINS
_STEPS = 1 + np.searchsorted(EXPONENTS, np.arange(2047) - 1023, side="right")
_BIN_BY_SIGN_AND_EXPONENT = np.concatenate([ZERO + _STEPS, [_NOWHERE], ZERO - _STEPS, [_NOWHERE]])


def bins_of(positions: Array) -> Array:
    exponents = np.ascontiguousarray(positions, float).view(np.int64) >> 52
    return np.where(positions == 0, ZERO, _BIN_BY_SIGN_AND_EXPONENT[exponents])


@dataclass(frozen=True)
class CloseUp:
    """Results along one element of the main tensor, through the op's landmarks."""

    axis: str
    #: The other arguments, as NAME=VALUE pairs.
    held: str
    inputs: tuple[float, ...]
    exact: tuple[float, ...]
    observed: tuple[float, ...]
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Sketch:
    #: For each bin, the largest error outside conventions, and the worst grade's rank: -1 if no point fell there.
    ulps: tuple[float, ...]
    ranks: tuple[int, ...]
    close_up: CloseUp | None = None


class Sketcher:
    def __init__(self) -> None:
        self._ulps, self._ranks = np.zeros(BINS + 1), np.full(BINS + 1, -1, np.int8)
        self.close_up: CloseUp | None = None

    def add(self, bins: Array, ulps: Array, ranks: Array) -> None:
        np.maximum.at(self._ulps, bins, ulps)
        np.maximum.at(self._ranks, bins, ranks.astype(np.int8))

    def sketch(self) -> Sketch:
        return Sketch(tuple(self._ulps[:BINS].tolist()), tuple(self._ranks[:BINS].tolist()), self.close_up)
