"""Get one result per point from an implementation, whatever its limits and whether or not it reduces."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from oracle.adapters.adapter import FrameworkAdapter
from oracle.cases.plan import FIRST_ORDER
from oracle.cases.scope import Scope
from oracle.errors import OracleError
from oracle.judge.calls import call
from oracle.spec.case import Case
from oracle.spec.dtypes import Array
from oracle.spec.observation import Adapter, Failure, Reading, Why
from oracle.spec.op import Shape
from oracle.spec.quantity import Quantity
from oracle.spec.units import Units, described

Results: TypeAlias = dict[Quantity, Array]

#: Calls are padded to a power of two from here up, so that a compiler meets few shapes.
_SHORTEST = 1 << 10
#: The most points that are worth a call each.
_MOST_ALONE = 1 << 20


def padded(array: Array, length: int) -> Array:
    """The `array`, extended to the `length` with copies of its last element."""
    if len(array) == length:
        return array
    if not array.strides[0]:
        return np.broadcast_to(array[0], length)
    return np.concatenate([array, np.broadcast_to(array[-1], length - len(array))])


@dataclass(frozen=True)
class Caller:
    adapter: Adapter
    scope: Scope
    quantities: Sequence[Quantity]
    #: The options of each call.
    options: Mapping[str, Any]
    #: Each point gets a call of its own.
    alone: bool = False
    #: How the calls are made, if not as users make them.
    variant: str = ""

    def __call__(self, units: Units, bits: Mapping[str, Array]) -> Results | Failure:
        """`bits` holds the swept tensors in the dtype. Every other array of the units is constant."""
        count = len(units)
        case = self.one_by_one(units) if self.alone else self._at_once(units, bits)
        observed, results = call(self.adapter, case, self.quantities).results, {}
        for quantity in self.quantities:
            result = observed.get(quantity) or next(iter(observed.values()))
            if isinstance(result, Failure) and result.why is Why.ABSENT:
                # No path to the argument is a derivative of 0.
                result = Reading(np.zeros(case.shape(quantity)), self.scope.dtype)
            if isinstance(result, Failure):
                return result
            if result.array.shape != case.shape(quantity):
                return Failure(Why.RAISED, f"shape {result.array.shape}, not {case.shape(quantity)}")
            # float32 holds every narrower dtype exactly, and is graded faster than float64.
            array = result.array.reshape(-1)[:count]
            results[quantity] = array.astype(np.float32 if array.itemsize <= 4 else np.float64, copy=False)
        return results

    def batch(self, count: int) -> Shape:
        """A shape within the declared limits for at least so many points."""
        overload, limits = self.scope.overload, self.scope.limits
        rank = min((each for each in limits.ndim if each), default=max(1, overload.ranks.start))
        columns = limits.width or -(-_SHORTEST // limits.multiple) * limits.multiple
        columns = min(columns, (limits.max_width or columns) // limits.multiple * limits.multiple)
        rank = 2 if (limits.width or limits.max_width) and not limits.ndim else rank
        rows = -(-(1 << (count - 1).bit_length()) // columns)
        return (rows * columns,) if rank == 1 else (*(1,) * (rank - 2), rows, columns)

    def _at_once(self, units: Units, bits: Mapping[str, Array]) -> Case:
        batch = self.batch(len(units))
        length = math.prod(batch)
        arrays = {key: padded(array, length) for key, array in units.arrays.items()}
        case = Case.of(Units(units.overload, arrays, self.options), self.scope.dtype, batch, modes=FIRST_ORDER)

        def typed(key: str, array: Array) -> Array:
            if key in bits:
                # The swept bits themselves: a trip through float64 is slower, and quiets signalling NaNs.
                return padded(bits[key], length).reshape(array.shape).copy()
            if array.dtype.kind != "f" or described(case.overload, key).derived:
                return case.typed(key)
            return np.full(array.shape, case.dtype.cast(array.flat[0]))

        # That the implementation leaves its arguments alone is checked when the sweep's points are replayed.
        return replace(
            case, arrays={key: typed(key, x) for key, x in case.arrays.items()}, watched=False, as_written=True
        )

    def hollow(self, unit: Units, batch: Shape) -> Case:
        """A call in the `batch` shape whose arrays take no memory, as each repeats the one `unit`'s number."""
        one = self._at_once(unit, {})
        arrays = {key: np.broadcast_to(x.flat[0], batch if x.ndim else ()) for key, x in one.arrays.items()}
        return replace(one, arrays=arrays)

    def one_by_one(self, units: Units) -> Case:
        batch = (*(1,) * (len(self.batch(1)) - 1), len(units))
        return Case.of(replace(units, options=self.options), self.scope.dtype, batch, modes=FIRST_ORDER, piece=1)


def caller_of(plain: Caller, sample: Units, bits: Mapping[str, Array], points: int) -> Caller:
    """For a function that only returns a mean or a sum, which is one point's loss if it gets just one.

    vmap makes many such calls at once, but may reach other kernels. So it stands in only if it gives the same bits
    on the sample, or if there are too many `points` for anything else.
    """
    scope = plain.scope
    if scope.overload.reduction(plain.options) == "none":
        return plain
    if scope.limits.multiple > 1:
        raise OracleError("a function that reduces several elements hides each one; let it return unreduced losses")
    lone = replace(plain, alone=True)
    mapped = _under_vmap(plain, sample) if points > len(sample) else None
    together = mapped(sample, bits) if mapped else None
    if mapped and isinstance(together, dict) and (points > _MOST_ALONE or _same(together, lone(sample, bits))):
        return mapped
    if points > _MOST_ALONE:
        raise OracleError(
            f"the function reduces and does not run under vmap, so each input takes a call, and {points:,} are over "
            f"the limit of {_MOST_ALONE:,}; let it return unreduced losses, or narrow the sweep with --range"
        )
    return lone


def _same(ours: Results, theirs: Results | Failure) -> bool:
    return isinstance(theirs, dict) and all(np.array_equal(ours[key], theirs[key], equal_nan=True) for key in ours)


def _under_vmap(plain: Caller, sample: Units) -> Caller | None:
    adapter = plain.adapter
    if not isinstance(adapter, FrameworkAdapter) or (vmap := adapter.framework.vmap) is None:
        return None
    lone = plain.one_by_one(sample.take([0])).pieces()[0]
    names, call_one = list(lone.tensors), adapter.callee.bound(lone)[1]
    shapes = [array.shape for array in lone.tensors.values()]

    def one(*numbers: Any) -> Any:
        return call_one(*(x.reshape(shape) for x, shape in zip(numbers, shapes, strict=True))).reshape(())

    def each(*tensors: Any) -> Any:
        return vmap(one)(*(x.reshape(-1) for x in tensors)).reshape(tensors[0].shape)

    callee = replace(adapter.callee, function=each, positional=tuple(names), keywords={}, constants={})
    mapped = FrameworkAdapter(adapter.framework, callee, adapter.offer)
    return replace(plain, adapter=mapped, options=sample.options, variant="under vmap")
