"""A call's tensors rearranged as a flat list of units, and back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from oracle.spec.dtypes import Array
from oracle.spec.op import Batching, Options, Overload, Shape, Tensor, invoke
from oracle.spec.quantity import COTANGENT as COTANGENT
from oracle.spec.quantity import Quantity
from oracle.spec.quantity import direction as direction

_HASHED_WIDTH = 4096


def described(overload: Overload, key: str) -> Tensor:
    """The tensor whose shape the array under `key` has."""
    return overload.result if key == COTANGENT else overload.tensors[key.removeprefix(direction(""))]


def split_shape(tensor: Tensor, shape: Shape, options: Options) -> tuple[Shape, Shape]:
    """Its batch shape and its core shape."""
    axes = [axis % len(shape) for axis in tensor.core_axes(len(shape), options)]
    return tuple(n for axis, n in enumerate(shape) if axis not in axes), tuple(shape[axis] for axis in axes)


def _trailing(tensor: Tensor) -> Shape:
    return tuple(range(-len(tensor.core), 0))


def flatten(tensor: Tensor, array: Any, batch: Shape, options: Options, xp: Any = np) -> Any:
    """From the caller's layout to (units, *core)."""
    array = array.reshape(tensor.aligned(array.shape, batch))
    moved = xp.moveaxis(array, tensor.core_axes(array.ndim, options), _trailing(tensor)) if tensor.axes else array
    core = moved.shape[moved.ndim - len(tensor.core) :]
    return xp.broadcast_to(moved, batch + core).reshape((math.prod(batch), *core))


def unflatten(tensor: Tensor, array: Any, batch: Shape, options: Options, xp: Any = np) -> Any:
    """From (units, *core) to the caller's layout."""
    full = array.reshape(batch + array.shape[1:])
    return xp.moveaxis(full, _trailing(tensor), tensor.core_axes(full.ndim, options)) if tensor.axes else full


def divisor(overload: Overload, arrays: Mapping[str, Any], options: Options, batch: Shape, xp: Any = np) -> Any:
    """What the results of the (units, *core) `arrays` are divided by: one number, or one for each unit."""
    extras = {"reduction": overload.reduction(options), "count": math.prod(batch), "batch": batch, "xp": xp}
    return invoke(overload.divisor, {**dict.fromkeys(overload.tensors), **arrays, **options, **extras})


def per_unit(array: Array, combine: np.ufunc, initial: Any) -> Array:
    """Reduce (units, *core) to (units,)."""
    if array.ndim == 1:
        return array
    if array.ndim == 2 and array.shape[1] <= 16:
        # NumPy reduces many short rows ten times slower than a few long columns.
        return np.asarray(combine.reduce(np.ascontiguousarray(array.T), initial=initial))
    return np.asarray(combine.reduce(array, axis=tuple(range(1, array.ndim)), initial=initial))


