"""The same kind of call with fewer units, for an implementation that is too slow for the whole of it."""

import math
from dataclasses import replace

import numpy as np

from oracle.spec.case import Case

#: A call of this many units is left whole. So is every case that tries a layout, a rank or broadcasting.
FEWEST_UNITS = 24


def scaled_down(case: Case, count: int) -> Case:
    """The `case` with about `count` of its units, and with its options, its rank and its width."""
    count, own = max(count, FEWEST_UNITS), math.prod(case.batch)
    if case.count <= count:
        return case
    if own <= count:
        return replace(case, copies=count // own)
    axis = int(np.argmax(case.batch))
    length = max(1, case.batch[axis] * count // own)
    if case.regime:
        # Every 2^k-th unit keeps a workload's share of padding, and leaves a mean that divides without a rounding.
        kept = np.arange(0, case.batch[axis], 1 << math.ceil(math.log2(case.batch[axis] / length)))
    else:
        # Not at a fixed step, which would meet the same one of the labels that edge points cycle through. The length
        # is odd, so that no block of a kernel divides it.
        kept = np.sort(np.random.default_rng(own).choice(case.batch[axis], (length - 1) | 1, replace=False))
    index = np.arange(own).reshape(case.batch).take(kept, axis)
    smaller = Case.of(case.units.take(index.ravel()), case.dtype, index.shape, piece=case.piece)
    return replace(case, arrays=smaller.arrays, copies=1)
