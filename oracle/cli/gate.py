"""The `gate` and `diff` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from oracle.cli import options as flags
from oracle.cli import outputs
from oracle.errors import OracleError

if TYPE_CHECKING:
    from oracle.checks.gate.report import GateReport


Junit = Annotated[str | None, flags.option("--junit", "PATH", "Write JUnit XML there.")]
Markdown = Annotated[str | None, flags.option("--markdown", "PATH", "Write a summary for GitHub there.")]


@flags.shared(*flags.ISOLATION)
def gate(
    config: Annotated[
        str | None, flags.option("--config", "PATH", "The file with [tool.oracle]. Default: pyproject.toml.")
    ] = None,
    update: Annotated[bool, Option("--update", help="Accept what this run finds, and write the baseline.")] = False,
    baseline: Annotated[str | None, flags.option("--baseline", "PATH", "Use this baseline.")] = None,
    json: flags.Json = None,
    html: flags.Html = None,
    junit: Junit = None,
    markdown: Markdown = None,
    verbose: flags.Verbose = False,
    **settings: Any,
) -> int:
    """Fail on what is new or worse than the baseline."""
    from oracle import api
    from oracle.checks.gate.config import load_config

    loaded = load_config(config)
    accepted = Path(baseline or loaded.baseline)
    for path in (json, html, junit, markdown):
        if path and path != "-":
            outputs.check_writable(path, [accepted])
    if update and (cause := outputs.obstacle(accepted)):
        raise OracleError(f"cannot write {accepted}: {cause}; choose another path with --baseline")
    with outputs.stdout_kept_clear():
        outcome = api.gate(loaded, update=update, baseline=baseline, **settings)
    outputs.write_page(html, outcome)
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

    return _deliver(api.diff(before, after), json, junit, markdown, verbose)


def _deliver(outcome: "GateReport", json: str | None, junit: str | None, markdown: str | None, verbose: bool) -> int:
    from oracle.render.gate import render

    outputs.write(junit, outcome.to_junit)
    outputs.write(markdown, outcome.to_markdown)
    outputs.emit(lambda: render(outcome, verbose=verbose), json, outcome.to_json)
    if outcome.exit_code == 2:
        raise OracleError(outcome.problem)
    return outcome.exit_code


COMMANDS = {"gate": gate, "diff": diff}
