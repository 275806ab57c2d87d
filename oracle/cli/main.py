"""The command line's entry point, and its exit codes."""

import importlib
import os
import pkgutil
import shlex
import signal
import sys
import traceback
from collections.abc import Sequence

import typer

from oracle import cli
from oracle.cli.command import Command
from oracle.cli.outputs import COMMAND_LINE, print_error
from oracle.errors import OracleError
from oracle.run.garbage import rare_collections

app = typer.Typer(
    help="Check a loss or an activation against exact mathematics, in value and in gradient.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in pkgutil.iter_modules(cli.__path__):
    for name, command in getattr(importlib.import_module(f"oracle.cli.{module.name}"), "COMMANDS", {}).items():
        app.command(name, cls=Command)(command)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, or on the command line.

    The result is the exit code: 0 for a pass, 1 for a failing finding, and 2 if the check could not be made.
    """
    # SIGTERM becomes an exception, so that workers are stopped and no file is left half written.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # The BLAS threads that NumPy starts at import would only slow the start, and the fork of workers.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        words = list(sys.argv[1:] if arguments is None else arguments)
        program = "loss-oracle" if os.path.basename(sys.argv[0]).startswith("loss-oracle") else "python -m oracle"
        COMMAND_LINE.set(f"{program} {shlex.join(words)}")
        with rare_collections():
            return int(app(words or ["--help"], program, standalone_mode=False) or 0)
    except OracleError as error:
        return _refuse(str(error))
    except (typer.Abort, KeyboardInterrupt):
        return 130
    except Exception as error:
        if hasattr(error, "format_message"):
            return _refuse(f"{error.format_message().rstrip('.')}; see --help")
        # The code is not 1, which would blame the implementation.
        traceback.print_exc()
        return _refuse("the oracle itself failed, and nothing was judged; please report the traceback above")
    finally:
        signal.signal(signal.SIGTERM, previous)


def _refuse(message: str) -> int:
    print_error(message)
    return 2
