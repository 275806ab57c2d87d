"""The flags that commands share, and how results leave a command."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from oracle.errors import OracleError


def _option(name: str, metavar: str, text: str) -> Any:
    return Option(name, metavar=metavar, help=text, show_default=False)


def _page_path(path: str | None) -> str | None:
    if path == "-":
        raise OracleError("only --json writes to standard output; give --html a path")
    return path


Backends = Annotated[list[str] | None, _option("--backend", "A,B", "The backends to run; `list` shows them.")]
Impl = Annotated[str | None, _option("--impl", "FILE.py:FUNC", "Your own function; MODULE:FUNC works too.")]
Framework = Annotated[str | None, _option("--framework", "NAME", "torch, jax or numpy. Inferred if left out.")]
Dtypes = Annotated[list[str] | None, _option("--dtype", "A,B", "Of float16, bfloat16, float32 and float64.")]
Device = Annotated[str | None, _option("--device", "cpu|cuda", "Where the backends run.")]
Strict = Annotated[bool, Option("--strict", help="Fail on `imprecise` too.")]
Seed = Annotated[int, Option("--seed", metavar="N", help="Seeds the cases.")]
Pins = Annotated[list[str] | None, _option("--set", "NAME=VALUE", "Pin an option, or fill a tensor with one value.")]
Renames = Annotated[list[str] | None, _option("--rename", "OURS=YOURS", "Your function's name for an argument.")]
Declared = Annotated[
    list[str] | None,
    _option("--limit", "NAME=VALUE", "Declare a limit: ndim, contiguous, dtypes, multiple, range, overwrites or form."),
]
ValuesOnly = Annotated[bool, Option("--values-only", help="Check no derivatives.")]
Json = Annotated[str | None, _option("--json", "PATH|-", "Write JSON there; with -, print nothing else.")]
Html = Annotated[
    str | None, Option("--html", metavar="PATH", help="Write a page with plots there.", callback=_page_path)
]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show everything.")]
Workers = Annotated[int | None, _option("--workers", "N", "Worker processes. Default: one per core, up to 8.")]
Timeout = Annotated[float, Option("--timeout", metavar="SECONDS", help="The longest that one call may take.")]
Memory = Annotated[float | None, _option("--max-memory", "GB", "For each worker. Default: a third of the machine's.")]


def assignments(texts: Sequence[str] | None) -> dict[str, Any]:
    from oracle.spec.literals import parse_assignment

    pairs = [parse_assignment(text) for text in texts or ()]
    for index, (name, _) in enumerate(pairs):
        if name in dict(pairs[:index]):
            raise OracleError(f"{name} is given twice; give it once")
    return dict(pairs)


def renamings(texts: Sequence[str] | None, example: str = "weight=class_weights") -> dict[str, str]:
    """Not through `assignments`, which folds the case of words."""
    pairs = [text.partition("=") for text in texts or ()]
    for ours, equals, theirs in pairs:
        if not (ours.strip() and theirs.strip()):
            raise OracleError(f"{ours + equals + theirs!r} is not OURS=YOURS; write it like {example}")
    return {ours.strip(): theirs.strip() for ours, _, theirs in pairs}


def declared_limits(texts: Sequence[str] | None) -> dict[str, Any]:
    """A bare name means true, and range.NAME=[a,b] bounds another tensor than the first."""
    limits = assignments([text if "=" in text else f"{text}=true" for text in texts or ()])
    ranges = {name.removeprefix("range."): limits.pop(name) for name in list(limits) if name.startswith("range.")}
    if ranges:
        limits["range"] = ranges | ({"input": limits["range"]} if "range" in limits else {})
    return limits


def check_writable(*paths: str | None, kept: Sequence[object] = ()) -> None:
    """Before a long run, not after it. `kept` are files that the command reads, and must not write over."""
    taken = [Path(str(path)).resolve() for path in kept if path]
    for path in (Path(path) for path in paths if path and path != "-"):
        folder = next(parent for parent in (*path.resolve().parents, path) if parent.exists())
        causes = {
            "it is a folder": path.is_dir(),
            f"{folder} is a file": not folder.is_dir(),
            f"{folder} is read-only": not os.access(folder, os.W_OK),
            "this command already uses it": path.resolve() in taken,
        }
        if cause := next((cause for cause, holds in causes.items() if holds), None):
            raise OracleError(f"cannot write {path}: {cause}; choose another path")
        taken.append(path.resolve())


def stdout_kept_clear() -> AbstractContextManager[object]:
    """For the time in which users' files are imported here: what they print must not get into the JSON."""
    return redirect_stdout(sys.stderr)


def write_page(path: str | None, page: Callable[[], str]) -> None:
    from oracle.files import write_atomically

    if path:
        write_atomically(path, page())


def emit(view: Callable[[], Any], json: str | None, document: Callable[[], str]) -> None:
    """Show the view, write the JSON, or both."""
    from rich.console import Console

    from oracle.files import write_atomically

    if json == "-":
        sys.stdout.write(document())
        return
    if json:
        write_atomically(json, document())
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    Console(highlight=False).print(view(), crop=False)
