"""The state of one pass of a definition over many points at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from oracle.exact.arithmetic import Arithmetic
from oracle.exact.marks import INDETERMINATE, OPPOSED, OUTSIDE
from oracle.spec.dtypes import Array, DType


class Fork(BaseException):
    """An `if` went both ways: each part of the points is run again on its own."""

    def __init__(self, taken: Array) -> None:
        self.taken = taken


class PassState:
    """Each mask has one entry per point."""

    def __init__(self, arithmetic: Arithmetic, count: int, dtype: DType, forced_branches: tuple[int, ...]) -> None:
        self.arithmetic = arithmetic
        self.dtype = dtype
        #: A function may ask for its tensors' dtype, as with `finfo`, so that is part of its meaning.
        self.called_in = _called_in.get() or dtype
        #: Errors below this cannot matter in the dtype.
        self.floor = dtype.tiny * 2.0**-62
        #: The signs given to a point's first, second, ... comparison that rounding in the dtype could flip.
        self.forced_branches = forced_branches
        #: A comparison was an exact tie, or a pole was hit: the point may be a kink or a jump.
        self.tied = np.zeros(count, bool)
        #: How many comparisons rounding in the dtype could flip.
        self.near = np.zeros(count, int)
        #: Mathematics has no answer.
        self.open = np.zeros(count, bool)
        #: The formula left its domain.
        self.undefined = np.zeros(count, bool)
        #: More precision is needed.
        self.unsettled = np.zeros(count, bool)
        #: The definition's steps are those of real code, so one whose result the dtype holds makes no error.
        self.as_written = False
        #: Whether the results of matmuls are rounded to the dtype.
        self.storing = False
        #: Whether new numbers get marks.
        self.marking = True

    def depends_on(self, marks: Array | None) -> None:
        """Note that the results depend on a number with these `marks`."""
        if marks is not None:
            self.undefined |= anywhere(marks & OUTSIDE > 0)
            self.open |= anywhere(marks & (OPPOSED | INDETERMINATE) > 0)

    @contextmanager
    def unmarked(self) -> Iterator[None]:
        """Numbers that are made inside get no marks."""
        before, self.marking = self.marking, False
        try:
            yield
        finally:
            self.marking = before

    def forced(self, near: Array, sign: Array) -> Array:
        """The signs of a comparison, where those that are `near` may go either way."""
        forced = np.take(self.forced_branches, self.near, mode="wrap") if self.forced_branches else sign
        self.near += anywhere(near)
        return np.where(near, forced, sign)


def anywhere(mask: Array) -> Array:
    """Reduce (*core, points) to (points,)."""
    return mask if mask.ndim == 1 else np.logical_or.reduce(mask, tuple(range(mask.ndim - 1)))


current: ContextVar[PassState] = ContextVar("run")
_called_in: ContextVar[DType | None] = ContextVar("called_in", default=None)


@contextmanager
def called_in(dtype: DType) -> Iterator[None]:
    """Inside, definitions mean what they do in the `dtype`, even if their results are settled for a wider one."""
    token = _called_in.set(dtype)
    try:
        yield
    finally:
        _called_in.reset(token)
