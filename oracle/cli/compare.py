"""The `compare` command."""

import sys
from typing import Any

from oracle.cli import options as flags
from oracle.cli import outputs
from oracle.errors import OracleError


@flags.shared(*flags.EVERY)
def compare(
    ops: flags.Ops = None,
    json: flags.Json = None,
    html: flags.Html = None,
    verbose: flags.Verbose = False,
    **settings: Any,
) -> int:
    """Check torch and jax, other backends or your own function."""
    from oracle import api
    from oracle.render.console import printable
    from oracle.render.report import render

    with outputs.stdout_kept_clear():
        report = api.compare(ops, **settings)
    skipped: dict[str, list[str]] = {}
    for folder, why in report.environment.get("skipped", {}).items():
        skipped.setdefault(why, []).append(folder)
    for why, folders in skipped.items():
        names = ", ".join(folders if verbose or len(folders) < 9 else [*folders[:8], f"{len(folders) - 8} more"])
        print(printable(f"Not checked ({why}): {names}"), file=sys.stderr if json == "-" else sys.stdout)
    outputs.write(html, report.to_html)
    if json or any(result.points for result in report.results):
        outputs.emit(lambda: render(report, verbose=verbose), json, report.to_json)
    if report.exit_code == 2:
        raise OracleError(report.problem)
    return report.exit_code


COMMANDS = {"compare": compare}
