"""The `atlas` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from oracle.cli import outputs


def atlas(
    run: Annotated[str, Argument(metavar="RUN.json", help="From `compare --all --json`.")],
    output: Annotated[
        str, Option("--output", "-o", metavar="PATH", help="The page. Its snippets go beside it.")
    ] = "atlas.md",
) -> None:
    """Write a run's findings and conventions as Markdown."""
    from oracle.checks.gate.saved import read_report
    from oracle.files import write_atomically
    from oracle.render import atlas as pages
    from oracle.render.console import printable

    outputs.check_writable(output, [run])
    beside = Path(output).with_stem(f"{Path(output).stem}-snippets")
    outputs.check_writable(beside, [run])
    report = read_report(Path(run))
    write_atomically(beside, pages.snippets_page(report))
    write_atomically(output, pages.atlas(report, output, beside.name))
    print(printable(f"Wrote {output} and {beside}"))


COMMANDS = {"atlas": atlas}
