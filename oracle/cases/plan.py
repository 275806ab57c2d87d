"""How one scope's cases are put together, and those that try its numbers."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from oracle.cases import points
from oracle.cases.sampler import Sampler
from oracle.cases.scope import Scope
from oracle.spec.case import Case, Variant
from oracle.spec.constraints import option_violations, shape_violations
from oracle.spec.dtypes import DType
from oracle.spec.op import Scalar, Shape
from oracle.spec.quantity import Mode
from oracle.spec.units import COTANGENT, Units, described

#: Values of options, and True for each optional tensor that is passed.
Setting: TypeAlias = Mapping[str, Scalar]

FIRST_ORDER = (Mode.VALUE, Mode.GRAD)
_BULK_POINTS, _BULK_ROWS = 1 << 16, 1 << 13
_EXACT_POINTS, _EXACT_ROWS = 3000, 192
#: For a function that has to be called on one point at a time.
_SINGLE_POINTS = 512


class Plan:
    """Builds the cases of one scope."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.overload = scope, scope.overload
        #: The options and optional tensors to vary, beside the reduction.
        self.toggles = [name for name in scope.free if name != "reduction" and self.tries(name)]
        #: The tensors that large cases leave undifferentiated. The main one never is.
        self.untrained = frozenset(self.overload.tensors) - {self.overload.main.name, *self.overload.trained}
        #: Where a case holds the incoming gradient: a backward op takes it as its first tensor.
        self.cotangent = next(iter(self.overload.tensors)) if self.overload.backward else COTANGENT

    def sampler(self, purpose: object, setting: Setting | None = None, width: int = 3) -> Sampler:
        """Unreduced, unless the setting or a pin says otherwise."""
        setting = {**self.scope.reduced("none"), **(setting or {})}
        present = [name for name in setting if name in self.overload.tensors]
        return Sampler(self.scope, self.scope.rng(purpose), self.scope.options(**setting), present, width)

    def packed(self, units: Units, **fields: Any) -> Case:
        """A case in which no unit can mask another: if the call has to reduce, it is made one unit at a time."""
        alone = self.overload.summed(units.options) or self.overload.ranks.stop == 1
        batch = self.overload.batch(len(units)) or (len(units),)
        return Case.of(units, self.scope.dtype, batch, piece=1 if alone else None, **fields)

    def plain(self) -> Case:
        """An ordinary call, to learn what is offered at all."""
        if self.overload.whole:
            return self.overload.whole.plain(self)  # type: ignore[no-any-return]
        return self.shaped(self.sampler("plain"), self.overload.batch(4))

    def landmark_cases(self) -> Units:
        """The same whatever the seed, and with unit cotangents, for people to read."""
        scope = replace(self.scope, seed=0, free=tuple(set(self.scope.free) - {self.overload.ignore_option}))
        sampler = Plan(scope).sampler("tour", width=2)
        parts = [points.landmark_units(sampler), points.non_finite_units(sampler)]
        arrays = {key: np.concatenate([part.arrays[key] for part in parts]) for key in parts[0].arrays}
        for key, array in arrays.items():
            tensor = described(self.overload, key)
            if key not in self.overload.tensors or (tensor.factor and key not in scope.pins):
                arrays[key] = np.ones(array.shape) * (
                    np.arange(math.prod(array.shape[1:])).reshape(array.shape[1:]) == 0
                )
            elif self.overload.shared(tensor, sampler.options):
                arrays[key] = np.broadcast_to(array[0], array.shape)
        return Units(self.overload, arrays, sampler.options)

    def supplied(self) -> Iterator[Case]:
        """The units that the definition itself holds worth trying."""
        sampler = self.sampler("supplied")
        for part in self.overload.cases(sampler) if self.overload.cases else ():
            sizes = Units(self.overload, part, sampler.options).sizes if self.overload.main.name in part else {}
            present = [name for name in part if name in self.toggles]
            yield self.packed(replace(sampler, chosen_sizes=sizes, present=present).join([part]))

    def numerics(self) -> Iterator[Case]:
        """Edge points and bulk points under the default options."""
        edges = self.packed(points.edge_units(self.sampler("edges")))
        yield edges
        if not edges.piece:
            yield replace(edges, variant=Variant.TRAINING, modes=(Mode.VALUE,))
        exact = self.scope.dtype is DType.FLOAT64 or self.overload.stable is None or edges.piece
        if self.overload.main.core:
            count = max(16, (_EXACT_ROWS if exact else _BULK_ROWS) // self.scope.limits.multiple)
        else:
            count = _SINGLE_POINTS if edges.piece else _EXACT_POINTS if exact else _BULK_POINTS
        units = points.bulk_units(self.sampler("bulk", width=min(5, self.overload.widest)), count)
        yield self.packed(units, bulk=not exact, modes=FIRST_ORDER if edges.piece else tuple(Mode))

    def tries(self, name: str) -> tuple[Scalar, ...]:
        """The values to try for the option `name`, or True for an optional tensor."""
        return self.overload.options[name].tries if name in self.overload.options else (True,)

    def on(self, names: Any, turn: int) -> Setting:
        """A setting that switches on all the `names`, each with its value of this `turn`."""
        return {name: self.tries(name)[turn % len(self.tries(name))] for name in names}

    def reductions(self) -> list[Setting]:
        """A setting for each reduction that is offered, the default first."""
        if "reduction" not in self.scope.free:
            return [{}]
        return [{"reduction": value} for value in self.overload.options["reduction"].values]

    def default_reduction(self) -> Setting:
        """The setting for the op's default reduction."""
        return self.reductions()[0]

    def valid(self, sampler: Sampler) -> bool:
        """Whether the `sampler`'s options go together."""
        return not any(option_violations(self.overload, sampler.options))

    def case(self, units: Units, batch: Shape, **fields: Any) -> Case:
        """A call on as many of the `units` as the `batch` shape holds, with these `fields` of `Case`."""
        return Case.of(units.take(slice(math.prod(batch))), self.scope.dtype, batch, **fields)

    def shaped(self, sampler: Sampler, batch: Shape) -> Case:
        """A call on ordinary units from the `sampler`, in the `batch` shape."""
        units = sampler.units(max(1, math.prod(batch)))
        try:
            case = self.case(units, batch)
        except np.exceptions.AxisError:
            case = None
        if case is None or any(shape_violations(self.overload, case.tensors, case.options)):
            # The options name an axis that this rank lacks.
            return self.case(units, (*batch, 1))
        return case
