"""One call of an op, with everything that a backend needs to make it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np

from oracle.spec.dtypes import Array, DType
from oracle.spec.literals import compact, source
from oracle.spec.op import Options, Overload, Shape, invoke
from oracle.spec.quantity import VALUE, Mode, Quantity, quantities_of
from oracle.spec.units import COTANGENT, Units, described, direction, flatten, split_shape, unflatten

#: Elements in a tiled case. A sum in bfloat16 stalls after some hundreds of blocks, of a thousand or so each.
_TILED = 1 << 21


class Variant(StrEnum):
    """How the call is made. None of these may change the answer."""

    PLAIN = "plain"
    STRIDED = "strided tensors"
    TRANSPOSED = "transposed tensors"
    CHANNELS_LAST = "channels-last tensors"
    MISMATCHED = "tensors of different layouts"
    OFFSET = "tensors with a storage offset"
    EXPANDED = "stride-0 tensors"
    TRAINING = "gradients being recorded"
    REPEATED = "a repeated call"
    AMONG_OTHERS = "other calls before and after"
    TILED = "a very large batch"
    SECOND_BACKWARD = "a second backward pass"
    VMAP = "vmap"
    OUT = "out="
    INPLACE = "inplace=True"
    MODULE = "the nn.Module form"
    WIDER_MAIN = "a first tensor of a wider dtype"
    WIDER_OTHERS = "other tensors of a wider dtype"
    STATIC = "static shapes"

    @property
    def mixed(self) -> bool:
        return self in (Variant.WIDER_MAIN, Variant.WIDER_OTHERS)


@dataclass(frozen=True, eq=False)
class Case:
    overload: Overload
    dtype: DType
    #: The tensors that are passed, their directions and the cotangent, keyed as in `Units`, as the caller's
    #: shapes. Reals are float64 and already rounded to `dtype`; integers are int64.
    arrays: Mapping[str, Array]
    options: Options
    variant: Variant = Variant.PLAIN
    modes: tuple[Mode, ...] = tuple(Mode)
    #: Too large for exact arithmetic: the JAX reference screens it first.
    bulk: bool = False
    #: A backend may skip optimising its machine code. Whatever such a call shows has to show in an ordinary one too.
    unoptimized: bool = False
    #: The backend is called on this many units at a time, and the results are joined.
    piece: int | None = None
    #: Only this quantity is wanted, beside those that its expectation rests on.
    focus: Quantity | None = None
    #: Whether the adapter keeps copies of the tensors, to see if the call changes them. Large calls go without.
    watched: bool = True
    #: The arguments go to the backend just as they are. They need not be valid, and a real array may already be in
    #: its dtype. Such a case is only called and never graded, so an adapter must not ask for its `units`.
    as_written: bool = False
    #: For a snippet: the Python source of each array that is not written out, such as one that is read from a file.
    sources: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """By-products follow the tensors that they come from, however those were changed."""
        for name, tensor in self.overload.tensors.items():
            if tensor.derived and not self.as_written:
                batch, _ = split_shape(self.overload.main, self.arrays[self.overload.main.name].shape, self.options)
                given = {
                    key: flatten(each, self.arrays[key], batch, self.options)
                    for key, each in self.overload.tensors.items()
                    if key in self.arrays and not each.derived
                }
                units = self.dtype.round(invoke(tensor.derived, {**self.options, **given}))
                array = unflatten(tensor, units, batch, self.options)
                object.__setattr__(self, "arrays", {**self.arrays, name: array})

    @classmethod
    def of(cls, units: Units, dtype: DType, batch: Shape | None = None, **fields: Any) -> "Case":
        """Lay the units out with the batch shape; the default is one axis. Shared tensors come from the first."""
        overload, options = units.overload, units.options
        if batch is None:
            batch = overload.batch(len(units))
        once = overload.summed(options) and fields.get("piece") is None
        arrays = {}
        for key, array in units.arrays.items():
            tensor = described(overload, key)
            if once if key == COTANGENT else overload.shared(tensor, options):
                first = array[:1] if len(array) else np.ones((1, *array.shape[1:]), array.dtype)
                arrays[key] = unflatten(tensor, first, (), options)
            else:
                arrays[key] = unflatten(tensor, array, batch, options)
        return cls(overload, dtype, arrays, options, **fields)

    @cached_property
    def tensors(self) -> dict[str, Array]:
        return {name: self.arrays[name] for name in self.overload.tensors if name in self.arrays}

    @property
    def cotangent(self) -> Array:
        return self.arrays[COTANGENT]

    def direction(self, name: str) -> Array:
        return self.arrays[direction(name)]

    @cached_property
    def batch(self) -> Shape:
        return split_shape(self.overload.main, self.arrays[self.overload.main.name].shape, self.options)[0]

    @cached_property
    def units(self) -> Units:
        arrays = {
            key: flatten(described(self.overload, key), array, self.batch, self.options)
            for key, array in self.arrays.items()
        }
        return Units(self.overload, arrays, self.options)

    @cached_property
    def quantities(self) -> tuple[Quantity, ...]:
        every, focus = quantities_of(self.overload, self.tensors, self.modes), self.focus
        if self.variant is Variant.TILED:
            every = tuple(x for x in every if x == VALUE or (x.mode is Mode.GRAD and self.shared(x.arg)))
        if focus is None:
            return every
        return tuple(
            x for x in every if x in (VALUE, focus) or (x.mode is Mode.GRAD and x.arg in (focus.arg, focus.along))
        )

    @cached_property
    def settings(self) -> frozenset[str]:
        """The optional tensors that are passed and the options that are not at their defaults."""
        # True == 1 == 1.0, and libraries parse each of them by another path.
        spelling = repr if self.as_written else lambda value: value
        defaults = self.overload.defaults
        changed = (name for name, value in self.options.items() if spelling(value) != spelling(defaults[name]))
        return frozenset(changed) | (frozenset(self.tensors) - frozenset(self.overload.required))

    def shape(self, quantity: Quantity) -> Shape:
        return self.arrays[COTANGENT if quantity.like_output else quantity.arg].shape

    def separable(self, quantity: Quantity) -> bool:
        """Whether each element of the result belongs to one unit."""
        return math.prod(self.shape(quantity)) == len(self.units) * math.prod(self.units.core(quantity))

    def dtype_of(self, key: str) -> DType:
        """The dtype in which the real array under `key` is passed."""
        is_main = described(self.overload, key) is self.overload.main
        if self.variant is (Variant.WIDER_MAIN if is_main else Variant.WIDER_OTHERS):
            return DType.FLOAT64 if self.dtype is DType.FLOAT32 else DType.FLOAT32
        return self.dtype

    @property
    def copies(self) -> int:
        """How often a backend gets the batch along its first axis. That changes no mean, so it is judged as one."""
        if self.variant is not Variant.TILED or self.piece or not self.batch:
            return 1
        return max(1, min(_TILED, 128 * self.overload.widest) // self.arrays[self.overload.main.name].size)

    def shared(self, key: str) -> bool:
        return self.overload.shared(described(self.overload, key), self.options)

    def _tiled(self, key: str, array: Array) -> Array:
        if self.copies == 1 or key not in self.tensors or self.shared(key):
            return array
        return np.tile(array, (self.copies, *(1,) * (array.ndim - 1)))

    def typed(self, key: str) -> Array:
        """The array under `key` with the very bits that every backend gets. It is contiguous, and new if `watched`."""
        array = self.arrays[key]
        if not self.watched and array.dtype in (self.dtype_of(key).numpy, np.int64):
            return array
        return self._tiled(
            key, np.array(self.dtype_of(key).cast(array) if array.dtype.kind == "f" else array, order="C")
        )

    def passed(self, key: str) -> Array:
        """The numbers that a backend gets, for a witness to write down."""
        return self._tiled(key, self.arrays[key])

    def source(self, key: str) -> str:
        """Python source for the numbers under `key`: a number, nested lists, or an expression that uses `np`."""
        return self.sources.get(key) or source(compact(self.passed(key)))

    def with_units(self, units: Units, batch: Shape | None = None) -> "Case":
        """The same kind of call on other units."""
        return Case.of(units, self.dtype, batch, variant=self.variant, modes=self.modes, unoptimized=self.unoptimized)

    def pieces(self) -> list["Case"]:
        step, ones = self.piece or len(self.units), (1,) * (len(self.batch) - 1)
        parts = (self.units.take(slice(start, start + step)) for start in range(0, len(self.units), step))
        return [self.with_units(part, (*ones, len(part)) if self.overload.ranks.stop > 1 else ()) for part in parts]

    def updated(self, arrays: Mapping[str, Array]) -> "Case":
        return replace(self, arrays={**self.arrays, **arrays})
