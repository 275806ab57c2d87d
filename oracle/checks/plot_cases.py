"""Which points each plot looks at. Each kind is picklable, so that a worker process can make it."""

from dataclasses import dataclass, replace

import numpy as np

from oracle.cases import values
from oracle.cases.lines import Axis, landmarks_of, main_domain
from oracle.checks.traces import Series, Trace, Tracer
from oracle.errors import OracleError, unknown
from oracle.run.job import NotOffered
from oracle.run.request import Job
from oracle.spec.domains import Interval
from oracle.spec.dtypes import STANDARD, Array, DType
from oracle.spec.literals import brief
from oracle.spec.op import Scalar
from oracle.spec.quantity import Quantity, quantities_of

#: The sizes that the plot of errors spans unless it is given a range, and its points for each sign.
_SMALLEST, _LARGEST, _SPREAD = 1e-6, 1e6, 384
#: Points on each side of a landmark.
_BESIDE = 20
_GRID = [size * 10.0**power for power in range(-4, 4) for size in (1, 2, 5)]


@dataclass(frozen=True)
class Absent:
    backend: str
    why: str


@dataclass(frozen=True)
class Errors:
    range: tuple[float, float] = (-_LARGEST, _LARGEST)

    @property
    def smallest(self) -> float:
        """Below this size, the axis is linear."""
        low, high = self.range
        return min(abs(low), abs(high)) if low > 0 or high < 0 else min(_SMALLEST, max(-low, high) / 1e3)

    def __call__(self, job: Job) -> Series:
        tracer, (low, high) = Tracer(job), self.range
        domain = main_domain(tracer.overload)
        sizes = np.geomspace(self.smallest, min(max(abs(low), abs(high)), job.dtype.max), _SPREAD)
        ends = [end + sign * sizes[::4] for end in (domain.low, domain.high) if end for sign in (1, -1)]
        # The linear part of the axis needs points too, or a fault at 0 alone would look as wide as that part.
        middle = self.smallest * np.arange(-_BESIDE, _BESIDE + 1) / _BESIDE
        inputs = np.concatenate([sizes, -sizes, middle, *ends, landmarks_of(tracer.unit)])
        inputs = _valid(domain, job.dtype, inputs[(inputs >= low) & (inputs <= high)])
        return tracer.trace({tracer.axis: inputs}, tracer.quantities)


@dataclass(frozen=True)
class Landmark:
    #: The default is the op's first landmark, or else 0.
    at: float | None = None
    span: float | None = None

    def __call__(self, job: Job) -> Series:
        tracer = Tracer(job)
        domain, marks = main_domain(tracer.overload), landmarks_of(tracer.unit)
        at = self.at if self.at is not None else next(iter(marks), domain.low if domain.low > 0 else domain.high)
        span = self.span or min(2, (domain.high - domain.low) / 2)
        inputs = [*(at + span * np.arange(-_BESIDE, _BESIDE + 1) / _BESIDE), *(x for x in marks if abs(x - at) < span)]
        return tracer.trace({tracer.axis: _valid(domain, job.dtype, inputs)}, tracer.quantities)


@dataclass(frozen=True)
class Grid:
    """The series holds one trace, whose points run through the columns of one row after another."""

    series: Series
    columns: list[str]
    rows: list[str]


