"""The little of a run's graded points that a report keeps, so that it can be drawn without running anything."""

from dataclasses import dataclass, replace

import numpy as np

from oracle.spec.dtypes import Array

#: Inputs are binned by sign and by these powers of two: each binade among ordinary sizes, and ever fewer outside.
EXPONENTS = (-100, -64, -40, -24, -16, -12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 13, 16, 24, 40, 64)
#: The bin of 0, which is the middle one.
ZERO = len(EXPONENTS) + 1
BINS = 2 * ZERO + 1
#: One bin more takes the points that have no place on an axis.
_NOWHERE = BINS
_STEPS = 1 + np.searchsorted(EXPONENTS, np.arange(2047) - 1023, side="right")
_BIN_BY_SIGN_AND_EXPONENT = np.concatenate([ZERO + _STEPS, [_NOWHERE], ZERO - _STEPS, [_NOWHERE]])
#: A second tensor is binned at these numbers, between them and beyond them. One row more takes ops without one.
LEVELS = (-1, 0, 1)
_ROWS = 2 * len(LEVELS) + 1


def bins_of(positions: Array) -> Array:
    exponents = np.ascontiguousarray(positions, float).view(np.int64) >> 52
    return np.where(positions == 0, ZERO, _BIN_BY_SIGN_AND_EXPONENT[exponents])


def rows_of(values: Array) -> Array:
    return np.asarray(np.searchsorted(LEVELS, values) + np.searchsorted(LEVELS, values, side="right"))


@dataclass(frozen=True)
class Places:
    """Where some points lie: each one's bin and, if a second tensor is named, its row."""

    bins: Array
    against: str = ""
    rows: Array | int = _ROWS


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
class ErrorProfile:
    #: For each bin, the largest error outside conventions, and the worst grade's rank: -1 if no point fell there.
    ulps: tuple[float, ...]
    ranks: tuple[int, ...]
    close_up: CloseUp | None = None
    #: A second tensor, and a error profile of the points in each of its rows.
    against: str = ""
    rows: tuple["ErrorProfile", ...] = ()


class ErrorProfiler:
    def __init__(self) -> None:
        self._ulps, self._ranks = np.zeros((_ROWS + 1, BINS + 1)), np.full((_ROWS + 1, BINS + 1), -1, np.int8)
        self._against = ""
        self.close_up: CloseUp | None = None

    def add(self, places: Places, ulps: Array, ranks: Array) -> None:
        self._against = self._against or places.against
        # NumPy's `at` is quick only with one index.
        cells = places.rows * (BINS + 1) + places.bins
        np.maximum.at(self._ulps.ravel(), cells, ulps)
        np.maximum.at(self._ranks.ravel(), cells, ranks.astype(np.int8))

    def error_profile(self) -> ErrorProfile:
        rows = tuple(self._over([row]) for row in range(_ROWS) if self._against)
        return replace(self._over(slice(None)), close_up=self.close_up, against=self._against, rows=rows)

    def _over(self, rows: list[int] | slice) -> ErrorProfile:
        ulps, ranks = (tuple(each[rows, :BINS].max(axis=0).tolist()) for each in (self._ulps, self._ranks))
        return ErrorProfile(ulps, ranks)
