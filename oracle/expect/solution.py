"""The truth about a call's units, from the cheapest source that may judge them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from oracle.expect.cache import remember
from oracle.expect.exact_truth import exact_truth
from oracle.expect.screen import screened_truth
from oracle.expect.truth import ANYTHING, Truth
from oracle.ops import OPS
from oracle.spec.case import TRAINING, Case
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Batching
from oracle.spec.quantity import Quantity
from oracle.spec.units import COTANGENT, Units, direction

#: Exact arithmetic takes about a second on this many numbers. Beyond it, the float64 reference goes first.
EXACT_SIZE = 1 << 14
#: A definition over a whole call takes many times more steps for each number.
_WHOLE_CALL_SIZE = 128
#: Results of more numbers than this are not worth their place in the cache. Their sensitivities are expensive too, and
#: are worked out only once some result needs them.
_LARGE_SIZE = 3 << 16
#: Only built-in overloads are cached: a user's definition can depend on anything.
_NAMES = {overload: f"{op.name}:{overload.label}" for op in OPS.values() for overload in op.overloads}


def essentials(units: Units, quantities: Sequence[Quantity]) -> Units:
    """The `units` without the arrays that the `quantities` depend on by a plain factor or not at all."""
    kept = {*units.tensors, *(direction(quantity.direction) for quantity in quantities)}
    if units.overload.output:
        kept.add(COTANGENT)
    return replace(units, arrays={key: array for key, array in units.arrays.items() if key in kept})


def is_too_large(units: Units) -> bool:
    """Whether the float64 reference goes first on these distinct `units`."""
    if units.overload.whole and units.unit_size > _WHOLE_CALL_SIZE:
        return True
    return len(units) * units.unit_size > EXACT_SIZE


def is_of_shared(units: Units, quantity: Quantity) -> bool:
    """Whether the `quantity` has the shape of a tensor that the `units` share."""
    return not quantity.like_output and units.overload.tensors[quantity.arg].batching is Batching.SHARED


def solved(
    method: Callable[..., Truth], units: Units, quantities: Sequence[Quantity], dtype: DType, *, sensitive: bool = True
) -> Truth:
    """The truth about the `units` by the `method`, which is exact or screened, through the cache where that pays."""
    if not len(units):
        return Truth(units, quantities)
    if units.overload in _NAMES and len(units) * units.unit_size <= _LARGE_SIZE:
        truth = Truth(units, quantities)
        # The reference knows no conventions, so its last two fields stay zero. So does a sensitivity that is not asked
        # for, except in float64, where it holds the reference's own error.
        screened_fields = 2 if sensitive or dtype is DType.FLOAT64 else 1
        fields = truth.matrix[: screened_fields if method is screened_truth else 4]
        options = {name: value for name, value in units.options.items() if name != "reduction"}
        key = repr((_NAMES[units.overload], method.__name__, sensitive, dtype, options, quantities, list(units.arrays)))

        def compute() -> Array:
            return method(units, quantities, dtype, sensitive=sensitive).matrix[: len(fields)]

        fields[:] = remember(key, map(units.once, units.arrays), compute, always=method is screened_truth).reshape(
            fields.shape
        )
    else:
        truth = method(units, quantities, dtype, sensitive=sensitive)
    if method is screened_truth and units.non_finite.any():
        truth.matrix[1][:, units.non_finite], truth.matrix[3][:, units.non_finite] = 0, ANYTHING
    return truth


@dataclass
class Solution:
    """The truth about the distinct units of a call."""

    units: Units
    dtype: DType
    truth: Truth
    #: For each unit of the call, its place among the distinct ones.
    place: Array
    #: The distinct units whose truth comes from the float64 reference alone.
    screened: Array
    #: False while the sensitivities are left at 0, which can only make the tolerances tighter.
    sensitive: bool = True

    @classmethod
    def of(cls, case: Case) -> "Solution":
        """For the `case`. If it is screened, the truth leaves out the derivatives by shared tensors."""
        units = essentials(case.units, case.quantities)
        first, place = units.distinct()
        units = units if len(first) == len(units) else units.take(first)
        size = len(units) * units.unit_size
        screened = case.overload.stable is not None and (case.bulk or is_too_large(units))
        quantities = tuple(each for each in case.quantities if not (screened and is_of_shared(units, each)))
        sensitive = not screened or (size <= _LARGE_SIZE and case.regime not in TRAINING)
        truth = solved(screened_truth if screened else exact_truth, units, quantities, case.dtype, sensitive=sensitive)
        return cls(units, case.dtype, truth, place, np.full(len(units), screened), sensitive)

    @classmethod
    def given(cls, units: Units, dtype: DType, truth: Truth) -> "Solution":
        """For `units` whose `truth` is at hand."""
        return cls(units, dtype, truth, np.arange(len(units)), np.zeros(len(units), bool))

    def add_sensitivities(self) -> None:
        """Work out the sensitivities, if they were left out."""
        if not self.sensitive:
            self.truth, self.sensitive = solved(screened_truth, self.units, self.truth.quantities, self.dtype), True

    def make_exact(self, index: Array) -> None:
        """Replace the reference's truth about the distinct units at the `index` by the exact one."""
        self.add_sensitivities()
        part = solved(exact_truth, self.units.take(index), self.truth.quantities, self.dtype)
        self.truth.matrix[..., index], self.screened[index] = part.matrix, False
