"""From a choice of options and sizes to a call's tensors."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from oracle.cases.generated.call import GeneratedCall
from oracle.cases.generated.pool import ValuePool
from oracle.cases.scope import Scope
from oracle.spec.domains import Classes, Integers, Interval
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Options, Shape, Tensor, invoke
from oracle.spec.units import flatten, unflatten

#: The share of labels that are `ignore_index`, where the op has one.
_IGNORED = 0.2


class Presence(Enum):
    """Whether a tensor is passed, and in which shape."""

    ABSENT = auto()
    WHOLE = auto()
    #: With fewer axes than the batch, or with axes of size 1.
    BROADCAST = auto()


@dataclass(frozen=True, slots=True)
class Recipe:
    """All that is chosen about a call, but for the values in its tensors."""

    dtype: DType
    #: The options that are passed, and all of them.
    passed: Options
    options: Options
    #: The batch shape of each tensor that is passed, in the op's order.
    batches: Mapping[str, Shape]
    batch: Shape
    #: The size of each core axis.
    sizes: Mapping[str, int]


def placed(tensor: Tensor, batch: Shape, sizes: Mapping[str, int], options: Options) -> Shape:
    """The tensor's whole shape, with its core axes where they belong."""
    if not tensor.core:
        return batch
    core = [sizes[letter] for letter in tensor.core]
    if tensor.axes is None:
        return (*batch, *core)
    shape, ndim = list(batch), len(batch) + len(core)
    for axis, size in sorted(zip([axis % ndim for axis in tensor.core_axes(ndim, options)], core, strict=True)):
        shape.insert(axis, size)
    return tuple(shape)


class Maker:
    """Fills recipes with values."""

    def __init__(self, scope: Scope, rng: random.Random) -> None:
        self._overload, self._pins, self._pool = scope.overload, scope.pins, ValuePool(rng)

    def sample(self, recipe: Recipe) -> GeneratedCall:
        """A call that follows the `recipe`."""
        overload, tensors = self._overload, dict[str, Array]()
        for name, batch in recipe.batches.items():
            tensors[name] = self._tensor(overload.tensors[name], batch, recipe, tensors)
        shape = (
            ()
            if overload.summed(recipe.options)
            else placed(overload.result, recipe.batch, recipe.sizes, recipe.options)
        )
        return GeneratedCall(overload, recipe.dtype, tensors, recipe.passed, shape)

    def _tensor(self, tensor: Tensor, batch: Shape, recipe: Recipe, earlier: Mapping[str, Array]) -> Array:
        shape, domain = placed(tensor, batch, recipe.sizes, recipe.options), tensor.domain
        if tensor.name in self._pins or 0 in shape:
            return np.full(shape, self._pins.get(tensor.name, 0), recipe.dtype.numpy if tensor.real else np.int64)
        if tensor.derived:
            units = recipe.dtype.cast(invoke(tensor.derived, {**recipe.options, **self._units(recipe, earlier)}))
            return np.array(unflatten(tensor, units, batch, recipe.options), order="C")
        if isinstance(domain, Classes):
            labels = np.asarray(self._pool.rng.random(shape) * recipe.sizes[domain.of], np.int64)
            return self._some_ignored(tensor, labels, recipe)
        if isinstance(domain, Interval) and not domain.simplex:
            reals = self._pool.reals(domain, recipe.dtype, shape)
            return self._some_ignored(tensor, tensor.arranged(reals) if tensor.arranged else reals, recipe)
        rows = (math.prod(batch), *(recipe.sizes[letter] for letter in tensor.core))
        if isinstance(domain, Integers):
            given = {**recipe.options, **recipe.sizes, **self._units(recipe, earlier), "rng": self._pool.rng}
            units = np.asarray(invoke(domain.draw, {**given, "count": rows[0]}), np.int64)
        else:
            units = self._pool.reals(domain, recipe.dtype, rows)
        return np.array(unflatten(tensor, units, batch, recipe.options), order="C")

    def _units(self, recipe: Recipe, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """The `tensors` as the functions of a spec take them: with one batch axis, and reals as float64."""
        specs = self._overload.tensors
        return {
            name: flatten(specs[name], x.astype(float) if specs[name].real else x, recipe.batch, recipe.options)
            for name, x in tensors.items()
        }

    def _some_ignored(self, tensor: Tensor, labels: Array, recipe: Recipe) -> Array:
        ignored = self._overload.ignored_label(recipe.passed)
        if ignored is not None and tensor is self._overload.labels and not tensor.core:
            labels[self._pool.rng.random(labels.shape) < _IGNORED] = ignored
        return labels
