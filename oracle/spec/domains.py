"""The sets that arguments are drawn from."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

import numpy as np

from oracle.spec.dtypes import Array


@dataclass(frozen=True)
class Interval:
    """Real numbers from `low` to `high`."""

    low: float = -inf
    high: float = inf
    #: Whether `low` itself is left out.
    above: bool = False
    #: Hard labels: exact by nature, so no rounding error is credited to them.
    hard: tuple[float, ...] = ()
    #: Only the hard labels are allowed.
    discrete: bool = False
    #: Each row sums to 1.
    simplex: bool = False
    #: A factor of the result, drawn at moderate sizes. The op's scale carries it.
    factor: bool = False

    def contains(self, values: Array) -> Array:
        inside = ((values > self.low) if self.above else (values >= self.low)) & (values <= self.high)
        hard = np.isin(values, self.hard)
        return np.asarray(hard if self.discrete else inside | hard)

    def __str__(self) -> str:
        if self.discrete:
            return "{" + ", ".join(f"{label:g}" for label in self.hard) + "}"
        if (self.low, self.high) == (-inf, inf):
            return "real"
        opening = "(" if self.above or self.low == -inf else "["
        text = f"{opening}{self.low:g}, {self.high:g}{')' if self.high == inf else ']'}"
        return f"{text}, rows sum to 1" if self.simplex else text


@dataclass(frozen=True)
class Classes:
    """Indices along the core axis `of`, or the value of the op's `ignore_index`."""

    of: str = "C"

    def __str__(self) -> str:
        return f"integer in [0, {self.of})"


@dataclass(frozen=True)
class Integers:
    """Integers with a structure of their own.

    Both functions name what they need out of the options, the core sizes (`C`, ...) and the tensors declared
    earlier, each with one leading batch axis. `draw` may also name `rng` and `count`.
    """

    text: str
    draw: Callable[..., Array]
    valid: Callable[..., Array]

    def __str__(self) -> str:
        return self.text


Domain = Interval | Classes | Integers

REAL = Interval()
NON_NEGATIVE = Interval(0)
POSITIVE = Interval(0, above=True)
PROBABILITY = Interval(0, 1)
LOG_PROBABILITY = Interval(high=0)
LABEL = Interval(0, 1, hard=(0, 1))
HARD_LABEL = Interval(0, 1, hard=(0, 1), discrete=True)
SIGN = Interval(-1, 1, hard=(1, -1), discrete=True)
DISTRIBUTION = Interval(0, 1, hard=(0, 1), simplex=True)
WEIGHT = Interval(0, factor=True)
COTANGENT = Interval(factor=True)
