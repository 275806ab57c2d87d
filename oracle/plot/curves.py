"""The plots along one input: of errors, and of results around a landmark."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from oracle.checks.traces import UNCHECKED, Series, Trace
from oracle.expect.verdict import IMPRECISE, WRONG, Verdict
from oracle.plot.style import DASHES, FILLS, INKS, MARKED, Picture, add_legend, literal, marker, marker_keys, picture
from oracle.spec.dtypes import Array
from oracle.spec.literals import brief

_BANDS = (Verdict.ACCURATE, Verdict.IMPRECISE, Verdict.WRONG)
#: Larger errors, and results that are no number, are drawn along the top.
_MOST_ULPS = 1e20
_EXACT: dict[str, Any] = {"color": "#999999", "linewidth": 3, "alpha": 0.6}
#: Up to this many wrong points in a panel get their numbers written out.
_CAPTIONED = 2


def _tick(value: float, _: object = None) -> str:
    """A tick's label. 0.0001 is written as 1e-4, since it would run into its neighbours."""
    return f"{value * 1e4:.0f}e-4" if np.isclose(abs(value), 1e-4, atol=0) else brief(float(value))


def draw_errors(title: str, notes: Sequence[str], series: Sequence[Series], smallest: float) -> Picture:
    """A figure of each of the `series`' errors, with a `title` and `notes`. The axis is linear below `smallest`."""
    quantities = list(series[0].traces)
    figure = picture(9, 0.9 + 1.9 * len(quantities), title, notes)
    panels = figure.subplots(len(quantities), sharex=True, squeeze=False)[:, 0]
    for axes, quantity in zip(panels, quantities, strict=True):
        _error_panel(axes, [(each.points[0], each.traces[quantity]) for each in series])
        axes.set_ylabel(f"{literal(quantity)}\nerror in ULPs")
    inputs = np.concatenate([each.points[0] for each in series])
    _symmetric_log(panels[-1], inputs, smallest)
    panels[-1].set_xlabel(literal(series[0].labels[0]))
    lines = [Line2D([], [], label=each.backend, **_line(at)) for at, each in enumerate(series)]
    bands = [Patch(facecolor=FILLS[band], edgecolor="#999999", label=f"{band} band") for band in _BANDS]
    add_legend(figure, [*lines, *bands, *_keys_of(series)])
    return figure


def _line(index: int) -> dict[str, Any]:
    return {"color": INKS[index % len(INKS)], "linestyle": DASHES[index % len(DASHES)], "linewidth": 0.9}


def _keys_of(series: Sequence[Series]) -> list[Artist]:
    ranks = np.concatenate([trace.ranks for each in series for trace in each.traces.values()])
    return marker_keys(verdict for verdict in MARKED if verdict.rank in ranks)


def _symmetric_log(axes: Axes, inputs: Array, smallest: float) -> None:
    smallest = 10 ** np.floor(np.log10(smallest))
    decades = np.arange(round(np.log10(smallest)), np.log10(max(np.abs(inputs).max(), smallest)) + 0.01)
    step = max(1, int(np.ceil(len(decades) / 7)))
    sizes = 10.0 ** decades[decades % step == 0]
    axes.set_xscale("symlog", linthresh=smallest, linscale=0.8 * step)
    axes.set_xticks([*-sizes, 0, *sizes])
    if len(sizes) <= 2:
        # A narrow range reads better on a linear axis.
        axes.set_xscale("linear")
    axes.xaxis.set_major_formatter(_tick)
    axes.tick_params("x", labelsize=9)
    axes.minorticks_off()
    if inputs.min() < inputs.max():
        axes.set_xlim(inputs.min(), inputs.max())


def _error_panel(axes: Axes, lines: Sequence[tuple[Array, Trace]]) -> None:
    errors = np.concatenate([trace.ulps for _, trace in lines])
    ceiling = max(100, 10 * min(errors.max(initial=0, where=np.isfinite(errors)), _MOST_ULPS))
    axes.set_yscale("symlog", linthresh=1, linscale=max(0.6, np.log10(ceiling) / 8))
    axes.set_ylim(0, 3 * ceiling)
    axes.minorticks_off()
    powers = np.arange(0, np.log10(ceiling) + 0.01, np.ceil(np.log10(ceiling) / 5))
    axes.set_yticks([0, *10**powers], ["0", *map(_tick, 10**powers)])
    inputs, widest = max(lines, key=lambda line: np.isfinite(line[1].accurate_tolerance).sum())
    known = ~np.isnan(widest.accurate_tolerance)
    if not known.any():
        _say_unchecked(axes, lines)
    edges = [
        0,
        *(np.minimum(x, 3 * ceiling) for x in (widest.accurate_tolerance, widest.imprecise_tolerance)),
        3 * ceiling,
    ]
    for band, low, high in zip(_BANDS, edges, edges[1:], strict=False):
        axes.fill_between(inputs, low, high, where=known, facecolor=FILLS[band], linewidth=0)
    for at, (inputs, trace) in enumerate(lines):
        heights = np.where((trace.ranks == WRONG) & np.isnan(trace.ulps), ceiling, np.minimum(trace.ulps, ceiling))
        axes.plot(inputs, heights, **_line(at))
        for verdict in MARKED:
            # An empty line that is not clipped would break the layout.
            if (chosen := _thinned(trace.ranks == verdict.rank)).any():
                axes.plot(inputs[chosen], np.nan_to_num(heights[chosen]), clip_on=False, **marker(verdict))
    if any(((trace.ranks >= IMPRECISE) & ~(trace.ulps <= ceiling)).any() for _, trace in lines):
        kept = axes.get_yticks()[axes.get_yticks() < ceiling / 10 ** (np.log10(ceiling) / 8)]
        axes.set_yticks([*kept, ceiling], [*map(_tick, kept), "off scale"])


