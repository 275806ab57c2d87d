"""What the terminal's views share."""

import io
import re
from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from oracle.expect.verdict import Verdict

STYLES = {
    Verdict.ACCURATE: "green",
    Verdict.CONVENTION: "cyan",
    Verdict.IMPRECISE: "yellow",
    Verdict.LOSSY: "bold magenta",
    Verdict.WRONG: "bold red",
    Verdict.UNCOVERED: "dim",
}
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """With control characters spelled out, so that users' text cannot drive a terminal or break an XML file."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def plain(text: object, style: str = "") -> Text:
    """Never read as markup."""
    return Text(printable(text), style=style)


def grid(*headers: str, right: Iterable[int] = ()) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, 2), header_style="bold", show_header=any(headers))
    for index, header in enumerate(headers):
        table.add_column(plain(header), justify="right" if index in right else "left", overflow="fold")
    return table


def as_text(view: RenderableType) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=80, color_system=None, force_jupyter=False).print(view)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
