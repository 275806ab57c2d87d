"""Marks on the elements of a number that is infinite or undefined.

Such an element holds a finite stand-in, so that a branch which is not selected, and its derivative, do no harm.
Its mark travels with it, and counts only if it reaches the result or decides an `if`.
"""

from collections.abc import Callable, Sequence

import numpy as np

from oracle.spec.dtypes import Array

#: A pole, such as log 0, or an infinite constant.
INFINITE = 1
#: Infinity less infinity. A factor of 0 removes it, as in p (log p - log q) at p = q = 0.
OPPOSED = 2
#: 0 / 0, infinity over infinity, or NaN.
INDETERMINATE = 4
#: Outside a function's real domain, such as log(-1).
OUTSIDE = 8
UNDEFINED = OPPOSED | INDETERMINATE | OUTSIDE

#: Every arithmetic's stand-in for infinity is larger than this.
VAST = 2.0**800


def marked(*conditions: tuple[Array, int]) -> Array | None:
    """Each mark where its mask holds, or None if none does."""
    found = [np.where(mask, np.int8(mark), np.int8(0)) for mask, mark in conditions if mask.any()]
    return union(found)


def union(marks: Sequence[Array | None]) -> Array | None:
    """All the `marks` of each element, or None if there are none."""
    found = [each for each in marks if each is not None]
    return np.bitwise_or.reduce(np.broadcast_arrays(*found)) if found else None


def moved(step: Callable[..., Array], values: Sequence[Array], marks: Sequence[Array | None]) -> Array | None:
    """The marks after a `step` that moves or adds the elements of `values`, which have these `marks`."""
    whole = [np.zeros(x.shape, np.int8) if each is None else each for x, each in zip(values, marks, strict=True)]

    def reached(masks: Sequence[Array]) -> Array:
        return np.asarray(step(*(mask.astype(float) for mask in masks)) > 0)

    present = [mark for mark in (OPPOSED, INDETERMINATE, OUTSIDE) if any((each & mark).any() for each in whole)]
    up, down = (
        reached([(each & INFINITE > 0) & (sign * x.astype(float) > 0) for x, each in zip(values, whole, strict=True)])
        for sign in (1, -1)
    )
    carried = [(reached([each & mark > 0 for each in whole]), mark) for mark in present]
    return marked((up | down, INFINITE), (up & down, OPPOSED), *carried)


def fitted(marks: Array | None, value: Array) -> Array | None:
    """The `marks` in the shape of `value`, without INFINITE where that is finite again, as 1 / inf is."""
    if marks is None:
        return None
    marks = np.broadcast_to(marks, np.broadcast_shapes(marks.shape, value.shape))
    if (marks & INFINITE).any():
        marks = np.where(np.abs(value.astype(float)) < VAST, marks & ~INFINITE, marks)
    return marks if marks.any() else None
