"""A disk cache of reference results. Nothing in it depends on an implementation under test.

An entry is named by a hash of its inputs and of the code that computed it, and carries a checksum: a stale,
damaged or read-only cache costs time and nothing else.
"""

import contextlib
import hashlib
import os
import time
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from oracle.errors import OracleError
from oracle.files import write_atomically
from oracle.spec.dtypes import Array

_LIMIT_BYTES = 2 << 30
#: Results that took less time than this are not worth a file.
_WORTH_SECONDS = 0.002


def directory() -> Path | None:
    """`LOSS_ORACLE_CACHE` moves the cache, or with the value "off" turns it off."""
    setting = os.environ.get("LOSS_ORACLE_CACHE")
    if setting == "off":
        return None
    return Path(setting) if setting else user_cache_path("loss-oracle")


def remember(key: str, inputs: Iterable[Array], compute: Callable[[], Array]) -> Array:
    """The float64 array that `compute` returns, flattened."""
    root = directory()
    if root is None:
        return compute().ravel()
    digest = hashlib.sha256(_fingerprint() + key.encode())
    for array in inputs:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    path = root / "results" / digest.hexdigest()
    with contextlib.suppress(OSError):
        stored = memoryview(path.read_bytes())
        if stored[:8] == _checksum(digest.digest(), stored[8:]):
            return np.frombuffer(stored[8:])
    started = time.perf_counter()
    result = compute().ravel()
    if time.perf_counter() - started > _WORTH_SECONDS:
        with contextlib.suppress(OSError, OracleError):
            _trim(path.parent)
            content = result.tobytes()
            write_atomically(path, _checksum(digest.digest(), content) + content)
    return result


def _checksum(name: bytes, content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, zlib.crc32(name)).to_bytes(8)


@cache
def _fingerprint() -> bytes:
    package = Path(__file__).parents[1]
    modules = ["spec/*", "exact/*", "ops/*", "cases/*", "expect/*"]
    digest = hashlib.sha256(" ".join(map(version, ("jax", "numpy", "python-flint"))).encode())
    for path in sorted(path for module in modules for path in package.glob(f"{module}.py")):
        digest.update(path.read_bytes())
    return digest.digest()


@cache
def _trim(folder: Path) -> None:
    """Once per process, remove the oldest entries beyond the limit."""
    total = 0
    entries = [(path.stat(), path) for path in folder.glob("[0-9a-f]" * 64)]
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > _LIMIT_BYTES:
            path.unlink(missing_ok=True)
