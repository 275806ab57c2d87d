"""What the terminal's views share."""

import io
import re
import textwrap
from collections.abc import Iterable, Iterator

from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from oracle.expect.verdict import Verdict

#: Reports are laid out for a terminal of this size, so that they read the same everywhere.
WIDTH, HEIGHT = 80, 24
STYLES = {
    Verdict.ACCURATE: "green",
    Verdict.CONVENTION: "cyan",
    Verdict.IMPRECISE: "yellow",
    Verdict.LOSSY: "bold magenta",
    Verdict.WRONG: "bold red",
    Verdict.UNCOVERED: "dim",
}
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
#: The spaces inside a flag, a range or an onset, and before some numbers, at which no line is broken.
_UNBROKEN = re.compile(
    r"--(?:limit|set|order|like) |\[[^\s\[\]]+, |\|x\| = |\bexact (?=[-\d\[])|% (?=off)|\band (?=\d)"
)
#: A longer line of a snippet holds a large tensor.
_LONGEST_LINE = 2000


def printable(text: object) -> str:
    """The `text` with control characters spelled out, so that it cannot drive a terminal or break an XML file."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def plain(text: object, style: str = "") -> Text:
    """The `text` in a `style`. It is never read as markup."""
    return Text(printable(text), style=style)


def wrapped(text: str, style: str = "", *, indent: int = 0, hanging: int = 2, most: int | None = None) -> list[Text]:
    """The `text` as lines in a `style`, broken only between words.

    The first line is indented by `indent` and the others by `hanging`. After the `most` lines the rest is left out,
    and so is the end of a word that no line can hold.
    """
    longest = WIDTH - max(indent, hanging) - 2
    words = [x if most is None or len(x) <= longest else f"{x[: longest - 1]}…" for x in printable(text).split()]
    lines = textwrap.wrap(
        _UNBROKEN.sub(lambda match: match[0].replace(" ", "\0"), " ".join(words)),
        WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * hanging,
        break_long_words=False,
        break_on_hyphens=False,
        max_lines=most,
        placeholder=" …",
    )
    return [Text(line.replace("\0", " "), style) for line in lines]


def abridged(text: str) -> str:
    """The `text` with each line that would flood a log cut short."""
    note = "  # ... cut short; the finding's `repro` has all of it"
    return "\n".join(line if len(line) <= _LONGEST_LINE else line[:100] + note for line in text.split("\n"))


class Verbatim:
    """A snippet that is never wrapped, so that it can be copied."""

    def __init__(self, text: str) -> None:
        self._text = abridged(printable(text))

    def __rich_console__(self, *_: object) -> Iterator[Segment]:
        yield Segment(f"\n{self._text}\n")


def grid(*headers: str, right: Iterable[int] = ()) -> Table:
    """An empty table without rules, with these `headers`. The columns whose numbers are in `right` align right."""
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, 2), header_style="bold", show_header=any(headers))
    for index, header in enumerate(headers):
        table.add_column(plain(header), justify="right" if index in right else "left", overflow="fold")
    return table


def as_text(view: RenderableType) -> str:
    """The `view` as a terminal without colours shows it."""
    buffer = io.StringIO()
    Console(file=buffer, width=WIDTH, color_system=None, force_jupyter=False).print(view, crop=False)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
