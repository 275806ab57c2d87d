"""The `sweep` command."""

from typing import Annotated

from typer import Argument, Option

from oracle.cli import options as flags
from oracle.errors import OracleError


def sweep(
    op: Annotated[str, Argument(metavar="OP", help="A pointwise op from `list`, or FILE.py:NAME.")],
    dtype: Annotated[
        list[str],
        Option("--dtype", metavar="D", help="float8_e4m3fn, float8_e5m2, float16, bfloat16 or float32."),
    ],
    backend: flags.Backends = None,
    impl: flags.Impl = None,
    framework: flags.Framework = None,
    pins: flags.Pins = None,
    ranges: Annotated[
        list[str] | None,
        Option("--range", metavar="LOW,HIGH", help="Only these inputs. A second one is for the second of a pair."),
    ] = None,
    pairs: Annotated[bool, Option("--pairs", help="Every pair of the first two tensors, in 8 or 16 bits.")] = False,
    device: flags.Device = None,
    strict: flags.Strict = False,
    rename: flags.Renames = None,
    limit: flags.Declared = None,
    values_only: flags.ValuesOnly = False,
    json: flags.Json = None,
    html: flags.Html = None,
    verbose: flags.Verbose = False,
    resume: Annotated[
        str | None, Option("--resume", metavar="PATH", help="Keep the progress there, not in the cache.")
    ] = None,
    no_resume: Annotated[bool, Option("--no-resume", help="Neither read nor keep any progress.")] = False,
    scheduler: Annotated[str | None, Option("--scheduler", metavar="ADDRESS", help="Run on that Dask cluster.")] = None,
    workers: flags.Workers = None,
    timeout: flags.Timeout = 60,
    memory: flags.Memory = None,
) -> int:
    """Check a pointwise op at every bit pattern of its input."""
    from oracle import api
    from oracle.render.sweep import render
    from oracle.run.workers import Isolation

    if resume and no_resume:
        raise OracleError("--resume and --no-resume contradict each other; drop one")
    flags.check_writable(json, html, resume, kept=[op.rpartition(":")[0], impl and impl.rpartition(":")[0]])
    with flags.stdout_kept_clear():
        swept = api.sweep(
            op,
            impl,
            dtype=dtype,
            backend=backend,
            set=flags.assignments(pins),
            range=ranges,
            pairs=pairs,
            device=device,
            strict=strict,
            framework=framework,
            rename=flags.renamings(rename),
            limits=flags.declared_limits(limit),
            values_only=values_only,
            resume=resume or not no_resume,
            scheduler=scheduler,
            isolation=Isolation(workers, timeout, memory),
        )
    flags.write_page(html, swept.to_html)
    if json or swept.exit_code != 2 or any(result.points for result in swept.results):
        flags.emit(lambda: render(swept, verbose=verbose), json, swept.to_json)
    if swept.exit_code == 2:
        raise OracleError(swept.problem)
    return swept.exit_code


COMMANDS = {"sweep": sweep}
