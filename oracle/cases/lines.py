"""Units for drawing: all alike and plain, but for the one or two numbers that vary."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from oracle.cases import values
from oracle.cases.plan import Plan
from oracle.spec.domains import Classes, Interval
from oracle.spec.dtypes import Array
from oracle.spec.op import Overload, Tensor, invoke
from oracle.spec.units import Units


@dataclass(frozen=True)
class Axis:
    """One number of a unit: a tensor, and a place in its flattened core."""

    name: str
    place: int = 0

    def label(self, overload: Overload) -> str:
        return f"{self.name}[{self.place}]" if overload.tensors[self.name].core else self.name

    def read(self, units: Units) -> Array:
        return units.arrays[self.name].reshape(len(units), -1)[:, self.place]


def plain_unit(plan: Plan) -> Units:
    """Its cotangent and directions pick out first elements, so that derivatives are plain partial ones."""
    unit, scope = plan.landmark_cases().take([0]), plan.scope
    origins = {tensor.relative_to for tensor in scope.overload.tensors.values()}
    chosen = {}
    for name, array in unit.tensors.items():
        tensor = scope.overload.tensors[name]
        if name in scope.pins or tensor.factor or tensor.derived:
            continue
        if isinstance(tensor.domain, Classes) or name in origins or tensor.relative_to == "max":
            chosen[name] = np.zeros_like(array)
        elif isinstance(tensor.domain, Interval):
            chosen[name] = _plain(scope.overload, tensor, array, turn=len(chosen))
    return unit.updated(chosen)


def _plain(overload: Overload, tensor: Tensor, like: Array, turn: int) -> Array:
    domain = tensor.domain
    assert isinstance(domain, Interval)
    if domain.simplex:
        return np.broadcast_to(np.arange(like.shape[-1]) == 0, like.shape).astype(float)
    if domain.hard:
        # A log-probability counts for nothing against a label of 0.
        return np.full(like.shape, float(domain.hard[-1 if overload.main.masked else 0]))
    # Not 0, nor an end of the domain, nor a row of equal numbers: many ops are trivial there.
    inner = [x for x in (1, -2, 0.25, -0.5, 3) if domain.low < x < domain.high] or [(domain.low + domain.high) / 2]
    return np.resize(np.roll(np.array(inner, float), -turn * bool(tensor.core)), like.shape)


def varied(unit: Units, along: Mapping[Axis, Array]) -> Units:
    """A copy of the unit for each of the values, which are equally many on every axis."""
    units = unit.take(np.zeros(len(next(iter(along.values()))), int))
    for axis, numbers in along.items():
        rows = units.arrays[axis.name].reshape(len(units), -1).copy()
        rows[:, axis.place] = numbers
        units = units.updated({axis.name: rows.reshape(units.arrays[axis.name].shape)})
    return units


def main_domain(overload: Overload) -> Interval:
    assert isinstance(overload.main.domain, Interval)
    return overload.main.domain


def landmarks_of(unit: Units) -> list[float]:
    """As values of the main tensor's first element: the op's own, and then 0."""
    overload = unit.overload
    origin = (
        float(Axis(overload.main.relative_to).read(unit)[0])
        if overload.main.relative_to and overload.main.relative_to in unit.arrays
        else 0.0
    )
    marks = np.array([*invoke(overload.landmarks, unit.options), 0], float) + origin
    return list(dict.fromkeys(marks[np.isfinite(marks) & main_domain(overload).contains(marks)].tolist()))


def window(unit: Units) -> tuple[float, float]:
    """A stretch of ordinary inputs that holds the landmarks."""
    domain = main_domain(unit.overload)
    marks = landmarks_of(unit) or [domain.low if np.isfinite(domain.low) else domain.high]
    return max(min(marks) - 4, domain.low), min(max(marks) + 4, domain.high)


def close_up_units(plan: Plan) -> Units:
    """A short line through the landmarks, for reports."""
    unit, overload = plain_unit(plan), plan.overload
    inputs = values.within(
        main_domain(overload), plan.scope.dtype, [*landmarks_of(unit), *np.linspace(*window(unit), 17)]
    )
    fixed = overload.main.name in plan.scope.pins or not len(inputs)
    return unit if fixed else varied(unit, {Axis(overload.main.name): inputs})
