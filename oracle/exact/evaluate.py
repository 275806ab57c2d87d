"""Run a definition and its derivatives over points, at a precision that rises until the results are settled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oracle.errors import OracleError, summary
from oracle.exact.arithmetic import Arithmetic, balls, lift
from oracle.exact.number import Real, gradient, real, stack
from oracle.exact.state import Fork, PassState, anywhere, current
from oracle.spec.dtypes import Array, DType
from oracle.spec.op import Overload
from oracle.spec.quantity import VALUE, Mode, Quantity
from oracle.spec.units import COTANGENT, Units, direction

#: Bits of working precision. 1,280 resolves 1 + the smallest float64.
LADDER = (192, 448, 1280, 2560, 5120, 10240)
#: The most array elements in one pass, which bounds its memory.
_PASS_SIZE, _FLOAT64_PASS_SIZE = 1 << 14, 1 << 16


def points_last(array: Array) -> Array:
    """As `np.moveaxis(array, 0, -1)`, whose checks take longer than a small evaluation."""
    return array.transpose(*range(1, array.ndim), 0)


def points_first(array: Array) -> Array:
    return array.transpose(-1, *range(array.ndim - 1))


@dataclass(frozen=True)
class ExactPoints:
    """Units that share their integer arguments, with their reals as (*core, points) arrays of exact numbers."""

    overload: Overload
    reals: Mapping[str, Array]
    constants: Mapping[str, Any]
    #: What takes the first derivatives.
    differentiate: Callable[..., list[Real]] = gradient
    #: Whether float64 rounds the results of matmuls to the dtype, as implementations do.
    storing: bool = False

    @classmethod
    def of(cls, units: Units, arithmetic: Arithmetic) -> "ExactPoints":
        """The `units` as numbers of the `arithmetic`."""
        reals, constants = {}, dict[str, Any](units.options)
        for key, array in units.arrays.items():
            if array.dtype.kind == "f":
                reals[key] = lift(arithmetic, points_last(array))
            else:
                constants[key] = array[0].tolist()
        return cls(units.overload, reals, constants)

    def __len__(self) -> int:
        return int(self.reals[self.overload.main.name].shape[-1])

    def take(self, index: Array) -> "ExactPoints":
        return replace(self, reals={key: array[..., index] for key, array in self.reals.items()})


def by_integers(units: Units) -> list[Array]:
    """The indices of each set of units that share their integer arguments."""
    columns = [array.reshape(len(units), -1) for array in units.arrays.values() if array.dtype.kind != "f"]
    if not columns:
        return [np.arange(len(units))]
    _, group = np.unique(np.hstack(columns), axis=0, return_inverse=True)
    return [np.flatnonzero(group.ravel() == index) for index in range(group.max() + 1)]


class ExactResults:
    """Each quantity's results as (*core, points) exact numbers, and the masks of `PassState`."""

    def __init__(self, count: int) -> None:
        self.results: dict[Quantity, Array] = {}
        self.tied, self.open, self.undefined, self.unsettled = np.zeros((4, count), bool)
        self.near = np.zeros(count, int)
        self.bits = 0

    def record(self, index: Array, results: Mapping[Quantity, Array], run: PassState) -> None:
        for quantity, values in results.items():
            if quantity not in self.results:
                self.results[quantity] = np.empty((*values.shape[:-1], len(self.tied)), values.dtype)
            self.results[quantity][..., index] = values
            run.unsettled |= anywhere(~run.arithmetic.settled(values, run.floor))
        self.tied[index], self.near[index], self.undefined[index] = run.tied, run.near, run.undefined
        self.open[index] = run.open & ~run.undefined
        self.unsettled[index] = run.unsettled & ~run.undefined & ~run.open

    def floats(self, quantity: Quantity) -> Array:
        """(points, *core), with NaN where there is no answer."""
        values = np.where(self.open | self.undefined | self.unsettled, np.nan, self.results[quantity].astype(float))
        return points_first(values)


