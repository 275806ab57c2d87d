"""One call of an op, with everything that a backend needs to make it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np

from oracle.spec.dtypes import Array, DType
from oracle.spec.literals import compact, cycled, source
from oracle.spec.op import Options, Overload, Shape, invoke
from oracle.spec.quantity import VALUE, Mode, Quantity, quantities_of
from oracle.spec.units import COTANGENT, Units, described, direction, flatten, split_shape, unflatten


class Variant(StrEnum):
    """How the call is made. None of these may change the answer."""

    PLAIN = "plain"
    STRIDED = "strided tensors"
    TRANSPOSED = "transposed tensors"
    CHANNELS_LAST = "channels-last tensors"
    MISMATCHED = "tensors of different layouts"
    OFFSET = "tensors with a storage offset"
    GUARDED = "guard values around its tensors"
    EXPANDED = "stride-0 tensors"
    TRAINING = "gradients being recorded"
    REPEATED = "a repeated call"
    AMONG_OTHERS = "other calls before and after"
    TILED = "a very large batch"
    SECOND_BACKWARD = "a second backward pass"
    ALL_GRADIENTS = "all gradients at once"
    #: The forward derivative is taken as the gradient's own gradient by the cotangent.
    DOUBLE_BACKWARD = "a double backward pass"
    VMAP = "vmap"
    OUT = "out="
    INPLACE = "inplace=True"
    MODULE = "the nn.Module form"
    WIDER_MAIN = "a first tensor of a wider dtype"
    WIDER_OTHERS = "other tensors of a wider dtype"
    STATIC = "static shapes"

    @property
    def mixed(self) -> bool:
        """Whether the tensors differ in dtype."""
        return self in (Variant.WIDER_MAIN, Variant.WIDER_OTHERS)


LAYOUTS = (Variant.STRIDED, Variant.TRANSPOSED, Variant.CHANNELS_LAST, Variant.MISMATCHED, Variant.EXPANDED)


class Regime(StrEnum):
    """Where a workload comes from."""

    FRESH = "fresh"
    MID_TRAINING = "mid-training"
    CONVERGED = "converged"
    #: The user's own batch.
    GIVEN = "given"


#: The regimes of generated workloads.
TRAINING = (Regime.FRESH, Regime.MID_TRAINING, Regime.CONVERGED)
#: The standard deviation of a prediction around its target.
GAP = {Regime.FRESH: 1.0, Regime.MID_TRAINING: 0.4, Regime.CONVERGED: 0.15}


@dataclass(frozen=True, eq=False)
class Case:
    """The arguments of one call, how it is made, and what is measured on it."""

    overload: Overload
    dtype: DType
    #: The tensors that are passed, their directions and the cotangent, keyed as in `Units`, as the caller's
    #: shapes. Reals are float64 and already rounded to `dtype`; integers are int64.
    arrays: Mapping[str, Array]
    options: Options
    variant: Variant = Variant.PLAIN
    modes: tuple[Mode, ...] = tuple(Mode)
    #: The float64 reference screens it, even if exact arithmetic could afford it.
    bulk: bool = False
    #: A backend may skip optimising its machine code. Whatever such a call shows has to show in an ordinary one too.
    unoptimized: bool = False
    #: The backend is called on this many units at a time, and the results are joined.
    piece: int | None = None
    #: Each of those calls is made without a batch axis.
    unbatched: bool = False
    #: The backend gets the batch this many times over, along its first axis. It is judged by its worst copy.
    copies: int = 1
    #: Set for a workload, whose results are also judged as a whole.
    regime: Regime | None = None
    #: The tensors whose derivatives are not measured.
    frozen: frozenset[str] = frozenset()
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
        """The op's own arguments, without the directions and the cotangent."""
        return {name: self.arrays[name] for name in self.overload.tensors if name in self.arrays}

    @property
    def cotangent(self) -> Array:
        """The incoming gradient, which has the output's shape."""
        return self.arrays[COTANGENT]

    def direction(self, name: str) -> Array:
        """The direction along which the tensor `name` is differentiated."""
        return self.arrays[direction(name)]

    @cached_property
    def batch(self) -> Shape:
        """The shape of the main tensor without its core axes."""
        return split_shape(self.overload.main, self.arrays[self.overload.main.name].shape, self.options)[0]

    @cached_property
    def units(self) -> Units:
        """The arrays as a flat list of units."""
        arrays = {
            key: flatten(described(self.overload, key), array, self.batch, self.options)
            for key, array in self.arrays.items()
        }
        return Units(self.overload, arrays, self.options)

    @cached_property
    def quantities(self) -> tuple[Quantity, ...]:
        """What is measured on the call."""
        every, focus = quantities_of(self.overload, set(self.tensors) - self.frozen, self.modes), self.focus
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
        """The shape of the `quantity`, for one copy of the batch."""
        return self.arrays[COTANGENT if quantity.like_output else quantity.arg].shape

    def passed_shape(self, key: str) -> Shape:
        """The shape of the array under `key` with all its `copies`."""
        shape = self.arrays[key].shape
        return shape if self.copies == 1 else tuple(a * b for a, b in zip(shape, self.repeats(key), strict=True))

    def returned_shape(self, quantity: Quantity) -> Shape:
        """The shape in which a backend should return the `quantity`."""
        return self.passed_shape(COTANGENT if quantity.like_output else quantity.arg)

    def separable(self, quantity: Quantity) -> bool:
        """Whether each element of the result belongs to one unit."""
        if self.copies > 1 and self.is_summed(quantity):
            return False
        return math.prod(self.shape(quantity)) == len(self.units) * math.prod(self.units.core(quantity))

    def is_summed(self, quantity: Quantity) -> bool:
        """Whether the `quantity` adds up the whole batch: a reduced value, or the gradient of a shared tensor."""
        if quantity.like_output:
            return self.overload.summed(self.options) and self.piece is None
        return self.shared(quantity.arg)

    @property
    def count(self) -> int:
        """How many units the backend gets."""
        return math.prod(self.batch) * self.copies

    @property
    def size(self) -> int:
        """How many elements of the main tensor the backend gets."""
        return int(self.arrays[self.overload.main.name].size) * self.copies

    def dtype_of(self, key: str) -> DType:
        """The dtype in which the real array under `key` is passed."""
        is_main = described(self.overload, key) is self.overload.main
        if self.variant is (Variant.WIDER_MAIN if is_main else Variant.WIDER_OTHERS):
            return DType.FLOAT64 if self.dtype is DType.FLOAT32 else DType.FLOAT32
        return self.dtype

    def shared(self, key: str) -> bool:
        """Whether all units have the same array under `key`."""
        return self.overload.shared(described(self.overload, key), self.options)

    def typed(self, key: str) -> Array:
        """The array under `key` with the very bits that every backend gets. It is contiguous, and new if `watched`."""
        array = self.arrays[key]
        if not self.watched and array.dtype in (self.dtype_of(key).numpy, np.int64):
            return array
        return np.array(self.dtype_of(key).cast(array) if array.dtype.kind == "f" else array, order="C")

    def source(self, key: str) -> str:
        """Python source for the numbers under `key`: a number, nested lists, or an expression that uses `np`."""
        return self.sources.get(key) or source(compact(self.arrays[key]))

    def batch_axis(self, key: str) -> int | None:
        """The first batch axis of the array under `key`, or None if it has none."""
        ndim = self.arrays[key].ndim
        core = described(self.overload, key).core_axes(ndim, self.options) if ndim else ()
        return next((axis for axis in range(ndim) if axis not in core and axis - ndim not in core), None)

    def repeats(self, key: str) -> Shape:
        """How often the array under `key` is repeated along each axis to make the `copies`."""
        return tuple(self.copies if axis == self.batch_axis(key) else 1 for axis in range(self.arrays[key].ndim))

    def written(self, key: str) -> Any:
        """The numbers that a backend gets under `key`, in the compact form that reports hold."""
        array = self.arrays[key]
        if self.copies > 1 and self.batch_axis(key) == 0:
            return cycled(array, (len(array) * self.copies, *array.shape[1:]))
        return compact(np.tile(array, self.repeats(key)) if self.copies > 1 else array)

    def tiled(self, *, hollow: bool = False) -> "Case":
        """The call with all of its `copies`, for an adapter. If `hollow`, it has only the shapes and the sources."""
        if self.copies == 1:
            return self
        arrays, sources = {}, {}
        for key in self.arrays:
            one, repeats = self.typed(key), self.repeats(key)
            unused = key not in self.tensors and not any(key in each.seeds for each in self.quantities)
            blank = np.broadcast_to(np.zeros((), one.dtype), self.passed_shape(key))
            arrays[key] = blank if hollow or unused else np.asarray(np.tile(one, repeats))
            if hollow and max(repeats, default=1) > 1:
                stored = "float32" if one.itemsize <= 4 else one.dtype
                sources[key] = f'np.tile(np.array({self.source(key)}, "{stored}"), {repeats})'
            elif hollow:
                sources[key] = self.source(key)
        return replace(self, arrays=arrays, copies=1, as_written=True, watched=False, sources=sources)

    def with_units(self, units: Units, batch: Shape | None = None, copies: int = 1) -> "Case":
        """The same kind of call on other `units`, laid out as the `batch`, and passed in so many `copies`."""
        kept = {name: getattr(self, name) for name in ("variant", "modes", "unoptimized", "regime", "frozen")}
        return Case.of(units, self.dtype, batch, copies=copies, **kept)

    def pieces(self) -> list["Case"]:
        """The calls that it is made in."""
        step, ones = self.piece or len(self.units), (1,) * (len(self.batch) - 1)
        parts = (self.units.take(slice(start, start + step)) for start in range(0, len(self.units), step))
        batched = self.overload.ranks.stop > 1 and not self.unbatched
        return [self.with_units(part, (*ones, len(part)) if batched else ()) for part in parts]

    def updated(self, arrays: Mapping[str, Array]) -> "Case":
        """The same call, with these `arrays` in place of its own."""
        return replace(self, arrays={**self.arrays, **arrays})
