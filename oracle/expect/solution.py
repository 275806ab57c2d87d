"""The truth about a case's units, from the cheapest source that may judge them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from oracle.expect.cache import remember
from oracle.expect.exact_truth import exact_truth
from oracle.expect.screen import screened_truth
from oracle.expect.truth import Truth
from oracle.ops import OPS
from oracle.spec.case import Case
from oracle.spec.dtypes import Array, DType
from oracle.spec.quantity import Quantity
from oracle.spec.units import COTANGENT, Units, direction

#: Only built-in overloads are cached: a user's definition can depend on anything.
_NAMES = {overload: f"{op.name}:{overload.label}" for op in OPS.values() for overload in op.overloads}


def essentials(units: Units, quantities: Sequence[Quantity]) -> Units:
    """Without what the results do not depend on, or depend on by a plain factor, so that more units coincide."""
    kept = {*units.tensors, *(direction(quantity.direction) for quantity in quantities)}
    if units.overload.output:
        kept.add(COTANGENT)
    return replace(units, arrays={key: array for key, array in units.arrays.items() if key in kept})


class Solution:
    """`truth` covers the distinct units; `place` maps each unit of the case to one of them."""

    def __init__(self, case: Case) -> None:
        self._dtype = case.dtype
        units = essentials(case.units, case.quantities)
        self.first, self.place = units.distinct()
        self.units = units if len(self.first) == len(units) else units.take(self.first)
        # The JAX reference is not exact enough to judge float64.
        screened = case.bulk and case.overload.stable is not None and case.dtype is not DType.FLOAT64
        #: The distinct units whose truth comes from the JAX reference alone.
        self.screened = np.full(len(self.units), screened)
        self.truth = self._solve(screened_truth if screened else exact_truth, self.units, case.quantities)

    def make_exact(self, index: Array) -> None:
        self.truth.matrix[..., index] = self._solve(exact_truth, self.units.take(index), self.truth.quantities).matrix
        self.screened[index] = False

    def _solve(self, method: Callable[..., Truth], units: Units, quantities: Sequence[Quantity]) -> Truth:
        truth = Truth(units, quantities)
        if not len(units):
            return truth
        # The JAX reference knows no conventions, so its last two fields stay zero.
        fields = truth.matrix[: 2 if method is screened_truth else 4]

        def compute() -> Array:
            return method(units, quantities, self._dtype).matrix[: len(fields)]

        if units.overload in _NAMES:
            options = {name: value for name, value in units.options.items() if name != "reduction"}
            key = repr((_NAMES[units.overload], method.__name__, self._dtype, options, quantities, list(units.arrays)))
            fields[:] = remember(key, units.arrays.values(), compute).reshape(fields.shape)
        else:
            fields[:] = compute()
        return truth
