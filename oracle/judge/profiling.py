"""Read graded outcomes for drawing."""

from collections.abc import Collection

import numpy as np

from oracle.cases.lines import Axis
from oracle.judge.graded import Graded
from oracle.report.error_profile import CloseUp, Places, bins_of, rows_of
from oracle.spec.case import Case
from oracle.spec.dtypes import Array
from oracle.spec.literals import brief
from oracle.spec.quantity import Mode, Quantity
from oracle.spec.units import Units


def unit_places(units: Units) -> Places:
    """By the natural variable, and by the next required tensor that has one real number for each unit."""
    bins, overload = bins_of(np.where(units.non_finite, np.nan, units.position)), units.overload
    for name in overload.required:
        tensor = overload.tensors[name]
        if tensor is not overload.main and tensor.real and not (tensor.core or tensor.factor):
            return Places(bins, name, rows_of(units.arrays[name]))
    return Places(bins)


def drawn_quantities(case: Case) -> list[Quantity]:
    """The value, and the first two derivatives by the main tensor."""
    own = ("", case.overload.main.name)
    return [each for each in case.quantities if each.mode is not Mode.JVP and each.arg in own and each.along in own]


def first_elements(array: Array) -> Array:
    return array.reshape(len(array), -1)[:, 0]


def held(case: Case, axes: Collection[Axis]) -> str:
    """The first unit's arguments, with a dot for each number that varies."""
    pairs = []
    for name, array in case.units.tensors.items():
        places = [axis.place for axis in axes if axis.name == name]
        items = ["·" if at in places else brief(x, case.dtype) for at, x in enumerate(array[0].ravel().tolist())]
        if items != ["·"] and not case.overload.tensors[name].derived:
            pairs.append(f"{name}={brief(items if array.ndim > 1 else items[0])}")
    changed = (name for name in case.options if name in case.settings and name != "reduction")
    return " ".join([*pairs, *(f"{name}={case.options[name]}" for name in changed)])


def close_up(graded: Graded) -> CloseUp | None:
    """Of a case that varies the main tensor's first element alone. Unsettled points are left out."""
    case, numbers = graded.case, graded.numbers
    if numbers is None or not graded.by_unit or graded.quantity not in drawn_quantities(case):
        return None
    axis = Axis(case.overload.main.name)
    rows = np.unique(axis.read(case.units), return_index=True)[1]
    rows = rows[~np.isnan(first_elements(numbers.expected.accurate_tolerance)[rows])]
    fields = (axis.read(case.units), numbers.expected.exact, numbers.observed, numbers.grades)
    return CloseUp(
        axis.label(case.overload), held(case, [axis]), *(tuple(first_elements(x)[rows].tolist()) for x in fields)
    )
