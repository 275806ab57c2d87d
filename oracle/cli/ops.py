"""The `eval`, `list` and `show` commands."""

from typing import Annotated, Any

from typer import Argument, Option

from oracle.cli import options as flags
from oracle.cli import outputs
from oracle.errors import OracleError

OpName = Annotated[str, Argument(metavar="OP", help="A name from `list`, or FILE.py:NAME.")]


@flags.shared("backend", "impl", "framework", "device", "example")
def evaluate(
    op: OpName,
    arguments: Annotated[list[str] | None, Argument(metavar="NAME=VALUE...", help="As in input=[0,-inf].")] = None,
    dtype: Annotated[str, Option("--dtype", metavar="D", help="The inputs are rounded to it.")] = "float64",
    json: flags.Json = None,
    **settings: Any,
) -> None:
    """The exact value and derivatives of one call, beside the backends'."""
    from oracle import api
    from oracle.render.evaluation import render
    from oracle.run.request import installed_defaults, names_a_file

    given = flags.assignments(arguments)
    if flag := next((name for name in given if name in ("dtype", *settings)), None):
        raise OracleError(f"{flag} is no argument of the op; write it as --{flag} {given[flag]}")
    if not (settings["backend"] or settings["impl"] or names_a_file(op)):
        settings["backend"] = installed_defaults()
    with outputs.stdout_kept_clear():
        evaluation = api.eval(op, dtype=dtype, **settings, **given)
    outputs.emit(lambda: render(evaluation), json, evaluation.to_json)


def list_ops(json: flags.Json = None) -> None:
    """Every op, with its other names and its backends."""
    from oracle import api
    from oracle.render.op import render_list
    from oracle.report.report import to_json

    ops = api.list_ops()
    outputs.emit(lambda: render_list(ops), json, lambda: to_json({"ops": ops}))


@flags.shared("example", "domains")
def show(op: OpName, json: flags.Json = None, **settings: Any) -> None:
    """An op's formula, arguments and landmarks."""
    from oracle import api
    from oracle.render.op import argument_rows, render
    from oracle.report.report import to_json
    from oracle.spec.op import invoke

    found = api.show(op, **settings)
    backends: list[str] = next((each["backends"] for each in api.list_ops() if each["name"] == found.name), [])
    overloads = [
        {
            "label": overload.label,
            "arguments": [dict(zip(("name", "values", "notes"), row, strict=True)) for row in argument_rows(overload)],
            "landmarks": list(invoke(overload.landmarks, overload.defaults)),
        }
        for overload in found.overloads
    ]
    document = {"name": found.name, "aliases": found.aliases, "formula": found.formula, "backends": backends}
    outputs.emit(lambda: render(found, backends), json, lambda: to_json({**document, "forms": overloads}))


COMMANDS = {"eval": evaluate, "list": list_ops, "show": show}
