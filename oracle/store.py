"""The cache's storage: bytes on disk by name, within one size limit.

Each entry carries a checksum, so a damaged or read-only store costs time and nothing else.
"""

import contextlib
import os
import shutil
import sqlite3
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import diskcache
from platformdirs import user_cache_path

LIMIT_BYTES = 2 << 30


def directory() -> Path | None:
    """The cache's folder. `LOSS_ORACLE_CACHE` moves it, or with the value "off" turns the cache off."""
    setting = os.environ.get("LOSS_ORACLE_CACHE")
    if setting and setting.strip().lower() == "off":
        return None
    return Path(setting).expanduser().absolute() if setting else user_cache_path("loss-oracle")


def get(name: bytes) -> memoryview | None:
    """The content of the entry with this `name`, or None if there is no sound one."""
    if (root := directory()) is not None:
        with _damage_ignored(root):
            if (store := _store(root)) is not None:
                stored = memoryview(store.get(name, b""))
                if stored[:8] == _checksum(name, stored[8:]):
                    return stored[8:]
    return None


def put(name: bytes, content: bytes) -> None:
    """Keep the `content` under the `name`, if the store can be written to."""
    if (root := directory()) is not None:
        with _damage_ignored(root):
            if (store := _store(root)) is not None:
                store.set(name, _checksum(name, content) + content)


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
