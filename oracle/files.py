"""Write files so that an interruption loses nothing."""

import contextlib
import os
import stat
import uuid
from pathlib import Path

from oracle.errors import OracleError


def write_atomically(path: str | Path, content: str | bytes) -> None:
    """Write `content` to `path`. Readers see the old file or the whole new one, whatever interrupts the write.

    A file that exists keeps its mode and its owner. A stream is appended to, since it cannot be replaced.
    """
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        if is_stream(path):
            with open(path, "ab") as stream:
                stream.write(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise OracleError(f"cannot write {path}: {error.strerror}; choose another path") from None


def is_stream(path: str | Path) -> bool:
    """Whether others write to `path` too: it is a pipe, a device, an open descriptor, or GitHub's step summary."""
    # These names lead to a regular file when the shell has redirected the descriptor to one.
    descriptor = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if descriptor or (summary and os.path.realpath(summary) == os.path.realpath(path)):
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _replace(target: Path, data: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".loss-oracle-{uuid.uuid4().hex}")
    try:
        with scratch.open("xb") as stream:
            # This comes before the data, so that a private file's new content is never readable by others.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                old = target.stat()
                scratch.chmod(stat.S_IMODE(old.st_mode))
                if hasattr(os, "chown"):
                    os.chown(scratch, old.st_uid, old.st_gid)
            stream.write(data)
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)
