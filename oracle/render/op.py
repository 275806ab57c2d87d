"""An op as a page of a handbook, and the list of all ops."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from oracle.render.console import WIDTH, grid, plain, wrapped
from oracle.spec.constraints import describe, layout
from oracle.spec.literals import brief
from oracle.spec.op import Op, Overload, Tensor, invoke
from oracle.spec.quantity import quantities_of


def argument_rows(overload: Overload) -> Iterator[tuple[str, str, str]]:
    """For each argument of the `overload`, its name, its values, and its shape or its default."""
    for each in overload.parameters:
        if isinstance(each, Tensor):
            values = f"{each.domain}, -inf masks" if each.masked else str(each.domain)
            notes = ("optional; " if each.optional else "") + layout(overload, each)
            if overload.whole:
                notes = f"axes ({', '.join(each.core)})" + ("; trained" if each.name in overload.trained else "")
            yield each.name, values, notes
        else:
            others = ", ".join(map(brief, (*each.tries, *each.further)))
            tried = f"; tries {others}" if others and " or " not in describe(each) else ""
            yield each.name, describe(each).removeprefix("in "), f"default {each.default!r}{tried}"


def render(op: Op, backends: Sequence[str] = ()) -> Group:
    """The `op`'s formula, arguments and landmarks, and the `backends` that offer it."""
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
            *([] if overload.whole else [plain(f"landmarks: {', '.join(landmarks)}")]),
            plain(f"checked: {', '.join(checked)}"),
        ]
    if backends:
        parts.append(plain(f"backends: {', '.join(backends)}"))
    return Group(*parts)


def render_list(ops: Sequence[Mapping[str, Any]]) -> Group:
    """The `ops` of `list_ops` by family, each with its backends and its other names."""
    lines = [Text("Each op by family, with its backends and its other names.", "dim")]
    for family in sorted({op["family"] for op in ops}):
        members = [op for op in ops if op["family"] == family]
        lines += [Text(""), plain(family, "bold")]
        for op in members:
            # A library's variants have the same ops as the library.
            libraries = [x for x in op["backends"] if x.partition("-")[0] not in set(op["backends"]) - {x}]
            aliases = [alias for alias in op["aliases"] if alias != f"{op['name']}.default"]
            line = f"  {op['name']:{max(len(each['name']) for each in members)}}  {' '.join(libraries)}".rstrip()
            also = f"also {', '.join(aliases)}" if aliases else ""
            if len(line) + 2 + len(also) <= WIDTH:
                lines.append(Text.assemble(plain(line), plain(f"  {also}".rstrip(), "dim")))
            else:
                lines += [plain(line), *wrapped(also, "dim", indent=6, hanging=6)]
    return Group(*lines)
