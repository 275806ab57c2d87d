"""What is known about the results of each unit, however it was computed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from oracle.domains import Interval
from oracle.dtypes import Array
from oracle.probe import Probe
from oracle.units import Units, described

#: As a `reach`: any result is defensible, NaN included.
ANYTHING = np.inf
#: As a `reach`: any finite result is defensible.
ANY_FINITE = 1e290
#: Rows up to this size have every element perturbed on its own.
_SMALL = 12


class Known(NamedTuple):
    """Each field is (units, *core)."""

    value: Array
    #: eps * sum |x_i dq/dx_i|: the change from one rounding of every input. NaN marks an unsettled point.
    slack: Array
    #: Where mathematics leaves the answer open, everything within `reach` of `value + shift` is defensible.
    shift: Array
    reach: Array

    def admit(self, low: Array, high: Array, where: Any = ...) -> None:
        """Widen the defensible range of the units at `where` to hold [low, high]."""
        value, shift, reach = self.value[where], self.shift[where], self.reach[where]
        bottom, top = np.minimum(shift - reach, low - value), np.maximum(shift + reach, high - value)
        unchanged = (low == value) & (high == value)
        bounded = np.isfinite(bottom) & np.isfinite(top)
        self.shift[where] = np.where(unchanged, shift, np.where(bounded, top / 2 + bottom / 2, 0))
        self.reach[where] = np.where(unchanged, reach, np.where(bounded, top / 2 - bottom / 2, ANYTHING))


class Truth:
    """A `Known` for each probe, as views of one (field, element, unit) matrix that is cheap to index and store."""

    def __init__(self, units: Units, probes: Sequence[Probe], matrix: Array | None = None) -> None:
        self.probes = probes
        self._cores = [units.core(probe) for probe in probes]
        self._starts = np.cumsum([0, *map(math.prod, self._cores)])
        self.matrix = np.zeros((4, self._starts[-1], len(units))) if matrix is None else matrix

    def __getitem__(self, probe: Probe) -> Known:
        at = self.probes.index(probe)
        rows = self.matrix[:, self._starts[at] : self._starts[at + 1]]
        return Known(*np.moveaxis(rows.reshape(4, *self._cores[at], self.matrix.shape[-1]), -1, 1))


@dataclass(frozen=True)
class Nudge:
    """The perturbations of one array that measure the results' sensitivity to it."""

    key: str
    #: (perturbations, units, *core), each of the size of the natural variable.
    steps: Array
    #: Adds the effects of single elements, or takes the largest of several all-element patterns: a lower bound.
    combine: np.ufunc


def patterns(core: tuple[int, ...]) -> Array:
    """(patterns, *core): each element alone or, for a large core, a few fixed patterns of signs."""
    size = math.prod(core)
    if size <= _SMALL:
        return np.eye(size).reshape(size, *core)
    return np.random.default_rng(0).choice([-1.0, 1.0], (4, *core))


def nudges(units: Units) -> Iterator[Nudge]:
    origins = {tensor.less for tensor in units.form.tensors.values()}
    for key, array in units.arrays.items():
        tensor, core = described(units.form, key), array.shape[1:]
        if not tensor.continuous or key in origins:
            continue
        if key in units.tensors:
            assert isinstance(tensor.domain, Interval)
            size = np.where(np.isin(array, tensor.domain.hard), 0, units.natural(key))
        elif core:
            # Terms of a direction or cotangent can cancel in a row; a lone one only scales the result.
            size = array
        else:
            continue
        steps = patterns(core)[:, None] * np.where(np.isfinite(size), size, 0)
        if steps.any():
            yield Nudge(key, steps, np.add if math.prod(core) <= _SMALL else np.maximum)
