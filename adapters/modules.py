"""The modules that one user's file imports, kept apart from those of every other file and of the user's program.

Two kernels may each have a `utils.py`, and a helper may be edited between two checks. Installed libraries are shared.
"""

import contextlib
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

#: These cannot be imported twice, even where they are run from a checkout.
_LIBRARIES = frozenset({"__main__", "jax", "jaxlib", "numpy", "optax", "oracle", "paddle", "torch", "triton"})
_OWN_FOLDERS = [Path(each).resolve() for each in (sysconfig.get_path("stdlib"), Path(__file__).parents[1])]
#: Every source file of the user's that this process has tried to import.
SOURCES_READ: set[Path] = set()


@cache
def is_users_file(path: str) -> bool:
    """Whether the file or folder at `path` is neither Python's, nor this package's, nor one that pip has installed."""
    parents = Path(path).absolute().parents
    if path.startswith("<") or {"site-packages", "dist-packages"} & {each.name for each in parents}:
        return False
    if any(each.resolve() in _OWN_FOLDERS for each in parents):
        return False
    # `pip install --target` leaves a record of each file that it wrote.
    return not any(_installed_by_pip(each) for each in (Path(path).absolute(), *parents))


def _installed_by_pip(path: Path) -> bool:
    return path.name in _recorded_in(path.parent)


@cache
def _recorded_in(folder: Path) -> frozenset[str]:
    with contextlib.suppress(OSError):
        lines = (line for record in folder.glob("*.dist-info/RECORD") for line in record.read_text("utf-8").split())
        return frozenset(line.partition(",")[0].partition("/")[0] for line in lines)
    return frozenset()


def _is_users(spec: ModuleSpec | None) -> bool:
    """For a top-level module or package."""
    if spec is None or spec.name in _LIBRARIES:
        return False
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    return bool(places) and all(is_users_file(str(each)) for each in places)


class OwnModules:
    """One file's view of `sys.modules` and `sys.path`. While it is `active`, it is also the first module finder."""

    def __init__(self, folders: Sequence[Path], *, shared: dict[str, ModuleType] | None = None) -> None:
        """Imports are looked for in the `folders` first.

        If `shared` is given, it starts with those modules, and uses those of the user's program too.
        """
        self.folders = list(dict.fromkeys(map(str, folders)))
        self.modules = dict(shared or {})
        self._sees_program = shared is not None
        #: The content of each source file when it was imported.
        self.sources: dict[Path, bytes] = {}
        self._hidden: list[str] = []
        self._found: list[str] = []
        self._is_active = False

    def is_current(self) -> bool:
        """Whether none of its files has changed since it was imported."""
        with contextlib.suppress(OSError):
            return all(path.read_bytes() == content for path, content in self.sources.items())
        return False

    def survey(self) -> None:
        """Note which modules the user's program has imported by now, so that they are hidden from this file."""
        if self._is_active or self._sees_program:
            return
        loaded = list(sys.modules.items())
        # Not by attribute, which would wake a lazy module.
        specs = ((name, getattr(each, "__dict__", {}).get("__spec__")) for name, each in loaded if "." not in name)
        packages = {name for name, spec in specs if name not in _LIBRARIES and _is_users(spec)}
        self._hidden = [name for name, _ in loaded if name.partition(".")[0] in packages]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """A context in which imports give this file's own modules."""
        if self._is_active:
            yield
            return
        hidden = {name: sys.modules.pop(name) for name in (*self._hidden, *self.modules) if name in sys.modules}
        path, self._is_active = list(sys.path), True
        sys.modules.update(self.modules)
        sys.path[:0] = self.folders
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            # A file may extend the path itself. What a library adds to it stays.
            added = [each for each in sys.path if each not in path and each not in self.folders]
            self.folders[:0] = [each for each in added if is_users_file(str(each))]
            sys.path[:] = [*path, *(each for each in added if each not in self.folders)]
            names, self._found, self._is_active = dict.fromkeys((*self.modules, *self._found)), [], False
            self.modules = {name: sys.modules.pop(name) for name in names if name in sys.modules}
            sys.modules.update(hidden)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Find the module as Python's other finders do, and claim it if it is the user's."""
        package = name.partition(".")[0]
        if package != name and package not in self.modules and package not in self._found:
            return None
        others = (each for each in sys.meta_path if not isinstance(each, OwnModules) and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and (package != name or _is_users(spec)):
            self._found.append(name)
            if spec.origin and spec.origin.endswith(".py"):
                self._note_source(Path(spec.origin), spec.cached)
        return spec

    def _note_source(self, source: Path, bytecode: str | None) -> None:
        SOURCES_READ.add(source)
        with contextlib.suppress(OSError):
            self.sources[source] = source.read_bytes()
            # Python's own test of its bytecode misses an edit that keeps the file's size and falls in the same second.
            if bytecode and Path(bytecode).stat().st_mtime_ns <= source.stat().st_mtime_ns:
                Path(bytecode).unlink()
