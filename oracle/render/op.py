"""An op as a page of a handbook, and the list of all ops."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from oracle.render.console import grid, plain
from oracle.spec.constraints import describe, layout
from oracle.spec.literals import brief
from oracle.spec.op import Op, Overload, Tensor, invoke
from oracle.spec.quantity import quantities_of


def argument_rows(overload: Overload) -> Iterator[tuple[str, str, str]]:
    """Each argument's name, its values, and its shape or its default."""
    for each in overload.parameters:
        if isinstance(each, Tensor):
            values = f"{each.domain}{', -inf masks' * each.masked}"
            yield each.name, values, "optional; " * each.optional + layout(overload, each)
        else:
            others = ", ".join(map(brief, (*each.tries, *each.further)))
            tried = f"; tries {others}" * bool(others and " or " not in describe(each))
            yield each.name, describe(each).removeprefix("in "), f"default {each.default!r}{tried}"


def render(op: Op, backends: Sequence[str] = ()) -> Group:
    parts: list[RenderableType] = [Text.assemble(plain(op.name, "bold"), plain("  " + ", ".join(op.aliases), "dim"))]
    parts.append(plain(inspect.getdoc(op.overloads[0].definition) or ""))
    for overload in op.overloads:
        table = grid(overload.label or "argument", "values", "")
        for row in argument_rows(overload):
            table.add_row(*map(plain, row))
        landmarks = dict.fromkeys(brief(float(x) + 0.0) for x in (0, *invoke(overload.landmarks, overload.defaults)))
        checked = dict.fromkeys(quantity.name for quantity in quantities_of(overload, overload.tensors))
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
