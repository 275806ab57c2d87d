"""Atomic writes."""

import os
import uuid
from pathlib import Path

from oracle.errors import OracleError


def write_atomically(path: str | Path, content: str | bytes) -> None:
    """Readers see the old file or the whole new one, whatever interrupts the write."""
    target = Path(path).resolve()
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            scratch.write_bytes(content.encode() if isinstance(content, str) else content)
            os.replace(scratch, target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise OracleError(f"cannot write {path}: {error.strerror}; choose another path") from None
