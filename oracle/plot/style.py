"""What the figures share. Nothing here touches pyplot or rcParams."""

import io
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from oracle.expect.verdict import Verdict
from oracle.render.console import printable

#: The colours of Okabe and Ito, which people with any colour vision tell apart.
INKS = ("#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#8c6d31", "#7b3fbf")
DASHES = ("-", "--", "-.", ":")
FILLS = {
    Verdict.ACCURATE: "#dff2e3",
    Verdict.CONVENTION: "#dcebf7",
    Verdict.IMPRECISE: "#fdf0c8",
    Verdict.LOSSY: "#f3dcf5",
    Verdict.WRONG: "#fad9d5",
    Verdict.UNCOVERED: "#eeeeee",
}
_MARKERS: dict[Verdict, dict[str, Any]] = {
    Verdict.CONVENTION: {"marker": "D", "markersize": 6, "markerfacecolor": "white", "markeredgecolor": "#1f5f96"},
    Verdict.IMPRECISE: {"marker": "^", "markersize": 4, "markerfacecolor": "#f0b000", "markeredgecolor": "#7a5600"},
    Verdict.WRONG: {"marker": "X", "markersize": 7, "markerfacecolor": "#c62118", "markeredgecolor": "white"},
}
MARKED = tuple(_MARKERS)
_MOST_NOTES = 4


class Picture(Figure):
    """A figure that shows itself in a notebook. A plain one does so only after pyplot has set up its backend."""

    def _repr_png_(self) -> bytes:
        return self.encoded("png")

    def encoded(self, format: str) -> bytes:
        """The content of the figure's file in that `format`, such as png."""
        buffer = io.BytesIO()
        self.savefig(buffer, format=format)
        return buffer.getvalue()


def literal(text: object) -> str:
    """The `text`, escaped so that Matplotlib never reads it as mathematics."""
    return printable(text).replace("$", r"\$")


def marker(verdict: Verdict, **changes: Any) -> dict[str, Any]:
    """The keywords of `plot` that mark points of the `verdict`, with any `changes`."""
    return {"linestyle": "none", "markeredgewidth": 0.7, "zorder": 3 + verdict.rank, **_MARKERS[verdict], **changes}


def marker_keys(verdicts: Iterable[Verdict]) -> list[Artist]:
    """A legend's entry for each of the `verdicts`."""
    return [Line2D([], [], label=str(verdict), **marker(verdict)) for verdict in verdicts]


def picture(width: float, height: float, title: str, notes: Sequence[str] = ()) -> Picture:
    """An empty figure of that `width` and `height` in inches, with the `notes` under its `title`."""
    more = [f"and {len(notes) - _MOST_NOTES} more notes"] if len(notes) > _MOST_NOTES else []
    wrapped = [textwrap.fill(literal(x), int(width * 12), max_lines=2) for x in (title, *notes[:_MOST_NOTES], *more)]
    figure = Picture(figsize=(width, height + 0.18 * len(wrapped)), dpi=100, layout="constrained")
    figure.suptitle("\n".join(wrapped), fontsize=10)
    return figure


def add_legend(figure: Figure, keys: Sequence[Artist]) -> None:
    """Put a legend of the `keys` under the `figure`."""
    if keys:
        labels = [literal(key.get_label()) for key in keys]
        columns = min(len(keys), int(figure.get_figwidth() / 1.12))
        figure.legend(keys, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)