def _thinned(chosen: Array) -> Array:
    """The ends of each run and every eighth point, so that markers leave the line in sight."""
    inner = np.roll(chosen, 1) & np.roll(chosen, -1)
    return np.asarray(chosen & (~inner | (np.arange(len(chosen)) % 8 == 0)))


def _say_unchecked(axes: Axes, lines: Sequence[tuple[Array, Trace]]) -> None:
    word = "not checked" if all((trace.ranks == UNCHECKED).all() for _, trace in lines) else "no result"
    axes.text(0.5, 0.5, word, transform=axes.transAxes, ha="center", va="center", color="#777777")


def draw_landmark(title: str, notes: Sequence[str], series: Sequence[Series]) -> Picture:
    """A figure of each of the `series`' results beside the exact ones, with a `title` and `notes`."""
    quantities = list(series[0].traces)
    figure = picture(max(6, 3.5 * len(quantities)), 3.6, title, notes)
    panels = figure.subplots(1, len(quantities), sharex=True, squeeze=False)[0]
    for axes, quantity in zip(panels, quantities, strict=True):
        _result_panel(axes, series, quantity)
        axes.set_title(literal(quantity), fontsize=10)
        axes.set_xlabel(literal(series[0].labels[0]))
    dots = [Line2D([], [], label=each.backend, **_dots(at)) for at, each in enumerate(series)]
    add_legend(figure, [Line2D([], [], label="exact", **_EXACT), *dots, *_keys_of(series)])
    return figure


def _dots(index: int) -> dict[str, Any]:
    """Each backend's marker is larger than the last and hollow, so that equal results hide nothing."""
    ink = INKS[index % len(INKS)]
    shape = {"marker": "os^v"[index % 4], "markersize": 2.5 + 2.5 * min(index, 3), "markeredgewidth": 0.8}
    return {"linestyle": "none", "color": ink, "markerfacecolor": "none" if index else ink, **shape}


def _result_panel(axes: Axes, series: Sequence[Series], quantity: str) -> None:
    lines = [(each.points[0], each.traces[quantity]) for each in series]
    if all(np.isnan(trace.exact).all() for _, trace in lines):
        _say_unchecked(axes, lines)
    # Backends may hold different arguments, and then each has its own exact curve.
    curves = {each.held: line for each, line in zip(series, lines, strict=True) if not np.isnan(line[1].exact).all()}
    for inputs, trace in curves.values():
        axes.plot(inputs, np.where(trace.ranks == Verdict.CONVENTION.rank, np.nan, trace.exact), **_EXACT)
    for at, (inputs, trace) in enumerate(lines):
        axes.plot(inputs, trace.observed, **_dots(at))
        finite = np.isfinite(trace.observed)
        for verdict in MARKED:
            chosen = trace.ranks == verdict.rank
            style = marker(verdict, markersize=11) if verdict is Verdict.WRONG and chosen.sum() < 5 else marker(verdict)
            axes.plot(inputs[chosen & finite], trace.observed[chosen & finite], **style)
            if len(beyond := inputs[chosen & ~finite]):
                axes.plot(beyond, np.ones(len(beyond)), transform=axes.get_xaxis_transform(), clip_on=False, **style)
    captions = list(_captions(series, quantity))
    axes.margins(y=0.08 + 0.1 * len(captions))
    if captions:
        box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 2}
        text = literal("\n".join(captions))
        axes.text(0.03, 0.95, text, transform=axes.transAxes, va="top", fontsize=8, color="#a31b13", bbox=box)


def _captions(series: Sequence[Series], quantity: str) -> Iterator[str]:
    for each in series:
        trace = each.traces[quantity]
        wrong = np.flatnonzero(trace.ranks == WRONG)
        if len(wrong) > _CAPTIONED:
            yield f"{each.backend}: wrong at {len(wrong)} of {len(trace.ranks)} points"
            continue
        for at in wrong:
            place, observed, exact = (brief(float(x[at]) + 0.0) for x in (each.points[0], trace.observed, trace.exact))
            yield f"{each.backend} at {place}: {observed}, exact {exact}"
