"""Load what a user names as FILE.py:NAME or MODULE:NAME."""

import contextlib
import functools
import hashlib
import importlib
import linecache
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from oracle.adapters import state
from oracle.adapters.frameworks import is_a
from oracle.adapters.modules import SOURCES_READ, OwnModules, is_users_file
from oracle.adapters.state import State
from oracle.errors import OracleError, summary, unknown

#: The folders that loading has left at the end of `sys.path`.
_added: list[str] = []


@dataclass(frozen=True)
class Loaded:
    """A user's object, with what it takes to call it and to quote it."""

    value: Any
    #: Source that, after `preamble`, evaluates to the value without this package.
    expression: str
    preamble: str
    #: The frameworks' settings that it runs under.
    state: State = field(default_factory=dict)
    #: The modules that its imports give, if it was loaded from a file.
    modules: OwnModules | None = None


@contextlib.contextmanager
def running(owner: Any) -> Iterator[None]:
    """The context in which a user's function is called: the `modules` and the `state` that its `owner` holds."""
    with owner.modules.active() if owner.modules else contextlib.nullcontext(), state.applied(owner.state):
        yield


@dataclass(frozen=True)
class _Import:
    module: ModuleType
    #: The frameworks' settings as the import left them.
    state: State
    modules: OwnModules

    def is_current(self) -> bool:
        """Whether its files are as they were, and no other file has since taken the name of one of its operators."""
        values = (value for module in (self.module, *self.modules.modules.values()) for value in vars(module).values())
        operators = [value for value in values if is_a(value, "torch.library.CustomOpDef")]
        registry = sys.modules["torch"]._library.custom_ops.OPDEFS if operators else {}
        return self.modules.is_current() and all(registry.get(each._qualname) is each for each in operators)


#: By the file's path, or by the module's name and the folder in which it was looked for.
_imports: dict[object, _Import] = {}


def load(reference: str, root: Path | None = None, *, isolated: bool = False) -> Loaded:
    """What the `reference` names. Files and modules are looked for from `root`, or else from the current folder.

    `isolated` promises that the result is only called while its `modules` are active. Otherwise its folder stays on
    `sys.path`, for imports that it makes when it is called, until `import_path_restored` ends.
    """
    where, name = _parts(anchored(reference, root))
    # The user's own choice of JAX's 64-bit mode holds for every file.
    inherited = {setting: value for setting, value in state.current().items() if setting is state.X64}
    try:
        found = _imported(where, root or Path.cwd(), inherited)
    except (Exception, SystemExit) as error:
        raise OracleError(f"cannot import {where}: {summary(error)}; mend it until Python imports it") from error
    for folder in () if isolated else found.modules.folders:
        if folder not in sys.path:
            sys.path.append(folder)
            _added.append(folder)
    try:
        with found.modules.active():
            value = functools.reduce(getattr, name.split("."), found.module)
    except AttributeError:
        public = [key for key in vars(found.module) if not key.startswith("_")]
        raise unknown(f"name in {Path(where).name} called", name, public, "" if public else "it is empty") from None
    preamble = file_preamble(Path(where)) if _is_file(where) else module_preamble(found.module)
    return Loaded(value, f"module.{name}", preamble, {**inherited, **found.state}, found.modules)


def users_modules() -> dict[str, ModuleType]:
    """The modules that loaded files have imported for themselves, which `sys.modules` lacks, each by a unique name."""
    return {f"{name} of {key}": x for key, each in _imports.items() for name, x in each.modules.modules.items()}


def _imported(where: str, root: Path, inherited: State) -> _Import:
    key = where if _is_file(where) else (where, root)
    if key in _imports and _imports[key].is_current():
        _imports[key].modules.survey()
        return _imports[key]
    _imports.pop(key, None)
    folders = [_package(Path(where))[0], Path(where).parent] if _is_file(where) else [root]
    try:
        _imports[key] = _import(where, OwnModules(folders), inherited)
    except RuntimeError as error:
        # torch refuses to define an operator or a library twice, so a module that does so has to be shared.
        if not re.search(r"register an operator|Only a single TORCH_LIBRARY", str(error)):
            raise
        reachable = (each.modules for each in _imports.values() if set(each.modules.folders) & set(map(str, folders)))
        shared = {name: x for each in reachable if each.is_current() for name, x in each.modules.items()}
        _imports[key] = _import(where, OwnModules(folders, shared=shared), inherited)
    return _imports[key]


def _import(where: str, modules: OwnModules, inherited: State) -> _Import:
    importlib.invalidate_caches()
    modules.survey()
    with modules.active(), state.applied(inherited):
        module = _run_file(Path(where), modules) if _is_file(where) else importlib.import_module(where)
        return _Import(module, dict(state.current().items() - inherited.items()), modules)


def anchored(reference: str, root: Path | None = None) -> str:
    """The `reference`, checked, and with a file's whole path from the `root`. Nothing is imported."""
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
    """A context for one check. Afterwards `sys.path` and the frameworks' settings are as they were."""
    start = len(_added)
    try:
        # Exact results need subnormal numbers.
        with state.applied({each: value for each, value in state.current().items() if each is not state.FLUSH}):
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


def _package(path: Path) -> tuple[Path, str]:
    """The folder from which the file's package is imported, and that package's name if it has one."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists() or not folder.name)
    return root, ".".join(path.parent.relative_to(root).parts)


def file_preamble(path: Path) -> str:
    """Source that imports the file at `path` as `module`."""
    root, package = _package(path)
    name = ".".join(filter(None, [package, "implementation"]))
    return (
        "import importlib.util\nimport sys\n\n"
        f"sys.path[:0] = {list(dict.fromkeys(map(_shown, (root, path.parent))))!r}\n"
        f"spec = importlib.util.spec_from_file_location({name!r}, {_shown(path)!r})\n"
        "module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)\n"
        "spec.loader.exec_module(module)"
    )


def _shown(path: Path) -> str:
    """From the current folder if the two are in one project, so that a snippet runs in any checkout of it."""
    here = Path.cwd().resolve()
    project = next((each for each in (here, *here.parents) if (each / ".git").exists()), here)
    return Path(os.path.relpath(path, here)).as_posix() if path.is_relative_to(project) else str(path)


def _run_file(path: Path, modules: OwnModules) -> ModuleType:
    SOURCES_READ.add(path)
    content = modules.sources[path] = path.read_bytes()
    # The name is made from the path, so that two files never clash.
    name = f"_oracle_user_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = str(path), _package(path)[1]
    # Snippets and Triton read a function's source through this cache.
    linecache.checkcache()
    # Not through importlib, whose bytecode cache misses an edit that keeps the size and falls in the same second.
    exec(compile(content, path, "exec"), vars(module))
    return module


def is_installed(module: ModuleType) -> bool:
    """Whether a new process finds the `module` with no help."""
    path = getattr(module, "__file__", None)
    return not path or not is_users_file(path)


def module_preamble(module: ModuleType) -> str:
    """Source that imports the `module` as `module`."""
    lines = [f"import {module.__name__} as module"]
    if not is_installed(module):
        path = Path(str(module.__file__))
        root = path.absolute().parents[module.__name__.count(".") + (path.stem == "__init__")]
        lines[:0] = ["import sys\n", f"sys.path.insert(0, {_shown(root)!r})"]
    return "\n".join(lines)
