"""Plots of where an implementation goes wrong. Each function returns a Matplotlib figure, outside of pyplot.

`op`, `impl` and the settings `backend`, `dtype`, `set`, `framework`, `rename`, `limits`, `device` and `isolation` are
those of `oracle.compare`. `impl` may also map names to functions, and a plot has one dtype: float32 by default.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from oracle import api
from oracle.adapters.loading import import_path_restored
from oracle.checks.plot_cases import Absent, Errors, Grid, Heatmap, Landmark, PlotCases, trace_plot
from oracle.checks.traces import UNCHECKED, Series
from oracle.errors import OracleError
from oracle.report.report import Report
from oracle.report.wording import subject_of
from oracle.run.dispatch import run_jobs
from oracle.run.job import template_of
from oracle.run.request import Impl, Job, Request, listed
from oracle.run.workers import Isolation
from oracle.spec.dtypes import DType
from oracle.spec.op import Op

if TYPE_CHECKING:
    from oracle.plot.style import Picture

#: The settings of `compare` that mean nothing for the plot of one op.
_UNUSED = ("all", "impl_dir", "strict", "like", "seed", "values_only", "order", "huge", "budget")

__all__ = ["errors", "heatmap", "landmark", "overview"]


def errors(op: Op | str, impl: Impl = None, *, range: Sequence[float] | None = None, **settings: Any) -> "Picture":
    """The error in ULPs against the input, from -1e6 to 1e6 or over `range`, with the verdicts' bands."""
    if range is not None and not (len(range) == 2 and all(map(math.isfinite, range)) and range[0] < range[1]):
        raise OracleError(f"cannot plot the range {range}; give two finite numbers, the lower one first")
    kind = Errors() if range is None else Errors((range[0], range[1]))
    title, notes, series = _traced(kind, op, impl, **settings)
    from oracle.plot.curves import draw_errors

    return draw_errors(title, notes, series, kind.smallest)


def landmark(
    op: Op | str, impl: Impl = None, *, at: float | None = None, span: float | None = None, **settings: Any
) -> "Picture":
    """The value and two derivatives, exact against observed, within `span` of the op's first landmark or of `at`."""
    if span is not None and not 0 < span < math.inf:
        raise OracleError(f"the span cannot be {span}; give a finite number above 0")
    traced = _traced(Landmark(at, span), op, impl, **settings)
    from oracle.plot.curves import draw_landmark

    return draw_landmark(*traced)


def heatmap(
    op: Op | str, impl: Impl = None, *, against: str | None = None, quantity: str = "value", **settings: Any
) -> "Picture":
    """The error of a quantity over the input and one more argument: a tensor, a numeric option or "dtype"."""
    title, notes, grids = _traced(Heatmap(against, quantity), op, impl, **settings)
    from oracle.plot.maps import draw_heatmap

    return draw_heatmap(f"{next(iter(grids[0].series.traces))} of {title}", notes, grids)


def overview(op: Any = None, impl: Impl = None, **settings: Any) -> "Picture":
    """The verdicts of ops against backends: of a report, a sweep or a gate, or else of `compare` on these arguments."""
    report = getattr(op, "report", op)
    if not isinstance(report, Report):
        report = api.compare(op, impl, **settings)
    if not any(result.points or result.findings for result in report.results):
        raise OracleError(report.problem)
    from oracle.plot.maps import draw_overview
    from oracle.render.views import Overview

    dtypes = ", ".join(dict.fromkeys(result.dtype for result in report.results))
    return draw_overview(f"The worst verdict in {dtypes}", Overview.of(report))


@import_path_restored()
def _traced(
    kind: PlotCases, op: Op | str, impl: Impl, *, isolation: Isolation | None = None, **settings: Any
) -> tuple[str, list[str], list[Any]]:
    """The title, the notes, and what each backend gave."""
    tasks = [(kind, job) for job in _jobs(op, impl, settings)]
    traced = run_jobs(trace_plot, tasks, isolation, title="plotting")
    answers = [_named(each, subject_of(template_of(job))) for each, (_, job) in zip(traced, tasks, strict=True)]
    found = [each for each in answers if not isinstance(each, Absent)]
    series = [each.series if isinstance(each, Grid) else each for each in found]
    notes = [f"{each.backend}: not checked ({each.why})" for each in answers if isinstance(each, Absent)]
    notes += [f"{each.backend}: {note}" for each in series for note in each.notes]
    job = tasks[0][1]
    if not any((trace.ranks != UNCHECKED).any() for each in series for trace in each.traces.values()):
        why = "; ".join(notes[:2]) or "no call fits the declared limits"
        raise OracleError(f"nothing of {job.op_name} to plot ({why}); choose another backend, dtype or option")
    dtype = "" if "dtype" in series[0].labels else f" in {job.dtype}"
    held = f" at {series[0].held}" if series[0].held else ""
    return f"{job.op_name}{dtype}{held}", [*_others(series), *notes], found


def _named(answer: Any, name: str) -> Any:
    """What a backend gave, under the `name` that the user knows it by."""
    if isinstance(answer, Grid):
        return replace(answer, series=_named(answer.series, name))
    return replace(answer, backend=name)


def _others(series: Sequence[Series]) -> Iterator[str]:
    """A note for each backend whose other arguments differ from the first one's."""
    return (f"{each.backend}: at {each.held or 'the defaults'}" for each in series if each.held != series[0].held)


def _jobs(op: Op | str, impl: Impl, settings: Mapping[str, Any]) -> list[Job]:
    request = Request.of(op, impl, settings, without=_UNUSED)
    if len(listed(op)) != 1 or len(listed(request.dtype)) > 1:
        raise OracleError("this plot shows one op in one dtype; name one of each, or plot the overview")
    return replace(request, dtype=listed(request.dtype) or DType.FLOAT32).jobs()
