"""The `calibrate` command."""

from typing import Annotated, Any

from typer import Option

from oracle.cli import options as flags
from oracle.cli import outputs
from oracle.errors import OracleError


@flags.shared("all", "dtype", "seed", *flags.SUBJECT, *flags.ISOLATION)
def calibrate(
    ops: flags.Ops = None,
    strict: Annotated[bool, Option("--strict", help="Fail if an invalid call is accepted, too.")] = False,
    json: flags.Json = None,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Print a line for each call.")] = False,
    **settings: Any,
) -> int:
    """Check that valid calls run, and that invalid ones raise."""
    from oracle import api
    from oracle.render.calibration import render

    with outputs.stdout_kept_clear():
        calibration = api.calibrate(ops, strict=strict, **settings)
    if json or any(fit.made for fit in calibration.results):
        outputs.emit(lambda: render(calibration, verbose=verbose), json, calibration.to_json)
    if calibration.exit_code == 2:
        raise OracleError(calibration.problem)
    return calibration.exit_code


COMMANDS = {"calibrate": calibrate}
