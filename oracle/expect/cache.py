"""A disk cache of reference results. Nothing in it depends on an implementation under test.

An entry is named by a hash of its inputs and of the code that computed it, and carries a checksum. So a stale,
damaged or read-only cache costs time and nothing else.
"""

import contextlib
import hashlib
import os
import platform
import re
import shutil
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import diskcache
import numpy as np
from platformdirs import user_cache_path

from oracle.spec.dtypes import Array

LIMIT_BYTES = 2 << 30
#: Results that took less time than this are not worth an entry.
_WORTH_SECONDS = 0.002
_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("jax", "jaxlib", "ml_dtypes", "mpmath", "numpy", "python-flint")
_IMPORT = re.compile(rb"(?:from|import) oracle\.(\w+)|from oracle import ([\w, ]+)")


def directory() -> Path | None:
    """The cache's folder. `LOSS_ORACLE_CACHE` moves it, or with the value "off" turns the cache off."""
    setting = os.environ.get("LOSS_ORACLE_CACHE")
    if setting and setting.strip().lower() == "off":
        return None
    return Path(setting).expanduser().absolute() if setting else user_cache_path("loss-oracle")


def remember(key: str, inputs: Iterable[Array], compute: Callable[[], Array]) -> Array:
    """The float64 array that `compute` returns, flattened, and from the cache if it is there.

    `key` and `inputs` must hold all the data that it depends on. The code is accounted for here: that of the
    subpackage in which `compute` is written, and of every one that is imported from there.
    """
    root = directory()
    if root is None:
        return compute().ravel()
    digest = hashlib.sha256(_fingerprint(compute.__module__) + key.encode())
    for array in inputs:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    name = digest.digest()
    with _damage_ignored(root):
        if (store := _store(root)) is not None:
            stored = memoryview(store.get(name, b""))
            if stored[:8] == _checksum(name, stored[8:]):
                return np.frombuffer(stored[8:])
    started = time.perf_counter()
    result = np.asarray(compute(), float).ravel()
    if time.perf_counter() - started > _WORTH_SECONDS:
        with _damage_ignored(root):
            if (store := _store(root)) is not None:
                content = result.tobytes()
                store.set(name, _checksum(name, content) + content)
    return result


class _BytesOnly(diskcache.Disk):  # type: ignore[misc]
    """diskcache unpickles an entry whose row says so, and that would run code from a file."""

    def fetch(self, mode: int, filename: str, value: Any, read: bool) -> Any:
        plain = mode in (diskcache.core.MODE_RAW, diskcache.core.MODE_BINARY)
        return super().fetch(mode, filename, value, read) if plain else b""


@cache
def _store(root: Path) -> diskcache.Cache | None:
    """The store under `root`, or None if this process cannot open it."""
    with contextlib.suppress(OSError):
        # Release 0.1.0 kept one file per entry there, and nothing else would ever remove them.
        for entry in (root / "results").glob("[0-9a-f]" * 64):
            entry.unlink(missing_ok=True)
        (root / "results").rmdir()
    with _damage_ignored(root):
        # The checksums make it safe not to wait for the disk. A mapped file that is cut short would kill the process.
        quick = {"sqlite_synchronous": 0, "sqlite_mmap_size": 0}
        return diskcache.Cache(str(root / "exact"), timeout=1, disk=_BytesOnly, size_limit=LIMIT_BYTES, **quick)
    return None


@contextlib.contextmanager
def _damage_ignored(root: Path) -> Iterator[None]:
    """A store that is locked, full or read-only is passed over. A corrupt one is removed, and so starts again."""
    try:
        yield
    except (OSError, sqlite3.OperationalError, diskcache.Timeout):
        pass
    except (sqlite3.Error, TypeError, ValueError):
        shutil.rmtree(root / "exact", ignore_errors=True)


def _checksum(name: bytes, content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, zlib.crc32(name)).to_bytes(8)


@cache
def _fingerprint(module: str) -> bytes:
    digest = hashlib.sha256(" ".join([platform.machine(), *map(version, _LIBRARIES)]).encode())
    for path, content in sorted(sources_of(module, _PACKAGE).items()):
        digest.update(bytes(path.relative_to(_PACKAGE)) + content)
    return digest.digest()


def sources_of(module: str, package: Path) -> dict[Path, bytes]:
    """The files under `package` that `module` can reach by imports, with their contents; all, if it lies outside.

    A subpackage counts as a whole, because some of them find their own modules without naming them.
    """
    inside = module.startswith("oracle.")
    waiting = {module.split(".")[1]} if inside else {path.stem for path in package.iterdir()}
    seen, found = set[str](), dict[Path, bytes]()
    while waiting:
        seen.add(part := waiting.pop())
        for path in (*package.glob(f"{part}.py"), *(package / part).rglob("*.py")):
            found[path] = path.read_bytes()
            for names in _IMPORT.findall(found[path]):
                waiting |= set(b"".join(names).decode().replace(",", " ").split()) - seen
    return found
