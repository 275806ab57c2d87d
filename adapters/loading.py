"""Load what a user names as FILE.py:NAME or MODULE:NAME."""

import contextlib
import functools
import hashlib
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from oracle.adapters import state
from oracle.adapters.state import State
from oracle.errors import OracleError, summary, unknown

#: The folders that loading has left on `sys.path`, for imports that a function makes when it is called.
_added: list[str] = []
#: The frameworks' settings as each module's import left them.
_states: dict[ModuleType, State] = {}


@dataclass(frozen=True)
class Loaded:
    value: Any
    #: Source that, after `preamble`, evaluates to the value without this package.
    expression: str
    preamble: str
    #: The frameworks' settings that it runs under.
    state: State = field(default_factory=dict)


def load(reference: str, root: Path | None = None) -> Loaded:
    """Files and modules are looked for from `root`, or else from the current folder."""
    where, name = _parts(anchored(reference, root))
    # The user's own choice of JAX's 64-bit mode holds for every file.
    inherited = {setting: value for setting, value in state.current().items() if setting is state.X64}
    try:
        with state.applied(inherited):
            module, preamble = _from_file(Path(where)) if _is_file(where) else _from_module(where, root or Path.cwd())
            _states.setdefault(module, dict(state.current().items() - inherited.items()))
    except (Exception, SystemExit) as error:
        raise OracleError(f"cannot import {where}: {summary(error)}; mend it until Python imports it") from error
    try:
        value = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [key for key in vars(module) if not key.startswith("_")]
        raise unknown(f"name in {Path(where).name} called", name, public, "" if public else "it is empty") from None
    return Loaded(value, f"module.{name}", preamble, {**_states[module], **inherited})


def anchored(reference: str, root: Path | None = None) -> str:
    """The same reference, checked, and with a file's whole path. Nothing is imported."""
    where, name = _parts(reference)
    if not _is_file(where):
        return f"{where}:{name}"
    # A backslash is how Windows writes the same path.
    path = (root or Path.cwd()) / Path(where.replace("\\", "/")).expanduser()
    if not path.is_file():
        raise OracleError(f"no file {where!r}; give its path from {root or Path.cwd()}")
    return f"{path.resolve()}:{name}"


@contextlib.contextmanager
def import_path_restored() -> Iterator[None]:
    start = len(_added)
    try:
        yield
    finally:
        while len(_added) > start:
            with contextlib.suppress(ValueError):
                sys.path.remove(_added.pop())


def _parts(reference: str) -> tuple[str, str]:
    where, _, name = (part.strip() for part in reference.rpartition(":"))
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise OracleError(f"{reference!r} does not name a function; write FILE.py:FUNC or MODULE:FUNC")
    return where.removesuffix(":"), name


def _is_file(where: str) -> bool:
    return where.lower().endswith(".py") or "/" in where or "\\" in where


@contextlib.contextmanager
def _importing_from(*folders: Path) -> Iterator[None]:
    """First on the path for now, as a script's folder is; and last afterwards, where they hide nothing."""
    names = list(dict.fromkeys(map(str, folders)))
    sys.path[:0] = names
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for name in names:
            with contextlib.suppress(ValueError):
                sys.path.remove(name)
            if name not in sys.path:
                sys.path.append(name)
                _added.append(name)


def _package(path: Path) -> tuple[Path, str]:
    """The folder from which the file's package is imported, and that package's name if it has one."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists() or not folder.name)
    return root, ".".join(path.parent.relative_to(root).parts)


def file_preamble(path: Path) -> str:
    root, package = _package(path)
    name = ".".join(filter(None, [package, "implementation"]))
    return (
        "import importlib.util\nimport sys\n\n"
        f"sys.path[:0] = {list(dict.fromkeys([str(root), str(path.parent)]))!r}\n"
        f"spec = importlib.util.spec_from_file_location({name!r}, {str(path)!r})\n"
        "module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)\n"
        "spec.loader.exec_module(module)"
    )


def _from_file(path: Path) -> tuple[ModuleType, str]:
    # Named by its content: two files never clash, and an edited one is read again.
    content, (root, package) = path.read_bytes(), _package(path)
    name = f"_oracle_user_{hashlib.sha256(bytes(path) + content).hexdigest()[:16]}"
    with _importing_from(root, path.parent):
        if name not in sys.modules:
            module = sys.modules[name] = ModuleType(name)
            module.__file__, module.__package__ = str(path), package
            try:
                # Not through importlib, whose bytecode cache misses an edit that keeps the size and the second.
                exec(compile(content, path, "exec"), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
    return sys.modules[name], file_preamble(path)


def _from_module(name: str, root: Path) -> tuple[ModuleType, str]:
    with _importing_from(root):
        module = importlib.import_module(name)
    return module, module_preamble(module)


def is_installed(module: ModuleType) -> bool:
    path = Path(getattr(module, "__file__", None) or "site-packages")
    standard = module.__name__.partition(".")[0] in sys.stdlib_module_names
    return standard or bool({"site-packages", "dist-packages"} & set(path.parts))


def module_preamble(module: ModuleType) -> str:
    lines = [f"import {module.__name__} as module"]
    if not is_installed(module):
        path = Path(str(module.__file__))
        root = path.absolute().parents[module.__name__.count(".") + (path.stem == "__init__")]
        lines[:0] = ["import sys\n", f"sys.path.insert(0, {str(root)!r})"]
    return "\n".join(lines)
