"""The Jinja environment. Whatever a template prints is escaped, with control characters spelled out."""

from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from oracle.render import outcome, views
from oracle.render.console import abridged, printable
from oracle.report import wording


def _text(value: object) -> object:
    return value if isinstance(value, Markup) else printable(value)


@cache
def asset(name: str) -> Markup:
    """This package's own style sheet or script of that `name`."""
    return Markup(files("oracle.render").joinpath(name).read_text("utf-8"))


@cache
def templates() -> Environment:
    """The one environment that holds this package's templates."""
    environment = Environment(
        loader=PackageLoader("oracle.render", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(views=views, outcome=outcome, wording=wording, asset=asset)
    environment.filters.update(abridged=abridged)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment
