"""The `calibrate` command."""

from typing import Annotated

from typer import Argument, Option

from oracle.cli import options as flags
from oracle.errors import OracleError


def calibrate(
    ops: Annotated[list[str] | None, Argument(metavar="OP...", help="Names from `list`, or FILE.py:NAME.")] = None,
    every: Annotated[bool, Option("--all", help="Every op that the backends offer.")] = False,
    backend: flags.Backends = None,
    impl: flags.Impl = None,
    framework: flags.Framework = None,
    dtype: flags.Dtypes = None,
    device: flags.Device = None,
    strict: Annotated[bool, Option("--strict", help="Fail if an invalid call is accepted, too.")] = False,
    seed: flags.Seed = 0,
    pins: flags.Pins = None,
    rename: flags.Renames = None,
    limit: flags.Declared = None,
    json: flags.Json = None,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Print a line for each call.")] = False,
    workers: flags.Workers = None,
    timeout: flags.Timeout = 60,
    memory: flags.Memory = None,
) -> int:
    """Check that valid calls run, and that invalid ones raise."""
    from oracle import api
    from oracle.render.calibration import render
    from oracle.run.workers import Isolation

    flags.check_writable(json)
    calibration = api.calibrate(
        ops,
        impl,
        backend=backend,
        dtype=dtype,
        device=device,
        strict=strict,
        seed=seed,
        set=flags.assignments(pins),
        framework=framework,
        rename=flags.renamings(rename),
        limits=flags.declared_limits(limit),
        all=every,
        isolation=Isolation(workers, timeout, memory),
    )
    if json or any(fit.made for fit in calibration.results):
        flags.emit(lambda: render(calibration, verbose=verbose), json, calibration.to_json)
    if calibration.exit_code == 2:
        raise OracleError(calibration.problem)
    return calibration.exit_code


COMMANDS = {"calibrate": calibrate}
