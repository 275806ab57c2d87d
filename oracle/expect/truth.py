"""What is known about the results of each unit, however it was computed."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oracle.spec.dtypes import Array
from oracle.spec.quantity import Quantity
from oracle.spec.units import Units

#: As an `open_radius`: any result is defensible, NaN included.
ANYTHING = np.inf
#: As an `open_radius`: any finite result is defensible.
ANY_FINITE = 1e290
#: A row of results is stored in one run of memory if it is longer than this.
_LONG_ROW = 32


class Known(NamedTuple):
    """Each field is (units, *core)."""

    value: Array
    #: The change from one rounding of every input. NaN marks an unsettled point.
    sensitivity: Array
    #: Where mathematics leaves the answer open, everything within `open_radius` of `value + open_offset` is defensible.
    open_offset: Array
    open_radius: Array

    def admit(self, low: Array, high: Array, where: Any = ...) -> None:
        """Widen the defensible range of the units at `where` to hold [low, high]."""
        value, open_offset, open_radius = self.value[where], self.open_offset[where], self.open_radius[where]
        bottom, top = (
            np.minimum(open_offset - open_radius, low - value),
            np.maximum(open_offset + open_radius, high - value),
        )
        unchanged = (low == value) & (high == value)
        bounded = np.isfinite(bottom) & np.isfinite(top)
        self.open_offset[where] = np.where(unchanged, open_offset, np.where(bounded, top / 2 + bottom / 2, 0))
        self.open_radius[where] = np.where(unchanged, open_radius, np.where(bounded, top / 2 - bottom / 2, ANYTHING))


class Truth:
    """A `Known` for each quantity, as views of one (field, element, unit) matrix that is cheap to index and store."""

    def __init__(self, units: Units, quantities: Sequence[Quantity], matrix: Array | None = None) -> None:
        self.quantities = quantities
        self._cores = [units.core(quantity) for quantity in quantities]
        self._starts = [0, *itertools.accumulate(map(math.prod, self._cores))]
        if matrix is not None:
            self.matrix = matrix
        elif self._starts[-1] > _LONG_ROW:
            self.matrix = np.zeros((4, len(units), self._starts[-1])).transpose(0, 2, 1)
        else:
            self.matrix = np.zeros((4, self._starts[-1], len(units)))

    def __getitem__(self, quantity: Quantity) -> Known:
        at = self.quantities.index(quantity)
        rows = self.matrix[:, self._starts[at] : self._starts[at + 1]]
        fields = rows.reshape(4, *self._cores[at], self.matrix.shape[-1])
        return Known(*fields.transpose(0, -1, *range(1, fields.ndim - 1)))