@dataclass(frozen=True)
class Heatmap:
    #: A tensor, an option or "dtype". The default is the first of these that the op has.
    against: str | None = None
    quantity: str = "value"

    def __call__(self, job: Job) -> Grid:
        tracer = Tracer(job)
        choices = _second_axes(tracer)
        if (against := self.against or next(iter(choices))) not in choices:
            raise unknown("argument to plot against called", against, choices)
        columns = _grid(main_domain(tracer.overload), job.dtype, landmarks_of(tracer.unit))
        if isinstance(second := choices[against], Axis):
            return self._over_tensor(tracer, job.dtype, columns, second)
        jobs = [
            replace(job, dtype=x) if isinstance(x, DType) else replace(job, pins={**job.pins, against: x})
            for x in second
        ]
        rows = [self._row(each, columns) for each in jobs]
        known = tracer.trace({tracer.axis: columns[:1]}, [])
        fields = zip(*(vars(trace).values() for trace, _ in rows), strict=True)
        traces = {self._quantity(tracer).name: Trace(*map(np.concatenate, fields))}
        notes = tuple(dict.fromkeys(note for _, own in rows for note in own))
        series = replace(known, labels=(*known.labels, against), traces=traces, notes=notes)
        return Grid(series, _names(columns, job.dtype), [*map(str, second)])

    def _quantity(self, tracer: Tracer) -> Quantity:
        quantities = {x.name: x for x in quantities_of(tracer.overload, tracer.unit.tensors) if x.along in ("", x.arg)}
        wanted = self.quantity.strip().lower()
        for name in (self.quantity, wanted, f"{wanted}:{tracer.axis.name}"):
            if name in quantities:
                return quantities[name]
        raise unknown("quantity", self.quantity, quantities)

    def _over_tensor(self, tracer: Tracer, dtype: DType, columns: Array, second: Axis) -> Grid:
        domain = tracer.overload.tensors[second.name].domain
        assert isinstance(domain, Interval)
        rows = _grid(domain, dtype, [], thin=True)
        along = {tracer.axis: np.tile(columns, len(rows)), second: np.repeat(rows, len(columns))}
        return Grid(tracer.trace(along, [self._quantity(tracer)]), _names(columns, dtype), _names(rows, dtype))

    def _row(self, job: Job, columns: Array) -> tuple[Trace, tuple[str, ...]]:
        row = Trace.blank(len(columns))
        try:
            tracer = Tracer(job)
        except NotOffered as reason:
            return row, (str(reason),)
        rounded = job.dtype.round(columns)
        inputs = _valid(main_domain(tracer.overload), job.dtype, rounded)
        series = tracer.trace({tracer.axis: inputs}, [self._quantity(tracer)])
        (trace,), kept = series.traces.values(), np.isin(rounded, inputs)
        row.put(np.flatnonzero(kept), trace.take(np.searchsorted(inputs, rounded[kept])))
        return row, series.notes


PlotCases = Errors | Landmark | Heatmap


def trace_plot(task: tuple[PlotCases, Job]) -> Series | Grid | Absent:
    kind, job = task
    try:
        with np.errstate(all="ignore"):
            return kind(job)
    except NotOffered as reason:
        return Absent(job.backend_name, str(reason))


def _valid(domain: Interval, dtype: DType, inputs: Array | list[float]) -> Array:
    kept = np.unique(values.within(domain, dtype, inputs) + 0.0)
    if not len(kept):
        raise OracleError(f"no {dtype} number there is in the input's domain, {domain}; plot another place")
    return kept


def _grid(domain: Interval, dtype: DType, marks: list[float], *, thin: bool = False) -> Array:
    """Round numbers, over every decade, from 0 and from the domain's ends."""
    sizes = np.array(_GRID[::3] if thin and np.isinf(domain.high - domain.low) else _GRID)
    ends = [end for end in (0, domain.low, domain.high) if np.isfinite(end)]
    near = [end + sign * size for end in ends for sign in (1, -1) for size in (0, *sizes)]
    # Rounded as text, so that 1 - 0.2 is one number with 0.8.
    return _valid(domain, dtype, [*marks, *domain.hard, *(float(f"{x:.12g}") for x in near)])


def _names(numbers: Array, dtype: DType) -> list[str]:
    return [brief(number, dtype) for number in numbers.tolist()]


def _second_axes(tracer: Tracer) -> dict[str, Axis | list[Scalar]]:
    """By name, with the most telling first."""
    overload, scope = tracer.overload, tracer.scope
    axes = [Axis(tracer.axis.name, 1)] * (tracer.unit.arrays[tracer.axis.name][0].size > 1)
    for name in tracer.unit.reals:
        tensor = overload.tensors[name]
        whole = isinstance(tensor.domain, Interval) and tensor.domain.simplex
        fixed = tensor.derived or whole or name in scope.pins or overload.shared(tensor, tracer.unit.options)
        axes += [Axis(name)] * (tensor is not overload.main and not fixed)
    axes.sort(key=lambda axis: overload.tensors[axis.name].factor)
    choices: dict[str, Axis | list[Scalar]] = {axis.label(overload): axis for axis in axes}
    for name, option in overload.options.items():
        if name in scope.free and option.domain and option.tries:
            choices[name] = [*sorted(option.values, key=lambda value: (value is not None, value))]
    return choices | {"dtype": [*STANDARD]}
