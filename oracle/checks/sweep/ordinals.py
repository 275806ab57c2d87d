"""The bit patterns of a dtype, numbered in the order of their values: -NaN, -inf, ..., -0, +0, ..., inf, NaN.

+0 is 0 and -0 is -1, so neighbouring numbers have neighbouring ordinals, and a shift gives the binade.
"""

import bisect
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from oracle.spec.dtypes import Array, DType


@dataclass(frozen=True)
class Ordinals:
    dtype: DType

    @cached_property
    def _integer(self) -> np.dtype[np.signedinteger]:
        return np.dtype(f"i{self.dtype.numpy.itemsize}")

    @cached_property
    def fraction_bits(self) -> int:
        return int(ml_dtypes.finfo(self.dtype.numpy).nmant)

    @cached_property
    def every(self) -> range:
        half = 1 << (8 * self._integer.itemsize - 1)
        return range(-half, half)

    @cached_property
    def finite(self) -> range:
        return self.mirrored(self.dtype.max)

    @cached_property
    def numbers(self) -> range:
        """All but the NaNs."""
        return self.mirrored(np.inf) if np.isinf(self.dtype.round(np.inf)) else self.finite

    def mirrored(self, size: float) -> range:
        """From -size to size."""
        stop = int(self.of(size)) + 1
        return range(-stop, stop)

    def _flipped(self, words: Array) -> Array:
        """Negative floats count backwards. This is its own inverse."""
        if words.min(initial=0) >= 0:
            return words
        flipped = words ^ self.every[-1]
        return np.asarray(flipped if words.max() < 0 else np.where(words < 0, flipped, words))

    def typed(self, ordinals: ArrayLike) -> Array:
        """The very bits, signalling NaNs included."""
        return self._flipped(np.asarray(ordinals).astype(self._integer, copy=False)).view(self.dtype.numpy)

    def values(self, ordinals: ArrayLike) -> Array:
        with np.errstate(invalid="ignore"):
            return self.typed(ordinals).astype(np.float64)

    def of(self, values: ArrayLike) -> Array:
        """Of the values as the dtype rounds them."""
        return self._flipped(self.dtype.cast(values).view(self._integer)).astype(np.int64)

    def between(self, low: float, high: float, *, above: bool = False) -> range:
        """The numbers from `low` to `high`. With `above`, `low` itself is left out."""

        def value(ordinal: int) -> float:
            return float(self.values(ordinal))

        start = (bisect.bisect_right if above else bisect.bisect_left)(self.numbers, low, key=value)
        return self.numbers[start : bisect.bisect_right(self.numbers, high, key=value)]

    def binade(self, ordinal: int) -> range:
        """The ordinals that share its sign and exponent."""
        start = ordinal >> self.fraction_bits << self.fraction_bits
        return range(start, start + (1 << self.fraction_bits))


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
