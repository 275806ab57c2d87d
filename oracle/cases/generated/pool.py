"""Values for the generator's tensors. They come from `values.ordinary`, as those of every other case do.

They are drawn in bulk and handed out in slices, because one draw takes longer than all the rest of a sample.
"""

import math
import random

import numpy as np

from oracle.cases import values
from oracle.errors import OracleError
from oracle.spec.domains import Interval
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Shape

_BULK = 4096
#: The share of values that are 0, ±1 or an end of the domain.
_SPECIAL = 0.08


class ValuePool:
    """Keeps a supply of values for each domain and dtype."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = np.random.default_rng(rng.getrandbits(64))
        self._supplies: dict[tuple[int, int, int], Array] = {}

    def reals(self, domain: Interval, dtype: DType, shape: Shape) -> Array:
        """An array of the `shape` and `dtype` with values in the `domain`. Distributions lie along its last axis."""
        row, size = shape[-1] if domain.simplex else 1, math.prod(shape)
        # The key holds identities, because hashing a dataclass and an enum would take longer than all the rest.
        supply = self._supplies.get(key := (id(domain), id(dtype), row))
        if supply is None or len(supply) < size:
            supply = self._draw(domain, dtype, row, max(size, _BULK))
        self._supplies[key] = supply[size:]
        return supply[:size].reshape(shape).copy()

    def _draw(self, domain: Interval, dtype: DType, row: int, size: int) -> Array:
        drawn = values.ordinary(domain, self.rng, (-(-size // row), row)).ravel()
        if domain.simplex:
            return dtype.cast(drawn)
        special = values.within(domain, dtype, [0, 1, -1, domain.low, domain.high])
        if len(special) and not domain.factor:
            drawn = np.where(self.rng.random(size) < _SPECIAL, self.rng.choice(special, size), drawn)
        # Rounding can carry a value over an end of the domain.
        inside = domain.contains(rounded := dtype.round(drawn)) & np.isfinite(rounded)
        if not inside.any():
            raise OracleError(f"{dtype} has no ordinary number in {domain}; choose a wider dtype")
        return dtype.cast(np.resize(rounded[inside], size))
