"""The `gate` and `diff` commands."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from oracle.cli import options as flags
from oracle.errors import OracleError

if TYPE_CHECKING:
    from oracle.checks.gate.report import GateReport


Junit = Annotated[str | None, Option("--junit", metavar="PATH", help="Write JUnit XML there.")]
Markdown = Annotated[str | None, Option("--markdown", metavar="PATH", help="Write a summary for GitHub there.")]


def gate(
    config: Annotated[
        str | None, Option("--config", metavar="PATH", help="The file with [tool.oracle]. Default: pyproject.toml.")
    ] = None,
    update: Annotated[bool, Option("--update", help="Accept what this run finds, and write the baseline.")] = False,
    baseline: Annotated[str | None, Option("--baseline", metavar="PATH", help="Use this baseline.")] = None,
    json: flags.Json = None,
    html: flags.Html = None,
    junit: Junit = None,
    markdown: Markdown = None,
    verbose: flags.Verbose = False,
    workers: flags.Workers = None,
    timeout: flags.Timeout = 60,
    memory: flags.Memory = None,
) -> int:
    """Fail on what is new or worse than the baseline."""
    from oracle import api
    from oracle.checks.gate.config import load_config
    from oracle.run.workers import Isolation

    loaded = load_config(config)
    _check_outputs(json, junit, markdown, html, kept=[loaded.path, baseline or loaded.baseline])
    flags.check_writable(str(baseline or loaded.baseline) if update else None)
    with flags.stdout_kept_clear():
        outcome = api.gate(loaded, update=update, baseline=baseline, isolation=Isolation(workers, timeout, memory))
    flags.write_page(html, outcome.to_html)
    return _deliver(outcome, json, junit, markdown, verbose)


def diff(
    before: Annotated[str, Argument(metavar="A.json", help="The earlier run, from --json.")],
    after: Annotated[str, Argument(metavar="B.json", help="The later run.")],
    json: flags.Json = None,
    junit: Junit = None,
    markdown: Markdown = None,
    verbose: flags.Verbose = False,
) -> int:
    """Show what changed between two runs."""
    from oracle import api

    _check_outputs(json, junit, markdown, kept=[before, after])
    return _deliver(api.diff(before, after), json, junit, markdown, verbose)


def _check_outputs(
    json: str | None, junit: str | None, markdown: str | None, *others: str | None, kept: list[object]
) -> None:
    if "-" in (junit, markdown):
        raise OracleError("only --json writes to standard output; give --junit and --markdown a path")
    flags.check_writable(json, junit, markdown, *others, kept=kept)


def _deliver(outcome: "GateReport", json: str | None, junit: str | None, markdown: str | None, verbose: bool) -> int:
    from oracle.files import write_atomically
    from oracle.render.gate import render

    for path, document in ((junit, outcome.to_junit), (markdown, outcome.to_markdown)):
        if path:
            write_atomically(path, document())
    flags.emit(lambda: render(outcome, verbose=verbose), json, outcome.to_json)
    if outcome.exit_code == 2:
        raise OracleError(outcome.problem)
    return outcome.exit_code


COMMANDS = {"gate": gate, "diff": diff}
