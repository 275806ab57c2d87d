"""Complete units: the arrays that a case chose, and ordinary values for everything else."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from oracle.cases.scope import Scope
from oracle.cases.values import is_mask, ordinary
from oracle.spec.domains import Classes, Integers, Interval
from oracle.spec.dtypes import Array
from oracle.spec.op import Options, Shape, Tensor, invoke
from oracle.spec.units import COTANGENT, Units, direction, per_unit


@dataclass(frozen=True)
class Sampler:
    """Draws units that could share one call."""

    scope: Scope
    rng: np.random.Generator
    options: Options
    #: The optional tensors to pass.
    present: Collection[str] = ()
    width: int = 3
    #: Core sizes that take the place of those that follow from the width.
    chosen_sizes: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The size of each core axis, by letter."""
        overload = self.scope.overload
        return overload.with_output_sizes({**overload.core_sizes(self.scope.width(self.width)), **self.chosen_sizes})

    @cached_property
    def tensors(self) -> list[Tensor]:
        """The tensors that are passed."""
        passed = {*self.scope.overload.required, *self.present, *self.scope.always, *self.scope.pins}
        return [tensor for name, tensor in self.scope.overload.tensors.items() if name in passed]

    @cached_property
    def data(self) -> list[Tensor]:
        """The real tensors that can differ from unit to unit, and are more than a factor. The main one is first."""
        overload = self.scope.overload
        free = [
            each
            for each in self.tensors
            if each.real and not (each.factor or each.derived or overload.shared(each, self.options))
        ]
        return sorted(free, key=lambda tensor: tensor is not overload.main)

    @cached_property
    def landmarks(self) -> Sequence[float]:
        """The op's finite landmarks under these options."""
        return [mark for mark in invoke(self.scope.overload.landmarks, self.options) if np.isfinite(mark)]

    def core(self, tensor: Tensor) -> Shape:
        """The shape of one unit's part of the `tensor`."""
        return tuple(self.sizes[letter] for letter in tensor.core)

    def ordinary(self, tensor: Tensor, count: int) -> Array:
        """Ordinary values of the `tensor` for `count` units, rounded to the dtype."""
        assert isinstance(tensor.domain, Interval)
        return self.scope.dtype.round(ordinary(tensor.domain, self.rng, (count, *self.core(tensor))))

    def units(self, count: int, chosen: Mapping[str, Array] | None = None, *, aim: bool = True) -> Units:
        """`count` units with the `chosen` arrays. With `aim`, no label points at a masked class."""
        scope, overload = self.scope, self.scope.overload
        arrays: dict[str, Array] = {}
        for tensor in self.tensors:
            shape = (count, *self.core(tensor))
            if tensor.name in scope.pins:
                array = np.asarray(scope.pins[tensor.name], float if tensor.real else np.int64)
            elif chosen and tensor.name in chosen:
                array = chosen[tensor.name]
            else:
                array = self._fresh(tensor, 1 if overload.shared(tensor, self.options) else count, arrays, aim)
            array = tensor.arranged(np.broadcast_to(array, shape)) if tensor.arranged else array
            arrays[tensor.name] = np.broadcast_to(scope.dtype.round(array) if tensor.real else array, shape)
        for name in overload.differentiable:
            if name in arrays:
                arrays[direction(name)] = self._seed(
                    overload.tensors[name], count, overload.shared(overload.tensors[name], self.options)
                )
        arrays[COTANGENT] = self._seed(overload.result, count, shared=False)
        return Units(overload, arrays, self.options)

    def join(self, parts: Sequence[Mapping[str, Array]]) -> Units:
        """Units from several choices of arrays, without those whose natural variables overflow the dtype."""
        drawn = [self.units(len(next(iter(part.values()))), part) for part in parts if part]
        names = [name for name, tensor in drawn[0].overload.tensors.items() if name in drawn[0].arrays]
        shared = [name for name in names if self.scope.overload.shared(self.scope.overload.tensors[name], self.options)]
        chosen = {name: np.concatenate([each.arrays[name] for each in drawn]) for name in names if name not in shared}
        units = self.units(sum(map(len, drawn)), chosen)
        keep = np.ones(len(units), bool)
        for tensor in self.data:
            assert isinstance(tensor.domain, Interval)
            array = units.arrays[tensor.name]
            fits = (np.abs(units.natural(tensor.name)) <= self.scope.dtype.max) & tensor.domain.contains(array)
            fits |= tensor.masked & is_mask(array, self.scope.dtype)
            keep &= per_unit(fits | ~np.isfinite(array), np.logical_and, True) | units.non_finite
        return units.take(keep)

    def _seed(self, tensor: Tensor, count: int, shared: bool) -> Array:
        """A direction or cotangent: of both signs and never 1, yet no larger, so that it overflows nothing."""
        shape = (1 if shared else count, *self.core(tensor))
        values = (2 * self.rng.integers(0, 2, shape) - 1) * self.rng.uniform(0.5, 0.95, shape)
        return np.broadcast_to(self.scope.dtype.round(values), (count, *shape[1:]))

    def _fresh(self, tensor: Tensor, count: int, earlier: Mapping[str, Array], aim: bool) -> Array:
        shape, main = (count, *self.core(tensor)), self.scope.overload.main
        logits = earlier.get(main.name) if aim and main.masked and len(main.core) == 1 else None
        match tensor.domain:
            case Integers(draw=draw):
                given = {**self.options, **self.sizes, **earlier, "rng": self.rng, "count": count}
                return np.asarray(invoke(draw, given), np.int64)
            case Classes(of=letter):
                labels = self.rng.integers(0, self.sizes[letter], shape)
                if logits is not None:
                    labels = np.where(
                        is_mask(logits[np.arange(count), labels], self.scope.dtype), logits.argmax(axis=-1), labels
                    )
                return self._some_ignored(labels)
            case Interval(simplex=True) if logits is not None:
                mass = np.where(is_mask(logits, self.scope.dtype), 0, self.ordinary(tensor, count))
                mass[np.arange(count), logits.argmax(axis=-1)] += mass.sum(axis=-1) == 0
                return np.asarray(mass / mass.sum(axis=-1, keepdims=True))
        values = self.ordinary(tensor, count)
        return self._some_ignored(values) if tensor is self.scope.overload.labels and not tensor.core else values

    def _some_ignored(self, labels: Array) -> Array:
        if not self.ignores:
            return labels
        return np.where(
            self.rng.permutation(labels.size).reshape(labels.shape) % 4 == 1,
            np.asarray(self.scope.overload.ignored_label(self.options)),
            labels,
        )

    @property
    def ignores(self) -> bool:
        """Whether the implementation knows about ignored labels."""
        offered = self.scope.overload.ignore_option in (*self.scope.free, *self.scope.pins)
        return offered and self.scope.overload.ignored_label(self.options) is not None
