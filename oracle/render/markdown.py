"""GitHub's Markdown, in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence

from oracle.render.console import printable


def escaped(text: object) -> str:
    """The `text` on one line, never to be read as markup, a link or a mention."""
    return re.sub(r"[\\`*_\[\]<>|&~$@#!]|:(?=/)|(?<=www)\.", lambda match: f"&#{ord(match[0])};", _one_line(text))


def code(text: object) -> str:
    """The `text` as a code span that may stand in a table."""
    return "`" + _one_line(text).replace("`", "'").replace("|", r"\|") + "`"


def fenced(text: str, language: str) -> str:
    """The `text` as a block of code in that `language`."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table with these `headers` and `rows`, whose cells are Markdown already."""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headers, ["---"] * len(headers), *rows))


def _one_line(text: object) -> str:
    return " ".join(printable(text).split())
