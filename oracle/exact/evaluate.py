"""Run a definition and its derivatives over points, at a precision that rises until the results are settled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oracle.dtypes import Array, DType
from oracle.errors import OracleError, summary
from oracle.exact.arithmetic import Arithmetic, balls, lift
from oracle.exact.number import Real, gradient, real, stack
from oracle.exact.run import Fork, Run, anywhere, current
from oracle.probe import VALUE, Kind, Probe
from oracle.spec import Form
from oracle.units import COTANGENT, Units, direction

#: Bits of working precision. 1,280 resolves 1 + the smallest float64.
LADDER = (192, 448, 1280, 2560, 5120, 10240)
#: The most array elements in one pass, which bounds its memory.
_PASS_SIZE = 1 << 14


def points_last(array: Array) -> Array:
    """As `np.moveaxis(array, 0, -1)`, whose checks take longer than a small evaluation."""
    return array.transpose(*range(1, array.ndim), 0)


def points_first(array: Array) -> Array:
    return array.transpose(-1, *range(array.ndim - 1))


@dataclass(frozen=True)
class Points:
    """Units that share their integer arguments, with their reals as (*core, points) arrays of exact numbers."""

    form: Form
    reals: Mapping[str, Array]
    constants: Mapping[str, Any]

    @classmethod
    def of(cls, units: Units, arithmetic: Arithmetic) -> "Points":
        reals, constants = {}, dict[str, Any](units.options)
        for key, array in units.arrays.items():
            if array.dtype.kind == "f":
                reals[key] = lift(arithmetic, points_last(array))
            else:
                constants[key] = array[0].tolist()
        return cls(units.form, reals, constants)

    def __len__(self) -> int:
        return int(self.reals[self.form.main.name].shape[-1])

    def take(self, index: Array) -> "Points":
        return replace(self, reals={key: array[..., index] for key, array in self.reals.items()})


def by_integers(units: Units) -> list[Array]:
    """The indices of each set of units that share their integer arguments."""
    columns = [array.reshape(len(units), -1) for array in units.arrays.values() if array.dtype.kind != "f"]
    if not columns:
        return [np.arange(len(units))]
    _, group = np.unique(np.hstack(columns), axis=0, return_inverse=True)
    return [np.flatnonzero(group.ravel() == index) for index in range(group.max() + 1)]


class Evaluation:
    """Each probe's results as (*core, points) exact numbers, and the masks of `Run`."""

    def __init__(self, count: int) -> None:
        self.results: dict[Probe, Array] = {}
        self.tied, self.open, self.undefined, self.unsettled = np.zeros((4, count), bool)
        self.near = np.zeros(count, int)
        self.bits = 0

    def record(self, index: Array, results: Mapping[Probe, Array], run: Run) -> None:
        for probe, values in results.items():
            if probe not in self.results:
                self.results[probe] = np.empty((*values.shape[:-1], len(self.tied)), object)
            self.results[probe][..., index] = values
            run.unsettled |= anywhere(~run.arithmetic.settled(values, run.floor))
        self.tied[index], self.near[index], self.undefined[index] = run.tied, run.near, run.undefined
        self.open[index] = run.open
        self.unsettled[index] = run.unsettled & ~run.undefined

    def floats(self, probe: Probe) -> Array:
        """(points, *core), with NaN where there is no answer."""
        values = np.where(self.open | self.undefined | self.unsettled, np.nan, self.results[probe].astype(float))
        return points_first(values)


def settle(
    points: Points, probes: Sequence[Probe], dtype: DType, lean: tuple[int, ...] = (), start: int = 0
) -> Evaluation:
    """Evaluate in ball arithmetic, from `start` bits up. What the last rung leaves open stays `unsettled`."""
    evaluation, index = Evaluation(len(points)), np.arange(len(points))
    for bits in (bits for bits in LADDER if bits >= start):
        with balls(bits) as arithmetic:
            evaluate(points, index, probes, arithmetic, dtype, evaluation, lean, last=bits == LADDER[-1])
        evaluation.bits = bits
        index = np.flatnonzero(evaluation.unsettled)
        if not len(index):
            break
    return evaluation


def evaluate(
    points: Points,
    index: Array,
    probes: Sequence[Probe],
    arithmetic: Arithmetic,
    dtype: DType,
    into: Evaluation,
    lean: tuple[int, ...] = (),
    *,
    last: bool = True,
) -> None:
    """One pass over the points at `index`. Unless it is the `last`, one at a higher precision can follow."""
    step = max(1, _PASS_SIZE // max(array[..., 0].size for array in points.reals.values()))
    waiting = [index[start : start + step] for start in range(0, len(index), step)]
    while waiting:
        part = waiting.pop()
        run = Run(arithmetic, len(part), dtype, lean)
        token = current.set(run)
        try:
            with np.errstate(all="ignore"):
                into.record(part, _results(points.take(part), probes), run)
        except Fork as fork:
            waiting += [part[fork.taken], part[~fork.taken]]
        except OracleError:
            # A comparison that was flipped, or left undecided, may have led the formula where it cannot go on.
            if lean:
                evaluate(points, part, probes, arithmetic, dtype, into, last=last)
            elif last or not run.unsettled.any():
                raise
            else:
                into.unsettled[part[run.unsettled]] = True
                waiting += [part[~run.unsettled]] * (not run.unsettled.all())
        finally:
            current.reset(token)


def _results(points: Points, probes: Sequence[Probe]) -> dict[Probe, Array]:
    form = points.form
    sources = {name: 1 << bit for bit, name in enumerate((COTANGENT, *form.differentiable))}
    given = {key: Real(array, sources=sources.get(key, 0)) for key, array in points.reals.items()}
    numeric = {
        name: real(points.constants[name])
        for name, option in form.options.items()
        if option.domain and points.constants[name] is not None
    }
    tensors = {name: given[name] for name in form.tensors if name in given}
    try:
        value = form.apply(form.definition, {**points.constants, **numeric, **tensors})
        if not isinstance(value, Real | int | float | list | tuple):
            raise TypeError(f"it must return a number, not {type(value).__name__}")
        value = stack(value) if isinstance(value, list | tuple) else real(value)
        if len(value.shape) != len(form.output):
            raise TypeError("it must return a list with returns_row=True, and otherwise one number")
    except Exception as error:
        raise OracleError(f"the op's definition raised {summary(error)}; mend its formula") from error

    def gradients(output: Real, names: Sequence[str], cotangent: Real | float) -> dict[str, Real]:
        return dict(zip(names, gradient(output, [given[name] for name in names], cotangent), strict=True))

    names = list(dict.fromkeys(name for probe in probes for name in (probe.arg, probe.along) if name))
    grads = gradients(value, names, given.get(COTANGENT, 1))
    results = {VALUE: value} | {Probe(Kind.GRAD, name): grad for name, grad in grads.items()}
    for name in dict.fromkeys(probe.direction for probe in probes if probe.direction):
        slope = (grads[name] * given[direction(name)]).sum()
        targets = [probe.arg for probe in probes if probe.along == name]
        # The slope is linear in the cotangent, and its coefficients are the forward derivative.
        pulled = gradients(slope, targets + [COTANGENT] * (COTANGENT in given), 1)
        results[Probe(Kind.JVP, name)] = pulled.get(COTANGENT, slope)
        results |= {Probe(Kind.HESS, target, name): pulled[target] for target in targets}
    return {probe: results[probe].value for probe in probes}
