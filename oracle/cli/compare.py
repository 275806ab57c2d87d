"""The `compare` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from oracle.cli import options as flags
from oracle.cli import outputs
from oracle.errors import OracleError

if TYPE_CHECKING:
    from oracle.run.workers import Isolation


@flags.shared(*flags.EVERY)
def compare(
    ops: flags.Ops = None,
    json: flags.Json = None,
    html: flags.Html = None,
    verbose: flags.Verbose = False,
    watch: Annotated[bool, Option("--watch", help="Check again whenever one of your files is saved.")] = False,
    **settings: Any,
) -> int:
    """Check torch and jax, other backends or your own function."""
    if not watch:
        return _compare(ops, json, html, verbose, settings)
    from oracle.run.watch import watch as keep_checking

    references = [*(ops or ()), *(settings["impl"] or ()), settings.get("example") or ""]
    files = [settings["inputs"], *(each.rpartition(":")[0] or each for each in references)]
    named = {path.absolute() for each in files if each and (path := Path(each).expanduser()).is_file()}
    if not (named or settings["impl"] or settings["impl_dir"] or any(":" in each for each in references)):
        raise OracleError("--watch has no file of yours to watch; name one with --impl")
    if settings["scheduler"]:
        raise OracleError("--watch keeps workers on this machine; drop --scheduler")

    def check(isolation: "Isolation") -> bool:
        outputs.claim_reports({flag: path for flag, path in (("json", json), ("html", html)) if path}, named)
        try:
            _compare(ops, json, html, verbose, settings | {"isolation": isolation})
            made = True
        except OracleError as error:
            outputs.print_error(str(error))
            made = False
        sys.stdout.flush()
        print("\nWatching for changes. Ctrl-C stops.\n", file=sys.stderr, flush=True)
        return made

    keep_checking(check, named, settings["isolation"])
    return 0


def _compare(ops: list[str] | None, json: str | None, html: str | None, verbose: bool, settings: dict[str, Any]) -> int:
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
    outputs.write_page(html, report)
    if json or any(result.points for result in report.results):
        outputs.emit(lambda: render(report, verbose=verbose), json, report.to_json)
    if report.exit_code == 2:
        raise OracleError(report.problem)
    return report.exit_code


COMMANDS = {"compare": compare}
