"""Load what a user names as FILE.py:NAME or MODULE:NAME."""

import functools
import hashlib
import importlib
import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from oracle.errors import OracleError, summary, unknown


@dataclass(frozen=True)
class Loaded:
    value: Any
    #: Source that, after `preamble`, evaluates to the value without this package.
    expression: str
    preamble: str


def load(reference: str) -> Loaded:
    where, _, name = reference.strip().rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise OracleError(f"{reference!r} does not name a function; write FILE.py:FUNC or MODULE:FUNC")
    is_file = where.lower().endswith(".py") or "/" in where or "\\" in where
    if is_file and not Path(where).expanduser().is_file():
        raise OracleError(f"no file {where!r}; give its path from {Path.cwd()}")
    try:
        module, preamble = _from_file(Path(where).expanduser().resolve()) if is_file else _from_module(where)
    except (Exception, SystemExit) as error:
        raise OracleError(f"cannot import {where}: {summary(error)}; mend it until Python imports it") from error
    try:
        value = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [key for key in vars(module) if not key.startswith("_")]
        raise unknown(f"name in {where} called", name, public) from None
    return Loaded(value, f"module.{name}", preamble)


def file_preamble(path: Path) -> str:
    return (
        "import importlib.util\nimport sys\n\n"
        f"sys.path.insert(0, {str(path.parent)!r})\n"
        f'spec = importlib.util.spec_from_file_location("implementation", {str(path)!r})\n'
        "module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)\n"
        "spec.loader.exec_module(module)"
    )


def _from_file(path: Path) -> tuple[ModuleType, str]:
    # Named by its content: two files never clash, and an edited one is read again.
    content = path.read_bytes()
    name = f"_oracle_user_{hashlib.sha256(bytes(path) + content).hexdigest()[:16]}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = str(path)
        # As when it is run as a script, it can import its neighbours.
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        sys.modules[name] = module
        try:
            # Not through importlib, whose bytecode cache misses an edit that keeps the size and the second.
            exec(compile(content, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name], file_preamble(path)


def _from_module(name: str) -> tuple[ModuleType, str]:
    module = importlib.import_module(name)
    return module, module_preamble(module)


def module_preamble(module: ModuleType) -> str:
    path = Path(getattr(module, "__file__", None) or "site-packages")
    lines = [f"import {module.__name__} as module"]
    if not {"site-packages", "dist-packages"} & set(path.parts):
        root = path.resolve().parents[module.__name__.count(".") + (path.stem == "__init__")]
        lines[:0] = ["import sys\n", f"sys.path.insert(0, {str(root)!r})"]
    return "\n".join(lines)