def settle(
    points: ExactPoints,
    quantities: Sequence[Quantity],
    dtype: DType,
    forced_branches: tuple[int, ...] = (),
    start: int = 0,
) -> ExactResults:
    """Evaluate in ball arithmetic, from `start` bits up. What the last rung leaves open stays `unsettled`."""
    evaluation, index = ExactResults(len(points)), np.arange(len(points))
    for bits in (bits for bits in LADDER if bits >= start):
        with balls(bits) as arithmetic:
            evaluate(points, index, quantities, arithmetic, dtype, evaluation, forced_branches, last=bits == LADDER[-1])
        evaluation.bits = bits
        index = np.flatnonzero(evaluation.unsettled)
        if not len(index):
            break
    return evaluation


def evaluate(
    points: ExactPoints,
    index: Array,
    quantities: Sequence[Quantity],
    arithmetic: Arithmetic,
    dtype: DType,
    into: ExactResults,
    forced_branches: tuple[int, ...] = (),
    *,
    last: bool = True,
) -> None:
    """One pass over the points at `index`. Unless it is the `last`, one at a higher precision can follow."""
    size = _PASS_SIZE if arithmetic.exact else _FLOAT64_PASS_SIZE
    step = max(1, size // max(array[..., 0].size for array in points.reals.values()))
    waiting = [index[start : start + step] for start in range(0, len(index), step)]
    while waiting:
        part = waiting.pop()
        run = PassState(arithmetic, len(part), dtype, forced_branches)
        run.storing = points.storing
        token = current.set(run)
        try:
            with np.errstate(all="ignore"):
                into.record(part, _results(points.take(part), quantities), run)
        except Fork as fork:
            waiting += [part[fork.taken], part[~fork.taken]]
        except OracleError:
            if not arithmetic.exact:
                raise
            # A comparison that was flipped, or left undecided, may have led the formula where it cannot go on.
            if forced_branches:
                evaluate(points, part, quantities, arithmetic, dtype, into, last=last)
            elif last or not run.unsettled.any():
                raise
            else:
                into.unsettled[part[run.unsettled]] = True
                waiting += [part[~run.unsettled]] * (not run.unsettled.all())
        finally:
            current.reset(token)


def _results(points: ExactPoints, quantities: Sequence[Quantity]) -> dict[Quantity, Array]:
    overload = points.overload
    sources = {name: 1 << bit for bit, name in enumerate((COTANGENT, *overload.differentiable))}
    given = {key: Real(array, sources=sources.get(key, 0)) for key, array in points.reals.items()}
    numeric = {
        name: real(points.constants[name])
        for name, option in overload.options.items()
        if option.domain and points.constants[name] is not None
    }
    tensors = {name: given[name] for name in overload.tensors if name in given}
    try:
        value = overload.apply(overload.definition, {**points.constants, **numeric, **tensors})
        if not isinstance(value, Real | int | float | list | tuple):
            raise TypeError(f"it must return a number, not {type(value).__name__}")
        value = stack(value) if isinstance(value, list | tuple) else real(value)
        if len(value.shape) != len(overload.output):
            raise TypeError("it must return a list with returns_row=True, and otherwise one number")
    except OracleError:
        raise
    except Exception as error:
        raise OracleError(f"the op's definition raised {summary(error)}; mend its formula") from error

    def gradients(output: Real, names: Sequence[str], cotangent: Real | float) -> dict[str, Real]:
        return dict(zip(names, points.differentiate(output, [given[name] for name in names], cotangent), strict=True))

    names = list(dict.fromkeys(name for quantity in quantities for name in (quantity.arg, quantity.along) if name))
    grads = gradients(value, names, given.get(COTANGENT, 1))
    results = {VALUE: value} | {Quantity(Mode.GRAD, name): grad for name, grad in grads.items()}
    for name in dict.fromkeys(quantity.direction for quantity in quantities if quantity.direction):
        slope = (grads[name] * given[direction(name)]).sum()
        targets = [quantity.arg for quantity in quantities if quantity.along == name]
        # The slope is linear in the cotangent, and its coefficients are the forward derivative.
        pulled = gradients(slope, targets + [COTANGENT] * (COTANGENT in given), 1)
        results[Quantity(Mode.JVP, name)] = pulled.get(COTANGENT, slope)
        results |= {Quantity(Mode.HESS, target, name): pulled[target] for target in targets}
    return {quantity: results[quantity].value for quantity in quantities}