def column(values: Any, like: Any) -> Any:
    """One number per unit, shaped to broadcast against (units, *core)."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def natural(overload: Overload, arrays: Mapping[str, Any], name: str, xp: Any = np) -> Any:
    """The tensor `name` among the (units, *core) `arrays` as the op sees it: logits less their maximum, or an input
    less its target.
    """
    array, origin = arrays[name], overload.tensors[name].relative_to
    if origin is None:
        return array
    with np.errstate(all="ignore"):
        return array - (xp.max(array, axis=-1, keepdims=True, initial=-np.inf) if origin == "max" else arrays[origin])


@dataclass(frozen=True, eq=False)
class Units:
    """Each array is (units, *core): the tensors that are passed, their directions and the cotangent.

    A tensor that the units share is a broadcast view of one array, and is never copied for each of them.
    """

    overload: Overload
    arrays: Mapping[str, Array]
    options: Options

    def __len__(self) -> int:
        return len(self.arrays[self.overload.main.name])

    @cached_property
    def tensors(self) -> dict[str, Array]:
        """The op's own arguments, without the directions and the cotangent."""
        return {name: self.arrays[name] for name in self.overload.tensors if name in self.arrays}

    @cached_property
    def reals(self) -> dict[str, Array]:
        """The tensors that hold real numbers."""
        return {name: array for name, array in self.tensors.items() if self.overload.tensors[name].real}

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The size of each core axis, by letter."""
        found = {
            letter: size
            for name, array in self.tensors.items()
            for letter, size in zip(self.overload.tensors[name].core, array.shape[1:], strict=True)
        }
        return self.overload.with_output_sizes({**self.overload.core_sizes(self.width), **found})

    @property
    def width(self) -> int:
        """The size of the main tensor's last core axis, or 1 if it has none."""
        return int(self.arrays[self.overload.main.name].shape[-1]) if self.overload.main.core else 1

    def core(self, quantity: Quantity) -> Shape:
        """The shape of one unit's part of the `quantity`."""
        tensor = self.overload.result if quantity.like_output else self.overload.tensors[quantity.arg]
        return tuple(self.sizes[letter] for letter in tensor.core)

    def take(self, index: Any) -> "Units":
        """The units at the `index`, which is a slice, a mask or a list of positions."""
        count = len(np.broadcast_to(False, len(self))[index])
        arrays = {
            key: np.broadcast_to(array[:1], (count, *array.shape[1:])) if self.is_shared(key) else array[index]
            for key, array in self.arrays.items()
        }
        return replace(self, arrays=arrays)

    def is_shared(self, key: str) -> bool:
        """Whether the array under `key` has no batch axes of its own."""
        return described(self.overload, key).batching is Batching.SHARED

    def once(self, key: str) -> Array:
        """The array under `key`, with a leading axis of 1 if it is shared."""
        return self.arrays[key][:1] if self.is_shared(key) else self.arrays[key]

    @cached_property
    def unit_size(self) -> int:
        """How many real numbers one unit's result depends on."""
        return sum(math.prod(array.shape[1:]) for array in self.reals.values())

    def updated(self, arrays: Mapping[str, Array]) -> "Units":
        """The same units, with these `arrays` in place of their own."""
        return replace(self, arrays={**self.arrays, **arrays})

    def natural(self, name: str) -> Array:
        """The natural variable of the tensor `name`."""
        return np.asarray(natural(self.overload, self.arrays, name))

    @cached_property
    def position(self) -> Array:
        """Where each unit lies: the finite natural variable of its main tensor that is largest in size."""
        natural = self.natural(self.overload.main.name)
        if not self.overload.main.core:
            return natural
        finite = np.where(np.isfinite(natural), natural, 0)
        high, low = per_unit(finite, np.maximum, 0), per_unit(finite, np.minimum, 0)
        return np.where(high >= -low, high, low)

    @cached_property
    def masked(self) -> Array:
        """The units that hold -inf where it is ordinary input."""
        found = np.zeros(len(self), bool)
        for name, array in self.reals.items():
            if self.overload.tensors[name].masked:
                found |= per_unit(array == -np.inf, np.logical_or, False)
        return found

    @cached_property
    def non_finite(self) -> Array:
        """The units with a NaN or infinite input, other than a masked entry beside finite ones."""
        found = np.zeros(len(self), bool)
        for name in self.reals:
            array = self.once(name)
            if not (bad := ~np.isfinite(array)).any():
                continue
            if self.overload.tensors[name].masked:
                bad &= (array != -np.inf) | (array.ndim > 1 and bad.all(axis=-1, keepdims=True))
            found |= per_unit(bad, np.logical_or, False)
        return found

    def distinct(self) -> tuple[Array, Array]:
        """The first index of each distinct unit, and each unit's place in that list."""
        # Hashing wide rows would cost more than it saves, unless there are many of them.
        if len(self) < 2 or (len(self) < 1024 and self.width > _HASHED_WIDTH):
            return np.arange(len(self)), np.arange(len(self))
        digest = np.zeros(len(self), np.uint64)
        for array in (array for key, array in self.arrays.items() if not self.is_shared(key)):
            words = np.ascontiguousarray(array).view(np.uint64).reshape(len(self), math.prod(array.shape[1:]))
            if words.shape[1] != 1:
                places = _mix(np.arange(1, words.shape[1] + 1, dtype=np.uint64))
                words = per_unit(_mix(words + places), np.add, np.uint64(0))
            digest = _mix(digest + words.reshape(len(self)))
        # Sorting without the indices is several times quicker, and long cases repeat a few units.
        ordered = np.sort(digest)
        if (ordered[1:] != ordered[:-1]).all():
            return np.arange(len(self)), np.arange(len(self))
        values = ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])]
        inverse = np.searchsorted(values, digest)
        first = np.empty(len(values), np.intp)
        first[inverse[::-1]] = np.arange(len(self))[::-1]
        return first, inverse


def _mix(words: Array) -> Array:
    """Spread every bit over the word: rounded floats differ only in their top bits."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        words = (words ^ (words >> np.uint64(32))) * np.uint64(multiplier)
    return np.asarray(words ^ (words >> np.uint64(32)))
