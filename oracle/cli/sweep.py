"""The `sweep` command."""

from typing import Annotated, Any

from typer import Argument, Option

from oracle.cli import options as flags
from oracle.cli import outputs
from oracle.errors import OracleError


@flags.shared("strict", "values_only", "scheduler", *flags.SUBJECT, *flags.ISOLATION)
def sweep(
    op: Annotated[str, Argument(metavar="OP", help="A pointwise op from `list`, or FILE.py:NAME.")],
    dtype: Annotated[
        list[str], flags.option("--dtype", "D", "float8_e4m3fn, float8_e5m2, float16, bfloat16 or float32.")
    ],
    ranges: Annotated[
        list[str] | None,
        flags.option("--range", "LOW,HIGH", "Only these inputs. A second one is for the second of a pair."),
    ] = None,
    pairs: Annotated[bool, Option("--pairs", help="Every pair of the first two tensors, in 8 or 16 bits.")] = False,
    resume: Annotated[
        str | None, flags.option("--resume", "PATH", "Keep the progress there, not in the cache.")
    ] = None,
    no_resume: Annotated[bool, Option("--no-resume", help="Neither read nor keep any progress.")] = False,
    json: flags.Json = None,
    html: flags.Html = None,
    verbose: flags.Verbose = False,
    **settings: Any,
) -> int:
    """Check a pointwise op at every bit pattern of its input."""
    from oracle import api
    from oracle.render.sweep import render

    if resume and no_resume:
        raise OracleError("--resume and --no-resume contradict each other; drop one")
    if resume:
        outputs.check_writable(resume)
    with outputs.stdout_kept_clear():
        swept = api.sweep(op, dtype=dtype, range=ranges, pairs=pairs, resume=resume or not no_resume, **settings)
    outputs.write_page(html, swept)
    if json or swept.exit_code != 2 or any(result.points for result in swept.results):
        outputs.emit(lambda: render(swept, verbose=verbose), json, swept.to_json)
    if swept.exit_code == 2:
        raise OracleError(swept.problem)
    return swept.exit_code


COMMANDS = {"sweep": sweep}
