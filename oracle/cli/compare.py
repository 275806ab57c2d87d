"""The `compare` command."""

import sys
from typing import Annotated

from typer import Argument, Option

from oracle.cli import options as flags
from oracle.errors import OracleError


def compare(
    ops: Annotated[list[str] | None, Argument(metavar="OP...", help="Names from `list`, or FILE.py:NAME.")] = None,
    every: Annotated[bool, Option("--all", help="Every op that the backends offer.")] = False,
    backend: flags.Backends = None,
    impl: flags.Impl = None,
    impl_dir: Annotated[
        str | None, Option("--impl-dir", metavar="FOLDER", help="ATen kernels in BackendBench's layout.")
    ] = None,
    inputs: Annotated[
        str | None, Option("--inputs", metavar="FILE", help="Judge this batch: .npz, .safetensors or .pt.")
    ] = None,
    key: Annotated[
        list[str] | None, Option("--key", metavar="OURS=YOURS", help="The batch's name for an argument.")
    ] = None,
    framework: flags.Framework = None,
    dtype: flags.Dtypes = None,
    device: flags.Device = None,
    strict: flags.Strict = False,
    like: Annotated[str | None, Option("--like", metavar="BACKEND", help="Require that backend's conventions.")] = None,
    seed: flags.Seed = 0,
    pins: flags.Pins = None,
    rename: flags.Renames = None,
    limit: flags.Declared = None,
    values_only: flags.ValuesOnly = False,
    json: flags.Json = None,
    html: flags.Html = None,
    verbose: flags.Verbose = False,
    workers: flags.Workers = None,
    timeout: flags.Timeout = 60,
    memory: flags.Memory = None,
    scheduler: Annotated[str | None, Option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
) -> int:
    """Check torch and jax, other backends or your own function."""
    from oracle import api
    from oracle.render.console import printable
    from oracle.render.report import render
    from oracle.run.workers import Isolation

    flags.check_writable(json, html, kept=[inputs, impl and impl.rpartition(":")[0]])
    with flags.stdout_kept_clear():
        report = api.compare(
            ops,
            impl,
            backend=backend,
            dtype=dtype,
            device=device,
            strict=strict,
            like=like,
            seed=seed,
            set=flags.assignments(pins),
            framework=framework,
            rename=flags.renamings(rename),
            limits=flags.declared_limits(limit),
            values_only=values_only,
            all=every,
            impl_dir=impl_dir,
            inputs=inputs,
            keys=flags.renamings(key, "input=logits"),
            isolation=Isolation(workers, timeout, memory),
            scheduler=scheduler,
        )
    skipped: dict[str, list[str]] = {}
    for folder, why in report.environment.get("skipped", {}).items():
        skipped.setdefault(why, []).append(folder)
    for why, folders in skipped.items():
        names = ", ".join(folders if verbose or len(folders) < 9 else [*folders[:8], f"{len(folders) - 8} more"])
        print(printable(f"Not checked ({why}): {names}"), file=sys.stderr if json == "-" else sys.stdout)
    flags.write_page(html, report.to_html)
    if json or any(result.points for result in report.results):
        flags.emit(lambda: render(report, verbose=verbose), json, report.to_json)
    if report.exit_code == 2:
        raise OracleError(report.problem)
    return report.exit_code


COMMANDS = {"compare": compare}
