"""A user's own tensors: matched to an op, kept in their own dtype, and handed out a chunk at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from oracle.adapters.tensor_files import as_native
from oracle.cases.plan import FIRST_ORDER
from oracle.errors import OracleError, summary, unknown
from oracle.spec.arguments import bind
from oracle.spec.case import Case, Regime
from oracle.spec.constraints import FLATTEN
from oracle.spec.dtypes import STANDARD, Array, DType
from oracle.spec.op import Op, Options, Overload, Scalar, Shape, Tensor, class_axis, option_value, parameter_names
from oracle.spec.units import COTANGENT, Units, divisor, flatten, split_shape, unflatten

#: Elements of the main tensor in one chunk. The judge's float64 copies of so many stay in the CPU's cache.
CHUNK = 1 << 18


@dataclass(frozen=True)
class Chunk:
    #: The flat index of its first unit.
    start: int
    #: One slice per batch axis.
    cuts: tuple[slice, ...]


@dataclass(frozen=True)
class _Outline:
    """Stands in for a tensor while it is matched to an overload, so that nothing is copied."""

    shape: Shape
    dtype: type

    def __mul__(self, factor: float) -> "_Outline":
        return _Outline(self.shape, float)


@dataclass(frozen=True, eq=False)
class Batch:
    overload: Overload
    tensors: Mapping[str, Array]
    #: The options that the user gave, in the file or as pins.
    given: Options
    #: The file's key for each tensor.
    keys: Mapping[str, str]

    @classmethod
    def of(cls, op: Op, content: Mapping[str, Any], keys: Mapping[str, str], pins: Mapping[str, Scalar]) -> "Batch":
        keys = _matched(op, content, keys)
        tensors = {name for overload in op.overloads for name in overload.tensors}
        values = {name: _value(key, content[key], name in tensors) for name, key in keys.items()}
        values |= {name: _value(name, value, name in tensors) for name, value in pins.items() if name in op.optional}

        def outline(array: Array) -> _Outline:
            return _Outline(array.shape, int if array.dtype.kind in "iub" else float)

        try:
            overload, bound, _ = bind(op, values, outline)
        except OracleError as error:
            shapes = ", ".join(f"{keys.get(name, name)} {values[name].shape}" for name in values if name in tensors)
            raise OracleError(f"the batch ({shapes}) does not fit {op.name}: {error}") from None
        shape = values[overload.main.name].shape
        if overload.main.axes is class_axis and len(shape) == 3 and shape[1] == shape[2] > 1:
            raise OracleError(f"the classes of logits of shape {shape} could be on axis 1 or last; {FLATTEN}")
        return cls(
            overload,
            {name: values[name] for name in bound},
            {k: v for k, v in values.items() if k in overload.options},
            keys,
        )

    @cached_property
    def options(self) -> Options:
        return {**self.overload.defaults, **self.given}

    @property
    def dtype(self) -> DType:
        """That of its main tensor."""
        name = self.tensors[self.overload.main.name].dtype.name
        if name not in STANDARD:
            raise OracleError(f"{self.overload.main.name} is {name}; pass --dtype to choose what it is converted to")
        return DType(name)

    @cached_property
    def shape(self) -> Shape:
        return split_shape(self.overload.main, self.tensors[self.overload.main.name].shape, self.options)[0]

    @property
    def size(self) -> int:
        return int(self.tensors[self.overload.main.name].size)

    @cached_property
    def chunk_size(self) -> int:
        """Elements of the main tensor in one chunk. It is fewer where a shared tensor makes a unit far wider."""
        unit = max(1, self.size // max(1, math.prod(self.shape)))
        shared = (
            x.shape
            for name, x in self.tensors.items()
            if self.overload.shared(self.overload.tensors[name], self.options)
        )
        return min(CHUNK, 16 * CHUNK * unit // max((size for shape in shared for size in shape), default=1) or 1)

    def chunks(self) -> Iterator[Chunk]:
        """Runs of consecutive units. Each keeps the batch's rank, and as many whole axes as fit."""
        if self.size <= self.chunk_size or not self.shape:
            yield Chunk(0, (slice(None),) * len(self.shape))
            return
        units = max(1, self.chunk_size * math.prod(self.shape) // self.size)
        axis = next(axis for axis in range(len(self.shape)) if math.prod(self.shape[axis + 1 :]) <= units)
        step, whole = units // math.prod(self.shape[axis + 1 :]), len(self.shape) - axis - 1
        for outer in np.ndindex(self.shape[:axis]):
            for low in range(0, self.shape[axis], step):
                start = int(np.ravel_multi_index((*outer, low, *(0,) * whole), self.shape))
                cuts = (*(slice(i, i + 1) for i in outer), slice(low, low + step), *(slice(None),) * whole)
                yield Chunk(start, cuts)

    def case(self, chunk: Chunk, dtype: DType, options: Options) -> Case:
        """The cotangent is 1, as in training; but drawn for a row of outputs, where ones would cancel."""
        overload, arrays = self.overload, {}
        for name, array in self.tensors.items():
            part = self._cut(overload.tensors[name], array, chunk)
            arrays[name] = _rounded(part, dtype) if overload.tensors[name].real else part.astype(np.int64)
        return with_cotangent(Case(overload, dtype, arrays, options, modes=FIRST_ORDER, regime=Regime.GIVEN))

    def _cut(self, tensor: Tensor, array: Array, chunk: Chunk) -> Array:
        core = [axis % array.ndim for axis in tensor.core_axes(array.ndim, self.options)]
        index = [slice(None)] * array.ndim
        # From the right, as in broadcasting.
        cuts = chunk.cuts if tensor.aligned(array.shape, self.shape) == array.shape else chunk.cuts[:-1]
        for axis, cut in zip([x for x in range(array.ndim) if x not in core][::-1], cuts[::-1], strict=False):
            index[axis] = cut if array.shape[axis] > 1 else slice(None)
        return np.asarray(array[tuple(index)])

    def divisors(self, dtype: DType, options: Options) -> Array:
        """Of the whole batch's reduction, for each unit."""
        named = {name: x for name, x in self.tensors.items() if name in parameter_names(self.overload.divisor)}
        named = {name: _rounded(x, dtype) if self.overload.tensors[name].real else x for name, x in named.items()}
        flat = {name: flatten(self.overload.tensors[name], x, self.shape, options) for name, x in named.items()}
        return np.broadcast_to(
            np.asarray(divisor(self.overload, flat, options, self.shape), float), math.prod(self.shape)
        )

    def index(self, unit: int) -> tuple[int, ...]:
        return tuple(int(each) for each in np.unravel_index(unit, self.shape))


def with_cotangent(case: Case) -> Case:
    overload = case.overload
    if overload.summed(case.options):
        return case.updated({COTANGENT: np.ones(())})
    flat = {name: flatten(overload.tensors[name], x, case.batch, case.options) for name, x in case.tensors.items()}
    sizes = Units(overload, flat, case.options).sizes
    core = tuple(sizes[letter] for letter in overload.output)
    row = case.dtype.round(np.random.default_rng(0).uniform(0.5, 2, core)) if core else np.ones(())
    rows = np.broadcast_to(row, (math.prod(case.batch), *core))
    return case.updated({COTANGENT: unflatten(overload.result, rows, case.batch, case.options)})


def _rounded(array: Array, dtype: DType) -> Array:
    return array.astype(np.float64, order="C") if array.dtype == dtype.numpy else dtype.round(array)


def _matched(op: Op, content: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, str]:
    """From the op's names to the batch's keys. Keys are never guessed; with `keys`, those left over are ignored."""
    known = dict.fromkeys(each.name for overload in op.overloads for each in overload.parameters)
    for name in keys:
        if name not in known:
            raise unknown(f"{op.name} argument", name, known)
    names = {key: key.strip().lower() for key in content if key not in keys.values()}
    names = {key: "self" if name == "input" and "self" in known else name for key, name in names.items()}
    found = {name: key for key, name in names.items() if name in known} | dict(keys)
    needed = op.overloads[0].required
    missing = [name for name in needed if found.get(name) not in content]
    extra = [key for key in content if key not in found.values()]
    if missing or (extra and not keys) or not set(keys.values()) <= set(content):
        listed = ", ".join(list(content)[:20]) + (", …" if len(content) > 20 else "")
        optional = f" and may have {', '.join(op.optional)}" if op.optional else ""
        name = next(iter(missing), needed[0])
        remedy = f"name yours with --key {name}={extra[0] if missing and extra else found.get(name, 'KEY')}"
        raise OracleError(
            f"the batch has the keys {listed or '(none)'}, and {op.name} needs {', '.join(needed)}{optional}; "
            f"{remedy}{', and the others are ignored' * (not missing)}"
        )
    return found


def _value(key: str, value: Any, is_tensor: bool) -> Any:
    if value is None:
        return None
    try:
        array = as_native(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OracleError(f"{key} is not a dense tensor ({summary(error)}); save it as one") from None
    if not is_tensor:
        if array.ndim == 1 and array.dtype.kind in "iu":
            return option_value(array.tolist())
        if array.size != 1:
            raise OracleError(f"{key} is an option, and has the shape {array.shape}; save one value")
        return array.item()
    if array.dtype.kind not in "iubf" and "float" not in array.dtype.name:
        hint = ".npz cannot hold bfloat16, so use .safetensors" if array.dtype.kind == "V" else "save real numbers"
        raise OracleError(f"{key} has the dtype {array.dtype}; {hint}")
    return array
