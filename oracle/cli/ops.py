"""The `eval`, `list` and `show` commands."""

import contextlib
import sys
from typing import Annotated

from typer import Argument, Option

from oracle.cli import options as flags

OpName = Annotated[str, Argument(metavar="OP", help="A name from `list`, or FILE.py:NAME.")]


def evaluate(
    op: OpName,
    arguments: Annotated[list[str] | None, Argument(metavar="NAME=VALUE...", help="As in input=[0,-inf].")] = None,
    dtype: Annotated[str, Option("--dtype", metavar="D", help="The inputs are rounded to it.")] = "float64",
    backend: flags.Backends = None,
    impl: flags.Impl = None,
    framework: flags.Framework = None,
    device: flags.Device = None,
    json: flags.Json = None,
) -> None:
    """The exact value and derivatives of one call, beside the backends'."""
    from oracle.checks.evaluation import evaluate
    from oracle.render.evaluation import render
    from oracle.run.request import (
        checked_device,
        chosen_backends,
        installed_defaults,
        resolve_backend,
        resolve_op,
    )
    from oracle.spec.arguments import case_from
    from oracle.spec.dtypes import DType

    flags.check_writable(json)
    with contextlib.redirect_stdout(sys.stderr):
        found = resolve_op(op)
        case = case_from(found, flags.assignments(arguments), DType.parse(dtype))
        backends = chosen_backends(backend or (None if impl else installed_defaults()), impl, framework)
        evaluation = evaluate(found, case, [resolve_backend(each) for each in backends], checked_device(device))
    flags.emit(lambda: render(evaluation), json, evaluation.to_json)


def list_ops(json: flags.Json = None) -> None:
    """Every op, with its other names and its backends."""
    from oracle import api
    from oracle.render.op import render_list
    from oracle.report.report import to_json

    ops = api.list_ops()
    flags.emit(lambda: render_list(ops), json, lambda: to_json({"ops": ops}))


def show(op: OpName, json: flags.Json = None) -> None:
    """An op's formula, arguments and landmarks."""
    from oracle import api
    from oracle.render.op import argument_rows, render
    from oracle.report.report import to_json
    from oracle.spec.op import invoke

    found = api.show(op)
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
    flags.emit(lambda: render(found, backends), json, lambda: to_json({**document, "forms": overloads}))


COMMANDS = {"eval": evaluate, "list": list_ops, "show": show}
