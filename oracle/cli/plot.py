"""The `plot` command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from oracle.cli import options as flags
from oracle.cli import outputs
from oracle.errors import OracleError

_FORMATS = ("png", "svg", "pdf")


class PlotKind(StrEnum):
    ERRORS = "errors"
    LANDMARK = "landmark"
    HEATMAP = "heatmap"
    OVERVIEW = "overview"


#: The plot that each flag belongs to.
_OWNERS = {
    "range": PlotKind.ERRORS,
    "at": PlotKind.LANDMARK,
    "span": PlotKind.LANDMARK,
    "against": PlotKind.HEATMAP,
    "quantity": PlotKind.HEATMAP,
    "all": PlotKind.OVERVIEW,
}


@flags.shared("dtype", *flags.SUBJECT, *flags.ISOLATION)
def plot(
    ops: Annotated[list[str] | None, Argument(metavar="OP", help="A name from `list`, or FILE.py:NAME.")] = None,
    kind: Annotated[
        PlotKind | None,
        Option("--kind", case_sensitive=False, help="Default: errors, or the plot that a flag below is for."),
    ] = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="PATH", help="A .png, .svg or .pdf. Default: OP-KIND.png.")
    ] = None,
    ends: Annotated[str | None, Option("--range", metavar="LOW,HIGH", help="errors: the inputs.")] = None,
    at: Annotated[float | None, Option("--at", metavar="X", help="landmark: the centre.")] = None,
    span: Annotated[float | None, Option("--span", metavar="X", help="landmark: how far to each side.")] = None,
    against: Annotated[
        str | None, Option("--against", metavar="NAME", help="heatmap: a tensor, a numeric option or dtype.")
    ] = None,
    quantity: Annotated[str | None, Option("--quantity", metavar="Q", help="heatmap: value, grad or hess.")] = None,
    every: Annotated[bool, Option("--all", help="overview: every op that the backends offer.")] = False,
    **settings: Any,
) -> int:
    """Draw an op's errors, a landmark, a heat map or an overview."""
    from oracle import plot as plots
    from oracle.files import write_atomically
    from oracle.render.console import printable
    from oracle.run.request import listed, resolve_op

    given = (ends and _ends(ends), at, span, against, quantity, every or None)
    own: dict[str, Any] = {name: value for name, value in zip(_OWNERS, given, strict=True) if value is not None}
    names = listed(ops)
    kind = kind or next(map(_OWNERS.__getitem__, own), PlotKind.OVERVIEW if len(names) > 1 else PlotKind.ERRORS)
    if stray := [name for name in own if _OWNERS[name] is not kind]:
        raise OracleError(f"--{stray[0]} is for the {_OWNERS[stray[0]]} plot, not {kind}; drop it, or change --kind")
    if not (names or every):
        raise OracleError("no op to plot; name one, as in `plot bce_with_logits`")
    with outputs.stdout_kept_clear():
        path = output or f"{'' if kind is PlotKind.OVERVIEW else resolve_op(names[0]).name + '-'}{kind}.png"
        if (format := Path(path).suffix.lower().removeprefix(".")) not in _FORMATS:
            raise OracleError(f"cannot tell a format from {path}; end it with .png, .svg or .pdf")
        outputs.check_writable(path)
        figure = getattr(plots, kind)(names, **settings, **own)
    write_atomically(path, figure.encoded(format))
    print(printable(f"Wrote {path}"))
    return 0


def _ends(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.strip("[]() ").split(","))
    except ValueError:
        raise OracleError(f"{text[:60]!r} is not a range; write it like --range=-100,100") from None
    return low, high


COMMANDS = {"plot": plot}
