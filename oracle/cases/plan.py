"""How one scope's cases are put together, and those that try its numbers."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from oracle.case import Case, Manner
from oracle.cases import points
from oracle.cases.draw import Drawer
from oracle.cases.scope import Scope
from oracle.constraints import option_violations, shape_violations
from oracle.dtypes import DType
from oracle.probe import Kind
from oracle.spec import Scalar, Shape
from oracle.units import COTANGENT, Units, described

#: Values of options, and True for each optional tensor that is passed.
Setting: TypeAlias = Mapping[str, Scalar]

FIRST_ORDER = (Kind.VALUE, Kind.GRAD)
_BULK_POINTS, _BULK_ROWS = 1 << 16, 1 << 13
_EXACT_POINTS, _EXACT_ROWS = 3000, 192
#: For a function that has to be called on one point at a time.
_SINGLE_POINTS = 512


class Plan:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.form = scope, scope.form
        #: The options and optional tensors to vary, beside the reduction.
        self.toggles = [name for name in scope.free if name != "reduction" and self.tries(name)]
        #: Where a case holds the incoming gradient: a backward op takes it as its first tensor.
        self.cotangent = next(iter(self.form.tensors)) if self.form.backward else COTANGENT

    def drawer(self, purpose: object, setting: Setting | None = None, width: int = 3) -> Drawer:
        """Unreduced, unless the setting or a pin says otherwise."""
        setting = {**self.scope.reduced("none"), **(setting or {})}
        present = [name for name in setting if name in self.form.tensors]
        return Drawer(self.scope, self.scope.rng(purpose), self.scope.options(**setting), present, width)

    def packed(self, units: Units, **fields: Any) -> Case:
        """A case in which no unit can mask another: if the call has to reduce, it is made one unit at a time."""
        alone = self.form.summed(units.options) or self.form.ranks.stop == 1
        batch = self.form.batch(len(units)) or (len(units),)
        return Case.of(units, self.scope.dtype, batch, piece=1 if alone else None, **fields)

    def plain(self) -> Case:
        """An ordinary call, to learn what is offered at all."""
        return self.shaped(self.drawer("plain"), self.form.batch(4))

    def tour(self) -> Units:
        """The same whatever the seed, and with unit cotangents, for people to read."""
        scope = replace(self.scope, seed=0, free=tuple(set(self.scope.free) - {"ignore_index"}))
        drawer = Plan(scope).drawer("tour", width=2)
        parts = [points.tour_units(drawer), points.non_finite_units(drawer)]
        arrays = {key: np.concatenate([part.arrays[key] for part in parts]) for key in parts[0].arrays}
        for key, array in arrays.items():
            tensor = described(self.form, key)
            if key not in self.form.tensors or (tensor.factor and key not in scope.pins):
                arrays[key] = np.ones(array.shape) * (
                    np.arange(math.prod(array.shape[1:])).reshape(array.shape[1:]) == 0
                )
            elif self.form.shared(tensor, drawer.options):
                arrays[key] = np.broadcast_to(array[0], array.shape)
        return Units(self.form, arrays, drawer.options)

    def numerics(self) -> Iterator[Case]:
        """Edge points and bulk points under the default options."""
        edges = self.packed(points.edge_units(self.drawer("edges")))
        yield edges
        if not edges.piece:
            yield replace(edges, manner=Manner.TRAINING, kinds=(Kind.VALUE,))
        exact = self.scope.dtype is DType.FLOAT64 or self.form.stable is None or edges.piece
        if self.form.main.core:
            count = max(16, (_EXACT_ROWS if exact else _BULK_ROWS) // self.scope.limits.multiple)
        else:
            count = _SINGLE_POINTS if edges.piece else _EXACT_POINTS if exact else _BULK_POINTS
        units = points.bulk_units(self.drawer("bulk", width=min(5, self.form.widest)), count)
        yield self.packed(units, bulk=not exact, kinds=FIRST_ORDER if edges.piece else tuple(Kind))

    def tries(self, name: str) -> tuple[Scalar, ...]:
        return self.form.options[name].tries if name in self.form.options else (True,)

    def on(self, names: Any, turn: int) -> Setting:
        return {name: self.tries(name)[turn % len(self.tries(name))] for name in names}

    def reductions(self) -> list[Setting]:
        if "reduction" not in self.scope.free:
            return [{}]
        return [{"reduction": value} for value in self.form.options["reduction"].values]

    def default_reduction(self) -> Setting:
        return self.reductions()[0]

    def valid(self, drawer: Drawer) -> bool:
        return not any(option_violations(self.form, drawer.options))

    def case(self, units: Units, batch: Shape, **fields: Any) -> Case:
        return Case.of(units.take(slice(math.prod(batch))), self.scope.dtype, batch, **fields)

    def shaped(self, drawer: Drawer, batch: Shape) -> Case:
        units = drawer.units(max(1, math.prod(batch)))
        try:
            case = self.case(units, batch)
        except np.exceptions.AxisError:
            case = None
        if case is None or any(shape_violations(self.form, case.tensors, case.options)):
            # The options name an axis that this rank lacks.
            return self.case(units, (*batch, 1))
        return case
