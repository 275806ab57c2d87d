"""What is known about the results of each unit, however it was computed."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from oracle.spec.domains import Interval
from oracle.spec.dtypes import Array
from oracle.spec.quantity import Quantity
from oracle.spec.units import COTANGENT, Units

#: As a `open_radius`: any result is defensible, NaN included.
ANYTHING = np.inf
#: As a `open_radius`: any finite result is defensible.
ANY_FINITE = 1e290
#: Rows up to this size have every element perturbed on its own.
_SMALL = 12


class Known(NamedTuple):
    """Each field is (units, *core)."""

    value: Array
    #: eps * sum |x_i dq/dx_i|: the change from one rounding of every input. NaN marks an unsettled point.
    sensitivity: Array
    #: Where mathematics leaves the answer open, everything within `open_radius` of `value + shift` is defensible.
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
        self.matrix = np.zeros((4, self._starts[-1], len(units))) if matrix is None else matrix

    def __getitem__(self, quantity: Quantity) -> Known:
        at = self.quantities.index(quantity)
        rows = self.matrix[:, self._starts[at] : self._starts[at + 1]]
        fields = rows.reshape(4, *self._cores[at], self.matrix.shape[-1])
        return Known(*fields.transpose(0, -1, *range(1, fields.ndim - 1)))


@dataclass(frozen=True)
class Nudge:
    """Perturbations that measure the results' sensitivity, each of the size of the natural variable."""

    #: Each gives a step for some of the arrays.
    steps: Sequence[Mapping[str, Array]]
    #: Adds the effects of single elements, or takes the largest of several all-element patterns: a lower bound.
    combine: np.ufunc


def patterns(core: tuple[int, ...]) -> Array:
    """(patterns, *core): each element alone or, for a large core, a few fixed patterns of signs."""
    size = math.prod(core)
    if size <= _SMALL:
        return np.eye(size).reshape(size, *core)
    return np.random.default_rng(0).choice([-1.0, 1.0], (4, *core))


def nudges(units: Units) -> Iterator[Nudge]:
    origins = {tensor.relative_to for tensor in units.overload.tensors.values()}
    for name, array in units.reals.items():
        tensor, core = units.overload.tensors[name], array.shape[1:]
        assert isinstance(tensor.domain, Interval)
        size = np.where(np.isin(array, tensor.domain.hard), 0, units.natural(name))
        size = np.where(np.isfinite(size), size, 0)
        if tensor.continuous and name not in origins and size.any():
            yield Nudge(
                [{name: size * each} for each in patterns(core)], np.add if math.prod(core) <= _SMALL else np.maximum
            )
    # In a row, the terms of a cotangent or a direction can cancel. No result uses two directions, so all move at once.
    seeds = [key for key, array in units.arrays.items() if key not in units.tensors and array[0].size > 1]
    for keys in ([key for key in seeds if key == COTANGENT], [key for key in seeds if key != COTANGENT]):
        if keys:
            # Some pattern gives any two of the first 32 elements opposite signs. Together they weigh as two.
            bits = min(max(2, (max(units.arrays[key][0].size for key in keys) - 1).bit_length()), 5)
            steps = [{key: _alternating(units.arrays[key], 1 << bit) * 2 / bits for key in keys} for bit in range(bits)]
            yield Nudge(steps, np.add)


def _alternating(array: Array, run: int) -> Array:
    signs = 1 - np.arange(array[0].size) // run % 2 * 2
    return np.asarray(array * signs.reshape(array.shape[1:]))
