"""An op as a page of a handbook, and the list of all ops."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from oracle.constraints import describe, layout
from oracle.literals import brief
from oracle.probe import probes_of
from oracle.render.console import grid, plain
from oracle.spec import Form, Op, Tensor, invoke


def argument_rows(form: Form) -> Iterator[tuple[str, str, str]]:
    """Each argument's name, its values, and its shape or its default."""
    for each in form.parameters:
        if isinstance(each, Tensor):
            values = f"{each.domain}{', -inf masks' * each.masked}"
            yield each.name, values, "optional; " * each.optional + layout(form, each)
        else:
            others = ", ".join(map(brief, (*each.tries, *each.further)))
            tried = f"; tries {others}" * bool(others and " or " not in describe(each))
            yield each.name, describe(each).removeprefix("in "), f"default {each.default!r}{tried}"


def render(op: Op, backends: Sequence[str] = ()) -> Group:
    parts: list[RenderableType] = [Text.assemble(plain(op.name, "bold"), plain("  " + ", ".join(op.aliases), "dim"))]
    parts.append(plain(inspect.getdoc(op.forms[0].definition) or ""))
    for form in op.forms:
        table = grid(form.label or "argument", "values", "")
        for row in argument_rows(form):
            table.add_row(*map(plain, row))
        landmarks = dict.fromkeys(brief(float(x) + 0.0) for x in (0, *invoke(form.landmarks, form.defaults)))
        checked = dict.fromkeys(probe.quantity for probe in probes_of(form, form.tensors))
        parts += [
            Text(""),
            table,
            plain(f"landmarks: {', '.join(landmarks)}"),
            plain(f"checked: {', '.join(checked)}"),
        ]
    return Group(*parts, *[plain(f"backends: {', '.join(backends)}")] * bool(backends))


def render_list(ops: Sequence[Mapping[str, Any]]) -> RenderableType:
    table = grid("op", "also", "backends")
    for op in ops:
        # A library's variants have the same ops as the library.
        libraries = dict.fromkeys(
            name for name in op["backends"] if name.partition("-")[0] not in set(op["backends"]) - {name}
        )
        aliases = [alias for alias in op["aliases"] if alias != f"{op['name']}.default"]
        table.add_row(plain(op["name"]), plain(" ".join(aliases), "dim"), plain(" ".join(libraries)))
    return table
