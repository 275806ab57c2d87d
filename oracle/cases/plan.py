"""Every case of a comparison, simplest first, so that a fault is met where it is easiest to read."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from oracle.case import Case, Manner
from oracle.cases import points, values
from oracle.cases.draw import Drawer
from oracle.cases.scope import Scope
from oracle.constraints import option_violations, shape_violations, violations
from oracle.domains import Classes
from oracle.dtypes import DType
from oracle.probe import Kind, Probe
from oracle.spec import Batching, Scalar, Shape
from oracle.units import COTANGENT, Units, described, direction

#: Values of options, and True for each optional tensor that is passed.
Setting: TypeAlias = Mapping[str, Scalar]

FIRST_ORDER = (Kind.VALUE, Kind.GRAD)
_BULK_POINTS, _BULK_ROWS = 1 << 16, 1 << 13
_EXACT_POINTS, _EXACT_ROWS = 3000, 192
#: For a function that has to be called on one point at a time.
_SINGLE_POINTS = 512
#: One past, one short of, and a whole number of the usual vector and block widths.
_LENGTHS = (7, 33, 127, 1024, 1025)
_WIDTHS = (1, 2, 8, 17, 256, 129, 1031)
_LONG = (1 << 18) + 37
#: A long case repeats this many units, so that exact arithmetic can judge it.
_PERIOD = 61


class Plan:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.form = scope, scope.form
        self._toggles = [name for name in scope.free if name != "reduction" and self._tries(name)]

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

    def options(self) -> Iterator[Case]:
        """Each value of each option alone, then all together, at the landmarks that they move."""
        alone = [{name: value} for name in self._toggles for value in self._tries(name)]
        together = [self._on(self._toggles, turn) for turn in range(2)] if len(self._toggles) > 1 else []
        for setting in alone + together:
            if self._valid(drawer := self.drawer(setting, setting)):
                yield self.packed(points.edge_units(drawer, values.moderate))

    def combinations(self) -> Iterator[Case]:
        """Every subset of the options under every reduction, with some weights zero and some labels ignored."""
        sizes = range(len(self._toggles) + 1) if len(self._toggles) < 5 else (0, 1, 2, len(self._toggles))
        subsets = [subset for size in sizes for subset in itertools.combinations(self._toggles, size)]
        for turn, subset in enumerate(subsets):
            for reduction in self._reductions():
                drawer = self.drawer(subset, {**self._on(subset, turn), **reduction}, width=4)
                if self._valid(drawer) and (len(subset) > 1 or drawer.options != self.drawer("").options or subset):
                    case = self.shaped(drawer, self.form.batch(6))
                    yield self._with_zero_weight(case) if turn % 2 else case
        yield from self._with_far_factors()

    def structures(self) -> Iterator[Case]:
        """Ranks, empty and broadcast tensors, lengths around block widths, wide rows and long reductions."""
        everything, mean = self._on(self._toggles, 0), self.default_reduction()
        settings = itertools.cycle([{**everything, **mean}, mean, everything, {}])
        batches: list[Shape] = [(), (), (1,), (2, 3), (3, 3), (3, 1), (2, 3, 2), (2, 1, 2, 3)]
        for batch, setting in zip(batches, settings, strict=False):
            if len(batch) in self.form.ranks:
                yield self.shaped(self.drawer(batch, setting), batch)
        for reduction, batch in zip(self._reductions(), itertools.cycle([(0,), (2, 0)]), strict=False):
            if self.form.empty and self.form.ranks.stop > 1:
                yield self.shaped(
                    self.drawer(batch, reduction),
                    batch if len(batch) in self.form.ranks else self.form.batch(0),
                )
        yield from self._deep_batches()
        yield from self._broadcasts(everything)
        yield from self._all_ignored(everything)
        for length, setting in zip(_LENGTHS, ({}, mean, {}, mean, mean), strict=True):
            yield self._repeating(self.drawer(length, setting), self.form.batch(length))
        for width, setting in zip(_WIDTHS, itertools.cycle([mean, everything]), strict=False):
            if self.form.main.core and width <= self.form.widest:
                units = points.wide_units(self.drawer(width, setting, width), 3 if width < 1000 else 2)
                yield self._case(units, self.form.batch(len(units)), kinds=tuple(Kind) if width < 100 else FIRST_ORDER)
        if "reduction" in self.form.options:
            yield self._repeating(self.drawer("sum", self.scope.reduced("sum")), self.form.batch(4099))

    def accumulations(self) -> Iterator[Case]:
        """Sums long enough to expose a narrow accumulator."""
        if self.form.main.core and (width := min(self.form.widest, 50257)) > _WIDTHS[-1]:
            exact = self.scope.dtype is DType.FLOAT64 or self.form.stable is None
            units = points.wide_units(self.drawer("wide", width=4099 if exact else width), 2)
            # The slope by the partner of a masked logit is infinite, which only exact arithmetic can tell.
            focus = Probe(Kind.GRAD, self.form.main.name) if self.form.main.masked and not exact else None
            yield self._case(units, self.form.batch(2), kinds=FIRST_ORDER, bulk=not exact, focus=focus)
        if "reduction" in self.form.options and self.form.ranks.stop > 1:
            mean = self.default_reduction()
            length = _LONG // (1 if self.form.widest > _WIDTHS[-1] else 16) // self.scope.width(1)
            yield self._repeating(self.drawer("long", mean, width=2), self.form.batch(length))
            if self.form.main.core and 2 in self.form.ranks:
                yield self._repeating(self.drawer("deep", {**self._on(self._toggles, 0), **mean}, 2), (2, length // 4))
        else:
            yield self._repeating(self.drawer("long", width=2), self.form.batch(min(_LONG, 70001)))

    def manners(self) -> Iterator[Case]:
        """The same small calls, made in every other way."""
        batch = (3, 4) if 2 in self.form.ranks else self.form.batch(4)
        settings = [{}, {**self._on(self._toggles, 0), **self.default_reduction()}]
        for setting in settings[: 1 + bool(settings[1])]:
            case = self.shaped(self.drawer("manners", setting), batch)
            for manner in Manner:
                if manner is Manner.EXPANDED:
                    yield from self._expanded(case)
                elif manner.mixed and (self.scope.dtype is DType.FLOAT64 or len(case.units.reals) < 2):
                    continue
                elif manner is not Manner.PLAIN:
                    only_value = manner in (Manner.OUT, Manner.TRAINING)
                    yield replace(case, manner=manner, kinds=(Kind.VALUE,) if only_value else FIRST_ORDER)

    def _tries(self, name: str) -> tuple[Scalar, ...]:
        return self.form.options[name].tries if name in self.form.options else (True,)

    def _on(self, names: Any, turn: int) -> Setting:
        return {name: self._tries(name)[turn % len(self._tries(name))] for name in names}

    def _reductions(self) -> list[Setting]:
        if "reduction" not in self.scope.free:
            return [{}]
        return [{"reduction": value} for value in self.form.options["reduction"].values]

    def default_reduction(self) -> Setting:
        return self._reductions()[0]

    def _valid(self, drawer: Drawer) -> bool:
        return not any(option_violations(self.form, drawer.options))

    def _case(self, units: Units, batch: Shape, **fields: Any) -> Case:
        return Case.of(units.take(slice(math.prod(batch))), self.scope.dtype, batch, **fields)

    def shaped(self, drawer: Drawer, batch: Shape) -> Case:
        units = drawer.units(max(1, math.prod(batch)))
        try:
            case = self._case(units, batch)
        except np.exceptions.AxisError:
            case = None
        if case is None or any(shape_violations(self.form, case.tensors, case.options)):
            # The options name an axis that this rank lacks.
            return self._case(units, (*batch, 1))
        return case

    def _repeating(self, drawer: Drawer, batch: Shape) -> Case:
        count = math.prod(batch)
        units = drawer.units(min(count, _PERIOD)).take(np.arange(count) % _PERIOD)
        case = self._case(units, batch, kinds=FIRST_ORDER)
        if count > 1 << 14 and self.form.reduction(case.options) not in ("none", "sum"):
            # As under loss scaling: otherwise the gradient of a long mean is subnormal in float16.
            key = next(iter(self.form.tensors)) if self.form.backward else COTANGENT
            return case.updated({key: case.arrays[key] * 1024})
        return case

    def _with_zero_weight(self, case: Case) -> Case:
        changed = {}
        for name, array in case.tensors.items():
            if self.form.tensors[name].factor and array.size > 1 and name not in self.scope.pins:
                changed[name] = np.where(np.arange(array.size).reshape(array.shape) == 1, 0, array)
        return case.updated(changed)

    def _with_far_factors(self) -> Iterator[Case]:
        """Tiny weights, then vast ones under a scaled loss: they meet any clamp or epsilon on them or on their sum."""
        half = self.scope.dtype is DType.FLOAT16
        gains = (2.0**-7, 32) if half else (2.0**-16, 2.0**16)
        for gain, reduction in zip(gains, itertools.cycle(self._reductions()), strict=False):
            drawer = self.drawer(gain, {**self._on(self._toggles, 0), **reduction}, width=4)
            keys = [each.name for each in drawer.tensors if each.factor and each.name not in self.scope.pins]
            # The op's scale does not carry the cotangent of a row of outputs.
            keys += [COTANGENT] * (gain > 1 and not (half or self.form.output or self.form.backward))
            if keys and self._valid(drawer):
                case = self.shaped(drawer, self.form.batch(6))
                yield case.updated({key: case.arrays[key] * gain for key in keys})

    def _deep_batches(self) -> Iterator[Case]:
        """The other reductions, and a middle axis as `dim`, where three batch axes tell them apart."""
        others = [each for each in self._reductions()[1:] if self.form.reduction(each) != "none"]
        for reduction in others or [{}] * ("dim" in self._toggles):
            drawer = self.drawer("three axes", {**self._on(self._toggles, 1), **reduction})
            if 3 in self.form.ranks and self._valid(drawer):
                yield self.shaped(drawer, (2, 3, 4))

    def _broadcasts(self, everything: Setting) -> Iterator[Case]:
        cuts: list[Any] = [np.s_[0], np.s_[:, :1], np.s_[0, 0]]
        for cut, reduction in zip(cuts, itertools.cycle(self._reductions()), strict=False):
            drawer = self.drawer("broadcast", {**everything, **reduction})
            kinds = (Batching.BROADCAST, Batching.ONE_AXIS) if cut is cuts[1] else (Batching.BROADCAST,)
            names = [each.name for each in drawer.tensors if each.batching in kinds]
            if names and 2 in self.form.ranks:
                # A square batch, so that broadcasting along the wrong axis raises nothing and has to be seen.
                case = self.shaped(drawer, (3, 3))
                keys = [key for name in names for key in (name, direction(name)) if key in case.arrays]
                yield case.updated({key: np.asarray(case.arrays[key][cut]) for key in keys})

    def _all_ignored(self, everything: Setting) -> Iterator[Case]:
        target = self.form.tensors.get("target")
        for reduction in self._reductions():
            drawer = self.drawer("ignored", {**everything, **reduction})
            if target and drawer.ignores and (isinstance(target.domain, Classes) or not target.core):
                case = self.shaped(drawer, self.form.batch(3))
                yield case.updated({"target": np.full_like(case.arrays["target"], drawer.options["ignore_index"])})

    def _expanded(self, case: Case) -> Iterator[Case]:
        """Constant along their first axis: the cotangent, as sum() hands it back, and then each tensor."""
        for keys in (
            [COTANGENT],
            [self.form.main.name],
            [key for key in case.tensors if key != self.form.main.name],
        ):
            arrays = {
                key: case.arrays[key] for key in keys if not self.form.shared(described(self.form, key), case.options)
            }
            arrays = {
                key: np.broadcast_to(x[:1], x.shape)
                for key, x in arrays.items()
                if x.ndim > len(described(self.form, key).core)
            }
            expanded = replace(case.updated(arrays), manner=Manner.EXPANDED, kinds=FIRST_ORDER)
            if arrays and not violations(self.form, expanded.tensors, expanded.options):
                yield expanded
