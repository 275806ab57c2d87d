"""The Jinja environment. Whatever a template prints is escaped, with control characters spelled out."""

import itertools
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from oracle.render import views
from oracle.render.console import printable
from oracle.report.ranges import Ranges
from oracle.report.results import witness
from oracle.spec.dtypes import DType
from oracle.spec.literals import brief

_MOST_RANGES = 4


def _text(value: object) -> object:
    return value if isinstance(value, Markup) else printable(value)


def _in_full(value: object) -> str:
    return brief(value, DType.FLOAT64)


def _spans(ranges: Ranges) -> str:
    """Many ranges are shown as one for each sign."""
    signs = [[*group] for _, group in itertools.groupby(ranges, lambda pair: pair[0] < 0)]
    many = len(ranges) > _MOST_RANGES
    shown = [(group[0][0], group[-1][1]) for group in signs] if many else ranges
    ends = [[brief(float(end), digits=3) for end in pair] for pair in shown]
    return "some of " * many + ", ".join(low if low == high else f"[{low}, {high}]" for low, high in ends)


@cache
def asset(name: str) -> Markup:
    """One of this package's own style sheets or scripts."""
    return Markup(files("oracle.render").joinpath(name).read_text("utf-8"))


@cache
def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("oracle.render", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(views=views, witness=witness, asset=asset)
    environment.filters.update(in_full=_in_full, spans=_spans)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment
