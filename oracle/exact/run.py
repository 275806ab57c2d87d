"""The state of one pass of a definition over many points at once."""

from contextvars import ContextVar

import numpy as np

from oracle.dtypes import Array, DType
from oracle.exact.arithmetic import Arithmetic


class Fork(BaseException):
    """An `if` went both ways: each part of the points is run again on its own."""

    def __init__(self, taken: Array) -> None:
        self.taken = taken


class Run:
    """Each mask has one entry per point."""

    def __init__(self, arithmetic: Arithmetic, count: int, dtype: DType, lean: int) -> None:
        self.arithmetic = arithmetic
        self.dtype = dtype
        #: Errors below this cannot matter in the dtype.
        self.floor = dtype.tiny * 2.0**-62
        #: If not 0, the sign given to every comparison that rounding in the dtype could flip.
        self.lean = lean
        #: A comparison was an exact tie, or a pole was hit: the point may be a kink or a jump.
        self.tied = np.zeros(count, bool)
        #: Rounding in the dtype could flip a comparison.
        self.near = np.zeros(count, bool)
        #: Mathematics has no answer.
        self.open = np.zeros(count, bool)
        #: The formula left its domain.
        self.undefined = np.zeros(count, bool)
        #: More precision is needed.
        self.unsettled = np.zeros(count, bool)


def anywhere(mask: Array) -> Array:
    """Reduce (*core, points) to (points,)."""
    return np.asarray(mask.any(axis=tuple(range(mask.ndim - 1))))


current: ContextVar[Run] = ContextVar("run")
