"""The plots of cells: errors over two arguments, and verdicts of ops against backends."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, SymLogNorm
from matplotlib.patches import Patch

from oracle.checks.plot_cases import Grid
from oracle.checks.traces import UNCHECKED
from oracle.expect.verdict import Verdict
from oracle.plot.style import FILLS, MARKED, Picture, add_legend, literal, marker, marker_keys, picture
from oracle.render.views import SYMBOLS, Overview
from oracle.spec.literals import brief

#: The darkest colour is that of the largest error, kept between these so that rounding alone stays pale.
_DARKEST = (1e4, 1e8)
#: A longer overview goes on in a further block of columns.
_MOST_ROWS = 32


def draw_heatmap(title: str, notes: Sequence[str], grids: Sequence[Grid]) -> Picture:
    """A figure with a heat map for each of the `grids`, under a `title` and `notes`."""
    heights = [1.1 + 0.125 * max(len(grid.rows), 6) for grid in grids]
    figure = picture(10, 0.5 + sum(heights), title, notes)
    panels = figure.subplots(len(grids), squeeze=False, height_ratios=heights)[:, 0]
    colours = ListedColormap(colormaps["Blues"](np.linspace(0, 0.85, 128))).with_extremes(bad="#cccccc")
    errors = np.concatenate([trace.ulps for grid in grids for trace in grid.series.traces.values()])
    top = float(np.clip(errors.max(initial=0, where=np.isfinite(errors)), *_DARKEST))
    norm, seen = SymLogNorm(1, vmin=0, vmax=top), set[int]()
    for axes, grid in zip(panels, grids, strict=True):
        (trace,) = grid.series.traces.values()
        ranks = trace.ranks.reshape(len(grid.rows), -1)
        errors = np.where(np.isnan(trace.ulps), np.where(trace.ranks == Verdict.WRONG.rank, top, 0), trace.ulps)
        cells = np.ma.masked_where(ranks == UNCHECKED, np.minimum(errors, top).reshape(ranks.shape))
        image = axes.imshow(cells, colours, norm, aspect="auto", origin="lower", interpolation="nearest")
        for verdict in MARKED:
            axes.plot(*np.nonzero(ranks == verdict.rank)[::-1], **marker(verdict))
        _label(axes, grid)
        seen |= set(trace.ranks.tolist())
    bar = figure.colorbar(image, ax=[*panels], label="error in ULPs", extend="max", aspect=8 * sum(heights), pad=0.01)
    ticks = [0, *(10**power for power in range(int(math.log10(top)), -1, -2))]
    bar.set_ticks(ticks, labels=[brief(float(tick)) for tick in ticks])
    bar.minorticks_off()
    gaps = [Patch(facecolor="#cccccc", label="not checked")] if UNCHECKED in seen else []
    add_legend(figure, [*marker_keys(verdict for verdict in MARKED if verdict.rank in seen), *gaps])
    return figure


def _label(axes: Axes, grid: Grid) -> None:
    axes.set_title(literal(grid.series.backend), fontsize=10, loc="left", fontweight="bold")
    axes.set_xticks(range(len(grid.columns)), grid.columns, rotation=90, fontsize=7)
    axes.set_yticks(range(len(grid.rows)), list(map(literal, grid.rows)), fontsize=7)
    axes.set_xlabel(literal(grid.series.labels[0]))
    axes.set_ylabel(literal(grid.series.labels[1]))


def draw_overview(title: str, overview: Overview) -> Picture:
    """A figure of the `overview`'s verdicts, under a `title`."""
    ops, blocks = list(overview.rows), math.ceil(len(overview.rows) / _MOST_ROWS)
    length = math.ceil(len(ops) / blocks)
    width = blocks * (0.6 + 0.075 * max(map(len, ops)) + 0.55 * len(overview.columns))
    figure = picture(max(width, 7), 1.3 + 0.24 * length, title)
    for block, axes in enumerate(figure.subplots(1, blocks, squeeze=False)[0]):
        own = ops[block * length :][:length]
        for row, op in enumerate(own):
            for column, verdict in enumerate(overview.rows[op]):
                axes.barh(row, 1, 1, column - 0.5, color=FILLS[verdict], edgecolor="white")
                weight = "bold" if verdict is Verdict.WRONG else "normal"
                axes.text(column, row, SYMBOLS[verdict], ha="center", va="center", color="black", fontweight=weight)
        axes.set_yticks(range(len(own)), list(map(literal, own)), fontsize=8)
        axes.set_xticks(range(len(overview.columns)), [kind for _, kind in overview.columns], fontsize=8)
        above = axes.secondary_xaxis("top")
        names = [literal(backend) for backend, _ in overview.columns[::2]]
        above.set_xticks(np.arange(len(names)) * 2 + 0.5, names, fontsize=9, fontweight="bold")
        above.tick_params(length=0, pad=16)
        axes.set(xlim=(-0.5, len(overview.columns) - 0.5), ylim=(length - 0.5, -0.5))
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        for each in (axes, above):
            each.spines[:].set_visible(False)
    add_legend(figure, [Patch(facecolor=FILLS[x], label=f"{SYMBOLS[x]} {x}") for x in Verdict])
    return figure
