"""How results leave a command. No output replaces the user's own work, and none outlives its run as a pass."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, redirect_stdout, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from oracle.errors import OracleError
from oracle.files import is_stream, write_atomically

#: A kernel can import, build or read any of these without naming it to us, so none is ever replaced.
_KEPT_SUFFIXES = {
    "source code": ".py .pyi .pyx .ipynb .c .cc .cpp .cu .cuh .h .hpp .so .sh",
    "a configuration file": ".toml .cfg .ini .yaml .yml .lock",
    "a file of tensors": ".npy .npz .pt .pth .safetensors",
}
_UNFINISHED = "the last run of loss-oracle ended before it could write this report; see its messages"
#: For each flag that writes a report, what stands in an earlier report's place until the run has written its own.
PLACEHOLDERS = {
    "json": f'{{"schema": 1, "passed": false, "problem": "{_UNFINISHED}", "environment": {{}}, "results": []}}\n',
    "junit": (
        '<?xml version="1.0" encoding="utf-8"?>\n<testsuites><testsuite name="oracle" tests="1" errors="1">'
        f'<testcase classname="oracle" name="every check can be made"><error message="{_UNFINISHED}" /></testcase>'
        "</testsuite></testsuites>\n"
    ),
    "markdown": f"## oracle: not checked\n\nNo result: {_UNFINISHED}.\n",
    "html": f"<!doctype html>\n<title>loss-oracle</title>\n<p><b>NOT CHECKED</b>: {_UNFINISHED}.</p>\n",
}
#: The command that is running, as it was typed.
COMMAND_LINE: ContextVar[str] = ContextVar("command line", default="")


def claim_reports(paths: Mapping[str, str], inputs: Iterable[str | Path]) -> None:
    """Check that each report can be written, and withdraw the one that an earlier run left there.

    `paths` has the path for each flag of `PLACEHOLDERS` that was given, and `inputs` are the files that the command
    reads. This comes before the run, so that no way of ending it, not even a kill, leaves a stale pass.
    """
    taken, refusals = list(inputs), []
    for flag, path in paths.items():
        try:
            if path == "-" and flag != "json":
                raise OracleError(f"only --json writes to standard output; give --{flag} a path")
            if path != "-":
                check_writable(path, taken)
                taken.append(path)
                if not is_stream(path) and re.search(rb'oracle|"passed"', _content(Path(path))):
                    write_atomically(path, PLACEHOLDERS[flag])
        except OracleError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]


def check_writable(path: str | Path, inputs: Iterable[str | Path] = ()) -> None:
    """Refuse a `path` that cannot be written, or that holds one of the `inputs` or other work of the user's."""
    if not is_stream(path) and (cause := _kept(Path(path), inputs) or obstacle(Path(path))):
        raise OracleError(f"cannot write {path}: {cause}; choose another path")


def obstacle(path: Path) -> str | None:
    """Why the file system would not let `path` be written, if it would not."""
    folder = next((each for each in Path(os.path.realpath(path)).parents if os.path.exists(each)), path)
    if os.path.isdir(path):
        return "it is a folder"
    if not folder.is_dir():
        return f"{folder} is a file"
    locked = (each for each in (path, folder) if os.path.exists(each) and not os.access(each, os.W_OK))
    return next((f"{each} is read-only" for each in locked), None)


def _kept(path: Path, inputs: Iterable[str | Path]) -> str | None:
    """Why `path` must not be replaced, if it must not."""
    target = Path(os.path.realpath(path))
    if any(target == Path(os.path.realpath(os.path.expanduser(each))) for each in inputs):
        return "this command already uses it"
    if not (content := _content(target)):
        return None
    # No report has the key "subject" without the key "passed".
    if b'"runs"' in content and b'"subject"' in content and b'"passed"' not in content:
        return "the gate already uses it as a baseline"
    suffixes = {path.suffix.lower(), target.suffix.lower()}
    return next((f"it is {kind}" for kind, kept in _KEPT_SUFFIXES.items() if suffixes & set(kept.split())), None)


def _content(path: Path) -> bytes:
    """The start of a regular file, or nothing."""
    with suppress(OSError), path.open("rb") as stream:
        return stream.read(1 << 20)
    return b""


def stdout_kept_clear() -> AbstractContextManager[object]:
    """A context in which what users' files print goes to standard error, and so stays out of the JSON."""
    return redirect_stdout(sys.stderr)


def write(path: str | None, document: Callable[[], str]) -> None:
    """Make the `document` and write it, if a `path` was given."""
    if path:
        write_atomically(path, document())


def write_page(path: str | None, record: Any) -> None:
    """Write the HTML page of the `record`, with the command that made it, if a `path` was given."""
    if path:
        from oracle.render.html import page

        write_atomically(path, page(record, COMMAND_LINE.get()))


def emit(view: Callable[[], Any], json: str | None, document: Callable[[], str]) -> None:
    """Print the `view`, and write the `document` to the path `json`. For the path "-", print only the document."""
    from rich.console import Console

    if json == "-":
        sys.stdout.write(document())
        return
    write(json, document)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    Console(highlight=False).print(view(), crop=False)


def print_error(message: str) -> None:
    """Print the `message` as one line on standard error."""
    from oracle.render.console import printable

    print(f"error: {' '.join(printable(message).split())}", file=sys.stderr)
